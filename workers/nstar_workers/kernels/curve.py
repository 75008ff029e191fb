"""Kernel ridge regression at many n, with the ridge chosen afresh at each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nstar.spec.ridge import RIDGE_GRID
from nstar_workers.kernels import cholesky
from nstar_workers.kernels.cholesky import Solutions

TIE = 1e-9
"""Scores this close are equal but for rounding, and the larger ridge wins."""

Oracle = Callable[[Tensor], float]
"""The error on held-out points of the function with these coefficients."""


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A sum of terms: the kernel at each training point, or each feature."""

    coefficients: Tensor
    """``[outputs, terms]``."""
    fitted: Tensor
    """Its values at the training points, or at the first of them: ``[outputs, points]``."""
    ridge: float
    failed_ridges: int
    """Ridges that were tried and could not be factorised."""
    degrees_of_freedom: float
    rkhs_norm: float


def leave_one_out(solutions: Solutions) -> list[float]:
    """The mean squared error at each training point of the fit that leaves it out."""
    misses = solutions.coefficients / solutions.inverse_diagonal[:, None]
    return misses.square().mean(dim=(1, 2)).tolist()


def best_fits(
    triangle: Sequence[Tensor],
    y: Tensor,
    sizes: Sequence[int],
    *,
    scale: float,
    oracle: Oracle | None,
) -> dict[int, Fit]:
    """At each n, the ridge of least error on the grid. An n that none could solve is left out."""
    ridges = [scale * multiple for multiple in RIDGE_GRID]
    fits = {}
    for n, solutions in cholesky.solve(triangle, y, ridges, sizes).items():
        errors = map(oracle, solutions.coefficients) if oracle else leave_one_out(solutions)
        pairs = zip(errors, solutions.solved.tolist(), strict=True)
        scores = {i: s for i, (s, solved) in enumerate(pairs) if solved and math.isfinite(s)}
        if scores:
            least = min(scores.values())
            best = max(i for i, s in scores.items() if s <= least * (1 + TIE))
            fits[n] = _fit(solutions, best, y[:n], ridges[best], len(ridges) - len(scores))
    return fits


def fixed_fits(
    triangle: Sequence[Tensor], y: Tensor, sizes: Sequence[int], *, scale: float, ridge: float
) -> dict[int, Fit]:
    """Where the ridge cannot be factorised, the next larger that can."""
    fits: dict[int, Fit] = {}
    for failed, tried in enumerate(larger_ridges(ridge, scale)):
        if not (left := [n for n in sizes if n not in fits]):
            break
        for n, solutions in cholesky.solve(triangle, y, [tried], left).items():
            if solutions.solved[0]:
                fits[n] = _fit(solutions, 0, y[:n], tried, failed)
    return fits


def larger_ridges(ridge: float, scale: float) -> list[float]:
    """The ridge, and those to try if it fails, in steps of 100 times."""
    fallbacks = (scale * 10.0**exponent for exponent in range(-12, 1, 2))
    return [ridge, *(larger for larger in fallbacks if larger > ridge)]


def _fit(solutions: Solutions, place: int, y: Tensor, ridge: float, failed: int) -> Fit:
    coefficients = solutions.coefficients[place].clone()
    fitted = torch.add(y.T, coefficients, alpha=-ridge)
    return Fit(
        coefficients=coefficients,
        fitted=fitted,
        rkhs_norm=math.sqrt(max(float((coefficients.double() * fitted).sum()), 0)),
        ridge=ridge,
        failed_ridges=failed,
        degrees_of_freedom=len(y) - ridge * float(solutions.inverse_diagonal[place].sum()),
    )
