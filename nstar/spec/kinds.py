"""How the ``kind`` in a spec selects a section's class, for built-ins and plug-ins alike.

A plug-in's section is bound to it when the spec is read: it gets a ``plugin`` field with the code's
hash, by which workers get that code. From then on it needs nothing but itself.

A plug-in takes the place of a built-in of the same name, unless the section has ``plugin: false``.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic_core import core_schema

from nstar.errors import Problem, SpecError
from nstar.plugins.annotations import signature_of
from nstar.plugins.doubts import names_in_doubt
from nstar.plugins.faults import PluginError
from nstar.plugins.loading import sources
from nstar.plugins.local import manifest_here
from nstar.plugins.manifest import PluginManifest, PluginRef, Product
from nstar.plugins.registry import REGISTERED, Registration, Role, built_in
from nstar.plugins.signatures import describe, type_of
from nstar.spec.base import KindSection
from nstar.spec.errors import choices, validated
from nstar.spec.parameters import parameter_fields, parameter_section, union

Offer = Callable[[Role, str], PluginManifest]
"""The plug-ins among which to look for a kind."""
AS_STORED = {"stored": True}
"""The context for a spec that was bound when it was submitted: what has no plug-in is built in."""


class FromParameters(KindSection):
    """A section whose further fields are a definition's parameters. Its class is made for it."""

    made_from: ClassVar[tuple[type[KindSection], str | None]]

    @property
    def arguments(self) -> dict[str, Any]:
        base, _ = self.made_from
        return {k: v for k, v in self if k != "plugin" and k not in base.model_fields}

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, self.made_from, self.__getstate__()


