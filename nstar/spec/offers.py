"""The tasks and models on offer, described for users, their programs and their editors."""

import inspect
from typing import Any

from nstar.plugins.offer import Description, Offer
from nstar.spec.base import Model
from nstar.spec.catalog import BuiltInModel, BuiltInTask, by_kind
from nstar.spec.fields import Section
from nstar.spec.sweep import SweepSpec
from nstar.spec.training import GradientTraining
from nstar.status import Reply


class Kind(Reply):
    description: str
    plugin: bool = False
    fields: dict[str, Any]
    """The JSON Schema of its section of a spec."""
    training: dict[str, Any] | None = None
    """For a model, the JSON Schema of the `training` that goes with it."""


class Catalog(Reply):
    tasks: dict[str, Kind]
    models: dict[str, Kind]


def _built_in(section: type[Section]) -> Kind:
    training = section.training_type if issubclass(section, Model) else None
    return Kind(
        description=inspect.getdoc(section) or "",
        fields=section.model_json_schema(),
        training=training.model_json_schema() if training else None,
    )


def _plugged(found: Description) -> Kind:
    trained = found.stamp.builds == "module"
    return Kind(
        description=found.summary,
        plugin=True,
        fields=found.json_schema(),
        training=GradientTraining.model_json_schema() if trained else None,
    )


def catalog(plugins: Offer) -> Catalog:
    return Catalog(
        tasks={kind: _built_in(section) for kind, section in by_kind(BuiltInTask).items()}
        | {found.kind: _plugged(found) for found in plugins.of("task")},
        models={kind: _built_in(section) for kind, section in by_kind(BuiltInModel).items()}
        | {found.kind: _plugged(found) for found in plugins.of("model")},
    )


def spec_schema(plugins: Offer) -> dict[str, Any]:
    """The JSON Schema of a spec that may name these plug-ins."""
    schema = SweepSpec.model_json_schema()
    definitions, arm = schema["$defs"], schema["$defs"]["Arm"]["properties"]
    schema["properties"]["$schema"] = {"type": "string"}
    unions = {
        "task": [schema["properties"]["task"], arm["task"]["anyOf"][0]],
        "model": [arm["model"]],
    }
    for found in plugins.descriptions:
        own = found.json_schema()
        definitions |= own.pop("$defs", {})
        for union in unions[found.role]:
            union["oneOf"].append(own)
            union.pop("discriminator", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
