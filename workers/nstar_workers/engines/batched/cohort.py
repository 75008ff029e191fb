"""Nets that train together, with all their state on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from nstar.architecture import Architecture
from nstar.spec.training import GradientTraining
from nstar_workers.engines.batched import network
from nstar_workers.engines.batched.descent import Descent, bounded_residuals, step_sizes
from nstar_workers.engines.devices import Replayed
from nstar_workers.engines.interface import Population
from nstar_workers.engines.steps import batch_order
from nstar_workers.tasks.source import Samples

STRETCH = 256
"""Steps whose batches and rates go to the device together."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Data sets end to end on a device."""

    x: Tensor
    y: Tensor
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, data: Sequence[Samples], device: torch.device) -> Self:
        x, y = (np.concatenate(parts, dtype=np.float32) for parts in zip(*data, strict=True))
        starts = np.cumsum([0, *(len(samples.x) for samples in data)], dtype=np.int64)
        return cls(
            x=torch.from_numpy(x).to(device), y=torch.from_numpy(y).to(device), starts=starts
        )


class Cohort:
    """What any way of taking steps on a device starts from.

    Batches are padded to ``width`` with a net's first sample, which then counts for nothing.
    """

    def __init__(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        *,
        root_seed: int,
        width: int,
    ) -> None:
        self.architecture, self.training, self.pool = architecture, training, pool
        device = pool.x.device
        self.descent = Descent(training, population, device)
        sizes, which = np.unique(population.n, return_inverse=True)
        self._orders = [
            batch_order(root_seed, int(n), training.batch_size, training.steps) for n in sizes
        ]
        self._step_sizes = step_sizes(training)
        self.first_rows = torch.tensor(pool.starts[population.dataset], device=device)
        self.which_order = torch.tensor(which, dtype=torch.int64, device=device)
        counts = np.minimum(population.n, training.batch_size)
        self.batch_sizes = torch.tensor(counts, dtype=torch.int32, device=device)
        self.batches = torch.zeros((STRETCH, len(sizes), width), dtype=torch.int32, device=device)
        self.rates = torch.zeros((STRETCH, 2), dtype=torch.float32, device=device)
        self.loss_sums = torch.zeros(len(counts), dtype=torch.float32, device=device)

    def advance(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Take these steps. Returns each net's mean loss over them, and its P-norm after."""
        self.loss_sums.zero_()
        for first in range(start, stop, STRETCH):
            count = min(STRETCH, stop - first)
            batches = np.zeros((count, *self.batches.shape[1:]), dtype=np.int32)
            for index, order in enumerate(self._orders):
                batches[:, index, : order.shape[1]] = order[first : first + count]
            self.batches[:count].copy_(torch.from_numpy(batches))
            self.rates[:count].copy_(torch.from_numpy(self._step_sizes[first : first + count]))
            self.take_steps(count)
        norm = sum(alpha * length for _, alpha, length in self.blocks())
        assert isinstance(norm, Tensor)
        return self.loss_sums / (stop - start), norm[:, 0]

    def take_steps(self, count: int) -> None:
        """Use the first ``count`` rows of ``batches`` and ``rates``, adding to ``loss_sums``."""
        raise NotImplementedError

    def blocks(self) -> list[tuple[slice, float, Tensor]]:
        """The terms of the P-norm: where each lies, its weight, and its 2-norms ``[nets, 1]``."""
        net, params = self.architecture, self.descent.params
        terms = [(net.readout, 1.0)]
        for layer, (weights, biases) in zip(net.layers, net.slices, strict=True):
            terms += [(weights, 1.0), (biases, layer.bias_weight)]
        return [
            (block, alpha, params[:, block].square().sum(1, keepdim=True).sqrt())
            for block, alpha in terms
        ]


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
        width: int,
    ) -> None:
        super().__init__(architecture, training, population, pool, root_seed=root_seed, width=width)
        device, sizes = pool.x.device, self.batch_sizes[:, None]
        self._shares = (torch.arange(width, device=device) < sizes).float() / sizes
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._replayed = Replayed() if device.type == "cuda" else None

    def take_steps(self, count: int) -> None:
        self._cursor.zero_()
        for _ in range(count):
            if self._replayed:
                self._replayed(self.step)
            else:
                self.step()

    def step(self) -> None:
        net, params = self.architecture, self.descent.params
        batches = self.batches.index_select(0, self._cursor)[0].index_select(0, self.which_order)
        rows = (batches + self.first_rows[:, None]).flatten()
        x = self.pool.x.index_select(0, rows).view(len(params), -1, net.d).mT
        y = self.pool.y.index_select(0, rows).view(len(params), -1)

        outputs, features, tape = network.forward(net, params, x)
        residuals, slope = bounded_residuals(self.training, outputs, y)
        self.loss_sums.add_((residuals * residuals * self._shares).sum(1), alpha=0.5)
        blocks = network.backward(net, params, features, tape, slope * self._shares)
        gradient = pad(torch.cat(blocks, dim=1), (0, params.shape[1] - net.parameter_count))
        if self.training.penalty:
            for block, alpha, length in self.blocks():
                pull = torch.where(length > 0, self.training.penalty * alpha / length, 0.0)
                gradient[:, block].add_(params[:, block] * pull)
        self.descent.step(gradient, self.rates.index_select(0, self._cursor)[0])
        self._cursor.add_(1)
