"""The fused engine's writer of LLVM IR, on vectors of float64 and with loops that may be empty."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.ir import Code, Index, Int, Sums, Vector


class DoubleCode(Code):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu)
        self.lanes = cpu.lanes // 2
        self.vector = f"<{self.lanes} x double>"

    def __str__(self) -> str:
        return (
            super().__str__().replace(f'width"="{32 * self.lanes}"', f'width"="{64 * self.lanes}"')
        )

    def constant(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        return Vector(self, f"splat (double 0x{struct.pack('>d', value).hex()})")

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        arguments = ", ".join(f"{self.vector} {operand.name}" for operand in operands)
        return Vector(self, self.call(self.vector, f"llvm.{name}.v{self.lanes}f64", arguments))

    def read_index(self, array: str, index: Int) -> Index:
        """An element of an int64 array."""
        return Index(self, self.read("i64", array, index))

    def repeated(self, scalar: str) -> Vector:
        first = self.value(f"insertelement {self.vector} poison, double {scalar}, i32 0")
        operands = f"{self.vector} {first}, {self.vector} poison"
        order = f"<{self.lanes} x i32> zeroinitializer"
        return Vector(self, self.value(f"shufflevector {operands}, {order}"))

    def total(self, vector: Vector) -> Vector:
        """The sum of the lanes, added in order, in every lane."""
        function = f"llvm.vector.reduce.fadd.v{self.lanes}f64"
        arguments = f"double -0.0, {self.vector} {vector.name}"
        return self.repeated(self.call("double", function, arguments))

    @contextmanager
    def span(self, start: Int, stop: Int, sums: Sums | None = None) -> Iterator[Index]:
        """Run the body for ``range(start, stop)``, carrying ``sums`` as ``loop`` does."""
        sums = {} if sums is None else sums
        first, last, before = self.integer(start), self.integer(stop), self._block
        head, body, after, counter = (self._fresh() for _ in range(4))
        self.emit(f"br label {head}")
        self._enter(head)
        place, initial = len(self._lines), dict(sums)
        carried = {key: Vector(self, self._fresh()) for key in sums}
        sums.update(carried)
        more = self.value(f"icmp slt i64 {counter}, {last}")
        self.emit(f"br i1 {more}, label {body}, label {after}")
        self._enter(body)
        yield Index(self, counter)
        phis = [(counter, "i64", first, self.value(f"add nsw i64 {counter}, 1"))]
        phis += [(v.name, self.vector, initial[k].name, sums[k].name) for k, v in carried.items()]
        self.emit(f"br label {head}")
        self._lines[place:place] = [
            f"{name} = phi {kind} [{entering}, {before}], [{again}, {self._block}]"
            for name, kind, entering, again in phis
        ]
        sums.update(carried)
        self._enter(after)


@dataclass(frozen=True)
class Doubles:
    """An array of float64. Indexing reads or writes a vector that starts at that element."""

    code: DoubleCode
    name: str
    offset: int = 0

    def __add__(self, index: Int) -> "Doubles":
        if isinstance(index, int):
            return Doubles(self.code, self.name, self.offset + index)
        name = self.code.value(f"getelementptr double, ptr {self.name}, i64 {index.name}")
        return Doubles(self.code, name, self.offset + index.offset)

    def __getitem__(self, index: Int) -> Vector:
        code = self.code
        return Vector(code, code.value(f"load {code.vector}, ptr {self._at(index)}, align 8"))

    def __setitem__(self, index: Int, value: Vector) -> None:
        self.code.emit(f"store {self.code.vector} {value.name}, ptr {self._at(index)}, align 8")

    def one(self, index: Int) -> Vector:
        """One element, in every lane."""
        return self.code.repeated(self.code.value(f"load double, ptr {self._at(index)}"))

    def set_one(self, index: Int, value: Vector) -> None:
        """Writes the first lane alone."""
        first = self.code.value(f"extractelement {self.code.vector} {value.name}, i32 0")
        self.code.emit(f"store double {first}, ptr {self._at(index)}")

    def prefetch(self, index: Int) -> None:
        """The element need not exist."""
        self.code.call("void", "llvm.prefetch.p0", f"ptr {self._at(index)}, i32 0, i32 2, i32 1")

    def _at(self, index: Int) -> str:
        moved = self + index
        return self.code.value(f"getelementptr double, ptr {moved.name}, i64 {moved.offset}")
