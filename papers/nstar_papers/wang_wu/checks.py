"""Wang and Wu's exact claims, each measured on random weights or inputs, in float64."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch

from nstar.architecture import Architecture
from nstar.errors import InputError
from nstar.spec.networks import MOST_LAYERS
from nstar.spec.sweep import SweepSpec
from nstar.trials import Job, TrialRecord
from nstar_papers.wang_wu import constructions
from nstar_papers.wang_wu.architectures import (
    THEOREM_LAYERS,
    can_interact,
    local_architecture,
    receptive_field,
)
from nstar_papers.wang_wu.net import ExplicitNet
from nstar_papers.wang_wu.packing import rotation_distance, swap_distance
from nstar_workers.jobs import run_job
from nstar_workers.tasks.separation import unscaled_target
from nstar_workers.tasks.source import Floats

EXACT = 1e-10
"""Differences below this are rounding."""
APART = 1e-6
"""Differences above this are not."""
POINTS = 256
PACKING_POINTS = 200_000
LARGEST_D = 1024
MOST_SECONDS = 60
MOST_BYTES = 2 * 2**30


@dataclass(frozen=True, kw_only=True)
class Check:
    """A measurement, and the range in which a claim puts it. None leaves an end open."""

    source: str
    claim: str
    measured: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of_difference(cls, source: str, claim: str, measured: float, *, zero: bool = True) -> Self:
        """The claim that a difference is mere rounding, or that it is not."""
        low, high = (None, EXACT) if zero else (APART, None)
        return cls(source=source, claim=claim, measured=measured, low=low, high=high)

    @property
    def holds(self) -> bool:
        above = self.low is None or self.measured >= self.low
        return above and (self.high is None or self.measured <= self.high)


def generator(d: int, seed: int, *, largest: int = LARGEST_D) -> np.random.Generator:
    """The randomness of a check, once its arguments are known to be in range."""
    if not 8 <= d <= largest or d & (d - 1):
        raise InputError(f"d must be a power of 2 from 8 to {largest}, not {d}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    return np.random.default_rng(seed)


def random_net(architecture: Architecture, rng: np.random.Generator) -> ExplicitNet:
    """Gaussian weights and biases, scaled so that states neither vanish nor explode."""
    layers = architecture.layers
    readout = rng.standard_normal(layers[-1].length * layers[-1].channels)
    return ExplicitNet(
        architecture,
        weights=[rng.normal(0, math.sqrt(1.5 / a.fan_in), a.weight_shape) for a in layers],
        biases=[rng.normal(0, 0.1, a.bias_shape) for a in layers],
        readout=readout / math.sqrt(len(readout)),
    )


def check_constructions(d: int = 16, *, seed: int = 0) -> list[Check]:
    """Each construction's largest difference from the function that it should equal."""
    rng = generator(d, seed)
    x, chosen = rng.standard_normal((POINTS, d)), rng.choice(d, 3, replace=False).tolist()
    weights, biases, readout = rng.standard_normal((5, d)), *rng.standard_normal((2, 5))
    exact, any_cnn = constructions.separation_cnn(d), random_net(local_architecture("cnn", d), rng)
    misprinted = constructions.separation_cnn(d)
    misprinted.weights[1].detach().mul_(torch.tensor([1, -1, -1, 1] * 2))
    sparse = constructions.sparse_cnn(
        d, chosen, weights=weights[:, chosen], biases=biases, readout=readout
    )
    universal = constructions.universal_cnn(weights=weights, biases=biases, readout=readout)
    selected = constructions.selection_cnn(d, chosen).features(torch.tensor(x)).detach().numpy()
    norm = 10 + math.sqrt(8) * (math.log2(d) - 3) + 2 / d

    def two_layers(inputs: list[int] | slice) -> Floats:
        return np.maximum(x[:, inputs] @ weights[:, inputs].T + biases, 0) @ readout

    def compare(source: str, claim: str, net: ExplicitNet, to: Floats, zero: bool = True) -> Check:
        return Check.of_difference(source, claim, _largest(net.predict(x) - to), zero=zero)

    target, lcn = unscaled_target(x), constructions.as_lcn(any_cnn)
    relu_cnn = "a ReLU CNN equals a two-layer net"
    return [
        compare("Lemma G.7", "a CNN equals q1 q2 / k", exact, target),
        compare("Lemma G.7", "with the printed signs it does not", misprinted, target, zero=False),
        Check(
            source="Lemma G.7",
            claim="its P-norm is 10 + sqrt(8) (L - 3) + 2/d",
            measured=exact.p_norm,
            low=norm - EXACT,
            high=norm + EXACT,
        ),
        compare("Lemma H.5", "a random CNN equals its copy as an LCN", lcn, any_cnn.predict(x)),
        Check.of_difference(
            "Lemma 4.2", f"a linear CNN selects inputs {chosen}", _largest(selected - x[:, chosen])
        ),
        compare("Lemma 4.4", f"{relu_cnn} on them", sparse, two_layers(chosen)),
        compare("Theorem 3.1", f"{relu_cnn} on all inputs", universal, two_layers(slice(None))),
    ]


def mixed_difference(net: ExplicitNet, first: int, second: int, *, seed: int = 0) -> float:
    """The largest ``f(a, b) - f(a', b) - f(a, b') + f(a', b')`` in two inputs, at random points.

    It is relative to the largest output, and is 0 if the two inputs do not interact.
    """
    x, other = np.random.default_rng(seed).standard_normal((2, POINTS, net.architecture.d))
    corners = []
    for moved in ([], [first], [second], [first, second]):
        point = x.copy()
        point[:, moved] = other[:, moved]
        corners.append(net.predict(point))
    mixed = corners[0] - corners[1] - corners[2] + corners[3]
    return _largest(mixed) / (_largest(corners[0]) or 1.0)


