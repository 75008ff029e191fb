"""A live object with all the code and values that it reaches, and their hash.

A pickle's own bytes will not do for a hash: they hold file names, line numbers, addresses and the
order of sets. So the object is walked as pickle would walk it, and those are left out.
"""

import dis
import hashlib
import io
import linecache
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from importlib import import_module
from importlib.util import find_spec, resolve_name
from inspect import CO_NESTED
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from nstar.plugins.faults import PluginError
from nstar.plugins.pickling import Pickler, instructions, is_users, is_users_module

MOST_BYTES = 128 * 2**20
_LAYOUT = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
"""These, and LOAD_METHOD, depend on line breaks and on which cell holds an import."""
_NOTES = ("__doc__", "__firstlineno__")
INCIDENTAL = {
    *("__annotations__", "__cached__", "__doc__", "__file__", "__firstlineno__", "__module__"),
    *("__name__", "__package__", "__path__", "__slotnames__", "__pydantic_core_schema__"),
    *("__pydantic_parent_namespace__", "__pydantic_serializer__", "__pydantic_validator__"),
    *("__annotate__", "__annotate_func__", "__annotations_cache__", "__conditional_annotations__"),
}
"""Attributes of a class or module that say where it was written, or that fill in with use."""


class CodeSnapshot:
    """Raises :class:`PluginError`, naming the object, if something cannot be pickled."""

    def __init__(self, root: Any, *, most_bytes: float | None = None) -> None:
        self._most_bytes = most_bytes or MOST_BYTES
        self.lines: dict[str, dict[int, str]] = {}
        """The source of the user's functions, by file and line, for tracebacks."""
        self.imports: dict[str, ModuleType] = {}
        """The user's modules that those functions import when they are called."""
        self._omitted: dict[tuple[str, str], PluginError] = {}
        self._pickler = Pickler(io.BytesIO(), for_worker=False)
        self._hash, self._size = hashlib.sha256(sys.implementation.cache_tag.encode()), 0
        self._seen: dict[int, tuple[int, Any]] = {}
        self._add(root, ())
        codes = (obj.__code__ for _, obj in self._seen.values() if isinstance(obj, FunctionType))
        used = {i.argval for code in codes for i in instructions(code) if i.opcode in dis.hasname}
        for (_, name), error in self._omitted.items():
            if name in used:
                raise error
        self.sha256 = self._hash.hexdigest()

    def pickled(self, obj: Any, *, for_worker: bool) -> bytes:
        """``obj`` is the root, or something that holds it."""
        file = io.BytesIO()
        Pickler(file, for_worker=for_worker, omitted=self._omitted).dump(obj)
        return file.getvalue()

    def _add(self, obj: Any, way: tuple[str, ...]) -> None:
        """``way`` holds the names that lead to the object."""
        try:
            self._walk(obj, way)
        except PluginError:
            raise
        except Exception as error:
            name = " → ".join(way[:8]) or "it"
            raise PluginError(f"{name} is a {type(obj).__name__}: {error}") from None

    def _walk(self, obj: Any, way: tuple[str, ...]) -> None:
        kind = type(obj)
        if obj is None or kind in (bool, int, float, complex, str, bytes, bytearray):
            data = (
                obj if kind in (bytes, bytearray) else (hex if kind is int else repr)(obj).encode()
            )
            if (size := self._size + len(data)) > self._most_bytes:
                raise ValueError(f"what is captured comes to over {MOST_BYTES // 2**20} MiB")
            self._size = size
            self._hash.update(f"{kind.__name__} {len(data)} ".encode())
            self._hash.update(data)
            return
        if id(obj) in self._seen:
            self._hash.update(f"again {self._seen[id(obj)][0]} ".encode())
            return
        # Whether two equal constants are one object is the compiler's choice.
        if kind not in (tuple, frozenset, CodeType):
            self._seen[id(obj)] = len(self._seen), obj
        self._hash.update(f"({kind.__name__} ".encode())
        if kind is dict:
            for key, value in obj.items():
                self._add(key, way)
                self._add(value, (*way, key) if isinstance(key, str) else way)
        elif isinstance(obj, ModuleType) and is_users_module(obj):
            self._add_module(obj, way)
        else:
            for part in self._parts(obj, way):
                # The object takes the blame for the bytes that it is made of.
                (self._walk if type(part) in (bytes, tuple) else self._add)(part, way)
        self._hash.update(b")")

    def _parts(self, obj: Any, way: tuple[str, ...]) -> Any:
        if type(obj) in (tuple, list):
            return obj
        if type(obj) in (set, frozenset):
            return sorted(obj, key=lambda item: self._tried(item, way))
        if isinstance(obj, TypeVar):  # cloudpickle gives it a random id
            return (obj.__name__,)
        if type(obj) is CodeType:
            return _meaning(obj)
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
            flat = obj.detach().to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
            data = torch.empty_like(flat).copy_(flat).view(torch.uint8).numpy().tobytes()
            return type(obj), str(obj.dtype), tuple(obj.shape), obj.requires_grad, vars(obj), data
        reduced = self._pickler.reducer_override(obj)
        if reduced is NotImplemented and isinstance(obj, type | FunctionType):
            return obj.__module__, obj.__qualname__
        if isinstance(obj, FunctionType):
            return self._function(obj, *reduced[2])
        if isinstance(obj, type) and len(reduced) > 2:
            own = {k: v for k, v in sorted(reduced[2][0].items()) if k not in INCIDENTAL}
            members = {member.name: member.value for member in obj} if issubclass(obj, Enum) else {}
            return type(obj), obj.__name__, obj.__bases__, members, own
        if reduced is NotImplemented:
            reduce = self._pickler.dispatch_table.get(type(obj))
            reduced = reduce(obj) if reduce else obj.__reduce_ex__(4)
        if not isinstance(reduced, str):
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        if is_users_module(sys.modules.get(module := getattr(obj, "__module__", ""))):
            raise TypeError("it is pickled by its name, which a worker cannot import")
        return module, reduced

    def _function(
        self, function: FunctionType, attributes: dict[str, Any], slots: dict[str, Any]
    ) -> tuple[Any, ...]:
        code, scope = function.__code__, function.__globals__
        imported = {}
        if "__file__" not in scope or is_users(scope.get("__name__", ""), scope["__file__"]):
            last = max((i.positions and i.positions.end_lineno) or 0 for i in instructions(code))
            source = enumerate(linecache.getlines(code.co_filename, scope), 1)
            own = islice(source, code.co_firstlineno - 1, last)
            self.lines.setdefault(code.co_filename, {}).update(own)
            imported = dict(_users_imports(function))
            self.imports |= imported
        names = code.co_varnames[: code.co_argcount]
        return (
            code,
            dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)),
            function.__kwdefaults__,
            dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
            dict(sorted(slots["__globals__"].items())),
            attributes,
            imported,
        )

    def _add_module(self, module: ModuleType, way: tuple[str, ...]) -> None:
        """Any attribute may be looked up by name. One that cannot be pickled stays behind."""
        for name, value in sorted(self._pickler.reducer_override(module)[2].items()):
            before = self._mark()
            try:
                self._add({} if name in INCIDENTAL else {name: value}, way)
            except PluginError as error:
                self._rewind(*before)
                self._omitted[module.__name__, name] = error

    def _tried(self, obj: Any, way: tuple[str, ...]) -> bytes:
        """The hash that adding the object would give."""
        before = self._mark()
        self._add(obj, way)
        digest = self._hash.digest()
        self._rewind(*before)
        return digest

    def _mark(self) -> tuple[Any, int, int]:
        return self._hash.copy(), self._size, len(self._seen)

    def _rewind(self, hashed: Any, size: int, seen: int) -> None:
        self._hash, self._size = hashed, size
        while len(self._seen) > seen:
            self._seen.popitem()


