"""Nets that train together with all their state on a device: the frame of the torch engines."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from nstar.spec.training import GradientTraining
from nstar_workers.engines.descent import Descent, step_sizes
from nstar_workers.engines.devices import flushed_denormals, memory_errors
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.engines.steps import batch_order
from nstar_workers.tasks.source import Samples

STRETCH = 256
"""Steps whose batches and rates go to the device together."""

Terms = Sequence[tuple[slice, float]]
"""The blocks of a net's parameters whose 2-norms make up its norm, each with its weight."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Data sets end to end on a device."""

    x: Tensor
    y: Tensor
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, data: Sequence[Samples], device: torch.device) -> Self:
        joined = (np.concatenate(parts, dtype=np.float32) for parts in zip(*data, strict=True))
        x, y = (torch.from_numpy(part).contiguous().to(device) for part in joined)
        return cls(x=x, y=y, starts=np.cumsum([0, *(len(s.x) for s in data)], dtype=np.int64))


class Cohort:
    """What any way of taking steps starts from.

    Batches are padded to ``width`` with a net's first sample, which must count for nothing.
    """

    def __init__(
        self,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        terms: Terms,
        *,
        root_seed: int,
        width: int,
    ) -> None:
        self.training, self.pool, self.terms = training, pool, terms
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

    def advance(self, start: int, stop: int) -> Tensor:
        """Take these steps. ``[2, nets]``: each net's mean loss over them, and its norm after."""
        self.loss_sums.zero_()
        for first in range(start, stop, STRETCH):
            count = min(STRETCH, stop - first)
            batches = np.zeros((count, *self.batches.shape[1:]), dtype=np.int32)
            for index, order in enumerate(self._orders):
                batches[:, index, : order.shape[1]] = order[first : first + count]
            self.batches[:count].copy_(torch.from_numpy(batches))
            self.rates[:count].copy_(torch.from_numpy(self._step_sizes[first : first + count]))
            self.take_steps(first, count)
        norm = torch.zeros_like(self.loss_sums)
        for block, weight in self.terms:
            norm += weight * self._length(block)[:, 0]
        return torch.stack([self.loss_sums / (stop - start), norm])

    def take_steps(self, first: int, count: int) -> None:
        """Use the first ``count`` rows of ``batches`` and ``rates``, adding to ``loss_sums``."""
        raise NotImplementedError

    def finish(self) -> NDArray[np.float32]:
        """The parameters and the two moments, as ``[3, nets, parameters]`` on the host."""
        return self.descent.state()

    def gather(self, batches: Tensor) -> tuple[Tensor, Tensor]:
        """Each net's inputs ``[nets, width, d]`` and labels, given one row of ``batches``."""
        rows = batches.index_select(0, self.which_order) + self.first_rows[:, None]
        x, y = (part.index_select(0, rows.flatten()) for part in (self.pool.x, self.pool.y))
        return x.unflatten(0, rows.shape), y.unflatten(0, rows.shape)

    def descend(self, blocks: Sequence[Tensor], rates: Tensor) -> None:
        """Step on the loss's gradient, given in blocks ``[nets, size]``, and the penalty's."""
        params = self.descent.params
        gradient = torch.cat(list(blocks), dim=1)
        gradient = pad(gradient, (0, params.shape[1] - gradient.shape[1]))
        for block, weight in self.terms if self.training.penalty else ():
            length = self._length(block)
            pull = (self.training.penalty * weight / length).masked_fill_(length == 0, 0)
            gradient[:, block].add_(params[:, block] * pull)
        self.descent.step(gradient, rates)

    def _length(self, block: slice) -> Tensor:
        return self.descent.params[:, block].square().sum(1, keepdim=True).sqrt()


def train_in_cohorts(
    training: GradientTraining,
    population: Population,
    groups: Iterable[Indices],
    cohort_of: Callable[[Population], Cohort],
    *,
    start: int,
    checkpoints: Sequence[int],
) -> Progress:
    """Train each group of rows as a cohort, which sheds nets that stop and splits if need be."""
    after = population.take(np.arange(len(population.params)))
    loss, norm = np.zeros((2, len(after.params), len(checkpoints)), dtype=np.float32)
    edges = (start, *checkpoints)

    @memory_errors()
    @flushed_denormals()
    def run(rows: Indices, first: int) -> int:
        """Train until some net stops, and say how many checkpoints are then behind."""
        cohort = cohort_of(after.take(rows))
        stopped = np.zeros(len(rows), dtype=np.bool_)
        for index in range(first, len(checkpoints)):
            readings = cohort.advance(edges[index], edges[index + 1])
            loss[rows, index], norm[rows, index] = readings.cpu().numpy()
            if training.stop_loss is not None:
                stopped = loss[rows, index] <= training.stop_loss
            if stopped.any():
                break
        # Only now does `after` change, so that a run that fails can be made again in parts.
        state = cohort.finish()
        after.params[rows], after.first_moment[rows], after.second_moment[rows] = state
        after.stopped[rows] = stopped
        return index + 1

    waiting = [(rows, 0) for rows in groups]
    while waiting:
        rows, passed = waiting.pop()
        rows = rows[~after.stopped[rows]]
        if passed == len(checkpoints) or not len(rows):
            continue
        try:
            waiting.append((rows, run(rows, passed)))
        except MemoryError:
            if len(rows) == 1:
                raise
            waiting += [(half, passed) for half in np.array_split(rows, 2)]
    return Progress(population=after, loss=loss, norm=norm)


def in_parts(rows: Indices, most: float) -> list[Indices]:
    """As few equal parts as hold at most that many rows each, and at least one."""
    return np.array_split(rows, -(-len(rows) // max(1, int(most)))) if len(rows) else []
