"""From the signature of a registered definition to its spec fields, and to its arguments."""

import inspect
import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from nstar.plugins.annotations import signature_of
from nstar.plugins.faults import function_of
from nstar.plugins.manifest import PluginEntry, PluginRef, Product
from nstar.plugins.registry import Registration

SUPPLIED = {
    "model": ("d", "outputs"),
    "task": ("n", "d", "rng", "target_rng"),
    "loss": ("d",),
    "metric": ("predicted", "x", "y", "model", "d", "target_rng"),
    "trial": ("n", "d", "seed"),
}
"""Parameters that nstar fills in, besides a model's ``shape`` and a loss's first two."""
PROBE_DIMENSION = 16


def describe(registration: Registration, sha256: str | None) -> PluginEntry:
    parameters = signature_of(registration.definition).parameters
    finite = registration.role == "task" and "n" not in parameters
    if registration.role == "task" and not finite and not {"d", "rng"} <= parameters.keys():
        raise registration.fault(
            "must have the parameters n, d and rng, or no n if it returns a whole population"
        )
    if registration.role == "trial" and "n" not in parameters:
        raise registration.fault("must have a parameter n, the number of training samples")
    if registration.role == "loss":
        try:
            signature_of(registration.definition).bind_partial("predicted", "y")
        except TypeError:
            raise registration.fault("must take two arguments, as in (predicted, y)") from None
    found = {name: _schema(registration, p) for name, p in _own(registration).items()}
    schemas = {name: schema for name, schema in found.items() if schema is not None}
    return PluginEntry(
        role=registration.role,
        kind=registration.kind,
        summary=inspect.cleandoc(registration.definition.__doc__ or ""),
        place=registration.place,
        ref=PluginRef(
            sha256=sha256,
            builds=_builds(registration) if registration.role == "model" else registration.role,
            parameters=json.dumps(schemas, separators=(",", ":")),
            classify=registration.classify,
            finite=finite,
        ),
    )


def arguments(registration: Registration, values: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's values as the types that the definition declares, such as lists and enums."""
    converted = {}
    for name, value in values.items():
        try:
            adapter = TypeAdapter(type_of(registration, name))
            converted[name] = None if value is None else adapter.validate_python(value)
        except ValidationError as error:
            raise registration.fault(
                f"refuses {name}={value!r}: {error.errors()[0]['msg']}"
            ) from None
    return converted


def type_of(registration: Registration, name: str) -> Any:
    """A parameter's annotation, or else the type of its default."""
    if name in registration.types:
        return registration.types[name]
    parameter = signature_of(registration.definition).parameters[name]
    if parameter.annotation is not parameter.empty:
        return _evaluated(registration, parameter.annotation)
    default = parameter.default
    if isinstance(default, list | tuple) and default:
        item: Any = type(default[0])
        return list[item] if isinstance(default, list) else tuple[item, ...]
    return Any if default is None or default is parameter.empty else type(default)


def _own(registration: Registration) -> dict[str, inspect.Parameter]:
    parameters = list(signature_of(registration.definition).parameters.values())
    return {
        parameter.name: parameter
        for parameter in parameters[2 if registration.role == "loss" else 0 :]
        if parameter.name not in SUPPLIED[registration.role]
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _evaluated(registration: Registration, annotation: Any) -> Any:
    # One at a time, since those of other parameters may name what only a type checker imports.
    if not isinstance(annotation, str):
        return annotation
    return eval(annotation, getattr(function_of(registration.definition), "__globals__", {}))


def _schema(registration: Registration, parameter: inspect.Parameter) -> dict[str, Any] | None:
    """None for one that a spec cannot set and need not, such as ``activation=nn.ReLU``."""
    name, required = parameter.name, parameter.default is parameter.empty
    if name == "noise" and registration.role == "task":
        raise registration.fault("cannot take noise: it returns clean targets, and nstar adds it")
    reserved = name in ("kind", "plugin", "at") or hasattr(BaseModel, name)
    if reserved or name.startswith(("_", "model_")):
        raise registration.fault(f"cannot have a parameter called {name!r}; rename it")
    try:
        schema = TypeAdapter(type_of(registration, name)).json_schema()
        schema = _inlined(schema, schema.pop("$defs", {}))
        if not required:
            default = parameter.default
            unordered = isinstance(default, set | frozenset) and str in map(type, default)
            schema["default"] = to_jsonable_python(sorted(default) if unordered else default)
    except (PydanticUserError, PydanticSerializationError, NameError, TypeError, RecursionError):
        schema = None
    # With a default, or with a type that no shape has, it is a setting of the model's own.
    asks_for_shape = (registration.role, name) == ("model", "shape") and required
    if asks_for_shape and (not schema or schema.get("type") == "array"):
        return None
    bare = schema is None or parameter.annotation is parameter.empty
    if required and bare and registration.role == "metric":
        raise registration.fault(
            f"takes {name!r}, but nstar supplies only {', '.join(SUPPLIED['metric'])}. For a field "
            "of the spec, give it a default or a type such as float"
        )
    if required and schema is None:
        raise registration.fault(
            f"has a parameter {name!r} that a spec cannot set. Give it a default, or annotate it "
            "as int, float, bool, str, a Literal or an Enum, or as a list, tuple or union of those"
        )
    return schema


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """Raises ``TypeError`` for a mapping, which no field can be."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if schema.get("type") == "object":
        raise TypeError(schema)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "title"}


@lru_cache(maxsize=256)
def _builds(registration: Registration) -> Product:
    """Told from the class, from the return annotation, or else from one that is built."""
    definition = registration.definition
    signature = signature_of(definition)
    built: Any = definition
    # What goes wrong here is reported by a worker, which has the spec's own d and fields.
    with suppress(Exception):
        if not isinstance(definition, type):
            built = signature.return_annotation
            built = _evaluated(registration, built)
    if isinstance(built, str) and built.endswith(("nn.Module", "BaseEstimator")):
        return "module" if built.endswith("Module") else "estimator"
    if not isinstance(built, type) or built in (inspect.Signature.empty, object, Any):
        given: dict[str, Any] = {"d": PROBE_DIMENSION, "outputs": 1}
        if "shape" in signature.parameters and not _schema(
            registration, _own(registration)["shape"]
        ):
            given["shape"] = (PROBE_DIMENSION,)
        with suppress(Exception), global_generators_kept():
            built = type(
                definition(**{k: v for k, v in given.items() if k in signature.parameters})
            )
    fits = hasattr(built, "fit") or hasattr(built, "get_params")
    return "estimator" if fits and not hasattr(built, "forward") else "module"


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Afterwards, the global generators of Python, NumPy and torch are as they were."""
    with ExitStack() as after:
        after.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            after.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            after.callback(torch.set_rng_state, torch.get_rng_state())
        yield
