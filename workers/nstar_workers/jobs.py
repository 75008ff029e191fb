"""The two things that a worker is asked to do."""

from dataclasses import replace

from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers import catalog
from nstar_workers.engines.choice import fastest_on_gpu


def prepare(recipe: Recipe) -> Recipe:
    """Check that this worker can run the recipe, and settle an engine that is still ``auto``."""
    catalog.learner(recipe)
    catalog.source(recipe, seed=0)
    return replace(recipe, engine=fastest_on_gpu(recipe)) if recipe.engine == "auto" else recipe


def run_job(job: Job) -> list[TrialRecord]:
    """One record for each trial of the job, in its order. A job too large for memory is split."""
    try:
        return catalog.learner(job.recipe)(job)
    except MemoryError:
        if len(job.trials) == 1:
            raise
    # Outside the handler, so that the failed attempt's arrays are freed first.
    half = len(job.trials) // 2
    parts = (job.trials[:half], job.trials[half:])
    return [record for part in parts for record in run_job(replace(job, trials=part))]
