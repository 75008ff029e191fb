"""Generates the two functions of an architecture: a batch's gradient, and predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from nstar.architecture import Architecture
from nstar_workers.engines.fused.backward import backward
from nstar_workers.engines.fused.block import PASS_PARAMETERS, Block
from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.forward import forward
from nstar_workers.engines.fused.ir import Code, Index, Int, Pointer, Sums
from nstar_workers.engines.fused.layout import LINE, layout_of

GRADIENT_PARAMETERS = (
    "ptr %params, ptr %grads, ptr %records, ptr %x, ptr %y, ptr %order, i64 %batch, "
    "i64 %reach, ptr %bounds, ptr %loss"
)


def input_stride(d: int, columns: int) -> int:
    """Floats between samples' inputs: an odd number of lines, to spread over the cache's sets."""
    return (-(-d * columns // LINE) | 1) * LINE


def gradient_module(cpu: Cpu, architecture: Architecture, columns: int) -> Code:
    """``main`` adds the gradient of the batch ``order`` to ``grads``, and stores its mean loss.

    Lane i reads column ``i % columns`` of the inputs. ``bounds`` holds three floats: the bound on
    outputs, the bound on squared errors, and one over the batch size. Prefetching may read
    ``reach`` entries of ``order``.
    """
    code = Code(cpu)
    block = Block(code, layout_of(architecture, cpu.registers), columns)
    indices = _define_forward(block, keep_first=not block.layout.recomputed)
    for index in indices:
        with code.function(f"backward{index}", PASS_PARAMETERS, private=True):
            backward(block, index)
    with code.function("main", GRADIENT_PARAMETERS):
        bounds = Pointer(code, "%bounds", 1)
        sums: Sums = {"squares": code.constant(0.0)}
        with _blocks(block, Index(code, "%batch"), sums) as first:
            _point_at_inputs(block, architecture.d, first, "%order", Index(code, "%reach"))
            _run_passes(block, "forward", indices)
            _errors(block, first, bounds, sums)
            _run_passes(block, "backward", indices[::-1])
        Pointer(code, "%loss", code.lanes)[0] = sums["squares"] * bounds[2] * 0.5
    return code


def prediction_module(cpu: Cpu, architecture: Architecture) -> Code:
    """``main`` stores a vector of outputs for each of ``total`` rows of inputs."""
    code = Code(cpu)
    block = Block(code, layout_of(architecture, cpu.registers), cpu.lanes)
    indices = _define_forward(block, keep_first=False)
    parameters = "ptr %params, ptr %records, ptr %x, ptr %outputs, i64 %total"
    with (
        code.function("main", parameters),
        code.flushing_denormals(),
        _blocks(block, Index(code, "%total"), {}) as first,
    ):
        _point_at_inputs(block, architecture.d, first, None, Index(code, "%total"))
        _run_passes(block, "forward", indices, grads="null")
        with block.rows(block.layout.stages[-1], 0) as (row,):
            outputs = Pointer(code, "%outputs", code.lanes)
            outputs[first + row.sample] = row.kept(block.layout.stages[-1])[0]
    return code


def _define_forward(block: Block, *, keep_first: bool) -> range:
    indices = range(block.layout.joined, len(block.layout.stages))
    for index in indices:
        with block.code.function(f"forward{index}", PASS_PARAMETERS, private=True):
            forward(block, index, keep_first=keep_first)
    return indices


def _run_passes(block: Block, direction: str, indices: range, *, grads: str = "%grads") -> None:
    code = block.code
    for parts, group in groupby(indices, key=lambda index: block.layout.stages[index].parts):
        with code.loop(parts) as part:
            arguments = PASS_PARAMETERS.replace("%grads", grads).replace(
                "%part", code.integer(part)
            )
            for index in group:
                code.emit(f"call void @{direction}{index}({arguments})")


@contextmanager
def _blocks(block: Block, total: Index, sums: Sums) -> Iterator[Int]:
    code, size = block.code, block.layout.block
    code.emit(f"%inputs = alloca ptr, i64 {2 * size}")
    with code.loop(total, sums, step=size) as first:
        code.emit(f"%count = add i64 0, {code.integer((total - first).at_most(size))}")
        yield first


def _point_at_inputs(block: Block, d: int, first: Int, order: str | None, reach: Index) -> None:
    """Fill ``%inputs`` for this block and, to be prefetched, the next. Every slot is valid."""
    code = block.code
    with code.loop(2 * block.layout.block) as slot:
        place = (reach - 1).at_most(first + slot)
        sample = code.read_index(order, place) if order else place
        x = Pointer(code, "%x", 1) + sample * input_stride(d, block.columns)
        code.emit(
            f"store ptr {x.address}, ptr {code.element('ptr', '%inputs', code.integer(slot))}"
        )


def _errors(block: Block, first: Int, bounds: Pointer, sums: Sums) -> None:
    """Replace each output by the loss's derivative there."""
    code, readout = block.code, block.layout.stages[-1]
    most_output, most_square, weight = bounds[0], bounds[1], bounds[2]
    least_output = -most_output
    with block.rows(readout, 0, sums=sums) as (row,):
        place = row.kept(readout)
        output = place[0]
        label = Pointer(code, "%y", code.lanes)[code.read_index("%order", first + row.sample)]
        error = output.at_most(most_output).at_least(least_output) - label
        square = error * error
        sums["squares"] += square.at_most(most_square)
        slope = (square > most_square).choose(0.0, error * weight)
        place[0] = (code.intrinsic("fabs", output) > most_output).choose(0.0, slope)
