"""Generates the forward pass of one stage over a block of samples."""

from collections.abc import Iterable
from itertools import chain

from nstar_workers.engines.fused.block import (
    Block,
    Filter,
    Place,
    RegisterCache,
    Row,
    consecutive,
    rectified,
)
from nstar_workers.engines.fused.ir import Int, Pointer, Sums, Vector
from nstar_workers.engines.fused.layout import ROW_TILE, Stage, even_tile

CHUNK = 32
"""A long fan-in is cut into chunks, whose weights stay in the cache while the samples pass."""
LONGEST_WHOLE = 128
LONGEST_UNROLLED = 8


def forward(block: Block, index: int, *, keep_first: bool) -> None:
    stage = block.layout.stages[index]
    with block.filters(stage) as position:
        if index == 1 and block.layout.joined:
            _joined(block, position, keep_first)
        elif stage.layer.fan_in <= LONGEST_WHOLE:
            _whole(block, index, position)
        else:
            _chunked(block, index, position)


def _tile(block: Block, stage: Stage) -> tuple[int, int]:
    """Rows and channels whose sums are in the registers together."""
    rows = block.row_tile(stage, ROW_TILE)
    return rows, even_tile(stage.layer.channels, (block.registers - 4) // rows - 1)


def _start(
    block: Block, held: RegisterCache, biases: list[Place], rows: int, channels: int
) -> Sums:
    values = held.all(biases) or [block.code.constant(0.0)] * channels
    return {(r, c): values[c] for r in range(rows) for c in range(channels)}


def _add_products(sums: Sums, inputs: list[Vector], weights: Iterable[Vector]) -> None:
    for c, weight in enumerate(weights):
        for r, value in enumerate(inputs):
            sums[r, c] = sums[r, c].plus(weight, value)


def _contract(
    block: Block, index: int, sums: Sums, windows: list[Pointer], weights: Pointer, length: int
) -> None:
    """Add ``length`` terms to each sum, in a loop."""
    fan_in = block.layout.stages[index].layer.fan_in
    with block.code.loop(length, sums) as k:
        inputs = [block.as_input(index, window[k]) for window in windows]
        column, channels = weights + k, len(sums) // len(windows)
        # Each weight is loaded just before its use, which saves registers.
        _add_products(sums, inputs, (column[c * fan_in] for c in range(channels)))


def _finish(stage: Stage, sums: Sums, rows: list[Row], channel: Int) -> None:
    places = [row.kept(stage) + channel for row in rows]
    for (r, c), total in sums.items():
        kept = places[r][c] = rectified(stage, total)
        if stage.outputs != stage.kept:
            places[r][c + stage.outputs - stage.kept] = kept * kept


def _from_channel(own: Filter, channel: Int, fan_in: int) -> Filter:
    return Filter(own.weights + channel * fan_in, own.biases and own.biases + channel)


def _whole(block: Block, index: int, position: Int) -> None:
    stage = block.layout.stages[index]
    fan_in, (height, width) = stage.layer.fan_in, _tile(block, stage)
    own = block.filter(block.params, stage, position)
    for channel, channels in block.code.tiles(stage.layer.channels, width):
        part = _from_channel(own, channel, fan_in)
        biases = consecutive(part.biases, channels)
        unrolled = fan_in <= LONGEST_UNROLLED
        weights = consecutive(part.weights, channels * fan_in) if unrolled else []
        held = RegisterCache(weights, block.registers - height * (channels + 1) - 3)
        with block.rows(stage, position, height) as rows:
            sums = _start(block, held, biases, height, channels)
            windows = [block.window(index, row) for row in rows]
            if unrolled:
                for k in range(fan_in):
                    inputs = [block.as_input(index, window[k]) for window in windows]
                    column = held.all(weights[k::fan_in])
                    _add_products(sums, inputs, column)
            else:
                _contract(block, index, sums, windows, part.weights, fan_in)
            _finish(stage, sums, rows, channel)


def _chunked(block: Block, index: int, position: Int) -> None:
    code, stage = block.code, block.layout.stages[index]
    layer, (height, width) = stage.layer, _tile(block, stage)
    own = block.filter(block.params, stage, position)
    with block.rows(stage, position) as (row,), code.loop(layer.channels) as channel:
        row.kept(stage)[channel] = 0.0 if own.biases is None else own.biases[channel]
    for start, length in code.tiles(layer.fan_in, CHUNK):
        for channel, channels in code.tiles(layer.channels, width):
            weights = own.weights + channel * layer.fan_in + start
            with block.rows(stage, position, height) as rows:
                places = [row.kept(stage) + channel for row in rows]
                sums: Sums = {(r, c): places[r][c] for r in range(height) for c in range(channels)}
                windows = [block.window(index, row) + start for row in rows]
                _contract(block, index, sums, windows, weights, length)
                for (r, c), total in sums.items():
                    places[r][c] = total
    with block.rows(stage, position) as rows, code.loop(layer.channels) as channel:
        _finish(stage, {(0, 0): rows[0].kept(stage)[channel]}, rows, channel)


def _joined(block: Block, position: Int, keep_first: bool) -> None:
    """The first two layers at once: each unit of the first goes straight into the second's sums."""
    first, stage = block.layout.stages[:2]
    fan_in, channels = stage.layer.fan_in, stage.layer.channels
    per_row = channels + first.layer.fan_in + 1
    height = block.row_tile(stage, min(ROW_TILE, (block.registers - 6) // per_row))
    own = block.filter(block.params, stage, position)
    units = block.incoming(block.params, position, range(fan_in))
    weights = consecutive(own.weights, channels * fan_in)
    room = block.registers - height * per_row - first.layer.fan_in - 5
    held = RegisterCache(chain(*units, weights), room)
    with block.rows(stage, position, height) as rows:
        sums = _start(block, held, consecutive(own.biases, channels), height, channels)
        for k, unit in enumerate(units):
            if k % first.layer.channels == 0:
                windows = [block.first_inputs(row, k) for row in rows]
            parameters = held.all(unit)
            inputs = []
            for row, window in zip(rows, windows, strict=True):
                kept = block.first_unit(parameters, window)
                if keep_first:
                    block.window(1, row, kept=True)[k] = kept
                inputs.append(block.as_input(1, kept))
            column = held.all(weights[k::fan_in])
            _add_products(sums, inputs, column)
        _finish(stage, sums, rows, 0)
