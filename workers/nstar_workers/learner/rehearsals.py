"""Small trials that are never stored, which show what an estimator does and how long it takes."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from nstar.errors import NstarError
from nstar.spec.base import Choice
from nstar.spec.findings import Findings, Size
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.recipe import Recipe
from nstar.trials import Job, TrialRecord
from nstar_workers import learner
from nstar_workers.datasets import Dataset
from nstar_workers.forking import apart
from nstar_workers.learner.metrics import MetricError

ROWS, MORE_ROWS = 67, 269
"""Sizes that a spec hardly names, so that a user's own log can tell these fits from the trials."""
LAST_ROWS = 1031
"""What fails on the fewest gets a second chance on so many."""
FEW_STEPS, FEW_ANCHORS = 8, 8


def rehearse(recipe: Recipe, n: int) -> TrialRecord:
    n = min(n, Dataset(recipe, 0).most_samples or n)
    return learner.run(Job(recipe=recipe, trials=((n, 0),)))[0]


def try_metrics(recipe: Recipe) -> None:
    """Raises a metric's fault, if it shows on a barely trained model."""
    if not recipe.metrics:
        return
    brief = replace(recipe, training=recipe.subject.training.chosen(Choice(FEW_STEPS)), pilot=False)
    if isinstance(model := recipe.model, ImageKernel) and model.anchors:
        # No piece is stored yet, so its own anchors and all test features would be made twice.
        few = tuple(min(count, FEW_ANCHORS) for count in model.anchors)
        brief = replace(brief, model=model.model_copy(update={"anchors": few}))
    for n in (ROWS, LAST_ROWS):
        try:
            rehearse(brief, n)
        except MetricError:
            if n == LAST_ROWS:
                raise
        except NstarError:  # the model may need more samples, and if not its trials will say so
            continue
        else:
            return


def measure_estimator(recipe: Recipe) -> Findings:
    inputs = math.prod(Dataset(recipe, 0).signature.shape)
    try:
        return apart(partial(_measured, recipe, inputs), nullcontext)
    except NstarError:  # it may need more samples, and if not its trials will say what is wrong
        return Findings(widths=(inputs,))


def _measured(recipe: Recipe, inputs: int) -> Findings:
    last = _last_step(learner.fit(recipe, n=min(ROWS, Dataset(recipe, 0).most_samples or ROWS)))
    # A kernel machine's coefficients, if it shows any, are not what it fits.
    layers = getattr(last, "coefs_", None)
    arrays = layers if isinstance(layers, list) else [getattr(last, "coef_", None)]
    count = sum(getattr(array, "size", 0) for array in arrays)
    small, large = (rehearse(recipe, n) for n in (ROWS, MORE_ROWS))
    each = max(0.0, large.seconds - small.seconds) / max(1, large.n - small.n)
    fixed = max(0.0, min(small.seconds, large.seconds) - each * small.n)
    return Findings(
        size=Size(count, 0, count) if count else None,
        widths=(inputs, int(getattr(last, "n_features_in_", None) or inputs)),
        fit_seconds=(fixed, each),
    )


def _last_step(fitted: Any) -> Any:
    """What makes the predictions, inside any of scikit-learn's pipelines and wrappers."""
    if hasattr(fitted, "named_steps"):
        return _last_step(fitted.steps[-1][1])
    inner = getattr(fitted, "best_estimator_", getattr(fitted, "regressor_", None))
    return fitted if inner is None else _last_step(inner)
