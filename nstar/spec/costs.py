"""Estimates of what gradient descent costs, for plans and for the sizing of jobs."""

import math
from typing import NamedTuple

from nstar.spec.training import GradientTraining

LANES = 16
"""Nets that the fused engine trains at once, with AVX-512."""
STACK = 12
"""Nets that the module engine trains at once on a CPU: the default number of seeds."""


class Size(NamedTuple):
    """Of one net. The last two are for one sample."""

    parameters: int
    activations: int
    multiply_adds: int


def memory_bytes(net: Size, d: int, n: int, training: GradientTraining, tests: int) -> float:
    data = d * (n * (LANES + 2) + 2 * tests) + training.steps * training.batch_size
    per_net = 4 * net.parameters + 2 * min(n, training.batch_size) * net.activations
    per_candidate = 8 * net.parameters + 6 * n
    return 4.0 * (data + LANES * per_net + training.candidates * per_candidate)


def seconds(
    net: Size, d: int, n: int, training: GradientTraining, tests: int, engine: str
) -> float:
    batch = min(n, training.batch_size)
    if engine == "fused":  # fitted with AVX-512, over 20 shapes
        sample = 2.6e-11 * net.multiply_adds + 5e-11 * net.activations
        step = batch * sample + 2.2e-10 * net.parameters
    else:
        step = 3e-5 + batch * (1.5e-10 * net.multiply_adds + 2e-9 * net.activations)
    predictions = (tests + training.candidates * n) * 1e-11 * net.multiply_adds
    data = (n + tests) * d * 4e-9
    return 1e-3 + data + predictions + training.steps * training.mean_candidates() * step


def seeds_per_pack(training: GradientTraining, engine: str) -> int:
    """The fewest seeds that leave little of the engine idle, as short jobs spread better."""
    if engine != "fused":
        return STACK // math.gcd(STACK, training.restarts)

    def lanes(seeds: int) -> float:
        stages = training.stages()
        return sum(share * LANES * math.ceil(seeds * nets / LANES) for share, nets in stages)

    busy = training.mean_candidates()
    return next((seeds for seeds in (1, 2, 4, 8) if seeds * busy > 0.9 * lanes(seeds)), LANES)
