"""The two things that a worker is asked to do.

``code`` holds the bundles of the recipe's plug-ins as JSON. They come with every call, so a
worker needs no files and no set-up of its own.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nstar.plugins.importing import receive
from nstar.spec.plugins import EstimatorModel, ModuleModel
from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.datasets import Dataset
from nstar_workers.definitions import Definition
from nstar_workers.engines.choice import fastest_on_gpu
from nstar_workers.plugins import learner


def prepare(recipe: Recipe, code: Iterable[str] = ()) -> Recipe:
    """Check that this worker can run the recipe, and settle an engine that is still ``auto``."""
    receive(code)
    _learner(recipe)
    Dataset(recipe, seed=0)
    if isinstance(recipe.model, ModuleModel | EstimatorModel):
        learner.rehearse(recipe)
    return replace(recipe, engine=fastest_on_gpu(recipe)) if recipe.engine == "auto" else recipe


def run_job(job: Job, code: Iterable[str] = ()) -> list[TrialRecord]:
    """One record for each trial of the job, in its order. A job too large for memory is split."""
    receive(code)
    try:
        return _learner(job.recipe)(job)
    except MemoryError:
        if len(job.trials) == 1:
            raise
    # Outside the handler, so that the failed attempt's arrays are freed first.
    half = len(job.trials) // 2
    parts = (job.trials[:half], job.trials[half:])
    return [record for part in parts for record in run_job(replace(job, trials=part))]


def _learner(recipe: Recipe) -> Callable[[Job], list[TrialRecord]]:
    if isinstance(recipe.model, ModuleModel | EstimatorModel):
        return learner.run
    return Definition(recipe.model, recipe.d)()
