"""Generates the backward pass of one stage over a block of samples.

A pass finds the gradient of the stage's pre-activations in their place in each record. It adds to
the gradients of the stage's parameters, and leaves the same for the stage below.
"""

from nstar_workers.engines.fused.block import Block, Held, Place, summing
from nstar_workers.engines.fused.ir import Int, Pointer, Sums, Vector, dot
from nstar_workers.engines.fused.plan import MOST_UNROLLED, TUNE, even_tile


def backward(block: Block, index: int) -> None:
    stage = block.plan.stages[index]
    with block.code.loop(stage.layer.filters) as position:
        if index > 0 and stage.narrow:
            _narrow(block, index, position)
        else:
            _biases(block, index, position)
            _weights(block, index, position)
            if index > 0:
                _inputs(block, index, position)


def _through_activation(block: Block, index: int, gradient: Vector, kept: Vector) -> Vector:
    stage = block.plan.stages[index]
    if stage.squares:
        return gradient * (kept if index == 0 else kept + kept)  # see Plan.first_scale
    return (kept > 0.0).choose(gradient, 0.0) if stage.rectifies else gradient


def _narrow(block: Block, index: int, position: Int) -> None:
    layer = block.plan.stages[index].layer
    joined = index == 1 and block.plan.joined
    first = block.plan.stages[0].layer.fan_in if joined else 0
    room = block.registers - 2 * layer.channels - first - TUNE.get("bspare", 2)
    size = even_tile(layer.fan_in, min(room // (layer.channels + first + joined), 8))
    if joined or layer.fan_in <= min(2 * size, MOST_UNROLLED):
        for start in range(0, layer.fan_in, size):
            units = min(size, layer.fan_in - start)
            _units(block, index, position, start, units, with_biases=start == 0)
    else:
        _biases(block, index, position)
        for unit, units in block.code.tiles(layer.fan_in, size):
            _units(block, index, position, unit, units, with_biases=False)


def _units(
    block: Block, index: int, position: Int, start: Int, units: int, *, with_biases: bool
) -> None:
    """Everything that concerns some of a narrow stage's inputs, in one loop over the rows."""
    plan, stage = block.plan, block.plan.stages[index]
    fan_in, channels = stage.layer.fan_in, stage.layer.channels
    joined = index == 1 and plan.joined

    def places(array: Pointer) -> tuple[list[list[Place]], list[list[Place]]]:
        """For each unit, its outgoing weights and, if joined, its own parameters."""
        weights = block.filter(array, stage, position).weights + start
        outgoing = [[(weights, c * fan_in + u) for c in range(channels)] for u in range(units)]
        if not joined:
            return outgoing, []
        assert isinstance(start, int)
        filters = block.first_filters(array, position)
        return outgoing, [block.first_places(filters, start + u) for u in range(units)]

    (weights, own), (weight_sums, own_sums) = places(block.params), places(block.grads)
    biases = block.filter(block.grads, stage, position).biases
    bias_sums = [(biases, c) for c in range(channels)] if biases and with_biases else []
    with summing(p for group in (*weight_sums, *own_sums, bias_sums) for p in group) as sums:
        busy = len(sums) + channels + joined * plan.stages[0].layer.fan_in + TUNE.get("hspare", 5)
        wanted = weights + (own if plan.recomputed else [])
        held = Held((place for group in wanted for place in group), block.registers - busy)
        with block.rows(stage, position, sums=sums) as (row,):
            above = row.kept(stage)
            gradients = [above[c] for c in range(channels)]
            for place, gradient in zip(bias_sums, gradients, strict=False):
                sums[place] += gradient
            window = block.window(index, row, kept=True) + start
            for u in range(units):
                if joined:
                    assert isinstance(start, int)
                    if u == 0 or (start + u) % plan.stages[0].layer.channels == 0:
                        inputs = block.first_inputs(row, start + u)
                if joined and plan.recomputed:
                    kept = block.first_unit([held[place] for place in own[u]], inputs)
                else:
                    kept = window[u]
                below = dot(None, [held[place] for place in weights[u]], gradients)
                below = _through_activation(block, index - 1, below, kept)
                _add(sums, weight_sums[u], gradients, block.as_input(index, kept))
                if joined:
                    _add(sums, own_sums[u][:-1], inputs, below)
                    sums[own_sums[u][-1]] += below
                else:
                    window[u] = below


def _add(sums: Sums, places: list[Place], values: list[Vector], factor: Vector) -> None:
    for place, value in zip(places, values, strict=True):
        sums[place] = sums[place].plus(value, factor)


def _biases(block: Block, index: int, position: Int) -> None:
    stage = block.plan.stages[index]
    biases = block.filter(block.grads, stage, position).biases
    if biases is None:
        return
    for channel, channels in block.code.tiles(stage.layer.channels, 8):
        start = biases + channel
        with (
            summing((start, c) for c in range(channels)) as sums,
            block.rows(stage, position, sums=sums) as (row,),
        ):
            gradients = row.kept(stage) + channel
            for c in range(channels):
                sums[start, c] += gradients[c]


def _weights(block: Block, index: int, position: Int) -> None:
    """The product of gradients and inputs, tile by tile. The smaller of the two stays in cache."""
    code, layer = block.code, block.plan.stages[index].layer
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
    stage = block.plan.stages[index]
    (channel, width), (unit, depth), fan_in = channels, inputs, stage.layer.fan_in
    corner = block.filter(block.grads, stage, position).weights + channel * fan_in + unit
    places = [[(corner, c * fan_in + u) for u in range(depth)] for c in range(width)]
    with (
        summing(place for line in places for place in line) as sums,
        block.rows(stage, position, sums=sums) as (row,),
    ):
        window, gradients = block.window(index, row) + unit, row.kept(stage) + channel
        values = [window[u] for u in range(depth)]
        for c, line in enumerate(places):
            _add(sums, line, values, gradients[c])


def _inputs(block: Block, index: int, position: Int) -> None:
    code, stage = block.code, block.plan.stages[index]
    layer = stage.layer
    height = block.row_tile(stage, 4 if block.registers == 32 else 2)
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
