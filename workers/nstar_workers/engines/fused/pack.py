"""One vector's worth of nets in training."""

import ctypes
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nstar.architecture import Architecture
from nstar.spec.training import GradientTraining
from nstar_workers.engines import steps
from nstar_workers.engines.fused.compiler import Compiled
from nstar_workers.engines.fused.feed import Feed
from nstar_workers.engines.fused.lanes import aligned, on_lanes
from nstar_workers.engines.fused.layout import Layout
from nstar_workers.engines.fused.optimizer import Arguments
from nstar_workers.engines.interface import Indices, ModelBatch
from nstar_workers.tasks.source import Floats

MULTIPLY_ADDS_PER_CALL = 10**8
"""About a tenth of a second. Python can only be interrupted between compiled calls."""
STATE = ("params", "first_moment", "second_moment")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What all packs of one batch have in common."""

    architecture: Architecture
    layout: Layout
    optimizer: Compiled
    tables: dict[str, NDArray[np.generic]]


def tables(
    architecture: Architecture, training: GradientTraining
) -> dict[str, NDArray[np.generic]]:
    """The arrays of :class:`Arguments` that do not depend on the nets or their data."""
    schedule = np.stack([steps.rate_factors(training), np.ones(training.steps)], axis=1)
    if training.optimizer == "adam":
        taken = np.arange(1, training.steps + 1)
        schedule[:, 0] /= -np.expm1(taken * np.log(steps.ADAM_BETAS[0]))
        schedule[:, 1] /= np.sqrt(-np.expm1(taken * np.log(steps.ADAM_BETAS[1])))
    starts = [part.start for parts in architecture.slices for part in parts]
    starts += [architecture.readout.start, architecture.parameter_count]
    alphas = [alpha for layer in architecture.layers for alpha in (1, layer.bias_weight)]
    clip_norm = training.clip_norm or np.inf
    return {
        "schedule": schedule.astype(np.float32),
        "starts": np.array(starts, dtype=np.int32),
        "alphas": _floats(*alphas, 1),
        "settings": _floats(training.penalty, clip_norm, training.weight_decay, training.momentum),
    }


def _floats(*values: float) -> Floats:
    with np.errstate(over="ignore"):
        return np.array(values, dtype=np.float32)


class Pack:
    """The nets ``assignment.ravel()`` of a batch, one on each lane."""

    def __init__(
        self,
        config: TrainConfig,
        gradient: Compiled,
        batch: ModelBatch,
        state: Floats,
        assignment: Indices,
    ) -> None:
        self.nets = assignment.ravel()
        training, layout, lanes = batch.spec.training, config.layout, assignment.size
        feed = Feed(batch, assignment)
        # Compiled code is given bare addresses, so their owners must live as long as the pack.
        self._config, self._gradient, self._feed = config, gradient, feed
        loss_bound = training.loss_bound or np.inf
        self._readings = aligned(5, lanes)
        self._readings[4] = 1
        self._state = {name: on_lanes(state[i, self.nets]) for i, name in enumerate(STATE)}
        self._arrays: dict[str, NDArray[np.generic]] = {
            **config.tables,
            **self._state,
            **feed.arrays,
            "grads": aligned(config.architecture.parameter_count, lanes),
            "lr": on_lanes(batch.lr[self.nets, None]),
            "records": aligned(layout.block * layout.record, lanes),
            "bounds": _floats(
                training.output_bound or np.inf, loss_bound * loss_bound, 1 / feed.batch
            ),
            "readings": self._readings,
        }
        self._arguments = Arguments(
            gradient=gradient.address,
            terms=len(config.tables["alphas"]),
            adam=training.optimizer == "adam",
            penalised=training.penalty > 0,
            halved=layout.halved,
            clipped=training.clip_norm is not None,
            **feed.counts,
            **{name: array.ctypes.data for name, array in self._arrays.items()},
        )
        step_work = 3 * feed.batch * config.architecture.multiply_adds
        self._steps_per_call = max(1, MULTIPLY_ADDS_PER_CALL // step_work)

    def advance(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """Take these steps. Returns each lane's mean loss over them, and its P-norm after them."""
        self._readings[1:3] = 0
        for first in range(start, stop, self._steps_per_call):
            count = min(self._steps_per_call, stop - first)
            self._config.optimizer(ctypes.addressof(self._arguments), first, count)
        return self._readings[1] / np.float32(stop - start), self._readings[3].copy()

    def save(self, state: Floats, lanes: NDArray[np.bool_]) -> None:
        """Copy the nets on these lanes back to their rows."""
        for rows, vectors in zip(state, self._state.values(), strict=True):
            rows[self.nets[lanes]] = vectors.T[lanes]
