"""Trials of a kernel, by ridge regression: for each seed, every n from one Gram matrix."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nstar.errors import InputError
from nstar.spec.recipe import Recipe
from nstar.spec.ridge import VALIDATION_SAMPLES, RidgeTraining
from nstar.trials import Job, TrialRecord
from nstar_workers.kernels import curve, gram, primal
from nstar_workers.kernels.gram import KernelFunction
from nstar_workers.learner.fitted import in_own_terms
from nstar_workers.learner.kernels import Kernels, exact_kernel
from nstar_workers.learner.metrics import take_metrics
from nstar_workers.tasks.source import Floats

SCALE_INPUTS = 64
"""Ridges are multiples of the mean diagonal over this many inputs: at any n, if n share a solve."""


@dataclass(frozen=True, eq=False)
class KernelPredictor:
    """A fitted function: a coefficient times the kernel at each training point, or each feature."""

    kernel: KernelFunction
    embedded: Tensor | None
    coefficients: Tensor
    shape: tuple[int, ...]

    def predict(self, x: ArrayLike) -> Floats:
        """``[n]`` from inputs ``[n, *shape]``, or a score for each of three or more classes."""
        weights = self.coefficients
        inputs = weights.new_tensor(np.ascontiguousarray(x))
        if inputs.shape[1:] != self.shape or not len(inputs):
            wanted = ", ".join(map(str, ("n", *self.shape)))
            raise InputError(f"inputs have shape {tuple(inputs.shape)}, not ({wanted})")
        parts = inputs.split(8192)
        matrices = (_terms(self.kernel, self.embedded, weights.shape[1], part) for part in parts)
        return torch.cat([weights @ matrix for matrix in matrices], 1).T.squeeze(1).numpy()


def prepare(recipe: Recipe) -> Recipe:
    exact_kernel(recipe, "cpu")
    return recipe


@torch.inference_mode()
def run(job: Job) -> Iterator[TrialRecord]:
    for seed in dict.fromkeys(seed for _, seed in job.trials):
        sizes = sorted({n for n, own in job.trials if own == seed})
        kernels = Kernels(job.recipe, seed)
        # Samples that are scaled anew at each n share no solve.
        apart = bool(kernels.data.at(sizes[-1]).scaling)
        for _, part in groupby(sizes, key=None if apart else kernels.pairs_samples):
            yield from _Curve(job.recipe, seed, kernels, list(part)).records()


def fit(recipe: Recipe, n: int, seed: int) -> Any:
    """It is on the CPU, wherever it was fitted."""
    solver = _Curve(recipe, seed, Kernels(recipe, seed), [n])
    if (found := solver.fits().get(n)) is None:
        raise InputError(f"the trial at n={n} and seed {seed} diverged: no ridge solves it")
    return solver.model(found)


def _terms(kernel: KernelFunction, embedded: Tensor | None, n: int, x: Tensor) -> Tensor:
    """``[terms, len(x)]``, of which a fit's coefficients multiply the first."""
    others = kernel.embed(x)
    return others.T if embedded is None else gram.cross(kernel, embedded, n, others)


