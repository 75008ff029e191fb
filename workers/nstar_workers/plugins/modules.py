"""Trials of a plug-in's ``nn.Module``: build, train, choose, measure."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from nstar.plugins.faults import SOURCE_FILES, place_of
from nstar.spec.plugins import ModuleModel
from nstar.spec.training import GradientTraining
from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.datasets import Dataset
from nstar_workers.definitions import Definition, global_seed
from nstar_workers.engines.cohort import Pool
from nstar_workers.engines.devices import memory_errors
from nstar_workers.engines.interface import Population
from nstar_workers.engines.module import (
    ModuleEngine,
    Traits,
    examine,
    flat_params,
    reseed,
    trainable,
)
from nstar_workers.engines.steps import checkpoints
from nstar_workers.networks.learner import diverged_record, trace_of, training_loss
from nstar_workers.networks.race import Race, race
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats

GROUP_BYTES = 256 * 2**20
"""Training data and optimiser state held at once, unless one trial alone needs more."""
PROBE_SAMPLES = 7

Trial = tuple[int, int]


def run(job: Job) -> list[TrialRecord]:
    builder = builder_of(job.recipe)
    records: dict[Trial, TrialRecord] = {}
    waiting = sorted(set(job.trials))
    state = 32 * builder.training.candidates * builder.parameter_count
    size = max(1, GROUP_BYTES // (state + 12 * waiting[-1][0] * job.recipe.d))
    for first in range(0, len(waiting), size):
        started, trials = time.perf_counter(), waiting[first : first + size]
        measured = _records(builder, trials)
        seconds = (time.perf_counter() - started) / len(trials)
        records |= {(r.n, r.seed): replace(r, seconds=seconds) for r in measured}
    return [records[trial] for trial in job.trials]


def rehearse(recipe: Recipe) -> None:
    builder_of(recipe)


class Builder:
    """Makes instances of a recipe's module, having checked that it can be trained."""

    def __init__(self, recipe: Recipe) -> None:
        assert isinstance(recipe.model, ModuleModel)
        assert isinstance(recipe.training, GradientTraining)
        self.recipe, self.model, self.training = recipe, recipe.model, recipe.training
        # A size that no width of the module's is likely to share, so that a wrong axis shows.
        rows = min(PROBE_SAMPLES + (recipe.d == PROBE_SAMPLES), recipe.task.most_samples() or 8)
        x = Dataset(recipe, 0).train(rows).x
        self._x = torch.tensor(x, dtype=torch.float32, device=recipe.device)
        with self.running() as definition:
            module = self.build(definition, 0)
            self._check(definition, module)
            self.parameter_count = len(flat_params(module))
            self.traits: Traits = examine(lambda seed: self.build(definition, seed), self._x)

    @contextmanager
    def running(self) -> Iterator[Definition]:
        """Whatever is raised within is put down to the plug-in."""
        definition = Definition(self.model, self.recipe.d)
        devices = [torch.cuda.current_device()] if self.recipe.device == "cuda" else []
        with definition.blamed(), memory_errors(), torch.random.fork_rng(devices):
            yield definition

    def build(self, definition: Definition, seed: int) -> nn.Module:
        reseed(seed)
        with global_seed(seed):
            module = definition(
                outputs=self.recipe.task.signature(self.recipe.d).outputs,
                shape=tuple(self._x.shape[1:]),
            )
            if not isinstance(module, nn.Module):
                raise definition.fault(
                    f"returned {type(module).__name__}, and not a torch.nn.Module. "
                    "For an estimator, annotate the return type, as in -> BaseEstimator"
                )
            module = module.float().to(self.recipe.device)
            if any(map(nn.parameter.is_lazy, module.parameters())):
                with torch.no_grad():
                    module.eval()(self._x.clone())
        return module

    def _check(self, definition: Definition, module: nn.Module) -> None:
        params = trainable(module).values()
        if not params or any(p.is_complex() for p in params):
            raise definition.fault("must have trainable parameters, and only real ones")
        if self.build(definition, 1) is module:
            raise definition.fault("returns the same module on every call; build a new one")
        forward = place_of(module.forward)
        place = forward if any(path in forward for path in SOURCE_FILES) else None
        batch, outputs = len(self._x), self.recipe.task.signature(self.recipe.d).outputs
        shapes = [(batch,), (batch, 1)] if outputs == 1 else [(batch, outputs)]
        for mode in (False, True):
            found = module.train(mode)(self._x.clone())
            if not isinstance(found, torch.Tensor) or tuple(found.shape) not in shapes:
                what = (
                    f"shape {tuple(found.shape)}"
                    if torch.is_tensor(found)
                    else type(found).__name__
                )
                hint = "" if outputs == 1 else ", a column for each class: take a parameter outputs"
                raise definition.fault(
                    f"returned {what} for inputs of shape {tuple(self._x.shape)}; "
                    f"it must return {' or '.join(map(str, shapes))}{hint}",
                    place,
                )
        if not found.requires_grad:
            raise definition.fault(
                "has outputs that no gradient reaches its parameters from", place
            )


