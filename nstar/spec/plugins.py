"""Models and tasks that plug-ins define, as sections of a spec.

A section is bound to its plug-in when the spec is read: it gets a ``plugin`` stamp with the code's
hash, which so enters every trial's key. From then on it needs nothing but itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from pydantic import (
    ConfigDict,
    GetCoreSchemaHandler,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)
from pydantic_core import core_schema

from nstar.errors import Problem, SpecError
from nstar.plugins.offer import Offer
from nstar.plugins.registry import Role
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.errors import choices, validated
from nstar.spec.fields import Section
from nstar.spec.parameters import Stamp, parameter_section
from nstar.spec.training import GradientTraining

ASSUMED_WIDTH = 64
"""A plug-in's size is unknown until it is built. Estimates take it for an MLP this wide."""


class Plugged(Section):
    """A section whose further fields are the parameters of a plug-in's definition."""

    model_config = ConfigDict(extra="allow")
    role: ClassVar[Role] = "model"

    kind: str
    plugin: Stamp
    """Filled in at submission."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        stamp = Stamp.model_validate(data.get("plugin"))
        section = parameter_section(cls.role, data["kind"], stamp.parameters)
        written = {name: value for name, value in data.items() if name != "plugin"}
        return {**dict(validated(section, written, {})), "plugin": stamp}

    @model_serializer(mode="wrap")
    def _with_nulls(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A parameter set to null must not be dropped as unset: its default may be another value.
        return handler(self) | {name: None for name, v in self.arguments.items() if v is None}


class PluginTask(Plugged, Task):
    """A task that a plug-in defines."""

    model_config = Plugged.model_config
    role: ClassVar[Role] = "task"


class PluginModule(Plugged, Model):
    """A ``torch.nn.Module`` that a plug-in builds."""

    model_config = Plugged.model_config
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


class PluginEstimator(Plugged, Model):
    """A scikit-learn estimator that a plug-in builds."""

    model_config = Plugged.model_config

    def devices(self, training: Training) -> tuple[Device, ...]:
        return ("cpu",)

    def engine(self, training: Training, device: Device) -> str:
        return "estimator"

    def memory_bytes(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 32.0 * d * (n + test_samples)

    def seconds(self, d: int, n: int, training: Training, test_samples: int) -> float:
        return 0.01 + 1e-6 * d * n


_SECTIONS: dict[str, type[Plugged]] = {
    "task": PluginTask,
    "module": PluginModule,
    "estimator": PluginEstimator,
}


def kinds_in(union: Any) -> list[str]:
    """The kinds of a union of sections, which may be annotated."""
    members = get_args(
        getattr(union, "__origin__", union) if hasattr(union, "__metadata__") else union
    )
    return [kind for member in members for kind in get_args(member.model_fields["kind"].annotation)]


@dataclass(frozen=True)
class OrPlugin:
    """Last in an ``Annotated`` union of built-in kinds, lets a plug-in's kind stand in its place.

    With an :class:`Offer` under ``plugins`` in the context, that alone says which there are.
    Without, a stamped section stands as it is, and others are looked up in this process.
    """

    role: Role

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        built_in = kinds_in(source)

        def validate(
            value: Any, inner: core_schema.ValidatorFunctionWrapHandler, info: ValidationInfo
        ) -> Any:
            if isinstance(value, Plugged) and value.role == self.role:
                return value
            kind = value.get("kind") if isinstance(value, dict) else None
            if not isinstance(kind, str) or kind in built_in:
                return inner(value)
            stamp = self._stamp(value, (info.context or {}).get("plugins"), built_in)
            return _SECTIONS[stamp.builds].model_validate({**value, "plugin": stamp})

        return core_schema.with_info_wrap_validator_function(
            validate, handler(source), serialization=core_schema.simple_ser_schema("any")
        )

    def _stamp(self, value: dict[str, Any], offer: Offer | None, built_in: list[str]) -> Stamp:
        kind, given = value["kind"], value.get("plugin")
        if offer is None and given is not None:
            return Stamp.model_validate(given)
        offer = _offered_here() if offer is None else offer
        described = offer.of(self.role)
        stamp = next((found.stamp for found in described if found.kind == kind), None)
        if stamp is None:
            known = choices(kind, [*built_in, *(found.kind for found in described)])
            remedy = offer.fault or "A plug-in's kinds need NSTAR_PLUGINS or --plugin"
            raise SpecError([Problem("kind", f"unknown kind {kind[:100]!r}{known}. {remedy}")])
        pinned = given.get("sha256") if isinstance(given, dict) else None
        if pinned not in (None, stamp.sha256):
            message = f"the code of {kind!r} has changed; remove this field to use it as it is now"
            raise SpecError([Problem("plugin", message)])
        return stamp


def _offered_here() -> Offer:
    from nstar.plugins.faults import PluginError
    from nstar.plugins.loading import offered_here
    from nstar.settings import load_settings

    try:
        return offered_here(load_settings().plugins)
    except PluginError as error:
        return Offer(fault=str(error))
