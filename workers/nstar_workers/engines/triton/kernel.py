# Triton reads annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The training loop of one net, as one Triton program.

The program's threads pass values to each other through global memory that is the net's alone,
and small enough to stay in the cache. So a barrier stands between every write and the reads that
need it. One also stands between a read and a write of the same place: Triton may have several
threads read an entry that only one of them writes.
"""

import triton
import triton.language as tl

from nstar_workers.engines import steps
from nstar_workers.engines.triton.layers import backward, differentiate, fit, forward

FIRST_RATE = tl.constexpr(1 - steps.ADAM_BETAS[0])
SECOND_RATE = tl.constexpr(1 - steps.ADAM_BETAS[1])
ADAM_EPSILON = tl.constexpr(steps.ADAM_EPSILON)
CLIP_EPSILON = tl.constexpr(steps.CLIP_EPSILON)


@triton.jit(do_not_specialize=["count", "orders"])
def train(
    all_params,
    all_first_moments,
    all_second_moments,
    all_gradients,
    scratch,
    loss_sums,
    lrs,
    x,
    y,
    first_rows,
    batch_sizes,
    which_order,
    batches,
    rates,
    count,
    orders,
    width,
    momentum,
    weight_decay,
    penalty,
    clip_norm,
    output_bound,
    loss_bound,
    PLAN: tl.constexpr,
    ROW: tl.constexpr,
    ADAM: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
):
    """Take ``count`` steps. The tensors are those of a cohort, whose rows are ``ROW`` long.

    A bound that is off is infinite.
    """
    DEPTH: tl.constexpr = PLAN.depth
    OUTPUT: tl.constexpr = PLAN.last.above
    COUNT: tl.constexpr = PLAN.last.end
    net = tl.program_id(0).to(tl.int64)
    params, gradient = all_params + net * ROW, all_gradients + net * ROW
    z = scratch + net * (2 * (OUTPUT + 1) * S)
    dz = z + (OUTPUT + 1) * S
    first_row, size = tl.load(first_rows + net), tl.load(batch_sizes + net)
    order = batches + tl.load(which_order + net) * width
    lr, loss_sum = tl.load(lrs + net), tl.load(loss_sums + net)
    sample = tl.arange(0, S)

    for step in range(count):
        for first in range(0, size, S):
            rows = first_row + tl.load(order + first + sample)
            _gather(x, rows, z, _stage(PLAN, 0).above, S, TILE)
            tl.debug_barrier()
            for i in tl.static_range(DEPTH):
                forward(params, z, _stage(PLAN, i), S, TILE)
                tl.debug_barrier()

            outputs = tl.load(z + OUTPUT * S + sample)
            residuals = _clamp(outputs, output_bound) - tl.load(y + rows)
            flat = (tl.abs(outputs) > output_bound) | (tl.abs(residuals) > loss_bound)
            shares = tl.where(first + sample < size, 1.0 / size, 0.0)
            tl.store(dz + OUTPUT * S + sample, tl.where(flat, 0.0, residuals) * shares)
            capped = _clamp(residuals, loss_bound)
            loss_sum += 0.5 * tl.sum(capped * capped * shares)
            tl.debug_barrier()

            for i in tl.static_range(DEPTH - 1, -1, -1):
                differentiate(gradient, z, dz, first > 0, _stage(PLAN, i), S, TILE)
                if i > 0:
                    backward(params, z, dz, _stage(PLAN, i), S, TILE)
                tl.debug_barrier()

        if penalty > 0:
            for i in tl.static_range(DEPTH):
                _penalise(params, gradient, penalty, _stage(PLAN, i), TILE)
            tl.debug_barrier()
        scale = 1.0
        if clip_norm < float("inf"):
            scale = clip_norm / (_length(gradient, COUNT, TILE) + CLIP_EPSILON)
            scale = tl.where(scale > 1, 1.0, scale)
        _descend(
            params,
            all_first_moments + net * ROW,
            all_second_moments + net * ROW,
            gradient,
            scale,
            lr * tl.load(rates + 2 * step),
            tl.load(rates + 2 * step + 1),
            momentum,
            weight_decay,
            COUNT,
            ADAM,
            TILE,
        )
        tl.debug_barrier()
        order += orders * width
    tl.store(loss_sums + net, loss_sum)


@triton.constexpr_function
def _stage(plan, index):
    return plan.stages[index]


@triton.jit
def _clamp(values, bound):
    """Keeps a NaN, so that divergence shows."""
    return tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))


@triton.jit
def _gather(x, rows, z, D: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr):
    """Copy the samples' inputs to the first rows of the scratch memory."""
    BLOCK: tl.constexpr = fit(D, TILE // S)
    for first in range(0, D, BLOCK):
        index = first + tl.arange(0, BLOCK)[:, None]
        inputs = tl.load(x + rows[None, :] * D + index, index < D, 0.0)
        tl.store(z + index * S + tl.arange(0, S)[None, :], inputs, index < D)


@triton.jit
def _length(values, COUNT: tl.constexpr, TILE: tl.constexpr):
    BLOCK: tl.constexpr = fit(COUNT, TILE // 4)
    squares = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, COUNT, BLOCK):
        index = first + tl.arange(0, BLOCK)
        part = tl.load(values + index, index < COUNT, 0.0)
        squares += part * part
    return tl.sqrt_rn(tl.sum(squares))


@triton.jit
def _penalise(params, gradient, penalty, L: tl.constexpr, TILE: tl.constexpr):
    """Add the gradient of the stage's terms of the P-norm."""
    _pull(params + L.weights, gradient + L.weights, penalty, L.biases - L.weights, TILE)
    if L.end > L.biases:
        ALPHA: tl.constexpr = L.windows**0.5 if L.shared else 1.0
        _pull(params + L.biases, gradient + L.biases, penalty * ALPHA, L.end - L.biases, TILE)


@triton.jit
def _pull(params, gradient, weight, COUNT: tl.constexpr, TILE: tl.constexpr):
    BLOCK: tl.constexpr = fit(COUNT, TILE // 4)
    length = _length(params, COUNT, TILE)
    pull = weight / tl.where(length > 0, length, float("inf"))
    for first in range(0, COUNT, BLOCK):
        index = first + tl.arange(0, BLOCK)
        real = index < COUNT
        found = tl.load(gradient + index, real, 0.0) + pull * tl.load(params + index, real, 0.0)
        tl.debug_barrier()
        tl.store(gradient + index, found, real)


@triton.jit
def _descend(
    params,
    first_moments,
    second_moments,
    gradient,
    scale,
    rate,
    unbiasing,
    momentum,
    weight_decay,
    COUNT: tl.constexpr,
    ADAM: tl.constexpr,
    TILE: tl.constexpr,
):
    BLOCK: tl.constexpr = fit(COUNT, TILE // 4)
    for first in range(0, COUNT, BLOCK):
        index = first + tl.arange(0, BLOCK)
        real = index < COUNT
        values = tl.load(params + index, real, 0.0)
        slope = tl.load(gradient + index, real, 0.0) * scale + weight_decay * values
        mean = tl.load(first_moments + index, real, 0.0)
        if ADAM:
            mean += FIRST_RATE * (slope - mean)
            square = tl.load(second_moments + index, real, 0.0)
            square += SECOND_RATE * (slope * slope - square)
            direction = mean / (tl.sqrt_rn(square) * unbiasing + ADAM_EPSILON)
        else:
            mean = momentum * mean + slope
            direction = mean
        tl.debug_barrier()
        if ADAM:
            tl.store(second_moments + index, square, real)
        tl.store(first_moments + index, mean, real)
        tl.store(params + index, values - rate * direction, real)
