"""cloudpickle, made to send all of the user's own code by value, and to leave the sender alone."""

import io
import marshal
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dis import Instruction, get_instructions
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from nstar.plugins.annotations import readable_annotations
from nstar.plugins.bundles import NEVER_SENT

STAND_INS: dict[str, ModuleType] = {}
"""In a worker, the user's modules. An arm's task, model and loss so share their globals."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CACHED_FUNCTION = type(lru_cache(len))


def is_users(name: str, path: str | None) -> bool:
    """Whether the module of that name and file is not installed, so that a worker may lack it."""
    if name == "__main__" or path is None:
        return name == "__main__"
    installed = "/site-packages/" in path or "/dist-packages/" in path
    library = name.partition(".")[0] in NEVER_SENT or path.startswith(_STANDARD_LIBRARY)
    return not (installed or library) and (path.endswith(".py") or Path(path).is_dir())


def is_users_module(module: Any) -> bool:
    found = getattr(module, "__dict__", {})
    path = found.get("__file__") or next(iter(found.get("__path__", ())), None)
    return is_users(found.get("__name__", ""), path)


def instructions(code: CodeType) -> Iterator[Instruction]:
    """Those of its inner functions and classes too."""
    yield from get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """``omitted`` holds the (module, attribute) pairs to leave out."""

    def __init__(
        self, file: io.BytesIO, *, for_worker: bool, omitted: Collection[tuple[str, str]] = ()
    ) -> None:
        super().__init__(file)
        self._for_worker, self._omitted = for_worker, omitted
        self._cells: dict[int, CellType] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            return self._module(obj)
        if isinstance(obj, CodeType):  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, cached_property):  # it holds a lock
            return cached_property, (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, _CACHED_FUNCTION) and self.by_value(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, BuiltinMethodType | MethodType):
            # `from random import gauss` must draw from the worker's generator, which is seeded.
            name = getattr(obj, "__name__", "")
            for module in ("random", "numpy.random"):
                if getattr(sys.modules.get(module), name, None) is obj:
                    return resolve_name, (f"{module}:{name}",)
        if not isinstance(obj, type | FunctionType):
            return NotImplemented
        reduced = self._by_value_if_users(obj)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make, (*args,), state, *rest = reduced
        if isinstance(obj, FunctionType):
            self._complete(obj, args, state[1]["__globals__"])
        elif not self._for_worker:
            # With its tracking id, loading a class where it came from would overwrite the original.
            args[-2] = None
        return make, tuple(args), state, *rest

    def by_value(self, obj: Any) -> bool:
        """Whether a class or a cached function is sent whole, and not by its name."""
        if not isinstance(obj, type):
            module = sys.modules.get(obj.__module__)
            return is_users_module(module) or getattr(module, obj.__name__, None) is not obj
        reduced = self._by_value_if_users(obj)
        return reduced is not NotImplemented and len(reduced) > 2

    def _by_value_if_users(self, obj: type | FunctionType) -> Any:
        module = sys.modules.get(obj.__module__)
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as meanwhile:
            meanwhile.enter_context(readable_annotations(obj))
            if obj.__module__ not in registered and is_users_module(module):
                cloudpickle.register_pickle_by_value(module)
                meanwhile.callback(cloudpickle.unregister_pickle_by_value, module)
            return super().reducer_override(obj)

    def _complete(self, function: FunctionType, args: list[Any], used: dict[str, Any]) -> None:
        scope = function.__globals__
        # cloudpickle misses the globals that the body of an inner class reads.
        names = {i.argval for i in instructions(function.__code__) if i.opname == "LOAD_NAME"}
        used |= {name: scope[name] for name in names & scope.keys() if not name.startswith("__")}
        if cells := function.__closure__:  # it would also part functions that share a variable
            args[-1] = tuple(self._cells.setdefault(id(cell), CellType()) for cell in cells)
        module = sys.modules.get(scope.get("__name__", ""))
        if self._for_worker and is_users_module(module) and vars(module) is scope:
            args[1] = Call(_globals_of, args[1])

    def _module(self, module: ModuleType) -> tuple[Any, ...]:
        name = module.__name__
        if not is_users_module(module):
            return import_module, (name,)
        state = {
            key: list(value) if key == "__path__" else value
            for key, value in vars(module).items()
            if key not in ("__builtins__", "__loader__", "__spec__", "__warningregistry__")
            and (name, key) not in self._omitted
        }
        return _stand_in if self._for_worker else ModuleType, (name,), state


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _stand_in(name: str) -> ModuleType:
    return STAND_INS.setdefault(name, ModuleType(name))


def _globals_of(known: dict[str, Any]) -> dict[str, Any]:
    scope = vars(_stand_in(known["__name__"]))
    scope.update(known)
    return scope


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**options)(function)
