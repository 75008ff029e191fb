"""Writes LLVM IR from Python expressions on vectors, indices and pointers.

The text is already in its final form, with loop-carried values as phi nodes, so no optimisation
pass has to run: none can reorder a sum, and compiling takes only as long as LLVM's back end.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from nstar_workers.engines.fused.cpu import Cpu

Sums = dict[Any, "Vector"]
"""Vectors that a loop carries from one turn to the next, and so keeps in registers."""


@dataclass(frozen=True)
class Vector:
    """One float for each lane."""

    code: Code
    name: str

    def _apply(self, operation: str, other: Vector | float) -> Vector:
        operands = f"{self.code.vector} {self.name}, {self.code.constant(other).name}"
        return Vector(self.code, self.code.value(f"{operation} {operands}"))

    def __add__(self, other: Vector | float) -> Vector:
        return self._apply("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._apply("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._apply("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._apply("fdiv", other)

    def __neg__(self) -> Vector:
        return Vector(self.code, self.code.value(f"fneg {self.code.vector} {self.name}"))

    def __lt__(self, other: Vector | float) -> Mask:
        return Mask(self.code, self._apply("fcmp olt", other).name)

    def __gt__(self, other: Vector | float) -> Mask:
        return Mask(self.code, self._apply("fcmp ogt", other).name)

    def plus(self, a: Vector, b: Vector | float) -> Vector:
        """``self + a * b``, rounded once where the processor can."""
        return self.code.intrinsic("fmuladd", a, self.code.constant(b), self)

    def sqrt(self) -> Vector:
        return self.code.intrinsic("sqrt", self)

    def at_least(self, bound: Vector | float) -> Vector:
        """A NaN stays a NaN, so that a net that diverged cannot look healthy again."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Vector | float) -> Vector:
        return (self > bound).choose(bound, self)


@dataclass(frozen=True)
class Mask:
    code: Code
    name: str

    def choose(self, yes: Vector | float, no: Vector | float) -> Vector:
        code = self.code
        options = ", ".join(f"{code.vector} {code.constant(x).name}" for x in (yes, no))
        return Vector(code, code.value(f"select <{code.lanes} x i1> {self.name}, {options}"))


@dataclass(frozen=True)
class Index:
    """An integer known at run time, plus a constant that is kept apart to fold into addresses."""

    code: Code
    name: str
    offset: int = 0

    def __add__(self, other: Int) -> Index:
        if isinstance(other, int):
            return replace(self, offset=self.offset + other)
        name = self.code.value(f"add nsw i64 {self.name}, {other.name}")
        return Index(self.code, name, self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: Int) -> Index:
        return self + other * -1

    def __mul__(self, factor: Int) -> Index:
        if isinstance(factor, Index):
            operands = f"{self.code.integer(self)}, {self.code.integer(factor)}"
            return Index(self.code, self.code.value(f"mul nsw i64 {operands}"))
        name = self.code.value(f"mul nsw i64 {self.name}, {factor}")
        return Index(self.code, name, self.offset * factor)

    def at_most(self, bound: Int) -> Index:
        operands = f"i64 {self.code.integer(self)}, i64 {self.code.integer(bound)}"
        return Index(self.code, self.code.call("i64", "llvm.smin.i64", operands))


Int = Index | int


@dataclass(frozen=True)
class Pointer:
    """An array whose elements are ``width`` floats. Loading repeats them to fill the lanes."""

    code: Code
    name: str
    width: int
    offset: int = 0

    def __add__(self, index: Int) -> Pointer:
        if isinstance(index, int):
            return replace(self, offset=self.offset + index)
        name = self.code.element(f"[{self.width} x float]", self.name, index.name)
        return Pointer(self.code, name, self.width, self.offset + index.offset)

    @property
    def address(self) -> str:
        return self.code.element("float", self.name, self.offset * self.width)

    def __getitem__(self, index: Int) -> Vector:
        code, kind = self.code, f"<{self.width} x float>"
        name = code.value(f"load {kind}, ptr {(self + index).address}, align {4 * self.width}")
        if self.width < code.lanes:
            picks = ", ".join(f"i32 {lane % self.width}" for lane in range(code.lanes))
            order = f"<{code.lanes} x i32> <{picks}>"
            name = code.value(f"shufflevector {kind} {name}, {kind} poison, {order}")
        return Vector(code, name)

    def __setitem__(self, index: Int, value: Vector | float) -> None:
        code = self.code
        stored = f"{code.vector} {code.constant(value).name}"
        code.emit(f"store {stored}, ptr {(self + index).address}, align {4 * self.width}")

    def prefetch(self) -> None:
        self.code.call("void", "llvm.prefetch.p0", f"ptr {self.address}, i32 0, i32 3, i32 1")