def check_limits(d: int = 16, *, seed: int = 0) -> list[Check]:
    """The first and last inputs interact only in a CNN so deep that one unit sees both."""
    rng = generator(d, seed, largest=MOST_LAYERS)
    full = d.bit_length() - 1
    cases = [
        ("Proposition 3.2", "stride", full - 1),
        ("Proposition 3.2", "stride", full),
        ("Proposition 3.3", "none", d - 2),
        ("Proposition 3.3", "none", d - 1),
    ]
    checks = []
    for source, downsample, depth in cases:
        activations = [*["relu"] * (depth - 1), "square"]
        net = local_architecture(
            "cnn", d, activations=activations, depth=depth, downsample=downsample
        )
        joined = can_interact(net, 0, -1)
        claim = f"downsample {downsample}, depth {depth}: a unit sees {receptive_field(net)} "
        claim += f"inputs, and the two ends {'interact' if joined else 'do not interact'}"
        mixed = mixed_difference(_carrying_net(net, rng), 0, -1, seed=seed)
        checks.append(Check.of_difference(source, claim, mixed, zero=not joined))
    return checks


@torch.no_grad()
def _carrying_net(architecture: Architecture, rng: np.random.Generator) -> ExplicitNet:
    """A random net in which two channels carry the ends of the receptive field to the last layer.

    Through many purely random layers their influence would be lost in rounding, and a mixed
    difference of 0 would show nothing.
    """
    net = random_net(architecture, rng)
    for weights, biases in zip(net.weights[:-1], net.biases, strict=False):
        weights.div_(len(architecture.layers))
        weights[:, [0, -1]], biases[:] = weights[:, [0, -1]].abs(), biases.abs()
        weights[:, 0, 0] += 1
        weights[:, -1, -1] += 1
    return net


def check_packing(d: int = 16, *, seed: int = 0) -> list[Check]:
    """Monte Carlo distances between transformed targets, to within 5 standard errors."""
    rng = generator(d, seed)
    k = d // 4
    pairs = rng.choice(k, max(1, k // 3), replace=False)
    swapped = np.arange(d)
    swapped[2 * pairs], swapped[2 * pairs + 1] = 2 * pairs + 1, 2 * pairs
    one, other = np.linalg.qr(rng.standard_normal((2, k, k))).Q

    def rotated(x: Floats, matrix: Floats) -> Floats:
        # (a + Ub)^2 / 2 - (a - Ub)^2 / 2 sums to 2 a U b.
        a, b, turned = x[:, :k], x[:, k : 2 * k] @ matrix.T, x.copy()
        turned[:, 0 : 2 * k : 2], turned[:, 1 : 2 * k : 2] = (a + b) / 2**0.5, (a - b) / 2**0.5
        return unscaled_target(turned)

    def check(source: str, claim: str, exact: float, gap: Callable[[Floats], Floats]) -> Check:
        draws = (rng.standard_normal((PACKING_POINTS // 100, d)) for _ in range(100))
        squares = np.square(np.concatenate([gap(x) for x in draws]))
        margin = 5 * float(squares.std()) / math.sqrt(len(squares))
        return Check(
            source=source,
            claim=f"{claim} = {exact:.4g}",
            measured=float(squares.mean()),
            low=exact - margin,
            high=exact + margin,
        )

    return [
        check(
            "Eq. (120)",
            f"swapping s = {len(pairs)} of k = {k} pairs moves the target by 64 s / k",
            swap_distance(d, len(pairs)),
            lambda x: unscaled_target(x) - unscaled_target(x[:, swapped]),
        ),
        check(
            "Eq. (128) to (130)",
            "two rotations differ by 16 |U - U'|^2 / k",
            rotation_distance(one, other),
            lambda x: rotated(x, one) - rotated(x, other),
        ),
    ]


def theorem_trial(
    kind: Literal["cnn", "lcn"], d: int, *, n: int, noise: float, seed: int
) -> TrialRecord:
    """A trial of the net of Theorem 5.2 or 5.5, trained as in examples/separation-theorem.yaml."""
    model = {"kind": kind, **THEOREM_LAYERS, "init": "pooling"}
    training = {
        "lr": {"scale": 0.06, "power": -0.5, "max": 0.01},
        "steps": {"cnn": 2000, "lcn": 8000}[kind],
        "restarts": 8,
    }
    spec = {
        "name": "theorem",
        "task": {"kind": "separation", "noise": noise},
        "dims": [d],
        "samples": [n],
        "arms": {kind: {"model": model, "training": training}},
    }
    recipe = SweepSpec.parse(json.dumps(spec)).recipe(kind, d)
    if recipe.seconds(n) > MOST_SECONDS or recipe.memory_bytes(n) > MOST_BYTES:
        raise InputError(
            f"training at d={d} and n={n} would take over {MOST_SECONDS} s or "
            f"{MOST_BYTES >> 30} GiB; train it in a sweep, and pass its operator_norm as --norm"
        )
    [trial] = run_job(Job(recipe=recipe, trials=((n, seed),)))
    if trial.state == "diverged":
        raise InputError(f"training diverged at noise={noise}, so there is no norm to use")
    return trial


def _largest(values: Floats) -> float:
    return float(np.abs(values).max())
