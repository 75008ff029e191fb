"""Ridge regression on features, at many n from one pass over them, in memory that n does not enter.

The pass sums the features' Gram matrix, in blocks with fixed edges. So the result at one n is the
same bit for bit whichever others were asked for.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nstar.spec.ridge import LEFT_OUT, RIDGE_GRID
from nstar_workers.kernels.cholesky import LEAST_PIVOT
from nstar_workers.kernels.curve import TIE, Fit, Oracle, larger_ridges

BLOCK = 1024
FIRST_RIDGE = RIDGE_GRID.index(1e-2)


class Solution(NamedTuple):
    fit: Fit
    left_out_error: float


Solve = Callable[[float], Solution | None]


class Sums:
    """All that a fit needs of the first n points. Of the Gram matrix, the lower panels are kept."""

    def __init__(self, first: Tensor, y: Tensor) -> None:
        """``first`` are the features of the first points, on which leave-one-out is tried."""
        self._first, self._y, width = first[:LEFT_OUT], y, first.shape[1]
        panels = math.ceil(width / min(max(width / 8, 128), 256))
        self._edges = list(pairwise(width * panel // panels for panel in range(panels + 1)))
        # Beneath each panel of the Gram matrix lie its products with the labels.
        self._panels = [first.new_zeros(width - a + y.shape[1], b - a) for a, b in self._edges]
        self.n = 0

    def add(self, features: Tensor) -> None:
        rows = torch.cat([features, self._y[self.n : self.n + len(features)]], dim=1)
        for (a, b), panel in zip(self._edges, self._panels, strict=True):
            panel.addmm_(rows[:, a:].T, rows[:, a:b])
        self.n += len(features)

    def with_more(self, features: Tensor) -> Self:
        more = copy(self)
        more._panels = [panel.clone() for panel in self._panels]
        more.add(features)
        return more

    def solve(self, ridge: float) -> Solution | None:
        """By Cholesky's method, a panel at a time. None if the matrix cannot be factorised.

        The labels' products and the first points ride beneath, and come out divided by the factor.
        """
        first, outputs = self._first[: self.n], self._y.shape[1]
        factor: list[Tensor] = []
        for (a, b), summed in zip(self._edges, self._panels, strict=True):
            panel = torch.cat([summed, first[:, a:b]])
            panel.diagonal().add_(ridge)
            for (start, _), done in zip(self._edges, factor, strict=False):
                panel.addmm_(done[a - start :], done[a - start : b - start].T, alpha=-1)
            corner, failed = torch.linalg.cholesky_ex(panel[: b - a])
            least = LEAST_PIVOT * torch.finfo(panel.dtype).eps * summed.diagonal()
            if failed or not (corner.diagonal().square() > least).all():
                return None
            panel[b - a :] = torch.linalg.solve_triangular(
                corner.T, panel[b - a :], upper=True, left=False
            )
            panel[: b - a] = corner
            factor.append(panel)
        riders = torch.cat([panel[-outputs - len(first) :] for panel in factor], dim=1)
        weights, points = riders[:outputs].clone(), riders[outputs:]
        fitted, leverages = weights @ points.T, points.square().sum(dim=1)
        left_out = (self._y[: len(first)].T - fitted) / (1 - leverages)
        for (a, b), panel in reversed(list(zip(self._edges, factor, strict=True))):
            known = weights[:, a:b] - weights[:, b:] @ panel[b - a : weights.shape[1] - a]
            weights[:, a:b] = torch.linalg.solve_triangular(
                panel[: b - a], known, upper=False, left=False
            )
        fit = Fit(
            coefficients=weights,
            fitted=fitted,
            ridge=ridge,
            failed_ridges=0,
            degrees_of_freedom=self.n * float(leverages.mean()),
            rkhs_norm=float(torch.linalg.vector_norm(weights)),
        )
        return Solution(fit, float(left_out.square().mean()))


def fits(
    features: Callable[[int, int], Tensor],
    y: Tensor,
    sizes: Sequence[int],
    *,
    scale: float,
    ridge: float | Oracle | None,
) -> dict[int, Fit]:
    """``features`` gives those of the points from one place to another. Sizes ascend.

    A ridge that is not a number is chosen. An n that no ridge could solve is left out.
    """
    block, found = features(0, BLOCK), {}
    total = Sums(block, y)
    for n in sizes:
        while total.n + BLOCK < n:
            total.add(block)
            block = features(total.n, total.n + BLOCK)
        solve = total.with_more(block[: n - total.n]).solve
        if isinstance(ridge, int | float):
            chosen, failed = _first(solve, ridge, scale)
        else:
            chosen, failed = _best(solve, ridge, scale)
        if chosen:
            found[n] = replace(chosen.fit, failed_ridges=failed)
    return found


def _best(solve: Solve, oracle: Oracle | None, scale: float) -> tuple[Solution | None, int]:
    """Walks the grid from its middle while the error falls, since each step is a factorisation."""
    tried: dict[int, Solution | None] = {}

    def error(place: int) -> float:
        if place not in tried:
            tried[place] = solve(scale * RIDGE_GRID[place])
        if not (solution := tried[place]):
            return math.inf
        found = oracle(solution.fit.coefficients) if oracle else solution.left_out_error
        return found if math.isfinite(found) else math.inf

    place = FIRST_RIDGE
    while place < len(RIDGE_GRID) - 1 and error(place + 1) <= error(place) * (1 + TIE):
        place += 1
    while 0 < place <= FIRST_RIDGE and error(place - 1) * (1 + TIE) < error(place):
        place -= 1
    return tried[place], sum(solution is None for solution in tried.values())


def _first(solve: Solve, ridge: float, scale: float) -> tuple[Solution | None, int]:
    solutions = ((solve(each), failed) for failed, each in enumerate(larger_ridges(ridge, scale)))
    return next((pair for pair in solutions if pair[0]), (None, 0))
