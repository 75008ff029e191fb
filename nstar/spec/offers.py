"""The tasks and models on offer, described for users and their programs."""

import inspect
from typing import Any

from nstar.spec.base import Model
from nstar.spec.catalog import BuiltInModel, BuiltInTask, by_kind
from nstar.spec.fields import Section
from nstar.status import Reply


class Offer(Reply):
    description: str
    plugin: bool = False
    fields: dict[str, Any]
    """The JSON Schema of its section of a spec."""
    training: dict[str, Any] | None = None
    """For a model, the JSON Schema of the `training` that goes with it."""


class Catalog(Reply):
    tasks: dict[str, Offer]
    models: dict[str, Offer]


def _offer(section: type[Section]) -> Offer:
    training = section.training_type if issubclass(section, Model) else None
    return Offer(
        description=inspect.getdoc(section) or "",
        fields=section.model_json_schema(),
        training=training.model_json_schema() if training else None,
    )


def catalog() -> Catalog:
    return Catalog(
        tasks={kind: _offer(section) for kind, section in by_kind(BuiltInTask).items()},
        models={kind: _offer(section) for kind, section in by_kind(BuiltInModel).items()},
    )
