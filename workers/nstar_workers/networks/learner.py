"""A job of built-in networks: draw data, initialise, train, choose, measure."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from nstar.errors import InputError
from nstar.spec.networks import Network
from nstar.spec.training import GradientTraining
from nstar.trials import Job, Recipe, Trace, TrialRecord
from nstar_workers.datasets import Dataset
from nstar_workers.engines import choice
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.engines.steps import checkpoints
from nstar_workers.jobs import prepare
from nstar_workers.models import _norms as norms
from nstar_workers.models._initialisation import PROBE_SAMPLES, initialise
from nstar_workers.networks.net import Net
from nstar_workers.networks.race import Race, race
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats, Samples

GROUP_BYTES = {"cpu": 192 * 2**20, "cuda": 2**31}
"""Training data and optimiser state held at once, unless one trial alone needs more."""
TEST_BYTES = 32 * 2**20
"""Test inputs held at once, likewise."""

Trial = tuple[int, int]
"""``(n, seed)``."""


def run(job: Job) -> list[TrialRecord]:
    """One record for each trial of the job, in its order."""
    records: dict[Trial, TrialRecord] = {}
    for trials in _groups(job):
        started = time.perf_counter()
        measured = _Group(job.recipe, trials).records()
        # Trials train side by side, so the time is shared out as their estimates suggest.
        estimates = {n: job.recipe.seconds(n) for n in {n for n, _ in trials}}
        scale = (time.perf_counter() - started) / sum(estimates[n] for n, _ in trials)
        for trial, record in zip(trials, measured, strict=True):
            records[trial] = replace(record, seconds=scale * estimates[record.n])
    return [records[trial] for trial in job.trials]


def fit(recipe: Recipe, *, n: int, seed: int = 0) -> Net:
    """The net that one trial keeps. It has no ``output_bound``: clip its outputs if need be."""
    if not isinstance(recipe.model, Network):
        raise InputError(f"only a cnn, lcn or fcn has a net to return, not {recipe.model.kind}")
    if not 1 <= n <= (recipe.task.most_samples() or n) or seed < 0:
        raise InputError(f"the task has no training set with n={n} and seed={seed}")
    return _Group(prepare(recipe), [(n, seed)]).nets()[0]


def _groups(job: Job) -> Iterator[list[Trial]]:
    """The job's trials by ascending n, in groups that fit in memory and fill whole packs."""
    model, training = job.recipe.model, job.recipe.training
    assert isinstance(model, Network)
    assert isinstance(training, GradientTraining)
    state = 32 * training.candidates * model.architecture(job.recipe.d).parameter_count
    pack = model.seeds_per_pack(training)
    waiting = sorted(set(job.trials))
    while waiting:
        n = np.array([n for n, _ in waiting])
        held = np.cumsum(state + n * (8.0 * job.recipe.d + 16 * training.candidates))
        count = max(1, int(np.searchsorted(held, GROUP_BYTES[job.recipe.device])))
        if pack < count < len(waiting) and n[count - 1] == n[count]:
            count -= (count - int(np.searchsorted(n, n[count]))) % pack
        yield waiting[:count]
        waiting = waiting[count:]


