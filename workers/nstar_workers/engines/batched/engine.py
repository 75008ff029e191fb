"""Splits a population into cohorts that suit the device, and sees each through its steps."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch.nn.functional import pad

from nstar.architecture import Architecture
from nstar.spec.base import Device
from nstar.spec.training import GradientTraining
from nstar_workers.engines.batched import network
from nstar_workers.engines.batched.cohort import BatchedCohort, Cohort, Pool
from nstar_workers.engines.devices import memory_errors, usable_bytes
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.tasks.source import Floats, Samples

Size = TypeVar("Size", int, Indices)

VECTOR = 16
CPU_COHORT_BYTES = 24 * 2**20
"""Enough nets to spread the cost of a torch call over, and few enough to stay in the cache."""
PREDICTED_TOGETHER = {"cpu": 256, "cuda": 4096}


class BatchedEngine:
    """Trains any built-in architecture. See :class:`~nstar_workers.engines.interface.Engine`."""

    cohort_type: ClassVar[type[Cohort]] = BatchedCohort

    def __init__(self, *, device: Device) -> None:
        self.device = torch.device(device)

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
        after = population.take(np.arange(len(population.params)))
        loss, norm = np.zeros((2, len(after.params), len(checkpoints)), dtype=np.float32)
        edges = (start, *checkpoints)
        with memory_errors():
            pool = Pool.of(data, self.device)

        @memory_errors()
        @torch.inference_mode()
        def run(rows: Indices, width: int, first: int) -> int:
            """Train until some net stops, and say how many checkpoints are then behind."""
            cohort = self.cohort_type(
                architecture, training, after.take(rows), pool, root_seed=root_seed, width=width
            )
            stopped = np.zeros(len(rows), dtype=np.bool_)
            for index in range(first, len(checkpoints)):
                readings = torch.stack(cohort.advance(edges[index], edges[index + 1]))
                loss[rows, index], norm[rows, index] = readings.cpu().numpy()
                if training.stop_loss is not None:
                    stopped = loss[rows, index] <= training.stop_loss
                if stopped.any():
                    break
            # Only now does `after` change, so that a run that fails can be made again in parts.
            state = cohort.descent.state()
            after.params[rows], after.first_moment[rows], after.second_moment[rows] = state
            after.stopped[rows] = stopped
            return index + 1

        waiting = [(*cohort, 0) for cohort in self._cohorts(architecture, training, after)]
        while waiting:
            rows, width, passed = waiting.pop()
            try:
                passed = run(rows, width, passed)
            except MemoryError:
                if len(rows) == 1:
                    raise
                waiting += [(half, width, passed) for half in np.array_split(rows, 2)]
                continue
            if passed < len(checkpoints) and len(rows := rows[~after.stopped[rows]]):
                waiting.append((rows, width, passed))
        return Progress(population=after, loss=loss, norm=norm)

    @memory_errors()
    @torch.inference_mode()
    def predict(
        self, architecture: Architecture, params: Floats, inputs: Sequence[Floats], dataset: Indices
    ) -> Floats:
        m = len(inputs[0])
        width = min(_padded(m), PREDICTED_TOGETHER[self.device.type])
        while width > VECTOR and self._budget() < _net_bytes(architecture, width):
            width = _padded(width // 2)
        outputs = np.empty((len(params), m), dtype=np.float32)
        for rows in self._split(np.arange(len(params)), _net_bytes(architecture, width)):
            weights = torch.tensor(params[rows], dtype=torch.float32, device=self.device)
            used, which = np.unique(dataset[rows], return_inverse=True)
            owners = torch.tensor(which, device=self.device)
            for first in range(0, m, width):
                block = np.stack([inputs[i][first : first + width] for i in used], dtype=np.float32)
                count = block.shape[1]
                x = pad(torch.from_numpy(block).to(self.device).mT, (0, width - count))
                found = network.forward(architecture, weights, x.index_select(0, owners))[0]
                outputs[rows, first : first + count] = found[:, :count].cpu().numpy()
        return outputs

    def _cohorts(
        self, architecture: Architecture, training: GradientTraining, population: Population
    ) -> Iterator[tuple[Indices, int]]:
        """The nets that train together, and the width to which their batches are padded."""
        sizes = np.minimum(population.n, training.batch_size)
        # On a CPU a net's width follows from its own n, so that its rounding does too.
        # A GPU does better with all cells in one batch.
        widths = _padded(sizes if self.device.type == "cpu" else np.full_like(sizes, sizes.max()))
        for width in np.unique(widths[~population.stopped]).tolist():
            rows = np.flatnonzero((widths == width) & ~population.stopped)
            for part in self._split(rows, _net_bytes(architecture, width)):
                yield part, width

    def _split(self, rows: Indices, net_bytes: int) -> list[Indices]:
        most = max(1, int(self._budget() // net_bytes))
        return np.array_split(rows, -(-len(rows) // most))

    def _budget(self) -> float:
        return CPU_COHORT_BYTES if self.device.type == "cpu" else usable_bytes(self.device)


def _padded(size: Size) -> Size:
    return size + -size % VECTOR


def _net_bytes(architecture: Architecture, width: int) -> int:
    """Roughly what one net needs during a step."""
    windows = sum(layer.windows * layer.fan_in for layer in architecture.layers)
    per_sample = architecture.d + 2 * windows + 3 * architecture.activation_count
    return 4 * (8 * architecture.parameter_count + width * per_sample)
