"""Splits a population into cohorts that suit the device, and takes their steps in torch."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch.nn.functional import pad

from nstar.architecture import Architecture
from nstar.spec.base import Device
from nstar.spec.training import GradientTraining
from nstar_workers.engines.batched import network
from nstar_workers.engines.cohort import Cohort, Pool, Terms, in_parts, train_in_cohorts
from nstar_workers.engines.descent import bounded_residuals
from nstar_workers.engines.devices import Replayed, memory_errors, usable_bytes
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.tasks.source import Floats, Samples

Size = TypeVar("Size", int, Indices)

VECTOR = 16
PREDICTED_TOGETHER = {"cpu": 256, "cuda": 4096}


class BatchedCohort(Cohort):
    """Each step is a few dozen torch calls, which a GPU replays as one graph."""

    def __init__(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        *,
        root_seed: int,
    ) -> None:
        width = _padded(min(int(population.n.max()), training.batch_size))
        terms = norm_terms(architecture)
        super().__init__(training, population, pool, terms, root_seed=root_seed, width=width)
        self._architecture = architecture
        device, sizes = pool.x.device, self.batch_sizes[:, None]
        self._shares = (torch.arange(width, device=device) < sizes).float() / sizes
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._replayed = Replayed() if device.type == "cuda" else None

    def take_steps(self, first: int, count: int) -> None:
        self._cursor.zero_()
        for _ in range(count):
            if self._replayed:
                self._replayed(self.step)
            else:
                self.step()

    def step(self) -> None:
        net, params = self._architecture, self.descent.params
        x, y = self.gather(self.batches.index_select(0, self._cursor)[0])
        outputs, features, tape = network.forward(net, params, x.mT)
        residuals, slope = bounded_residuals(self.training, outputs, y)
        self.loss_sums.add_((residuals * residuals * self._shares).sum(1), alpha=0.5)
        blocks = network.backward(net, params, features, tape, slope * self._shares)
        self.descend(blocks, self.rates.index_select(0, self._cursor)[0])
        self._cursor.add_(1)


class BatchedEngine:
    """Trains any built-in architecture. See :class:`~nstar_workers.engines.interface.Engine`."""

    def __init__(self, *, device: Device) -> None:
        self.device = torch.device(device)

    @memory_errors()
    @torch.inference_mode()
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
        pool = Pool.of(data, self.device)
        return train_in_cohorts(
            training,
            population,
            self._groups(architecture, np.minimum(population.n, training.batch_size)),
            lambda nets: self._cohort(architecture, training, nets, pool, root_seed),
            start=start,
            checkpoints=checkpoints,
        )

    @torch.inference_mode()
    def predict(
        self, architecture: Architecture, params: Floats, inputs: Sequence[Floats], dataset: Indices
    ) -> Floats:
        m, budget = len(inputs[0]), usable_bytes(self.device)
        width = min(_padded(m), PREDICTED_TOGETHER[self.device.type])
        while width > VECTOR and budget < _net_bytes(architecture, width):
            width = _padded(width // 2)
        outputs = np.empty((len(params), m), dtype=np.float32)

        @memory_errors()
        def fill(rows: Indices) -> None:
            weights = torch.tensor(params[rows], dtype=torch.float32, device=self.device)
            used, which = np.unique(dataset[rows], return_inverse=True)
            owners = torch.tensor(which, device=self.device)
            for first in range(0, m, width):
                block = np.stack([inputs[i][first : first + width] for i in used], dtype=np.float32)
                count = block.shape[1]
                x = pad(torch.from_numpy(block).to(self.device).mT, (0, width - count))
                found = network.forward(architecture, weights, x.index_select(0, owners))[0]
                outputs[rows, first : first + count] = found[:, :count].cpu().numpy()

        waiting = in_parts(np.arange(len(params)), budget / _net_bytes(architecture, width))
        while waiting:
            try:
                fill(rows := waiting.pop())
            except MemoryError:
                if len(rows) == 1:
                    raise
                waiting += np.array_split(rows, 2)
        return outputs

    def _cohort(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        root_seed: int,
    ) -> Cohort:
        return BatchedCohort(architecture, training, population, pool, root_seed=root_seed)

    def _groups(self, architecture: Architecture, batch_sizes: Indices) -> Iterator[Indices]:
        # On a CPU a net's padding follows from its own n, so that its rounding does too.
        # A GPU does better with all cells in one batch.
        widths = _padded(batch_sizes)
        widths = widths if self.device.type == "cpu" else np.full_like(widths, widths.max())
        for width in np.unique(widths).tolist():
            most = usable_bytes(self.device) / _net_bytes(architecture, width)
            yield from in_parts(np.flatnonzero(widths == width), most)


def norm_terms(architecture: Architecture) -> Terms:
    """Those of the P-norm, in the parameters' order."""
    terms = []
    for layer, (weights, biases) in zip(architecture.layers, architecture.slices, strict=True):
        terms += [(weights, 1.0), (biases, layer.bias_weight)]
    return [*terms, (architecture.readout, 1.0)]


def _padded(size: Size) -> Size:
    return size + -size % VECTOR


def _net_bytes(architecture: Architecture, width: int) -> int:
    """Roughly what one net needs during a step."""
    windows = sum(layer.windows * layer.fan_in for layer in architecture.layers)
    per_sample = architecture.d + 2 * windows + 3 * architecture.activation_count
    return 4 * (8 * architecture.parameter_count + width * per_sample)
