"""What every pass over a block of samples has to hand: its arrays, and loops over its rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nstar_workers.engines.fused.ir import Code, Index, Int, Pointer, Sums, Vector, dot
from nstar_workers.engines.fused.layout import LINE, Layout, Stage

PASS_PARAMETERS = "ptr %params, ptr %grads, ptr %records, ptr %inputs, i64 %count, i64 %part"
Place = tuple[Pointer, int]
"""A parameter or its gradient, as the start of a filter and an offset in it."""


@dataclass(frozen=True)
class Row:
    """One window of one sample."""

    sample: Int
    position: Int
    record: Pointer
    x: Pointer

    def kept(self, stage: Stage) -> Pointer:
        return self.record + self.position * stage.layer.channels + stage.kept


@dataclass(frozen=True)
class Filter:
    """The weights and biases of one position, or their gradients."""

    weights: Pointer
    biases: Pointer | None


class RegisterCache:
    """Parameters as a loop reads them: some from registers, and the others from memory."""

    def __init__(self, places: Iterable[Place], room: int) -> None:
        chosen = list(dict.fromkeys(places))[: max(room, 0)]
        self._values = {place: place[0][place[1]] for place in chosen}

    def __getitem__(self, place: Place) -> Vector:
        return self._values.get(place) or place[0][place[1]]

    def all(self, places: Iterable[Place]) -> list[Vector]:
        return [self[place] for place in places]


class Block:
    """The arguments of a pass. ``%inputs`` holds the address of each sample's inputs."""

    def __init__(self, code: Code, layout: Layout, columns: int) -> None:
        self.code, self.layout, self.columns = code, layout, columns
        self.registers = code.cpu.registers
        self.params = Pointer(code, "%params", code.lanes)
        self.grads = Pointer(code, "%grads", code.lanes)
        self.records = Pointer(code, "%records", code.lanes)
        self.count = Index(code, "%count")

    def filter(self, array: Pointer, stage: Stage, position: Int) -> Filter:
        layer = stage.layer
        channel = 0 if layer.shared else position * layer.channels
        biases = None if stage.biases is None else array + channel + stage.biases
        return Filter(array + channel * layer.fan_in + stage.weights, biases)

    def incoming(self, array: Pointer, position: Int, units: range) -> list[list[Place]]:
        """For some inputs of the second layer: the weights, and then the bias, that make each."""
        first, second = self.layout.stages[:2]
        layer, start = first.layer, self.filter(array, first, position * second.layer.taps)
        assert start.biases is not None
        return [
            [*((start.weights, i * layer.taps + j) for j in range(layer.taps)), (start.biases, i)]
            for i in (unit % layer.channels if layer.shared else unit for unit in units)
        ]

    def first_inputs(self, row: Row, unit: int) -> list[Vector]:
        """The inputs behind one input of the second layer."""
        first, second = (stage.layer for stage in self.layout.stages[:2])
        window = row.x + (row.position * second.taps + unit // first.channels) * first.taps
        return [window[j] for j in range(first.taps)]

    def first_unit(self, parameters: list[Vector], inputs: list[Vector]) -> Vector:
        return rectified(self.layout.stages[0], dot(parameters[-1], parameters[:-1], inputs))

    def window(self, index: int, row: Row, *, kept: bool = False) -> Pointer:
        """Where the inputs of stage ``index`` lie, or what was kept of them."""
        start = row.position * self.layout.stages[index].layer.fan_in
        if index == 0:
            return row.x + start
        below = self.layout.stages[index - 1]
        return row.record + start + (below.kept if kept else below.outputs)

    def as_input(self, index: int, stored: Vector) -> Vector:
        if index == 0:
            return stored
        below = self.layout.stages[index - 1]
        return stored * stored if below.squares and below.outputs == below.kept else stored

    def row_tile(self, stage: Stage, most: int) -> int:
        """The most rows, up to ``most``, that can be taken together."""
        sizes = range(1, max(most, 1) + 1)
        return max(s for s in sizes if stage.repeats % s == 0 or self.layout.block % s == 0)

    @contextmanager
    def filters(self, stage: Stage) -> Iterator[Int]:
        """Loop over the filters of this part, each as the first position that it serves."""
        length = stage.layer.windows // stage.parts
        start = Index(self.code, "%part") * length if stage.parts > 1 else 0
        with self.code.loop(length, step=stage.repeats) as position:
            yield start + position

    @contextmanager
    def rows(
        self, stage: Stage, position: Int, tile: int = 1, sums: Sums | None = None
    ) -> Iterator[list[Row]]:
        """Loop over the rows that the filter at ``position`` serves, ``tile`` at a time.

        A tile may run past the block's last sample into spare records, so sums need a tile of 1.
        """
        samples, positions = (1, tile) if stage.repeats % tile == 0 else (tile, 1)
        with self.code.loop(self.count, sums, step=samples) as first:
            records = self.records + first * self.layout.record
            inputs = [self.inputs(first + s) for s in range(samples)]
            with self.code.loop(stage.repeats, sums, step=positions) as repeat:
                start = position + repeat
                yield [
                    Row(first + s, start + p, records + s * self.layout.record, inputs[s])
                    for s in range(samples)
                    for p in range(positions)
                ]

    def prefetch(self, row: Row, size: int) -> None:
        """Ask for the ``size`` inputs under the same row of the next block."""
        ahead = self.inputs(row.sample + self.layout.block) + row.position * size
        for offset in range(0, size, LINE // self.columns):
            (ahead + offset).prefetch()

    def inputs(self, sample: Int) -> Pointer:
        return Pointer(self.code, self.code.read("ptr", "%inputs", sample), self.columns)


def consecutive(start: Pointer | None, count: int) -> list[Place]:
    return [] if start is None else [(start, i) for i in range(count)]


def rectified(stage: Stage, value: Vector) -> Vector:
    return value.at_least(0.0) if stage.rectifies else value


@contextmanager
def summing(places: Iterable[Place]) -> Iterator[Sums]:
    """Hold these gradients in registers while more is added to them."""
    sums: Sums = {place: place[0][place[1]] for place in dict.fromkeys(places)}
    yield sums
    for (array, offset), total in sums.items():
        array[offset] = total
