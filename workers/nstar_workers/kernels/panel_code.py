"""Generates the Cholesky factor L, and the running sums over the rows of W = L^-1, as machine code.

A panel is ``width`` consecutive rows of a triangle, stored transposed as far as the diagonal, so
that each point has a lane to itself and none depends on a later one. A tile is ``height`` columns
of a panel, which stay in registers. With t = i // height and r = i % height, entry [i, k] of a
triangle is at ``places[t] + k * width + r``.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import product

from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.ir import Index, Sums, Vector, dot
from nstar_workers.kernels.doubles import DoubleCode, Doubles

VECTORS = 3
"""Across a panel. A tile then takes three quarters of the registers, and operands the rest."""


def tile_shape(cpu: Cpu) -> tuple[int, int]:
    """The height, and the width, which is a multiple of it."""
    width = VECTORS * cpu.lanes // 2
    return max(h for h in range(1, cpu.registers // 4 + 1) if width % h == 0), width


class _Writer:
    def __init__(self, cpu: Cpu) -> None:
        self.code = DoubleCode(cpu)
        self.height, self.width = tile_shape(cpu)
        self.tiles = self.width // self.height
        self.starts = range(0, self.width, self.code.lanes)

    def main(self, arrays: str, integers: str) -> AbstractContextManager[None]:
        parameters = [f"ptr %{name}" for name in arrays.split()]
        parameters += [f"i64 %{name}" for name in integers.split()]
        return self.code.function("main", ", ".join(parameters))

    def array(self, name: str) -> Doubles:
        return Doubles(self.code, f"%{name}")

    def place(self, tile: Index) -> Index:
        return self.code.read_index("%places", tile)

    def read(self, column: Doubles) -> list[Vector]:
        return [column[start] for start in self.starts]

    def write(self, column: Doubles, values: Sequence[Vector]) -> None:
        for start, value in zip(self.starts, values, strict=True):
            column[start] = value

    def subtract(self, sums: Sums, r: int, weight: Vector, column: Sequence[Vector]) -> None:
        for start, value in zip(self.starts, column, strict=True):
            sums[r, start] = sums[r, start].plus(-weight, value)


def factor_module(cpu: Cpu, _version: str) -> DoubleCode:
    """Fills ``factor`` below the diagonal, and ``scales`` with 1 / pivot, sound or not."""
    w = _Writer(cpu)
    code, height, width = w.code, w.height, w.width
    gram, factor, scales, ridge = map(w.array, ("gram", "factor", "scales", "ridge"))
    with (
        w.main("places gram factor scales ridge", "panels"),
        code.span(0, Index(code, "%panels")) as p,
    ):
        own = p * w.tiles
        given, panel = gram + w.place(own), factor + w.place(own)
        with code.span(0, own + w.tiles) as t:
            i, rows = t * height, factor + w.place(t)
            source, tile, corner = (each + i * width for each in (given, panel, rows))
            sums = {(r, s): source[r * width + s] for r, s in product(range(height), w.starts)}
            with code.span(0, i, sums) as k:
                column, weights = w.read(panel + k * width), rows + k * width
                weights.prefetch(32 * width)
                for r in range(height):
                    w.subtract(sums, r, weights.one(r), column)
            for r in range(height):
                with code.when(t.at_most(own), "eq", own):
                    # The rows are the panel's own, so the pivot is one of these lanes.
                    w.write(tile + r * width, [sums[r, s] for s in w.starts])
                    pivot = (corner.one(r * width + r) + ridge.one(0)).sqrt()
                    scales.set_one(i + r, code.constant(1.0) / pivot)
                scale = scales.one(i + r)
                column = [sums[r, s] * scale for s in w.starts]
                w.write(tile + r * width, column)
                for later in range(r + 1, height):
                    w.subtract(sums, later, corner.one(r * width + later), column)
    return code


def sums_module(cpu: Cpu, _version: str) -> DoubleCode:
    """Takes each panel of W in turn into ``inverse``, and adds it to the running sums.

    These are at the start of ``sums``: for each point, its coefficients and then its entry of the
    inverse's diagonal. Panel p's cuts are ``firsts[p]`` up to ``firsts[p + 1]``. A cut is how many
    of the panel's rows to add, and where in ``sums`` to put the result.
    """
    w = _Writer(cpu)
    code = w.code
    with (
        w.main("places factor scales identity inverse y firsts cuts sums", "outputs panels"),
        code.span(0, Index(code, "%panels")) as p,
    ):
        _invert(w, p)
        with code.span(code.read_index("%firsts", p), code.read_index("%firsts", p + 1)) as cut:
            rows, target = (code.read_index("%cuts", cut * 2 + i) for i in range(2))
            _add(w, (p + 1) * w.width, rows, target)
    return code


def _invert(w: _Writer, p: Index) -> None:
    """Solves W L = I from the right. ``identity`` is a column of zeros, and then the identity."""
    code, height, width = w.code, w.height, w.width
    factor, scales, identity, inverse = map(w.array, ("factor", "scales", "identity", "inverse"))
    end = (p + 1) * w.tiles
    with code.span(0, end) as back:
        t = end - back + -1
        i = t * height
        columns = factor + i * width
        sums: Sums = {}
        for r in range(height):
            zeros = (p * width + -1 - i + -r).at_most(0)
            unit = w.read(identity + zeros * -width)
            sums |= {(r, s): value for s, value in zip(w.starts, unit, strict=True)}
        with code.span(t + 1, end, sums) as u:
            weights, known = columns + w.place(u), inverse + u * (height * width)
            with code.loop(height, sums) as k:
                column, row = w.read(known + k * width), weights + k
                (weights + k * width).prefetch(-height * width)
                for r in range(height):
                    w.subtract(sums, r, row.one(r * width), column)
        corner, tile = columns + w.place(t), inverse + i * width
        for r in reversed(range(height)):
            scale = scales.one(i + r)
            column = [sums[r, s] * scale for s in w.starts]
            w.write(tile + r * width, column)
            for earlier in range(r):
                w.subtract(sums, earlier, corner.one(earlier * width + r), column)


def _add(w: _Writer, points: Index, rows: Index, target: Index) -> None:
    code, outputs = w.code, Index(w.code, "%outputs")
    inverse, y, running = map(w.array, ("inverse", "y", "sums"))
    limit = code.repeated(code.value(f"sitofp i64 {rows.name} to double"))
    lanes = (", ".join(f"double {s + lane}.0" for lane in range(code.lanes)) for s in w.starts)
    masks = [Vector(code, f"<{numbers}>") < limit for numbers in lanes]

    def column(k: Index) -> list[Vector]:
        values = w.read(inverse + k * w.width)
        return [mask.choose(value, 0.0) for mask, value in zip(masks, values, strict=True)]

    def add(k: Index, output: Index, left: list[Vector], right: list[Vector]) -> None:
        place = k * (outputs + 1) + output
        running.set_one(target + place, running.one(place) + code.total(dot(None, left, right)))

    with code.span(0, outputs) as output:
        whitened: Sums = dict.fromkeys(w.starts, code.constant(0.0))
        with code.span(0, points, whitened) as k:
            label = y.one(k * outputs + output)
            for s, value in zip(w.starts, column(k), strict=True):
                whitened[s] = whitened[s].plus(value, label)
        with code.span(0, points) as k:
            add(k, output, column(k), list(whitened.values()))
    with code.span(0, points) as k:
        values = column(k)
        add(k, outputs, values, values)
