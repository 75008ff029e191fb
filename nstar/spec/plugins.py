"""The tasks and models that a spec can name."""

from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler, TypeAdapter

from nstar.spec.base import Model, Task, Training
from nstar.spec.kinds import Kinds, Plugged, union
from nstar.spec.models import EstimatorModel, ModuleModel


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
