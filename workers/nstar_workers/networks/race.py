"""Training the candidates of some trials, and dropping those that can no longer be chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.engines.steps import checkpoints
from nstar_workers.tasks.source import Floats

Advance = Callable[[Population, int, Sequence[int]], Progress]
"""Trains a population from a step through some checkpoints."""

STOP_REVIEW = 4
"""With ``stop_loss``, finished trials give up their lanes every so many checkpoints."""


@dataclass(frozen=True, kw_only=True)
class Race:
    """The end of training. Arrays have a row for each net that started."""

    params: Floats
    loss: Floats
    """``[nets, checkpoints]``, as is ``norm``. NaN where a net was no longer training."""
    norm: Floats
    reached: Indices
    """How many checkpoints each net passed."""
    finalist: NDArray[np.bool_]
    """Nets that may be chosen."""


def race(training: GradientTraining, population: Population, advance: Advance) -> Race:
    """Train nets laid out as ``[trial, learning rate, restart]``.

    Every decision compares the nets of one trial, so no trial depends on its neighbours.
    """
    marks = checkpoints(training.steps)
    nets = len(population.params)
    result = Race(
        params=np.empty_like(population.params),
        loss=np.full((nets, len(marks)), np.nan),
        norm=np.full((nets, len(marks)), np.nan),
        reached=np.zeros(nets, dtype=np.intp),
        finalist=np.zeros(nets, dtype=np.bool_),
    )
    cuts = _cuts(training, marks)
    reviews = range(STOP_REVIEW, len(marks), STOP_REVIEW) if training.stop_loss else ()
    alive, done = np.arange(nets), 0
    for pause in sorted({*cuts, *reviews, len(marks)}):
        progress = advance(population, marks[done - 1] if done else 0, marks[done:pause])
        result.params[alive] = progress.population.params
        result.loss[alive, done:pause] = progress.loss
        result.norm[alive, done:pause] = progress.norm
        result.reached[alive] = done = pause
        rows = np.arange(len(alive))
        if training.stop_loss and progress.population.stopped.any():
            rows = rows[~_end_stopped_trials(training, result, alive, progress.population.stopped)]
        if pause in cuts and len(rows):
            rows = rows[_survivors(training, result, alive[rows], pause, keep=cuts[pause])]
        alive = alive[rows]
        if pause == len(marks) or not len(alive):
            break
        population = progress.population.take(rows)
    result.finalist[alive] = True
    return result


def _cuts(training: GradientTraining, marks: Sequence[int]) -> dict[int, int]:
    """After how many checkpoints restarts are dropped, and how many are then left."""
    return {
        passed: kept
        for share, kept in training.rounds()
        if (passed := int(np.searchsorted(marks, share * training.steps)) + 1) < len(marks)
    }


def _survivors(
    training: GradientTraining, result: Race, alive: Indices, passed: int, *, keep: int
) -> Indices:
    # Each learning rate keeps its own best: early on, a small rate trails whatever its promise.
    with np.errstate(invalid="ignore"):
        objective = (
            result.loss[alive, passed - 1] + training.penalty * result.norm[alive, passed - 1]
        )
    groups = len(np.unique(alive // training.restarts))
    ranked = np.argsort(objective.reshape(groups, -1), axis=1, kind="stable")  # NaN sorts last
    return (np.sort(ranked[:, :keep]) + ranked.shape[1] * np.arange(groups)[:, None]).ravel()


def _end_stopped_trials(
    training: GradientTraining, result: Race, alive: Indices, stopped: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Make finalists of the first nets of each trial to stop. Says which nets' trials are over."""
    assert training.stop_loss is not None
    # Engines compare in float32 or in float64, and the two can differ in the last place.
    met = result.loss[alive] <= max(training.stop_loss, float(np.float32(training.stop_loss)))
    never = met.shape[1] + 1
    stopped_at = np.where(stopped, met.argmax(axis=1) + 1, never)
    by_trial = stopped_at.reshape(len(np.unique(alive // training.candidates)), -1)
    earliest = by_trial.min(axis=1).repeat(by_trial.shape[1])
    first = stopped & (stopped_at == earliest)
    result.finalist[alive[first]] = True
    result.reached[alive[stopped]] = stopped_at[stopped]
    return earliest < never
