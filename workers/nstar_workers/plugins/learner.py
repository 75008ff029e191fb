"""Jobs of a plug-in's model. torch is loaded only for a module, and not for an estimator."""

from importlib import import_module
from types import ModuleType

from nstar.spec.plugins import EstimatorModel
from nstar.trials import Job, Recipe, TrialRecord


def run(job: Job) -> list[TrialRecord]:
    """One record for each trial of the job, in its order."""
    return _learner(job.recipe).run(job)


def rehearse(recipe: Recipe) -> None:
    """Build the model, so that most faults show once and not in every job."""
    _learner(recipe).rehearse(recipe)


def _learner(recipe: Recipe) -> ModuleType:
    name = "estimators" if isinstance(recipe.model, EstimatorModel) else "modules"
    return import_module(f"nstar_workers.plugins.{name}")
