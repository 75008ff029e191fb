"""The tasks and models that a spec can name, and what is assumed of those that declare nothing."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import GetJsonSchemaHandler, TypeAdapter

from nstar.errors import Problem
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.kinds import Kinds, Plugged, union
from nstar.spec.training import GradientTraining

ASSUMED_WIDTH = 64
"""A plug-in's size is unknown until it is built. Estimates take it for an MLP this wide."""


class ModuleModel(Model):
    """A ``torch.nn.Module`` of which nothing more is known until it is built."""

    training_type: ClassVar[type[Training]] = GradientTraining

    def arm_problems(self, d: int, task: Task, training: Training) -> Iterator[Problem]:
        assert isinstance(training, GradientTraining)
        if training.engine not in ("auto", "module"):
            message = f"{training.engine} cannot train a plug-in; use auto or module"
            yield Problem("training.engine", message)

    def engine(self, training: Training, device: Device) -> str:
        return "module"

    def memory_bytes(self, d: int, n: int, training: Training, test_samples: int) -> float:
        assert isinstance(training, GradientTraining)
        nets = training.candidates * ASSUMED_WIDTH * (4 * d + 8 * min(n, training.batch_size))
        return 4.0 * (4 * d * (n + test_samples) + training.steps * training.batch_size + nets)

    def seconds(self, d: int, n: int, training: Training, test_samples: int) -> float:
        assert isinstance(training, GradientTraining)
        multiply_adds = 3 * min(n, training.batch_size) * ASSUMED_WIDTH * (d + ASSUMED_WIDTH)
        return training.steps * training.mean_candidates() * (3e-5 + multiply_adds / 2e10)

    def seeds_per_pack(self, training: Training) -> int:
        # vmap gains nothing on a few nets.
        assert isinstance(training, GradientTraining)
        return -(-12 // training.candidates)


class EstimatorModel(Model):
    """Anything with scikit-learn's ``fit`` and ``predict``."""

    def devices(self, training: Training) -> tuple[Device, ...]:
        return ("cpu",)

    def engine(self, training: Training, device: Device) -> str:
        return "estimator"

    def memory_bytes(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 32.0 * d * (n + test_samples)

    def seconds(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 0.01 + 1e-6 * d * n


class PluginTask(Plugged, Task):
    model_config = Plugged.model_config


class PluginModule(Plugged, ModuleModel):
    model_config = Plugged.model_config


class PluginEstimator(Plugged, EstimatorModel):
    model_config = Plugged.model_config


TASKS = Kinds("task", bases={"task": Task}, plugged={"task": PluginTask})
MODELS = Kinds(
    "model",
    bases={"module": ModuleModel, "estimator": EstimatorModel},
    plugged={"module": PluginModule, "estimator": PluginEstimator},
)


def training_types() -> list[type[Training]]:
    """Those that some model takes."""
    models = [*MODELS.bases.values(), *MODELS.sections.values()]
    return list({model.training_type: None for model in models if issubclass(model, Model)})


class _OfAnyModel:
    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return handler(TypeAdapter(union(training_types())).core_schema)


AnyTask = Annotated[Task, TASKS]
AnyModel = Annotated[Model, MODELS]
AnyTraining = Annotated[Any, _OfAnyModel()]