class Code:
    """A module under construction."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.lanes = cpu, cpu.lanes
        self.vector = f"<{cpu.lanes} x float>"
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._count = 0
        self._block = ""

    def __str__(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on Intel's processors.
        bits = 32 * self.lanes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f"attributes #0 = {{ nounwind noinline {widths} }}"
        return "\n".join([*self._lines, *self._declarations.values(), attributes])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def value(self, expression: str) -> str:
        name = self._fresh()
        self.emit(f"{name} = {expression}")
        return name

    def constant(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        (rounded,) = struct.unpack("f", struct.pack("f", value))
        return Vector(self, f"splat (float 0x{struct.pack('>d', rounded).hex()})")

    def integer(self, index: Int) -> str:
        if isinstance(index, int):
            return str(index)
        if not index.offset:
            return index.name
        return self.value(f"add nsw i64 {index.name}, {index.offset}")

    def element(self, kind: str, array: str, index: int | str) -> str:
        if index == 0:
            return array
        return self.value(f"getelementptr inbounds {kind}, ptr {array}, i64 {index}")

    def read(self, kind: str, array: str, index: Int) -> str:
        return self.value(f"load {kind}, ptr {self.element(kind, array, self.integer(index))}")

    def read_index(self, array: str, index: Int) -> Index:
        """An element of an int32 array."""
        return Index(self, self.value(f"sext i32 {self.read('i32', array, index)} to i64"))

    def call(self, result: str, function: str, arguments: str = "") -> str:
        """Call one of LLVM's own functions."""
        kinds = ", ".join(re.findall(r"(?:^|, )(<.*?>|\w+)", arguments))
        self._declarations[function] = f"declare {result} @{function}({kinds})"
        if result != "void":
            return self.value(f"call {result} @{function}({arguments})")
        self.emit(f"call void @{function}({arguments})")
        return ""

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        arguments = ", ".join(f"{self.vector} {operand.name}" for operand in operands)
        return Vector(self, self.call(self.vector, f"llvm.{name}.v{self.lanes}f32", arguments))

    @contextmanager
    def function(self, name: str, parameters: str, *, private: bool = False) -> Iterator[None]:
        self.emit(f"define {'internal ' * private}void @{name}({parameters}) #0 {{")
        self._enter(self._fresh())
        yield
        self.emit("ret void\n}")

    @contextmanager
    def loop(self, count: Int, sums: Sums | None = None, *, step: int = 1) -> Iterator[Int]:
        """Run the body for ``range(0, count, step)``, which must not be empty."""
        if isinstance(count, int) and count <= step:
            yield 0
            return
        sums = {} if sums is None else sums
        stop, before, head, counter = self.integer(count), self._block, self._fresh(), self._fresh()
        self.emit(f"br label {head}")
        self._enter(head)
        place, first = len(self._lines), dict(sums)
        carried = {key: Vector(self, self._fresh()) for key in sums}
        sums.update(carried)
        yield Index(self, counter)
        following = self.value(f"add nuw nsw i64 {counter}, {step}")
        more, after = self.value(f"icmp slt i64 {following}, {stop}"), self._fresh()
        self.emit(f"br i1 {more}, label {head}, label {after}")
        phis = [(counter, "i64", "0", following)]
        phis += [(v.name, self.vector, first[k].name, sums[k].name) for k, v in carried.items()]
        self._lines[place:place] = [
            f"{name} = phi {kind} [{start}, {before}], [{again}, {self._block}]"
            for name, kind, start, again in phis
        ]
        self._enter(after)

    def tiles(self, total: int, size: int, sums: Sums | None = None) -> Iterator[tuple[Int, int]]:
        """Cover ``range(total)`` by (start, size): a loop of whole tiles, then what is left."""
        whole = total - total % size
        if whole:
            with self.loop(whole, sums, step=size) as start:
                yield start, size
        if whole < total:
            yield whole, total - whole

    @contextmanager
    def when(self, left: Int, relation: Literal["eq", "ne"], right: Int) -> Iterator[None]:
        holds = self.value(f"icmp {relation} i64 {self.integer(left)}, {self.integer(right)}")
        body, after = self._fresh(), self._fresh()
        self.emit(f"br i1 {holds}, label {body}, label {after}")
        self._enter(body)
        yield
        self.emit(f"br label {after}")
        self._enter(after)

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Adam's moments for dead units decay into denormals, which are slow on many processors."""
        if self.cpu.x86:
            saved, changed = self.value("alloca i32"), self.value("alloca i32")
            self.call("void", "llvm.x86.sse.stmxcsr", f"ptr {saved}")
            mode = self.value(f"or i32 {self.read('i32', saved, 0)}, {1 << 15 | 1 << 6}")
            self.emit(f"store i32 {mode}, ptr {changed}")
            self.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {changed}")
            yield
            self.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {saved}")
        elif self.cpu.arm:
            saved = self.call("i64", "llvm.aarch64.get.fpcr")
            mode = self.value(f"or i64 {saved}, {1 << 24}")
            self.call("void", "llvm.aarch64.set.fpcr", f"i64 {mode}")
            yield
            self.call("void", "llvm.aarch64.set.fpcr", f"i64 {saved}")
        else:
            yield

    def _fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def _enter(self, block: str) -> None:
        self._block = block
        self.emit(f"{block[1:]}:")


def dot(start: Vector | None, left: Sequence[Vector], right: Sequence[Vector]) -> Vector:
    """``start`` plus the products, added in order."""
    for a, b in zip(left, right, strict=True):
        start = a * b if start is None else start.plus(a, b)
    assert start is not None
    return start
