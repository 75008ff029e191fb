"""Trials of a scikit-learn estimator, or of anything else with ``fit`` and ``predict``."""

import time
from typing import Any

import numpy as np

from nstar.spec.plugins import EstimatorModel
from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.datasets import Dataset
from nstar_workers.definitions import Definition, global_seed
from nstar_workers.labels import decode, encode
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats


def run(job: Job) -> list[TrialRecord]:
    records = {}
    # Seed by seed and from the largest n down, so that each data set is drawn once.
    for n, seed in sorted(job.trials, key=lambda trial: (trial[1], -trial[0])):
        records[n, seed] = _trial(job.recipe, n, seed)
    return [records[trial] for trial in job.trials]


def rehearse(recipe: Recipe) -> None:
    # It is not fitted: many estimators refuse a few samples, and accept the n that was asked for.
    _Estimator(recipe, seed=0)


def _trial(recipe: Recipe, n: int, seed: int) -> TrialRecord:
    started = time.perf_counter()
    dataset = Dataset(recipe, seed)
    train, test = dataset.train(n), dataset.test()
    state = int(stream(recipe.root_seed, Purpose.INIT, recipe.d, seed).integers(2**32))
    with global_seed(state):
        estimator = _Estimator(recipe, seed=state)
        estimator.fit(*train)
        errors = [dataset.error(estimator.predict(x, y.shape), y) for x, y in (train, test)]
    finite = bool(np.isfinite(errors).all())
    return TrialRecord(
        n=n,
        seed=seed,
        state="done" if finite else "diverged",
        train_error=errors[0] if finite else np.inf,
        test_error=errors[1] if finite else np.inf,
        param_norm=estimator.norm() if finite else None,
        seconds=time.perf_counter() - started,
    )


class _Estimator:
    """A plug-in's estimator, speaking nstar's labels: -1 or 1, or a column for each class."""

    def __init__(self, recipe: Recipe, *, seed: int) -> None:
        assert isinstance(recipe.model, EstimatorModel)
        self._definition = definition = Definition(recipe.model, recipe.d)
        signature = Dataset(recipe, 0).signature
        self._own = own = definition(outputs=signature.outputs, shape=signature.shape)
        self._only_class: Floats | None = None
        if not (hasattr(own, "fit") and hasattr(own, "predict")):
            raise definition.fault(f"returned {type(own).__name__}, which has no fit and predict")
        with definition.blamed():
            self._classifies = _is_classifier(own)
            settings = own.get_params() if hasattr(own, "get_params") else {}
            unseeded = [k for k, v in settings.items() if k.endswith("random_state") and v is None]
            if unseeded:
                own.set_params(**dict.fromkeys(unseeded, seed))
        if self._classifies and not signature.classes:
            raise definition.fault(
                "is a classifier, but the task has no classes; use a regressor, or a table task "
                "with classify: true"
            )

    def fit(self, x: Floats, y: Floats) -> None:
        labels: Any = y.copy()
        if self._classifies:
            labels = decode(y)
            # A small training set may hold one class, which most classifiers refuse.
            if (labels == labels[0]).all():
                self._only_class = y[0]
                return
        with self._definition.blamed():
            self._own.fit(x.copy(), labels)

    def predict(self, x: Floats, shape: tuple[int, ...]) -> Floats:
        if self._only_class is not None:
            return np.broadcast_to(self._only_class, shape)
        with self._definition.blamed():
            found = np.asarray(self._own.predict(x.copy()), dtype=np.float64)
        wanted = shape[:1] if self._classifies else shape
        if found.shape not in (wanted, (*wanted, 1)):
            message = f"predicted shape {found.shape} from inputs {x.shape}; it must be {wanted}"
            raise self._definition.fault(message)
        found = found.reshape(wanted)
        if not self._classifies:
            return found
        return encode(found, shape[1] if len(shape) == 2 else 2)

    def norm(self) -> float | None:
        """That of a linear model's coefficients."""
        last = self._own.steps[-1][1] if hasattr(self._own, "named_steps") else self._own
        weights = getattr(last, "coef_", None)
        norm = float(np.linalg.norm(weights)) if isinstance(weights, np.ndarray) else np.nan
        return norm if np.isfinite(norm) else None


def _is_classifier(estimator: Any) -> bool:
    if hasattr(estimator, "__sklearn_tags__"):
        return estimator.__sklearn_tags__().estimator_type == "classifier"
    return getattr(estimator, "_estimator_type", None) == "classifier"