builder_of = lru_cache(maxsize=32)(Builder)


def _records(builder: Builder, trials: Sequence[Trial]) -> list[TrialRecord]:
    recipe, training = builder.recipe, builder.training
    largest = {seed: n for n, seed in trials}
    datasets = {seed: Dataset(recipe, seed) for seed in largest}
    data = [datasets[seed].train(n) for seed, n in largest.items()]
    places = {seed: place for place, seed in enumerate(largest)}
    with builder.running() as definition:
        # Nets as [trial, learning rate, restart]. Every rate starts from the same draws.
        modules = [
            builder.build(definition, state)
            for _, seed in trials
            for state in restart_seeds(recipe, seed, training.restarts) * len(training.rates)
        ]
        params = [flat_params(module) for module in modules]
        if any(len(row) != builder.parameter_count for row in params):
            raise definition.fault("builds modules whose sizes differ from call to call")
        engine = ModuleEngine(
            modules,
            builder.traits,
            training,
            Pool.of(data, torch.device(recipe.device)),
            np.repeat([places[seed] for _, seed in trials], training.candidates),
            root_seed=recipe.root_seed,
        )
        population = Population.start(
            np.stack(params),
            lr=np.tile(np.repeat(training.rates, training.restarts), len(trials)),
            dataset=np.arange(len(modules)),
            n=np.repeat([n for n, _ in trials], training.candidates),
        )
        result = race(training, population, engine.advance)
        return [
            _record(builder, engine, result, index, trial, datasets[trial[1]])
            for index, trial in enumerate(trials)
        ]


def restart_seeds(recipe: Recipe, seed: int, restarts: int) -> list[int]:
    rng = stream(recipe.root_seed, Purpose.INIT, recipe.d, seed)
    return rng.integers(2**32, size=restarts).tolist()


def _record(
    builder: Builder, engine: ModuleEngine, result: Race, index: int, trial: Trial, dataset: Dataset
) -> TrialRecord:
    """The trial's net of lowest training objective, measured in evaluation mode."""
    training, (n, seed) = builder.training, trial
    train, test = dataset.train(n), dataset.test()
    bound = training.output_bound or np.inf

    def predict(net: int, x: Floats, y: Floats) -> Floats:
        return np.clip(engine.predict(net, result.params[net], x).reshape(y.shape), -bound, bound)

    nets = np.arange(training.candidates) + index * training.candidates
    last = nets, result.reached[nets] - 1
    norms = dict(zip(nets.tolist(), result.norm[last].tolist(), strict=True))
    broken = ~np.isfinite(result.loss[last] + result.norm[last])
    fitted = {net: predict(net, *train) for net in nets[result.finalist[nets] & ~broken].tolist()}
    labels = train.y.reshape(1, -1)
    objectives = {
        net: training_loss(training, h.reshape(1, -1), labels)[0] + training.penalty * norms[net]
        for net, h in fitted.items()
        if np.isfinite(h).all()
    }
    extras = {"diverged_candidates": float(broken.sum() + len(fitted) - len(objectives))}
    if not objectives:
        return diverged_record(n, seed, extras)
    best = min(objectives, key=objectives.__getitem__)
    if not np.isfinite(test_error := dataset.error(predict(best, *test), test.y)):
        return diverged_record(n, seed, extras)
    marks = checkpoints(training.steps)
    extras |= {
        "lr": training.rates[best % training.candidates // training.restarts],
        "steps": float(marks[result.reached[best] - 1]),
        "vmap": float(builder.traits.stackable),
    }
    return TrialRecord(
        n=n,
        seed=seed,
        state="done",
        train_error=dataset.error(fitted[best], train.y),
        test_error=test_error,
        param_norm=norms[best],
        seconds=0.0,
        extras=extras,
        trace=trace_of(result, best, marks),
    )
