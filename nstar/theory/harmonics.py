"""Spherical harmonics on the unit sphere of R^d, and how many of them a group preserves."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from nstar.errors import SpecError
from nstar.spec.groups import Group
from nstar.theory import molien, permutations


def multiplicity(d: int, k: int) -> int:
    """N(d, k), the number of independent harmonics of degree k."""
    return math.comb(k + d - 1, k) - (math.comb(k + d - 3, k - 2) if k >= 2 else 0)


def gegenbauer(d: int, t: Any) -> Iterator[Any]:
    """P_0(t), P_1(t), ... with P_k(1) = 1, for d >= 2. ``t`` is an array or any number."""
    previous, current, k = t * 0 + 1, t, 1
    yield previous
    while True:
        yield current
        previous, current = current, ((2 * k + d - 2) * t * current - k * previous) / (k + d - 2)
        k += 1


def invariant_counts(
    d: int, group: Group, *, max_degree: int, two_sided: bool = False
) -> list[Fraction]:
    """The trace of the average S over ``group`` on the harmonics of each degree from 0.

    For a group it is the whole number of invariant harmonics. ``two_sided`` gives the trace of
    S S^T, which is the same for a group, and is what a kernel averaged over a set applies.
    """
    if problems := [problem.under("group") for problem in group.problems(d)]:
        raise SpecError(problems)
    if two_sided and not group.closed:
        group.terms(d)
        types = permutations.cycle_types(*permutations.quotients(group.members(d)))
        series = molien.mean_series(types, max_degree)
    else:
        series = group.molien(d, max_degree)
    # The polynomials of degree k are the harmonics, and |x|² times those of degree k - 2.
    return [series[k] - (series[k - 2] if k >= 2 else 0) for k in range(max_degree + 1)]


def gammas(d: int, counts: Sequence[Fraction]) -> list[Fraction]:
    """gamma(k), the share of each degree's harmonics that ``counts`` are."""
    return [count / multiplicity(d, k) for k, count in enumerate(counts)]


def dimension_ratio(d: int, group: Group, *, degree: int) -> Fraction:
    """R_K: all harmonics up to degree K over the invariant ones.

    It is the gain to expect on a target of that degree. It nears the group's size only as K grows.
    """
    total = sum(multiplicity(d, k) for k in range(degree + 1))
    return Fraction(total) / sum(invariant_counts(d, group, max_degree=degree))
