"""The two sorts of model that users define, and that built-in ones are too."""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from nstar.errors import Problem
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.training import GradientTraining

ASSUMED_WIDTH = 64
LANES = 16
"""Nets that the fused engine trains at once, with AVX-512."""
STACK = 12
"""Nets that the module engine trains at once on a CPU: the default number of seeds."""


class Size(NamedTuple):
    """Of one net. The last two are for one sample."""

    parameters: int
    activations: int
    multiply_adds: int


class ModuleModel(Model):
    """A ``torch.nn.Module``."""

    builds = "module"
    numerics: ClassVar[int] = 2
    training_type: ClassVar[type[Training]] = GradientTraining

    def size(self, d: int) -> Size:
        """Unknown until it is built, so it is taken for an MLP with two hidden layers."""
        weights = ASSUMED_WIDTH * (d + ASSUMED_WIDTH)
        return Size(weights, 2 * ASSUMED_WIDTH, weights)

    def fusable(self) -> bool:
        """Whether the fused engine can train it."""
        return False

    def _compiles(self, training: GradientTraining) -> bool:
        return self.fusable() and training.loss.kind == "mse" and training.engine != "module"

    def arm_problems(self, d: int, task: Task, training: GradientTraining) -> Iterator[Problem]:
        if training.engine == "fused" and not self._compiles(training):
            message = "fused trains only built-in networks with stride, on mse; use auto or module"
            yield Problem("training.engine", message)

    def devices(self, training: GradientTraining) -> tuple[Device, ...]:
        if training.engine == "fused":
            return ("cpu",)
        # A compiled step takes less time than one launch on a GPU.
        return ("cpu", "cuda") if self._compiles(training) else ("cuda", "cpu")

    def engine(self, training: GradientTraining, device: Device) -> str:
        return "fused" if device == "cpu" and self._compiles(training) else "module"

    def memory_bytes(self, d: int, n: int, training: GradientTraining, test_samples: int) -> float:
        net = self.size(d)
        data = d * (n * (LANES + 2) + 2 * test_samples) + training.steps * training.batch_size
        per_net = 4 * net.parameters + 2 * min(n, training.batch_size) * net.activations
        per_candidate = 8 * net.parameters + 6 * n
        return 4.0 * (data + LANES * per_net + training.candidates * per_candidate)

    def seconds(self, d: int, n: int, training: GradientTraining, test_samples: int) -> float:
        net, batch = self.size(d), min(n, training.batch_size)
        if self._compiles(training):  # fitted with AVX-512, over 20 shapes
            sample = 2.6e-11 * net.multiply_adds + 5e-11 * net.activations
            step = batch * sample + 2.2e-10 * net.parameters
        else:
            step = 3e-5 + batch * (1.5e-10 * net.multiply_adds + 2e-9 * net.activations)
        predictions = (test_samples + training.candidates * n) * 1e-11 * net.multiply_adds
        data = (n + test_samples) * d * 4e-9
        return 1e-3 + data + predictions + training.steps * training.mean_candidates() * step

    def seeds_per_pack(self, training: GradientTraining) -> int:
        """The fewest seeds that leave little of the engine idle, as short jobs spread better."""
        if not self._compiles(training):
            return STACK // math.gcd(STACK, training.restarts)

        def lanes(seeds: int) -> float:
            stages = training.stages()
            return sum(share * LANES * math.ceil(seeds * nets / LANES) for share, nets in stages)

        busy = training.mean_candidates()
        return next((seeds for seeds in (1, 2, 4, 8) if seeds * busy > 0.9 * lanes(seeds)), LANES)


class EstimatorModel(Model):
    """Anything with scikit-learn's ``fit`` and ``predict``."""

    builds = "estimator"

    def devices(self, training: Training) -> tuple[Device, ...]:
        return ("cpu",)

    def engine(self, training: Training, device: Device) -> str:
        return "estimator"

    def memory_bytes(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 32.0 * d * (n + test_samples)

    def seconds(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 0.01 + 1e-6 * d * n
