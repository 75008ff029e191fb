# Triton reads annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The three products of one stage, on one block of ``S`` samples of one net.

Each works through tiles ``[results, terms, samples]`` of at most ``TILE`` entries, in float32
multiplies and adds: the layers are too narrow for tensor cores. ``z`` and ``dz`` point at the net's
scratch rows of pre-activations and of their gradients.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def fit(count, room):
    """The power of two that covers ``count``, unless that is more than ``room``."""
    return max(1, min(1 << (count - 1).bit_length(), room))


@triton.jit
def _activate(z, ACTIVATION: tl.constexpr):
    if ACTIVATION & 1:
        z = tl.where(z < 0, 0.0, z)  # unlike tl.maximum, this keeps a NaN
    if ACTIVATION & 2:
        z = z * z
    return z


@triton.jit
def forward(params, z, L: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr):
    """Write the stage's pre-activations."""
    COUNT: tl.constexpr = L.windows * L.channels
    RESULTS: tl.constexpr = fit(COUNT, TILE // S // fit(L.fan_in, 2))
    TERMS: tl.constexpr = fit(L.fan_in, TILE // S // RESULTS)
    sample = tl.arange(0, S)
    for first in range(0, COUNT, RESULTS):
        unit = first + tl.arange(0, RESULTS)
        real = unit < COUNT
        own = unit % L.channels if L.shared else unit
        rows = L.below + unit // L.channels * L.fan_in
        sums = tl.full((RESULTS, TERMS, S), 0.0, tl.float32)
        for first_tap in range(0, L.fan_in, TERMS):
            tap = first_tap + tl.arange(0, TERMS)[None, :]
            used = real[:, None] & (tap < L.fan_in)
            w = tl.load(params + L.weights + own[:, None] * L.fan_in + tap, used, 0.0)
            places = (rows[:, None] + tap)[:, :, None] * S + sample[None, None, :]
            inputs = _activate(tl.load(z + places, used[:, :, None], 0.0), L.activation)
            sums += w[:, :, None] * inputs
        found = tl.sum(sums, 1)
        if L.end > L.biases:
            found += tl.load(params + L.biases + own, real, 0.0)[:, None]
        tl.store(z + (L.above + unit)[:, None] * S + sample[None, :], found, real[:, None])


@triton.jit
def backward(params, z, dz, L: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr):
    """Write the gradients of the pre-activations below the stage."""
    COUNT: tl.constexpr = L.windows * L.fan_in
    RESULTS: tl.constexpr = fit(COUNT, TILE // S // fit(L.channels, 2))
    TERMS: tl.constexpr = fit(L.channels, TILE // S // RESULTS)
    sample = tl.arange(0, S)
    for first in range(0, COUNT, RESULTS):
        index = first + tl.arange(0, RESULTS)
        real = index < COUNT
        units = (index // L.fan_in * L.channels)[:, None]
        tap = (index % L.fan_in)[:, None]
        sums = tl.full((RESULTS, TERMS, S), 0.0, tl.float32)
        for first_channel in range(0, L.channels, TERMS):
            channel = first_channel + tl.arange(0, TERMS)[None, :]
            used = real[:, None] & (channel < L.channels)
            own = channel if L.shared else units + channel
            w = tl.load(params + L.weights + own * L.fan_in + tap, used, 0.0)
            places = (L.above + units + channel)[:, :, None] * S + sample[None, None, :]
            sums += w[:, :, None] * tl.load(dz + places, used[:, :, None], 0.0)
        found = tl.sum(sums, 1)
        below = (L.below + index)[:, None] * S + sample[None, :]
        if L.activation:
            gate = tl.load(z + below, real[:, None], 0.0)
            if L.activation & 2:
                found *= 2 * gate
            if L.activation & 1:
                found = tl.where(gate <= 0, 0.0, found)
        tl.store(dz + below, found, real[:, None])


@triton.jit
def differentiate(gradient, z, dz, adding, L: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr):
    """Write the gradient of the stage's weights and biases, or if ``adding`` add to it."""
    COUNT: tl.constexpr = L.end - L.weights
    WEIGHTS: tl.constexpr = L.biases - L.weights
    SHARERS: tl.constexpr = L.windows if L.shared else 1
    RESULTS: tl.constexpr = fit(COUNT, TILE // S // fit(SHARERS, 2))
    TERMS: tl.constexpr = fit(SHARERS, TILE // S // RESULTS)
    sample = tl.arange(0, S)[None, None, :]
    for first in range(0, COUNT, RESULTS):
        index = first + tl.arange(0, RESULTS)
        real = index < COUNT
        # A bias is a weight whose input is 1.
        is_weight = index < WEIGHTS
        own = tl.where(is_weight, index // L.fan_in, index - WEIGHTS)
        rows = L.below + own // L.channels * L.fan_in + index % L.fan_in
        sums = tl.full((RESULTS, TERMS, S), 0.0, tl.float32)
        for first_window in range(0, SHARERS, TERMS):
            window = first_window + tl.arange(0, TERMS)[None, :]
            used = (real[:, None] & (window < SHARERS))[:, :, None]
            above = (L.above + own[:, None] + window * L.channels)[:, :, None] * S + sample
            below = (rows[:, None] + window * L.fan_in)[:, :, None] * S + sample
            inputs = tl.load(z + below, used & is_weight[:, None, None], 1.0)
            sums += tl.load(dz + above, used, 0.0) * _activate(inputs, L.activation)
        found = tl.sum(tl.sum(sums, 1), 1)
        if adding:
            found += tl.load(gradient + L.weights + index, real, 0.0)
            tl.debug_barrier()
        tl.store(gradient + L.weights + index, found, real)
