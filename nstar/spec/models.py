"""The two sorts of model that users define, and that built-in ones are too."""

from collections.abc import Iterator
from typing import ClassVar

from nstar.errors import Problem
from nstar.spec import costs
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.training import GradientTraining

ASSUMED_WIDTH = 64


class ModuleModel(Model):
    """A ``torch.nn.Module``."""

    builds = "module"
    numerics: ClassVar[int] = 2
    training_type: ClassVar[type[Training]] = GradientTraining

    def size(self, d: int) -> costs.Size:
        """Unknown until it is built, so it is taken for an MLP with two hidden layers."""
        weights = ASSUMED_WIDTH * (d + ASSUMED_WIDTH)
        return costs.Size(weights, 2 * ASSUMED_WIDTH, weights)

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
        return costs.memory_bytes(self.size(d), d, n, training, test_samples)

    def seconds(self, d: int, n: int, training: GradientTraining, test_samples: int) -> float:
        engine = self.engine(training, "cpu")
        return costs.seconds(self.size(d), d, n, training, test_samples, engine)

    def seeds_per_pack(self, training: GradientTraining) -> int:
        return costs.seeds_per_pack(training, self.engine(training, "cpu"))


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