class _Curve:
    """One seed at several n."""

    def __init__(self, recipe: Recipe, seed: int, kernels: Kernels, sizes: list[int]) -> None:
        self._started = time.perf_counter()
        self._recipe, self._seed, self._sizes, self._kernels = recipe, seed, sizes, kernels
        self._data, self.samples = kernels.data, kernels.data.at(sizes[-1])
        self._train = self.samples.train
        self._kernel, self._tensor = kernels.for_trials(self.samples), kernels.like.new_tensor
        self.embedded = None
        if kernels.pairs_samples(sizes[-1]):
            self.embedded = gram.embed(self._kernel, self._tensor(self._train.x))

    def records(self) -> Iterator[TrialRecord]:
        fits = self.fits()
        terms = self._terms(self._data.test().x)
        own = replace(self.samples, dataset=self._kernels.own_data)
        measured, spreads = {}, {}
        for n, fit in fits.items():
            train_error = self._error(fit.fitted, self.samples.own.y[: fit.fitted.shape[1]])
            outputs = (fit.coefficients @ terms[: fit.coefficients.shape[1]]).T.cpu().numpy()
            measured[n] = train_error, self.samples.test_error(outputs)
            spreads[n], model = self.samples.row_spread(outputs), partial(self.model, fit)
            with torch.inference_mode(False):  # a metric may fit a probe of its own
                spreads[n] |= take_metrics(self._recipe, own, self._seed, outputs, model)
        # The work is shared, and each n is charged for the rows that it added.
        per_row = (time.perf_counter() - self._started) / self._sizes[-1]
        for before, n in zip([0, *self._sizes], self._sizes, strict=False):
            train_error, test_error = measured.get(n, (math.inf, math.inf))
            done = math.isfinite(train_error + test_error)
            extras = self._extras(fits[n], test_error) | spreads[n] if done else {}
            yield TrialRecord(
                n=n,
                seed=self._seed,
                state="done" if done else "diverged",
                train_error=train_error if done else math.inf,
                test_error=test_error if done else math.inf,
                param_norm=fits[n].rkhs_norm if done else None,
                seconds=per_row * (n - before),
                extras=extras | self._data.checks(n, self.samples.scaling),
            )

    def model(self, fit: curve.Fit) -> Any:
        embedded = None if self.embedded is None else self.embedded.cpu()
        shape = self._data.signature.shape
        predictor = KernelPredictor(self._users_kernel, embedded, fit.coefficients.cpu(), shape)
        return in_own_terms(predictor, self.samples.scaling)

    @cached_property
    def _users_kernel(self) -> KernelFunction:
        return self._kernels.on("cpu", self.samples)

    def fits(self) -> dict[int, curve.Fit]:
        most, given = self._sizes[-1], cast(RidgeTraining, self._recipe.training).ridge
        inputs = self._train.x[:SCALE_INPUTS]
        if not self.samples.scaling:
            inputs = self._data.train(min(SCALE_INPUTS, self._data.most_samples or SCALE_INPUTS)).x
        scale = gram.mean_diagonal(self._kernel, self._tensor(inputs)) or 1.0
        y = self._tensor(self._train.y).view(most, -1)
        oracle = self._oracle() if given == "oracle" else None
        if self.embedded is None:
            ridge = oracle if isinstance(given, str) else given
            return primal.fits(self._features, y, self._sizes, scale=scale, ridge=ridge)
        triangle = gram.lower_triangle(self._kernel, self.embedded, most)
        if isinstance(given, str):
            return curve.best_fits(triangle, y, self._sizes, scale=scale, oracle=oracle)
        return curve.fixed_fits(triangle, y, self._sizes, scale=scale, ridge=given)

    def _features(self, start: int, stop: int) -> Tensor:
        x = self._tensor(self._train.x[start:stop])
        return self._kernel.embed(gram.padded(x, stop - start))

    def _oracle(self) -> curve.Oracle:
        x, y = self._data.validation(VALIDATION_SAMPLES)
        terms = self._terms(x)
        return lambda coefficients: self._error(coefficients @ terms[: coefficients.shape[1]], y)

    def _terms(self, x: Floats) -> Tensor:
        inputs = self._tensor(self.samples.scaling.inputs(x))
        return _terms(self._kernel, self.embedded, self._sizes[-1], inputs)

    def _error(self, predicted: Tensor, labels: Floats) -> float:
        return self.samples.error(predicted.T.cpu().numpy(), labels)

    def _extras(self, fit: curve.Fit, test_error: float) -> dict[str, float]:
        extras = {
            "ridge": fit.ridge,
            "degrees_of_freedom": fit.degrees_of_freedom,
            "failed_ridges": float(fit.failed_ridges),
        }
        if self._recipe.task.metric() == "error_rate":
            extras["accuracy"] = 1 - test_error
        return extras
