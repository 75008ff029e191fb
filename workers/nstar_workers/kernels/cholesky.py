"""Solves (K + ridge I) a = y on the first n points, for many n, with one Cholesky for each ridge.

If K + ridge I = L L^T, the leading n rows of L and of W = L^-1 are those of the first n points. So
a = W^T W y and the diagonal of the inverse, which leave-one-out needs, are running sums over W's
rows. L and W grow a block of rows at a time, and no row depends on a later one, even in rounding.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BATCHED_ROWS = 256
"""The ridges advance together this far, which saves calls, and then in turn, which saves memory."""
LEAST_PIVOT = 64
"""In units of rounding in its diagonal entry. A smaller pivot is noise, whatever its sign."""


class Solutions(NamedTuple):
    """At one n, for each ridge. Where ``solved`` is false the other two mean nothing."""

    coefficients: Tensor
    """``[ridges, outputs, n]``."""
    inverse_diagonal: Tensor
    """``[ridges, n]``."""
    solved: Tensor


def solve(
    triangle: Sequence[Tensor], y: Tensor, ridges: Sequence[float], sizes: Sequence[int]
) -> dict[int, Solutions]:
    """``triangle`` is the Gram matrix by blocks of rows, y is ``[n, outputs]``. Sizes ascend."""
    y = pad(y, (0, 0, 0, triangle[-1].shape[1] - len(y)))
    shared = _Factors(
        ridges=y.new_tensor(ridges),
        sound_rows=torch.full((len(ridges),), sizes[-1], device=y.device),
        steps=[],
        inverse=[],
        coefficients=y.new_zeros(len(ridges), y.shape[1], 0),
        inverse_diagonal=y.new_zeros(len(ridges), 0),
    )
    leading = bisect_right(triangle, BATCHED_ROWS, key=lambda rows: rows.shape[1])
    solutions = dict(shared.advance(triangle[:leading], y, sizes))
    later = defaultdict(list)
    for place in range(len(ridges) if leading < len(triangle) else 0):
        for n, solution in shared.only(place).advance(triangle[leading:], y, sizes):
            later[n].append(solution)
    for n, each in later.items():
        solutions[n] = Solutions(*(torch.cat(parts) for parts in zip(*each, strict=True)))
    return solutions


@dataclass(kw_only=True)
class _Factors:
    """The state after some blocks. Every tensor has the ridges along its first axis."""

    ridges: Tensor
    sound_rows: Tensor
    """Rows from here on are padding, or follow a failure. They are treated as the identity's."""
    steps: list[Tensor]
    """For a block whose rows of L are [B, C], the step of forward substitution: C^-1 [-B, I]."""
    inverse: list[Tensor]
    """Each block's rows of W, as far as the diagonal."""
    coefficients: Tensor
    inverse_diagonal: Tensor

    def only(self, place: int) -> "_Factors":
        one = slice(place, place + 1)
        return replace(
            self,
            ridges=self.ridges[one],
            sound_rows=self.sound_rows[one],
            steps=[rows[one] for rows in self.steps],
            inverse=[rows[one] for rows in self.inverse],
            coefficients=self.coefficients[one],
            inverse_diagonal=self.inverse_diagonal[one],
        )

    def advance(
        self, triangle: Sequence[Tensor], y: Tensor, sizes: Sequence[int]
    ) -> Iterator[tuple[int, Solutions]]:
        """Takes in further blocks, and yields the solutions for the sizes that end in them."""
        for gram in triangle:
            start, end = gram.shape[1] - len(gram), gram.shape[1]
            rows = self._extend(gram)
            whitened_y = (rows @ y[:end]).mT
            inside = sizes[bisect_right(sizes, start) : bisect_right(sizes, end - 1)]
            for n in (*inside, end):
                added = n - start
                coefficients = whitened_y[:, :, :added] @ rows[:, :added, :n]
                coefficients[:, :, :start] += self.coefficients
                diagonal = rows[:, :added, :n].square().sum(dim=1)
                diagonal[:, :start] += self.inverse_diagonal
                if n < end or end in sizes:
                    yield n, Solutions(coefficients, diagonal, self.sound_rows >= n)
            self.coefficients, self.inverse_diagonal = coefficients, diagonal

    def _extend(self, gram: Tensor) -> Tensor:
        """Takes in one block, and returns its rows of W."""
        start = gram.shape[1] - len(gram)
        rows = gram.repeat(len(self.ridges), 1, 1)
        lower, schur = rows[:, :, :start], rows[:, :, start:]
        for step in self.steps:
            b = step.shape[2]
            rows[:, :, b - step.shape[1] : b] = torch.bmm(rows[:, :, :b], step.mT)
        schur.baddbmm_(lower, lower.mT, alpha=-1)
        schur.diagonal(dim1=1, dim2=2).add_(self.ridges[:, None])
        corner = self._inverse_factor(schur, gram.diagonal(start), start)
        if (self.sound_rows < gram.shape[1]).any():
            lower.masked_fill_(self._unsound(start, len(gram))[:, :, None], 0)
        step = torch.empty_like(rows)
        step[:, :, :start].baddbmm_(corner, lower, beta=0, alpha=-1)
        step[:, :, start:] = rows[:, :, start:] = corner
        # L's rows are spent, and W's take their place. The widest product overwrites them all.
        for place, inverse in enumerate(reversed(self.inverse)):
            b = inverse.shape[2]
            part = step[:, :, b - inverse.shape[1] : b]
            rows[:, :, :b].baddbmm_(part, inverse, beta=min(place, 1))
        self.steps.append(step)
        self.inverse.append(rows)
        return rows

    def _inverse_factor(self, schur: Tensor, gram_diagonal: Tensor, start: int) -> Tensor:
        """The inverse of the block's own factor. A bad pivot ends that ridge's sound rows."""
        width = schur.shape[1]
        identity = torch.eye(width, dtype=schur.dtype, device=schur.device)
        least = (LEAST_PIVOT * torch.finfo(schur.dtype).eps * gram_diagonal.abs()).sqrt()
        places = torch.arange(width, device=schur.device)
        while True:
            unsound = self._unsound(start, width)
            if unsound.any():
                schur = torch.where(unsound[:, :, None], identity, schur)
            factor, stop = torch.linalg.cholesky_ex(schur)
            pivots = factor.diagonal(dim1=1, dim2=2)
            bad = ~unsound & (~(pivots > least) | (places == stop[:, None] - 1))
            if not bad.any():
                return torch.linalg.solve_triangular(factor, identity, upper=False)
            first = start + bad.int().argmax(dim=1)
            self.sound_rows = torch.where(bad.any(dim=1), first, self.sound_rows)

    def _unsound(self, start: int, width: int) -> Tensor:
        places = torch.arange(start, start + width, device=self.ridges.device)
        return places >= self.sound_rows[:, None]
