"""From the signature of a registered definition to its description, and to its arguments."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from nstar.plugins.faults import function_of
from nstar.plugins.offer import Description
from nstar.plugins.registry import Registration
from nstar.spec.fields import Section
from nstar.spec.parameters import Stamp, field_type

SUPPLIED = {"model": ("d", "outputs"), "task": ("n", "d", "rng", "target_rng")}
"""Parameters that nstar fills in. The rest come from the spec."""
PROBE_DIMENSION = 16


def describe(registration: Registration, sha256: str | None) -> Description:
    signature = inspect.signature(registration.definition)
    if registration.role == "task" and not {"n", "d", "rng"} <= signature.parameters.keys():
        raise registration.fault("must have the parameters n, d and rng")
    found = {name: _schema(registration, p) for name, p in _own(registration).items()}
    schemas = {name: schema for name, schema in found.items() if schema is not None}
    stamp = Stamp(
        sha256=sha256,
        builds=_builds(registration) if registration.role == "model" else "task",
        parameters=json.dumps(schemas, separators=(",", ":")),
    )
    summary = inspect.cleandoc(registration.definition.__doc__ or "")
    return Description(role=registration.role, kind=registration.kind, summary=summary, stamp=stamp)


def arguments(registration: Registration, values: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's values as the types that the definition declares, such as lists and enums."""
    own = _own(registration)
    converted = {}
    for name, value in values.items():
        try:
            adapter = TypeAdapter(_annotation(registration, own[name]))
            converted[name] = None if value is None else adapter.validate_python(value)
        except ValidationError as error:
            raise registration.fault(
                f"refuses {name}={value!r}: {error.errors()[0]['msg']}"
            ) from None
    return converted


def supplied(registration: Registration, **values: Any) -> dict[str, Any]:
    """Those of the values that the definition has a parameter for."""
    parameters = inspect.signature(registration.definition).parameters
    return {name: value for name, value in values.items() if name in parameters}


def _own(registration: Registration) -> dict[str, inspect.Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(registration.definition).parameters.items()
        if name not in SUPPLIED[registration.role]
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _evaluated(registration: Registration, annotation: Any) -> Any:
    # One at a time, since those of other parameters may name what only a type checker imports.
    if not isinstance(annotation, str):
        return annotation
    return eval(annotation, getattr(function_of(registration.definition), "__globals__", {}))


def _annotation(registration: Registration, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return _evaluated(registration, parameter.annotation)
    default = parameter.default
    if isinstance(default, list | tuple) and default:
        item: Any = type(default[0])
        return list[item] if isinstance(default, list) else tuple[item, ...]
    return Any if default is None or default is parameter.empty else type(default)


def _schema(registration: Registration, parameter: inspect.Parameter) -> dict[str, Any] | None:
    """None for one that a spec cannot set and need not, such as ``activation=nn.ReLU``."""
    name = parameter.name
    if name == "noise" and registration.role == "task":
        raise registration.fault("cannot take noise: it returns clean targets, and nstar adds it")
    if name in ("kind", "plugin") or name.startswith(("_", "model_")) or hasattr(Section, name):
        raise registration.fault(f"cannot have a parameter called {name!r}; rename it")
    try:
        schema = TypeAdapter(_annotation(registration, parameter)).json_schema()
        schema = _inlined(schema, schema.pop("$defs", {}))
        if parameter.default is not parameter.empty:
            schema["default"] = to_jsonable_python(parameter.default)
        field_type(schema)
    except (PydanticUserError, PydanticSerializationError, NameError, TypeError, RecursionError):
        if parameter.default is not parameter.empty:
            return None
        raise registration.fault(
            f"has a parameter {name!r} that a spec cannot set. Give it a default, or annotate it "
            "as int, float, bool, str, a Literal or an Enum, or as a list, tuple or union of those"
        ) from None
    return schema


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "title"}


def _builds(registration: Registration) -> Literal["module", "estimator"]:
    """Told from the class, from the return annotation, or else from one that is built."""
    definition = registration.definition
    built: Any = definition
    # What goes wrong here is reported by a worker, which has the spec's own d and fields.
    with suppress(Exception):
        if not isinstance(definition, type):
            built = _evaluated(registration, inspect.signature(definition).return_annotation)
    with suppress(Exception):
        if not isinstance(built, type) or built in (inspect.Signature.empty, object, Any):
            built = type(definition(**supplied(registration, d=PROBE_DIMENSION, outputs=1)))
    fits = hasattr(built, "fit") or hasattr(built, "get_params")
    return "estimator" if fits and not hasattr(built, "forward") else "module"