def _meaning(code: CodeType) -> Iterator[Any]:
    """What the code does, apart from where it stands and how it is laid out."""
    bytecode: Any = dis.Bytecode(code)
    steps = [part for step in bytecode if step.opname not in _LAYOUT for part in _single(step)]
    # The body of an inner class assigns its docstring and its line.
    stored = {i for i, step in enumerate(steps) if step.opname == "STORE_NAME"}
    docs = {i - back for i in stored if steps[i].argval in _NOTES for back in (0, 1)}
    steps = [step for i, step in enumerate(steps) if i not in docs]
    offsets = [step.offset for step in steps]
    yield code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    yield code.co_varnames, code.co_flags & 0x3FF & ~CO_NESTED
    for step in steps:
        yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg]
            yield constant.__reduce__() if isinstance(constant, slice) else constant
        elif step.opcode in dis.hasjrel:
            yield bisect_left(offsets, step.argval)
        else:
            yield step.argval if isinstance(step.argval, str) else step.arg
    for entry in bytecode.exception_entries:
        yield tuple(bisect_left(offsets, offset) for offset in entry[:3])


def _single(step: Any) -> list[Any]:
    """From Python 3.13, two uses of local variables are one instruction if they share a line."""
    name = step.opname.replace("_BORROW", "")
    if len(both := re.findall("(?:LOAD|STORE)_FAST", name)) < 2:
        return [step._replace(opname=name)]
    return [step._replace(opname=n, argval=v) for n, v in zip(both, step.argval, strict=True)]


def _users_imports(function: FunctionType) -> Iterator[tuple[str, ModuleType]]:
    """The user's modules that the function's own import statements name, imported now."""
    steps = [step for step in instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        # An import that fails may be in a branch that never runs. If not, a worker reports it.
        with suppress(ImportError):
            package = function.__globals__.get("__package__")
            parts = resolve_name("." * level.argval + step.argval, package).split(".")
            if _is_users_name(parts[0]):
                __import__(".".join(parts), fromlist=members.argval)
                names = (".".join(parts[: end + 1]) for end in range(len(parts)))
                yield from ((name, import_module(name)) for name in names)


def _is_users_name(name: str) -> bool:
    if name in sys.modules:
        return is_users_module(sys.modules[name])
    if (spec := find_spec(name)) is None:
        return False
    return is_users(name, spec.origin or next(iter(spec.submodule_search_locations or ()), None))
