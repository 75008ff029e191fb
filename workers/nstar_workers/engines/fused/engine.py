"""The fused engine's side of the engine interface."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nstar.architecture import Architecture
from nstar.errors import InputError
from nstar.settings import load_settings
from nstar.spec.base import Device
from nstar.spec.training import GradientTraining
from nstar_workers.engines.fused.compiler import load
from nstar_workers.engines.fused.cpu import Cpu, host
from nstar_workers.engines.fused.descent import descent_module
from nstar_workers.engines.fused.lanes import aligned, seatings
from nstar_workers.engines.fused.network import gradient_module, input_stride, prediction_module
from nstar_workers.engines.fused.pack import Course, Pack, tables
from nstar_workers.engines.fused.plan import plan
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.tasks.source import Floats, Samples

REGROUP_EVERY = 4
"""Checkpoints between the chances for half-empty packs to merge, once nets stop early."""
PREDICTED_FLOATS = 2**18
"""Inputs transposed at a time for predictions: a megabyte, which stays in the cache."""


class FusedEngine:
    """Trains strided CNNs and LCNs, and FCNs, with one net on each lane of the CPU's vectors."""

    def __init__(self, device: Device = "cpu", *, cpu: Cpu | None = None) -> None:
        """It runs on the CPU whatever the worker's ``device``; ``cpu`` can narrow the host's."""
        self.cpu = cpu or host()
        self._folder = load_settings().cache_folder

    def train(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        data: Sequence[Samples],
        *,
        root_seed: int,
        start: int,
        checkpoints: Sequence[int],
    ) -> Progress:
        spans = list(pairwise([start, *checkpoints]))
        _check_nets(architecture, population.params)
        _check_course(architecture, training, population, data, spans)
        layout = plan(architecture, self.cpu.registers)
        course = Course(
            architecture=architecture,
            training=training,
            plan=layout,
            root_seed=root_seed,
            descent=load(self._folder, descent_module, self.cpu),
            tables=tables(architecture, training),
        )
        trained = population.take(np.arange(len(population.params)))
        loss, norm = np.zeros((2, len(trained.params), len(spans)), dtype=np.float32)
        progress = Progress(population=trained, loss=loss, norm=norm)
        waiting: defaultdict[int, list[Indices]] = defaultdict(list)
        waiting[0].append(np.flatnonzero(~trained.stopped))
        for first in range(len(spans)):
            if first not in waiting:
                continue
            ready = np.concatenate(waiting[first])
            for seating in seatings(trained, ready, self.cpu.lanes, training.batch_size):
                columns = seating.shape[1]
                gradient = load(self._folder, gradient_module, self.cpu, architecture, columns)
                pack = Pack(course, gradient, trained, seating, data)
                reached, nets = _run(pack, progress, spans, first, training.stop_loss)
                waiting[reached].append(nets)
                del pack  # before the next one copies its data
        return progress

    def predict(
        self, architecture: Architecture, params: Floats, inputs: Sequence[Floats], dataset: Indices
    ) -> Floats:
        # Here the lanes hold samples, and one net fills them all: few nets are ever tested.
        _check_nets(architecture, params)
        lanes, d, layout = self.cpu.lanes, architecture.d, plan(architecture, self.cpu.registers)
        m = len(inputs[0]) if len(inputs) else 0
        if any(inputs[i].shape != (m, d) for i in dataset):
            raise ValueError(f"Every set of inputs must have the shape {(m, d)}.")
        forward = load(self._folder, prediction_module, self.cpu, architecture)
        total = -(-m // lanes)
        step = max(layout.block, PREDICTED_FLOATS // (d * lanes))
        x = aligned(min(step, total), input_stride(d, lanes))
        net = aligned(architecture.parameter_count, lanes)
        records = aligned(layout.block * layout.record, lanes)
        outputs = aligned(len(params), total * lanes)
        for index in np.unique(dataset):
            for first in range(0, total, step):
                count = _transpose(inputs[index][first * lanes : (first + step) * lanes], x, lanes)
                for row in np.flatnonzero(dataset == index):
                    net[:] = params[row, :, None]
                    arrays = (net, records, x, outputs[row, first * lanes :])
                    forward(*(array.ctypes.data for array in arrays), count)
        return outputs[:, :m]


def _run(
    pack: Pack,
    progress: Progress,
    spans: Sequence[tuple[int, int]],
    first: int,
    stop_loss: float | None,
) -> tuple[int, Indices]:
    """Train until the end, or until the pack is half empty. Returns where, and the nets left."""
    population, nets = progress.population, pack.nets
    live = np.zeros(len(nets), dtype=np.bool_)
    live[np.unique(nets, return_index=True)[1]] = True
    seated = live.sum()
    for index in range(first, len(spans)):
        loss, norm = pack.advance(*spans[index])
        progress.loss[nets, index], progress.norm[nets, index] = loss, norm
        if stop_loss is None:
            continue
        met = live & (loss <= np.float64(stop_loss))
        pack.save(population, met)
        population.stopped[nets[met]] = True
        live &= ~met
        if not live.any() or ((index + 1) % REGROUP_EVERY == 0 and 2 * live.sum() <= seated):
            break
    pack.save(population, live)
    return index + 1, nets[live]


def _transpose(samples: Floats, rows: Floats, lanes: int) -> int:
    """Write samples across the lanes of ``rows``, and return how many rows they take."""
    (whole, left), d = divmod(len(samples), lanes), samples.shape[1]
    vectors = rows[:, : d * lanes].reshape(len(rows), d, lanes)
    vectors[:whole] = samples[: whole * lanes].reshape(whole, lanes, d).transpose(0, 2, 1)
    if left:
        vectors[whole, :, :left] = samples[whole * lanes :].T
    return whole + bool(left)


# Compiled code checks no bounds, so everything that it will index is checked here.
def _check_nets(architecture: Architecture, params: Floats) -> None:
    if not architecture.strided:
        raise InputError("The fused engine needs downsample: stride. Use engine: batched.")
    if params.shape[1:] != (architecture.parameter_count,):
        raise ValueError(f"Each net must have {architecture.parameter_count} parameters.")


def _check_course(
    architecture: Architecture,
    training: GradientTraining,
    population: Population,
    data: Sequence[Samples],
    spans: Sequence[tuple[int, int]],
) -> None:
    if not all(0 <= start < stop <= training.steps for start, stop in spans):
        raise ValueError(f"Checkpoints must rise from the start to at most {training.steps}.")
    if (
        not population.params.shape
        == population.first_moment.shape
        == population.second_moment.shape
    ):
        raise ValueError("The moments must have the shape of the parameters.")
    for index, n in set(zip(population.dataset.tolist(), population.n.tolist(), strict=True)):
        x, y = data[index].x, data[index].y
        if n < 1 or x[:n].shape != (n, architecture.d) or y[:n].shape != (n,):
            raise ValueError(f"Data set {index} does not hold {n} samples with d={architecture.d}.")
