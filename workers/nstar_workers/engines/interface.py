"""What every engine for the built-in networks promises.

A step takes the batch's mean of ``min((clip(h, A) - y)**2, B**2) / 2``, adds ``penalty`` times the
P-norm (whose subgradient at a zero block is zero), differentiates, clips as
``torch.nn.utils.clip_grad_norm_`` does, and then steps as ``torch.optim.Adam`` or ``SGD`` does,
weight decay included. Plain autograd in float64 is the reference for all of it.

A net's result never depends on the nets trained beside it, even when those diverge. An engine
that runs out of memory, on any device, raises ``MemoryError``.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nstar.architecture import Architecture
from nstar.spec.training import GradientTraining
from nstar_workers.tasks.source import Floats, Samples

Indices = NDArray[np.intp]


@dataclass(frozen=True, kw_only=True)
class Population:
    """Nets of one architecture part-way through training. Every array has a row per net."""

    params: Floats
    """``[nets, parameter_count]``, float32."""
    first_moment: Floats
    """Adam's mean gradient, or SGD's momentum buffer."""
    second_moment: Floats
    lr: Floats
    dataset: Indices
    """Which data set each net learns from. The candidates of one trial are neighbours."""
    n: Indices
    """Each net learns from the first n samples of its data set."""
    stopped: NDArray[np.bool_]
    """Nets that have met ``stop_loss``, and no longer change."""

    @classmethod
    def start(cls, params: Floats, *, lr: Floats, dataset: Indices, n: Indices) -> Self:
        return cls(
            params=params,
            first_moment=np.zeros_like(params),
            second_moment=np.zeros_like(params),
            lr=lr,
            dataset=dataset,
            n=n,
            stopped=np.zeros(len(params), dtype=np.bool_),
        )

    def take(self, rows: Indices) -> Self:
        return type(self)(**{f.name: getattr(self, f.name)[rows] for f in fields(self)})


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A population after some steps, and ``[nets, checkpoints]`` readings taken on the way."""

    population: Population
    loss: Floats
    """The mean batch loss, without the penalty, over the steps since the checkpoint before."""
    norm: Floats
    """The P-norm at the checkpoint."""


class Engine(Protocol):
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
        """Take steps ``start`` to ``checkpoints[-1] - 1``, leaving ``population`` as it is.

        Batches and learning rates are those of :mod:`nstar_workers.engines.steps`. A net whose
        loss at a checkpoint is at most ``stop_loss`` stops there; its later readings mean nothing.
        Training in one call or in several, cut at checkpoints, gives the same result.
        """

    def predict(
        self, architecture: Architecture, params: Floats, inputs: Sequence[Floats], dataset: Indices
    ) -> Floats:
        """Unclipped outputs ``[nets, m]`` of net i on ``inputs[dataset[i]]``, each ``[m, d]``."""
