"""The things that a worker is asked to do.

``code`` holds the recipe's plug-ins. They come with every call, so a worker needs no files and no
set-up of its own.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from nstar.plugins.importing import receive
from nstar.plugins.returning import dumps
from nstar.spec.findings import Findings
from nstar.spec.pieces import Making
from nstar.spec.recipe import Recipe
from nstar.trials import Job, TrialRecord
from nstar_workers import examination, learner
from nstar_workers.datasets import Dataset, survey
from nstar_workers.examination.memory import remember
from nstar_workers.forking import apart
from nstar_workers.learner.rehearsals import measure_estimator, try_metrics


def examine(recipe: Recipe, code: Iterable[str] = ()) -> Recipe:
    """Fingerprint the recipe's users' code, of which this process must have run none."""
    receive(code)
    found = examination.examine(recipe)
    if found.task.declared().finite and not found.settled:  # the search waits for its size
        return apart(partial(prepare, found), nullcontext)
    return found


def prepare(recipe: Recipe, code: Iterable[str] = ()) -> Recipe:
    """Check that this worker can run the recipe, and settle it with its findings."""
    receive(code)
    if recipe.model.builds == "trial":  # it has no data, and examining it gives its findings
        return learner.prepare(recipe).with_findings(recipe.findings or Findings())
    Dataset(recipe, seed=0)
    prepared = learner.prepare(recipe)
    if not prepared.settled:
        found = measure_estimator(recipe) if recipe.needs_findings else Findings()
        prepared = prepared.with_findings(found)
    if prepared.findings and not recipe.findings:
        found = prepared.findings.model_copy(update={"task": survey(recipe)})
        prepared = replace(prepared, findings=found)
    if recipe.fingerprint and prepared.findings and not recipe.findings:
        remember(recipe, prepared.findings)
    try_metrics(prepared)
    return prepared


def gpu_obstacle(recipe: Recipe) -> str | None:
    """Why a prepared recipe cannot run on this worker's GPU, which is known to work."""
    if recipe.model.builds != "module":
        return None
    from nstar_workers.engines.module import rehearsal  # other models may need no torch
    from nstar_workers.learner.checks import checked

    return rehearsal.gpu_obstacle(checked(recipe.subject).spec)


def make(making: Making) -> dict[str, bytes]:
    from nstar_workers.learner import pieces  # other models may need no torch

    return pieces.make(making)


def run_job(job: Job, code: Iterable[str] = ()) -> list[TrialRecord]:
    """One record for each trial of the job, in its order. A job too large for memory is split."""
    receive(code)
    try:
        return learner.run(job)
    except MemoryError:
        if len(job.trials) == 1:
            raise
    # Outside the handler, so that the failed attempt's arrays are freed first.
    half = len(job.trials) // 2
    parts = (job.trials[:half], job.trials[half:])
    return [record for part in parts for record in run_job(replace(job, trials=part))]


def fit(recipe: Recipe, n: int, seed: int, code: Iterable[str] = ()) -> bytes:
    """The trained module or estimator behind one trial, pickled."""
    receive(code)
    return dumps(learner.fit(recipe, n=n, seed=seed))
