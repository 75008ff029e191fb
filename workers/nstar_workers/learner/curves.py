"""Trials of a model for which one fit serves every n, such as kernel ridge regression."""

from typing import Any

from nstar.spec.recipe import Recipe
from nstar.trials import Job, TrialRecord
from nstar_workers.definitions import Definition


def dry_run(recipe: Recipe) -> None:
    Definition(recipe.model, recipe.d)()


def run(job: Job) -> list[TrialRecord]:
    return Definition(job.recipe.model, job.recipe.d)().curve(job)


def fit(recipe: Recipe, n: int, seed: int) -> Any:
    return Definition(recipe.model, recipe.d)().fit(recipe, n, seed)