class _Group:
    """Trials, by ascending n, whose nets train together."""

    def __init__(self, recipe: Recipe, trials: Sequence[Trial]) -> None:
        assert isinstance(recipe.model, Network)
        assert isinstance(recipe.training, GradientTraining)
        self.recipe, self.model, self.training = recipe, recipe.model, recipe.training
        self.architecture = self.model.architecture(recipe.d)
        self.engine = choice.engine(recipe.engine, recipe.device)
        self.trials = trials
        largest = {seed: n for n, seed in trials}
        by_seed = {seed: Dataset(recipe, seed) for seed in largest}
        # Kept test sets go first, or drawing the others could evict each just before its turn.
        seeds = sorted(by_seed, key=lambda seed: not by_seed[seed].test_is_kept())
        self.datasets = [by_seed[seed] for seed in seeds]
        self.data = [_float32(by_seed[seed].train(largest[seed])) for seed in seeds]
        places = {seed: place for place, seed in enumerate(seeds)}
        self.dataset = np.array([places[seed] for _, seed in trials], dtype=np.intp)
        self.n = np.array([n for n, _ in trials], dtype=np.intp)

    def records(self) -> list[TrialRecord]:
        result = race(self.training, self._start(), self._advance)
        winners, train_errors, diverged = self._choose(result)
        finite = np.isfinite(train_errors)
        params = np.where(finite[:, None], result.params[winners], np.float32(0))
        test_errors = self._test_errors(params)
        layers = norms.layer_norms(self.architecture, params)
        names = [*(f"norm_layer_{i}" for i in range(1, layers.shape[1])), "norm_readout"]
        operator = norms.operator_norm(self.architecture, params)
        marks = checkpoints(self.training.steps)
        records = []
        for i, ((n, seed), net) in enumerate(zip(self.trials, winners.tolist(), strict=True)):
            extras = {"diverged_candidates": float(diverged[i])}
            if not (finite[i] and np.isfinite(test_errors[i])):
                records.append(diverged_record(n, seed, extras))
                continue
            extras |= dict(zip(names, layers[i].tolist(), strict=True))
            extras["operator_norm"] = float(operator[i])
            extras["lr"] = self.training.rates[
                net % self.training.candidates // self.training.restarts
            ]
            extras["steps"] = float(marks[result.reached[net] - 1])
            record = TrialRecord(
                n=n,
                seed=seed,
                state="done",
                train_error=float(train_errors[i]),
                test_error=float(test_errors[i]),
                param_norm=float(layers[i].sum()),
                seconds=0.0,
                extras=extras,
                trace=trace_of(result, net, marks),
            )
            records.append(record)
        return records

    def nets(self) -> list[Net]:
        result = race(self.training, self._start(), self._advance)
        return [Net(self.architecture, params) for params in result.params[self._choose(result)[0]]]

    def _start(self) -> Population:
        """Nets as ``[trial, learning rate, restart]``. Every rate starts from the same draws."""
        training, starts = self.training, []
        drawn: dict[Trial, Floats] = {}
        for (n, seed), place in zip(self.trials, self.dataset, strict=True):
            probed = min(n, PROBE_SAMPLES)
            if (probed, seed) not in drawn:
                rng = stream(self.recipe.root_seed, Purpose.INIT, self.recipe.d, seed)
                x = self.data[place].x[:probed]
                params = initialise(self.model, self.architecture, x, training.restarts, rng)
                drawn[probed, seed] = params
            starts += [drawn[probed, seed]] * len(training.rates)
        return Population.start(
            np.concatenate(starts),
            lr=np.tile(np.repeat(training.rates, training.restarts), len(self.trials)),
            dataset=self.dataset.repeat(training.candidates),
            n=self.n.repeat(training.candidates),
        )

    def _advance(self, population: Population, start: int, marks: Sequence[int]) -> Progress:
        return self.engine.train(
            self.architecture,
            self.training,
            population,
            self.data,
            root_seed=self.recipe.root_seed,
            start=start,
            checkpoints=marks,
        )

    def _choose(self, result: Race) -> tuple[Indices, Floats, Indices]:
        """Each trial's net of lowest training objective, its error, and how many diverged."""
        candidates = self.training.candidates
        nets = np.arange(len(result.params))
        norm = norms.p_norm(self.architecture, result.params)
        broken = ~np.isfinite(norm) | ~np.isfinite(result.loss[nets, result.reached - 1])
        winners = nets[::candidates].copy()
        errors = np.full(len(self.trials), np.inf)
        standing = nets[result.finalist & ~broken]
        for n, same_n in groupby(standing.tolist(), key=lambda net: self.n[net // candidates]):
            rows = np.array(list(same_n))
            used, dataset = np.unique(self.dataset[rows // candidates], return_inverse=True)
            predicted = self._predict(
                result.params[rows], [self.data[i].x[:n] for i in used], dataset
            )
            labels = np.stack([self.data[i].y[:n] for i in used])[dataset]
            objective = (
                training_loss(self.training, predicted, labels) + self.training.penalty * norm[rows]
            )
            broken[rows] = ~np.isfinite(objective)
            order = np.lexsort((objective, rows // candidates))  # NaN sorts last
            trials, firsts = np.unique(rows[order] // candidates, return_index=True)
            for trial, best in zip(trials, order[firsts], strict=True):
                if np.isfinite(objective[best]):
                    winners[trial] = rows[best]
                    source = self.datasets[self.dataset[trial]]
                    errors[trial] = source.error(predicted[best], labels[best])
        return winners, errors, broken.reshape(-1, candidates).sum(axis=1)

    def _test_errors(self, params: Floats) -> Floats:
        errors = np.empty(len(params))
        at_once = max(1, TEST_BYTES // (4 * self.recipe.test_samples * self.recipe.d))
        for first in range(0, len(self.datasets), at_once):
            tests = [dataset.test() for dataset in self.datasets[first : first + at_once]]
            rows = np.flatnonzero((self.dataset >= first) & (self.dataset < first + at_once))
            rows = rows[np.argsort(self.dataset[rows], kind="stable")]
            dataset = self.dataset[rows] - first
            predicted = self._predict(params[rows], [test.x for test in tests], dataset)
            for row, place, outputs in zip(rows, dataset, predicted, strict=True):
                errors[row] = self.datasets[first + place].error(outputs, tests[place].y)
        return errors

    def _predict(self, params: Floats, inputs: Sequence[Floats], dataset: Indices) -> Floats:
        inputs = [x.astype(np.float32, copy=False) for x in inputs]
        outputs = np.ascontiguousarray(
            self.engine.predict(self.architecture, params, inputs, dataset)
        )
        bound = self.training.output_bound
        return outputs if bound is None else np.clip(outputs, -bound, bound)


def _float32(samples: Samples) -> Samples:
    return Samples(*(part.astype(np.float32, copy=False) for part in samples))


def training_loss(training: GradientTraining, predicted: Floats, labels: Floats) -> Floats:
    """The mean loss, without the penalty, of each row of outputs that are already clipped."""
    squares = np.square(predicted.astype(np.float64) - labels)
    if training.loss_bound is not None:
        squares = np.minimum(squares, training.loss_bound * training.loss_bound)
    return squares.mean(axis=1) / 2


def trace_of(result: Race, net: int, marks: Sequence[int]) -> Trace:
    loss, norm = (values[net, : result.reached[net]] for values in (result.loss, result.norm))
    kept = np.flatnonzero(np.isfinite(loss) & np.isfinite(norm))
    return Trace(
        steps=tuple(marks[i] for i in kept.tolist()),
        loss=tuple(loss[kept].tolist()),
        norm=tuple(norm[kept].tolist()),
    )


def diverged_record(n: int, seed: int, extras: dict[str, float]) -> TrialRecord:
    return TrialRecord(
        n=n,
        seed=seed,
        state="diverged",
        train_error=np.inf,
        test_error=np.inf,
        param_norm=None,
        seconds=0.0,
        extras=extras,
    )
