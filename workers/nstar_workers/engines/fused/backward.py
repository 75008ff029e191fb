"""Generates the backward pass of one stage over a block of samples.

A pass finds the gradient of the stage's pre-activations in their place in each record. It adds to
the gradients of the stage's parameters, and leaves the same for the stage below.
"""

from itertools import chain

from nstar_workers.engines.fused.block import Block, Place, RegisterCache, Row, consecutive, summing
from nstar_workers.engines.fused.ir import Int, Pointer, Sums, Vector, dot
from nstar_workers.engines.fused.layout import MOST_UNROLLED, ROW_TILE, Stage, even_tile


def backward(block: Block, index: int) -> None:
    stage = block.layout.stages[index]
    with block.filters(stage) as position:
        if index == 1 and block.layout.joined:
            _joined(block, position)
        elif index > 0 and stage.narrow:
            _narrow(block, index, position)
        else:
            _biases(block, index, position)
            _weights(block, index, position)
            if index > 0:
                _inputs(block, index, position)


def _through_activation(block: Block, index: int, gradient: Vector, kept: Vector) -> Vector:
    stage = block.layout.stages[index]
    if stage.squares:
        return gradient * (
            kept if index == 0 and block.layout.joined else kept + kept
        )  # see Layout.halved
    return (kept > 0.0).choose(gradient, 0.0) if stage.rectifies else gradient