class Plugged(FromParameters):
    """A plug-in's section. Its parameters are extra fields, so they hide no method of the base."""

    plugin: PluginRef
    """Filled in at submission."""

    @property
    def arguments(self) -> dict[str, Any]:
        # A task's own parameter may be called `standardize`, as a field of every task is.
        declared = json.loads(self.plugin.parameters)
        return {k: v for k, v in self if k in declared}

    @model_validator(mode="wrap")
    @classmethod
    def _checked(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler(data)
        ref = PluginRef.model_validate(data.get("plugin"))
        section = parameter_section(cls.role, data["kind"], ref.parameters)
        written = {name: value for name, value in data.items() if name != "plugin"}
        checked = handler({**dict(validated(section, written, {})), "plugin": ref})
        checked.model_fields_set.intersection_update(data)
        return checked

    @model_serializer(mode="wrap")
    def _as_needed(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A parameter set to null must not be dropped as unset: its default may be another value.
        fields = handler(self) | {name: None for name, v in self.arguments.items() if v is None}
        # Code that has no hash yet may be defined again before it runs, with other defaults.
        unset = () if self.plugin.sha256 else self.arguments.keys() - self.model_fields_set
        return {name: value for name, value in fields.items() if name not in unset}


@cache
def _section_class(base: type[KindSection], kind: str | None) -> type[KindSection]:
    """For that built-in kind, or with None for every plug-in."""
    made: dict[str, Any] = {"made_from": (ClassVar[Any], (base, kind))}
    if kind is None:
        made["__config__"] = ConfigDict(extra="allow")
        return create_model(f"Plugin{base.__name__}", __base__=(Plugged, base), **made)
    entry = describe(built_in(base.role)[kind], None)
    name = kind.title().replace("_", "") + base.role.title()
    made |= parameter_fields(kind, entry.ref.parameters)
    return create_model(name, __base__=(FromParameters, base), __doc__=entry.summary, **made)


def _blank(base: type[KindSection], kind: str | None) -> KindSection:
    return object.__new__(_section_class(base, kind))


def section_parameter(registration: Registration) -> tuple[str, type[KindSection]] | None:
    """The parameter through which a built-in takes its whole section, and that section's class."""
    for name in signature_of(registration.definition).parameters:
        try:
            annotation = type_of(registration, name)
        except NameError:  # torch's types are named for type checkers alone
            continue
        if inspect.isclass(annotation) and issubclass(annotation, KindSection):
            return name, annotation
    return None


@dataclass(frozen=True, eq=False)
class Kinds:
    """All that a spec may name in one role. Last in an ``Annotated``, it validates that field.

    With a :class:`PluginManifest` under ``plugins`` in the context, that alone says which plug-ins
    there are. Without, a bound section stands as it is, and others are looked up in this process.
    """

    role: Role
    bases: Mapping[Product, type[KindSection]]
    """By what a definition builds: the base of its section, unless it declares one."""

    @cached_property
    def sections(self) -> dict[str, type[KindSection]]:
        """The class of each built-in kind."""
        return {
            kind: declared[1]
            if (declared := section_parameter(found))
            else _section_class(self.bases[describe(found, None).ref.builds], kind)
            for kind, found in built_in(self.role).items()
        }

    @cached_property
    def _built_in(self) -> TypeAdapter[Any]:
        if not self.sections:  # the base says what is wrong with a section that has no kind
            return TypeAdapter(union(self.bases.values()))
        tagged: Any = Annotated[union(self.sections.values()), Field(discriminator="kind")]
        return TypeAdapter(tagged)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            self._validate, serialization=core_schema.simple_ser_schema("any")
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return handler(self._built_in.core_schema)

    def _validate(self, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Plugged) and value.role == self.role:
            return value
        kind = value.get("kind") if isinstance(value, dict) else None
        if not isinstance(kind, str):
            return self._built_in.validate_python(value, context=info.context)
        if (ref := self._ref(kind, value.get("plugin"), info.context or {})) is None:
            if pinned := "plugin" in value:
                value = {name: field for name, field in value.items() if name != "plugin"}
            section = self._built_in.validate_python(value, context=info.context)
            if pinned or (info.context or {}).get("stored"):
                section.model_fields_set.add("plugin")  # see `built_ins_marked`
            return section
        if ref.builds not in self.bases:
            raise SpecError([Problem("plugin", f"is not that of a {self.role}; remove it")])
        return _section_class(self.bases[ref.builds], None).model_validate({**value, "plugin": ref})

    def _ref(self, kind: str, given: Any, context: Mapping[str, Any]) -> PluginRef | None:
        """None for a built-in."""
        if self.sections and (given is False or (given is None and context.get("stored"))):
            return None
        if (offer := context.get("plugins")) is None and given is not None:
            return PluginRef.model_validate(given)
        manifest = offer(self.role, kind) if callable(offer) else offer or _of_this_process()
        if (ref := manifest.find(self.role, kind)) is None:
            if kind in self.sections and given is None and kind not in manifest.in_doubt:
                return None
            raise SpecError([Problem("kind", self._absence(kind, manifest))])
        if isinstance(given, dict) and given.get("sha256") not in (None, ref.sha256):
            message = f"the code of {kind!r} has changed; remove this field to use it as it is now"
            raise SpecError([Problem("plugin", message)])
        return ref

    def _absence(self, kind: str, manifest: PluginManifest) -> str:
        remedy = manifest.fault or "A plug-in's kinds need NSTAR_PLUGINS or --plugin"
        if kind in self.sections:
            return (
                f"{kind!r} {'may be' if manifest.fault else 'is'} a plug-in's, which is not on "
                f"offer; for the built-in {self.role}, set `plugin: false`. {remedy}"
            )
        known = choices(kind, list(dict.fromkeys([*self.sections, *manifest.kinds(self.role)])))
        return f"unknown kind {kind[:100]!r}{known}. {remedy}"


def built_ins_marked(part: Any, dumped: Any, *, every: bool = True) -> Any:
    """The dump of a spec, with ``plugin: false`` on its built-ins so that no plug-in replaces them.

    Without ``every``, that is only on those that were asked for so, or have run. The rest are as
    they were written, since whoever reads them may have a definition that their writer lacked.
    """
    marked = partial(built_ins_marked, every=every)
    if isinstance(part, BaseModel) and isinstance(dumped, dict):
        dumped, given = marked(dict(part), dumped), part.model_fields_set
        if not isinstance(part, KindSection) or isinstance(part, Plugged):
            return dumped
        if every or "plugin" in given:
            return dumped | {"plugin": False}
        return {name: value for name, value in dumped.items() if name in {"kind", *given}}
    if isinstance(part, dict):
        return {name: marked(part.get(name), value) for name, value in dumped.items()}
    return list(map(marked, part, dumped)) if isinstance(part, tuple) else dumped


def _of_this_process() -> PluginManifest:
    from nstar.settings import load_settings  # late: workers import specs without its library

    setting = load_settings().plugins
    try:
        return manifest_here(setting)
    except PluginError as error:
        own = {found.kind for found in REGISTERED}
        return PluginManifest(fault=str(error), in_doubt=names_in_doubt(sources(setting)) | own)
