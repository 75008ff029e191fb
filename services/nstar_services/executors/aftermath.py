"""What a worker's process finds in itself after a job of a user's code."""

import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import psutil

from nstar.plugins import traces
from nstar.plugins.faults import SOURCE_FILES
from nstar.plugins.traces import Trace
from nstar_services.executors.family import has_children
from nstar_services.executors.messages import Aftermath
from nstar_workers import datasets

LEAK_BYTES = 384 * 2**20
"""A process that has grown by more is replaced. Its largest step, as for a data set, is free."""
_MOST_OBJECTS = 200_000
_CHILD = Trace("leaves a process running", (r"\b(Popen|Process|Pool|fork)\(", r"\bsystem\(.*&"))


class Audit:
    """To be made before any of that code has run."""

    def __init__(self) -> None:
        traces.take_stock()
        self._process = psutil.Process()
        self._first = self._peak = self._memory()
        self._largest_step = 0
        self._told: set[Trace] = set()

    def after_job(self) -> Aftermath:
        found, worn, children = [], False, has_children()
        with suppress(Exception):  # the code may have broken anything
            found = [*traces.traces(), *[_CHILD] * children]
        with suppress(Exception):
            if worn := self._growth() > LEAK_BYTES and self._growth(tidy=True) > LEAK_BYTES:
                _empty_own_caches()
                if self._growth(tidy=True) > LEAK_BYTES / 2:
                    found.append(_leak())
        news = tuple(trace for trace in found if trace not in self._told)
        self._told.update(news)
        return Aftermath(news, worn=worn, children=children)

    def _memory(self) -> int:
        info = self._process.memory_info()
        return info.rss - getattr(info, "shared", 0)

    def _growth(self, *, tidy: bool = False) -> int:
        if tidy:
            gc.collect()
            with suppress(AttributeError):  # only glibc has it
                ctypes.CDLL(None).malloc_trim(0)
        now = self._memory()
        self._largest_step = max(self._largest_step, now - self._peak)
        self._peak = max(self._peak, now)
        return now - self._first - self._largest_step


def _empty_own_caches() -> None:
    """So that what is left is the user's."""
    datasets.forget()
    for name, module in list(sys.modules.items()):
        if name.startswith("nstar_workers."):
            for value in list(vars(module).values()):
                if callable(value) and hasattr(value, "cache_clear"):
                    value.cache_clear()


def _leak() -> Trace:
    deed = "keeps ever more memory from job to job"
    sizes = {name: _size(value) for name, value in _users_variables()}
    name = max(sizes, key=sizes.__getitem__, default="")
    if sizes.get(name, 0) < LEAK_BYTES / 4:
        return Trace(deed, (), certain=True)
    word = rf"\b{re.escape(name.rpartition('.')[2])}\b"
    grows = rf"{word}(\.(append|extend|add|update|insert|setdefault|put)|\[.*\]\s*=(?!=)|\s*[+|]=)"
    return Trace(f"{deed}, in `{name}`", (grows, rf"def {word}", word), certain=True)


def _users_variables() -> Iterator[tuple[str, object]]:
    """Globals, classes' attributes, closures and default arguments."""
    objects = gc.get_objects()
    own = [f for f in objects if type(f) is FunctionType and f.__code__.co_filename in SOURCE_FILES]
    for function in own:
        code, defaults = function.__code__, function.__defaults__ or ()
        yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    for scope in {id(f.__globals__): f.__globals__ for f in own}.values():
        for name, value in list(scope.items()):
            if isinstance(value, type) and value.__module__ == scope.get("__name__"):
                yield from ((f"{name}.{key}", each) for key, each in vars(value).items())
            elif not name.startswith("__"):
                yield name, value


def _size(root: object) -> int:
    """The bytes that it reaches, not by way of code. Very many objects count as a leak."""
    total, seen = 0, set[int]()
    left: list[Any] = [root]
    while left and len(seen) < _MOST_OBJECTS:
        each = left.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        with suppress(Exception):
            array = type(each).__module__ in ("numpy", "torch", "torch.nn.parameter")
            total += max(sys.getsizeof(each), getattr(each, "nbytes", 0) if array else 0)
        left += gc.get_referents(each)
    return max(total, LEAK_BYTES // 4 if left else 0)