def _narrow(block: Block, index: int, position: Int) -> None:
    """Take the stage's inputs a few at a time, with all of its channels in registers."""
    layer = block.layout.stages[index].layer
    room = block.registers - layer.channels - 2
    size = even_tile(layer.fan_in, room // layer.channels - 1)
    if layer.fan_in <= min(2 * size, MOST_UNROLLED):
        for start in range(0, layer.fan_in, size):
            units = min(size, layer.fan_in - start)
            _units(block, index, position, start, units, with_biases=start == 0)
    else:
        _biases(block, index, position)
        size = even_tile(layer.fan_in, min(room // layer.channels, 8))
        for unit, units in block.code.tiles(layer.fan_in, size):
            _units(block, index, position, unit, units, with_biases=False)


def _outgoing(
    block: Block, array: Pointer, stage: Stage, position: Int, start: Int, units: int
) -> list[list[Place]]:
    """For each of some inputs, the weights that read it."""
    weights, layer = block.filter(array, stage, position).weights + start, stage.layer
    return [[(weights, c * layer.fan_in + u) for c in range(layer.channels)] for u in range(units)]


def _bias_sums(block: Block, stage: Stage, position: Int) -> list[Place]:
    return consecutive(block.filter(block.grads, stage, position).biases, stage.layer.channels)


def _read_gradients(stage: Stage, row: Row, sums: Sums, biases: list[Place]) -> list[Vector]:
    start = row.kept(stage)
    gradients = [start[c] for c in range(stage.layer.channels)]
    for place, gradient in zip(biases, gradients, strict=False):
        sums[place] += gradient
    return gradients


def _units(
    block: Block, index: int, position: Int, start: Int, units: int, *, with_biases: bool
) -> None:
    """The gradients of some inputs and of the weights that read them, in one loop over the rows."""
    stage = block.layout.stages[index]
    weights = _outgoing(block, block.params, stage, position, start, units)
    weight_sums = _outgoing(block, block.grads, stage, position, start, units)
    bias_sums = _bias_sums(block, stage, position) if with_biases else []
    with summing(chain(*weight_sums, bias_sums)) as sums:
        held = RegisterCache(
            chain(*weights), block.registers - len(sums) - stage.layer.channels - 3
        )
        with block.rows(stage, position, sums=sums) as (row,):
            gradients = _read_gradients(stage, row, sums, bias_sums)
            window = block.window(index, row, kept=True) + start
            for u in range(units):
                kept = window[u]
                below = dot(None, held.all(weights[u]), gradients)
                window[u] = _through_activation(block, index - 1, below, kept)
                _add(sums, weight_sums[u], gradients, block.as_input(index, kept))


def _joined(block: Block, position: Int) -> None:
    """The first two layers at once: the gradients of the first one's units are never stored."""
    first, second = (stage.layer for stage in block.layout.stages[:2])
    room = block.registers - 2 * second.channels - first.fan_in - 2
    size = even_tile(second.fan_in, room // (second.channels + first.fan_in + 1))
    for start in range(0, second.fan_in, size):
        _first_units(block, position, range(start, min(start + size, second.fan_in)))


def _first_units(block: Block, position: Int, units: range) -> None:
    layout, stage, first = block.layout, block.layout.stages[1], block.layout.stages[0].layer
    weights = _outgoing(block, block.params, stage, position, units.start, len(units))
    weight_sums = _outgoing(block, block.grads, stage, position, units.start, len(units))
    own, own_sums = (
        block.incoming(array, position, units) for array in (block.params, block.grads)
    )
    bias_sums = _bias_sums(block, stage, position) if units.start == 0 else []
    with summing(chain(*weight_sums, *own_sums, bias_sums)) as sums:
        room = block.registers - len(sums) - stage.layer.channels - first.fan_in - 3
        held = RegisterCache(chain(*weights, *(own if layout.recomputed else [])), room)
        with block.rows(stage, position, sums=sums) as (row,):
            if units.start == 0:
                block.prefetch(row, stage.layer.taps * first.taps)
            gradients = _read_gradients(stage, row, sums, bias_sums)
            window = block.window(1, row, kept=True)
            for u, unit in enumerate(units):
                if u == 0 or unit % first.channels == 0:
                    inputs = block.first_inputs(row, unit)
                kept = (
                    block.first_unit(held.all(own[u]), inputs)
                    if layout.recomputed
                    else window[unit]
                )
                below = dot(None, held.all(weights[u]), gradients)
                below = _through_activation(block, 0, below, kept)
                _add(sums, weight_sums[u], gradients, block.as_input(1, kept))
                _add(sums, own_sums[u][:-1], inputs, below)
                sums[own_sums[u][-1]] += below


def _add(sums: Sums, places: list[Place], values: list[Vector], factor: Vector) -> None:
    for place, value in zip(places, values, strict=True):
        sums[place] = sums[place].plus(value, factor)


def _biases(block: Block, index: int, position: Int) -> None:
    stage = block.layout.stages[index]
    biases = block.filter(block.grads, stage, position).biases
    if biases is None:
        return
    for channel, channels in block.code.tiles(stage.layer.channels, 8):
        start = biases + channel
        with (
            summing(consecutive(start, channels)) as sums,
            block.rows(stage, position, sums=sums) as (row,),
        ):
            gradients = row.kept(stage) + channel
            for c in range(channels):
                sums[start, c] += gradients[c]


def _weights(block: Block, index: int, position: Int) -> None:
    """The product of gradients and inputs, tile by tile. The smaller of the two stays in cache."""
    code, layer = block.code, block.layout.stages[index].layer
    depth = even_tile(layer.fan_in, 4 if block.registers == 32 else 3)
    width = even_tile(layer.channels, (block.registers - 1) // depth - 1)
    if layer.fan_in > layer.channels:
        for inputs in code.tiles(layer.fan_in, depth):
            for channels in code.tiles(layer.channels, width):
                _weight_tile(block, index, position, channels, inputs)
    else:
        for channels in code.tiles(layer.channels, width):
            for inputs in code.tiles(layer.fan_in, depth):
                _weight_tile(block, index, position, channels, inputs)


def _weight_tile(
    block: Block, index: int, position: Int, channels: tuple[Int, int], inputs: tuple[Int, int]
) -> None:
    stage = block.layout.stages[index]
    (channel, width), (unit, depth), fan_in = channels, inputs, stage.layer.fan_in
    corner = block.filter(block.grads, stage, position).weights + channel * fan_in + unit
    places = [[(corner, c * fan_in + u) for u in range(depth)] for c in range(width)]
    with (
        summing(chain(*places)) as sums,
        block.rows(stage, position, sums=sums) as (row,),
    ):
        window, gradients = block.window(index, row) + unit, row.kept(stage) + channel
        values = [window[u] for u in range(depth)]
        for c, line in enumerate(places):
            _add(sums, line, values, gradients[c])


def _inputs(block: Block, index: int, position: Int) -> None:
    code, stage = block.code, block.layout.stages[index]
    layer = stage.layer
    height = block.row_tile(stage, ROW_TILE)
    depth = even_tile(layer.fan_in, (block.registers - 4) // height - 1)
    weights = block.filter(block.params, stage, position).weights
    for unit, units in code.tiles(layer.fan_in, depth):
        with block.rows(stage, position, height) as rows:
            above = [row.kept(stage) for row in rows]
            sums: Sums = {(r, u): code.constant(0.0) for r in range(height) for u in range(units)}
            with code.loop(layer.channels, sums) as channel:
                gradients = [start[channel] for start in above]
                line = weights + channel * layer.fan_in + unit
                for u in range(units):
                    weight = line[u]
                    for r, gradient in enumerate(gradients):
                        sums[r, u] = sums[r, u].plus(weight, gradient)
            windows = [block.window(index, row, kept=True) + unit for row in rows]
            for (r, u), total in sums.items():
                windows[r][u] = _through_activation(block, index - 1, total, windows[r][u])
