"""All the Python state that some objects can reach, flattened so that two moments can be compared.

The user's own functions and classes are followed into their globals, closures and attributes.
Installed libraries are not, so their caches do not count.
"""

import copyreg
import dis
import gc
import random
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

import nstar
import nstar_workers
from nstar.plugins.faults import SOURCE_FILES

MOST_OBJECTS = 200_000
_ATOMS = (type(None), bool, int, str, bytes, type(...))
_LIBRARIES = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    *(f"{Path(package.__path__[0])}/" for package in (nstar, nstar_workers)),
    "<frozen",
)
_GLOBAL_GENERATORS = {id(draw.__self__) for draw in (random.random, np.random.rand)}  # type: ignore[attr-defined]
"""Each net has its own state of these, so building another one is no change."""

Parts = Iterable[tuple[object, object]]


def snapshot(**roots: object) -> dict[str, object]:
    """A value for each path, such as ``module.layer.calls``.

    Parameters and buffers give their shapes and not their values, except where something else
    refers to them too. Raises for state that cannot be read, such as a running generator's.
    """
    found: dict[str, object] = {}
    seen: dict[int, tuple[str, object]] = {}  # holds each object, so that its id stays its own
    waiting = list(roots.items())
    while waiting:
        path, value = waiting.pop()
        if len(found) > MOST_OBJECTS:
            raise OverflowError(f"it refers to over {MOST_OBJECTS:,} objects")
        if type(value) in _ATOMS or isinstance(value, float | complex):
            found[path] = value if type(value) in (str, bytes) else repr(value)
        elif id(value) in seen and type(value) is not tuple:
            found[path] = seen[id(value)][0]
        else:
            seen[id(value)] = path, value
            found[path], parts = _opened(value)
            waiting += ((f"{path}.{name}", part) for name, part in parts)
    return found


def difference(before: dict[str, object], after: dict[str, object]) -> str | None:
    """The shortest path whose value differs."""
    changed = (path for path in before | after if before.get(path, ...) != after.get(path, ...))
    return min(changed, key=len, default=None)


def _is_users(file: str | None) -> bool:
    return file is None or file in SOURCE_FILES or not file.startswith(_LIBRARIES)


def _opened(value: Any) -> tuple[object, Parts]:
    """What the object is, and what it holds."""
    if isinstance(value, Tensor):
        content = value.detach().cpu().to_dense().numpy(force=True).tobytes()
        return (value.dtype, value.shape, hash(content)), _attributes(value)
    if isinstance(value, nn.Module):
        return "module", _module_parts(value)
    if isinstance(value, type):
        return value.__qualname__, _class_parts(value) if _defined_by_user(value) else ()
    if isinstance(value, FunctionType):
        return value.__code__, _function_parts(value)
    if isinstance(value, ModuleType) or id(value) in _GLOBAL_GENERATORS:
        return id(value), ()
    if isinstance(value, dict):
        names = (key if type(key) in _ATOMS else place for place, key in enumerate(value))
        return "dict", [("keys()", tuple(value)), *zip(names, value.values(), strict=True)]
    if type(value) in (list, tuple):
        return "list", enumerate(value)
    if isinstance(value, property | staticmethod | classmethod):
        return "descriptor", enumerate(gc.get_referents(value))
    if hasattr(type(value), "cache_info"):
        return value.cache_info().currsize, [("function", value.__wrapped__)]
    # What pickle would store: this reads the state of arrays, generators, counters and iterators.
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    parts = [reduced] if isinstance(reduced, str) else [*reduced[:3], *map(_listed, reduced[3:5])]
    own = _attributes(value) if _defined_by_user(type(value)) else ()
    return "object", [*enumerate(parts), *own]


def _listed(items: Iterator[object] | None) -> list[object]:
    return list(items or ())


def _attributes(value: object) -> Parts:
    return getattr(value, "__dict__", {}).items()


def _module_parts(module: nn.Module) -> Parts:
    yield "class", type(module)
    for name, value in vars(module).items():
        if name in ("_parameters", "_buffers"):
            for own, t in value.items():
                yield own, t is not None and (t.shape, t.dtype, t.requires_grad, vars(t))
        elif name == "_modules":
            yield from value.items()
        elif not (isinstance(value, dict | set) and not value):  # a dozen empty tables of hooks
            yield name, value


def _defined_by_user(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    library = kind.__module__.partition(".")[0] in sys.stdlib_module_names | {"torch", "numpy"}
    return not library and _is_users(getattr(home, "__file__", None))


def _class_parts(kind: type) -> Parts:
    yield "bases", kind.__bases__
    for name, value in vars(kind).items():
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, value


def _function_parts(function: FunctionType) -> Parts:
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    yield from ((name, gc.get_referents(cell)) for name, cell in cells)
    yield "defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
    if not _is_users(code.co_filename):
        return
    names, imported = _names(code)
    scopes = [("globals", function.__globals__)]
    scopes += [(name, vars(sys.modules[name])) for name in imported if name in sys.modules]
    followed = set()
    for scope, variables in scopes:  # it grows, as `helper.COUNT` leads into `helper`
        for name in filter(variables.__contains__, names):
            if isinstance(value := variables[name], ModuleType) and value not in followed:
                followed.add(value)
                scopes.append((name, vars(value)))
            elif not isinstance(value, ModuleType):
                yield f"{scope}.{name}", value


@cache
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals and attributes that the code names, and the modules that it imports."""
    names = set(code.co_names)
    imported = {i.argval for i in dis.get_instructions(code) if i.opname == "IMPORT_NAME"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names.update(_names(inner)[0])
            imported.update(_names(inner)[1])
    return sorted(names), sorted(imported)
