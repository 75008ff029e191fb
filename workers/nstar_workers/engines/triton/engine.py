"""Launches the kernel on cohorts. Outputs come from the batched engine."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nstar.architecture import Architecture
from nstar.spec.base import Device
from nstar.spec.training import GradientTraining
from nstar_workers.engines.batched.engine import BatchedEngine, norm_terms
from nstar_workers.engines.cohort import Cohort, Pool, in_parts
from nstar_workers.engines.devices import usable_bytes
from nstar_workers.engines.interface import Indices, Population
from nstar_workers.engines.triton import kernel
from nstar_workers.engines.triton.stages import plan_of

MOST_SAMPLES = 64
"""A larger batch goes through the net in blocks of this many."""
TILE = 4096
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1}
"""One stage: loads must not be moved ahead of the barriers that they wait behind."""


class TritonCohort(Cohort):
    """One launch takes every net through up to ``STRETCH`` steps."""

    def __init__(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        *,
        root_seed: int,
        tile: int = TILE,
    ) -> None:
        # Shapes follow from the recipe alone, so it is compiled once, and rounds alike for any n.
        block = min(MOST_SAMPLES, max(16, 1 << (training.batch_size - 1).bit_length()))
        largest = min(training.batch_size, int(population.n.max()))
        width = largest + -largest % block
        terms = norm_terms(architecture)
        super().__init__(training, population, pool, terms, root_seed=root_seed, width=width)
        descent, plan = self.descent, plan_of(architecture)
        self.arguments: dict[str, Any] = {
            "all_params": descent.params,
            "all_first_moments": descent.first_moment,
            "all_second_moments": descent.second_moment,
            "all_gradients": torch.empty_like(descent.params),
            "scratch": descent.params.new_empty((len(descent.lr), 2, plan.last.above + 1, block)),
            "loss_sums": self.loss_sums,
            "lrs": descent.lr,
            "x": pool.x,
            "y": pool.y,
            "first_rows": self.first_rows,
            "batch_sizes": self.batch_sizes,
            "which_order": self.which_order,
            "batches": self.batches,
            "rates": self.rates,
            "orders": self.batches.shape[1],
            "width": width,
            "momentum": float(training.momentum),
            "weight_decay": float(training.weight_decay),
            "penalty": float(training.penalty),
            "clip_norm": float(training.clip_norm or np.inf),
            "output_bound": float(training.output_bound or np.inf),
            "loss_bound": float(training.loss_bound or np.inf),
            "PLAN": plan,
            "ROW": descent.params.stride(0),
            "ADAM": training.optimizer == "adam",
            "S": block,
            "TILE": tile,
        }

    def take_steps(self, first: int, count: int) -> None:
        kernel.train[(len(self.loss_sums),)](count=count, **self.arguments, **LAUNCH_OPTIONS)


class TritonEngine(BatchedEngine):
    """Trains strided nets. On a CPU it needs Triton's interpreter, which is for tests."""

    def __init__(self, *, device: Device, tile: int = TILE) -> None:
        super().__init__(device=device)
        self._tile = tile

    def _cohort(
        self,
        architecture: Architecture,
        training: GradientTraining,
        population: Population,
        pool: Pool,
        root_seed: int,
    ) -> Cohort:
        return TritonCohort(
            architecture, training, population, pool, root_seed=root_seed, tile=self._tile
        )

    def _groups(self, architecture: Architecture, batch_sizes: Indices) -> Iterator[Indices]:
        rows = architecture.d + architecture.activation_count + 1
        net_bytes = 4 * (8 * architecture.parameter_count + 2 * MOST_SAMPLES * rows)
        yield from in_parts(np.arange(len(batch_sizes)), usable_bytes(self.device) / net_bytes)
