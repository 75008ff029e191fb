"""Runs the trials of a kernel arm: for each seed, every n from one Gram matrix."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nstar.spec.base import Model
from nstar.spec.ridge import VALIDATION_SAMPLES, RidgeTraining
from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.datasets import Dataset
from nstar_workers.kernels import averaged, convolutional, curve, gram, image
from nstar_workers.kernels.cholesky import Solutions
from nstar_workers.kernels.gram import KernelFunction
from nstar_workers.tasks.source import Floats

SCALE_INPUTS = 64
"""Ridges are multiples of the mean diagonal over this many inputs, whatever n is."""

_BUILDERS: dict[str, Callable[[Any, int, Tensor], KernelFunction]] = {
    "kernel": averaged.build,
    "conv_kernel": convolutional.build,
    "image_kernel": image.build,
}


def build_kernel(model: Model, d: int, like: Tensor) -> KernelFunction:
    """The model's kernel, for inputs of the type and on the device of ``like``."""
    return _BUILDERS[model.kind](model, d, like)


def run(job: Job) -> list[TrialRecord]:
    recipe = job.recipe
    assert isinstance(recipe.training, RidgeTraining)
    sizes = defaultdict(set)
    for n, seed in job.trials:
        sizes[seed].add(n)
    with torch.inference_mode():
        like = torch.empty(0, dtype=getattr(torch, recipe.training.dtype), device=recipe.device)
        kernel = build_kernel(recipe.model, recipe.d, like)
        records = {
            (record.n, seed): record
            for seed in sizes
            for record in _Curve(recipe, seed, kernel, like, sorted(sizes[seed])).records()
        }
    return [records[trial] for trial in job.trials]


class _Curve:
    """One seed at several n."""

    def __init__(
        self, recipe: Recipe, seed: int, kernel: KernelFunction, like: Tensor, sizes: list[int]
    ) -> None:
        self._started = time.perf_counter()
        self._recipe, self._seed, self._sizes = recipe, seed, sizes
        self._kernel, self._tensor = kernel, like.new_tensor
        self._data = Dataset(recipe, seed)
        self._train = self._data.train(sizes[-1])
        self._embedded = gram.embed(kernel, self._tensor(self._train.x))

    def records(self) -> Iterator[TrialRecord]:
        fits = self._fits()
        test = self._data.test()
        cross = self._cross(test.x)
        measured = {}
        for n, fit in fits.items():
            train_error = self._error(fit.fitted, self._train.y[:n])
            measured[n] = train_error, self._error(fit.coefficients @ cross[:n], test.y)
        # The work is shared, and each n is charged for the rows that it added.
        per_row = (time.perf_counter() - self._started) / self._sizes[-1]
        for before, n in zip([0, *self._sizes], self._sizes, strict=False):
            train_error, test_error = measured.get(n, (math.inf, math.inf))
            done = math.isfinite(train_error + test_error)
            yield TrialRecord(
                n=n,
                seed=self._seed,
                state="done" if done else "diverged",
                train_error=train_error if done else math.inf,
                test_error=test_error if done else math.inf,
                param_norm=fits[n].rkhs_norm if done else None,
                seconds=per_row * (n - before),
                extras=self._extras(fits[n], test_error) if done else {},
            )

    def _fits(self) -> dict[int, curve.Fit]:
        task, training, most = self._recipe.task, self._recipe.training, self._sizes[-1]
        assert isinstance(training, RidgeTraining)
        inputs = self._data.train(min(SCALE_INPUTS, task.most_samples() or SCALE_INPUTS)).x
        scale = gram.mean_diagonal(self._kernel, self._tensor(inputs)) or 1.0
        triangle = gram.lower_triangle(self._kernel, self._embedded, most)
        y = self._tensor(self._train.y).view(most, -1)
        if not isinstance(training.ridge, str):
            return curve.fixed_fits(triangle, y, self._sizes, scale=scale, ridge=training.ridge)
        score = curve.leave_one_out if training.ridge == "loo" else self._oracle()
        return curve.best_fits(triangle, y, self._sizes, scale=scale, score=score)

    def _oracle(self) -> curve.Score:
        x, y = self._data.validation(VALIDATION_SAMPLES)
        cross = self._cross(x)

        def score(n: int, solutions: Solutions) -> Tensor:
            predicted = (solutions.coefficients @ cross[:n]).mT.cpu().numpy()
            errors = [self._data.error(each.reshape(y.shape), y) for each in predicted]
            return torch.tensor(errors, dtype=torch.float64)

        return score

    def _cross(self, x: Floats) -> Tensor:
        others = self._kernel.embed(self._tensor(x))
        return gram.cross(self._kernel, self._embedded, self._sizes[-1], others)

    def _error(self, predicted: Tensor, labels: Floats) -> float:
        return self._data.error(predicted.T.cpu().numpy().reshape(labels.shape), labels)

    def _extras(self, fit: curve.Fit, test_error: float) -> dict[str, float]:
        extras = {
            "ridge": fit.ridge,
            "degrees_of_freedom": fit.degrees_of_freedom,
            "failed_ridges": float(fit.failed_ridges),
        }
        if self._recipe.task.metric() == "error_rate":
            extras["accuracy"] = 1 - test_error
        return extras
