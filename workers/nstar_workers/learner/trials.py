"""Whole trials of a user's own: one call of a function for each record."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

from nstar.errors import InputError
from nstar.plugins.reach import Reach
from nstar.plugins.signatures import global_generators_kept
from nstar.spec.metrics import TASK_ERROR
from nstar.spec.recipe import Recipe
from nstar.trials import Job, TrialRecord
from nstar_workers.definitions import Definition
from nstar_workers.learner.values import TAKEN, as_error, number, seed_globals
from nstar_workers.streams import Purpose, stream

SEEDS = 2**31 - 1
"""Every library takes a seed below this, even as a signed 32-bit integer."""
_OWN_COLUMNS = ("test_error", "train_error", "param_norm")


def prepare(recipe: Recipe) -> Recipe:
    Definition(recipe.model, recipe.d)
    return recipe


def run(job: Job) -> Iterator[TrialRecord]:
    definition = Definition(job.recipe.model, job.recipe.d)
    if "torch" not in sys.modules and _names_torch(job.recipe):
        import_module("torch")  # the function may import it, which is too late for it to be seeded
    with global_generators_kept():  # once, as it takes longer than a slight trial
        for n, seed in job.trials:
            had_torch = "torch" in sys.modules
            returned, seconds = _call(job.recipe, n, seed)
            if not had_torch and "torch" in sys.modules:  # as here, where a library did
                returned, seconds = _call(job.recipe, n, seed)
            yield _record(definition, returned, job.recipe.metric, n=n, seed=seed, seconds=seconds)


def fit(recipe: Recipe, n: int, seed: int) -> NoReturn:
    raise InputError(f"trial {recipe.model.kind!r} returns only numbers, and no model")


def call(recipe: Recipe, n: int, seed: int) -> tuple[Any, float]:
    """What the function returns, and its seconds."""
    with global_generators_kept():
        return _call(recipe, n, seed)


def _call(recipe: Recipe, n: int, seed: int) -> tuple[Any, float]:
    definition, own = Definition(recipe.model, recipe.d), own_seed(recipe, seed)
    if recipe.device == "cuda" and (torch := sys.modules.get("torch")):
        torch.cuda.manual_seed_all(own)
    seed_globals(own)
    started = time.perf_counter()
    return definition(n=n, seed=own), time.perf_counter() - started


def own_seed(recipe: Recipe, seed: int) -> int:
    """Each root seed has a run of consecutive seeds, and its pilots another."""
    if not (recipe.root_seed or recipe.pilot):
        return seed
    rng = stream(recipe.root_seed, Purpose.INIT, int(recipe.pilot))
    return (int(rng.integers(2**20, SEEDS - 2**20)) + seed) % SEEDS


@lru_cache(maxsize=64)
def _names_torch(recipe: Recipe) -> bool:
    return "torch" in Reach(Definition(recipe.model, recipe.d).function).packages


def _record(definition: Definition, returned: Any, metric: str | None, **place: Any) -> TrialRecord:
    defining = metric or "test_error"
    if not isinstance(returned, Mapping):
        returned = {"test_error": number(definition, returned, " and not a mapping")}
    for name in returned:
        if not (isinstance(name, str) and 0 < len(name.strip()) <= 100 and name.isprintable()):
            raise definition.fault(f"returned the key {name!r:.100}, which cannot name a column")
        if name in TAKEN and name not in _OWN_COLUMNS:
            raise definition.fault(f"returned {name!r}, which is a column of the trials; rename it")
    values = {name: number(definition, v, f" for {name!r}") for name, v in returned.items()}
    if math.inf in (values.get("test_error"), values.get(defining)):
        return TrialRecord.diverged(**place, extras={})
    if defining not in values:
        raise definition.fault(f"returned no {defining!r}, but only {', '.join(values) or '{}'}")
    for name, value in values.items():
        if math.isnan(value):
            raise definition.fault(f"returned NaN for {name!r}; if it diverged, return math.inf")
        if name in (defining, *_OWN_COLUMNS):
            values[name] = as_error(definition, value, f" for {name!r}")
    extras = {name: value for name, value in values.items() if name not in _OWN_COLUMNS}
    if metric and "test_error" in values:
        extras[TASK_ERROR] = values["test_error"]
    norm = values.get("param_norm", math.inf)
    return TrialRecord(
        **place,
        state="done",
        train_error=values.get("train_error", math.inf),
        test_error=values[defining],
        param_norm=norm if math.isfinite(norm) else None,
        extras=extras,
    )
