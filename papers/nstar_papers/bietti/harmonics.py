"""How many spherical harmonics a group or a set of permutations preserves."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from nstar.errors import Problem, SpecError, TooLargeError
from nstar.maths import molien, permutations
from nstar.maths.sphere import Reals, multiplicity
from nstar.spec.groups import Group


def invariant_counts(
    d: int, group: Group, *, max_degree: int, two_sided: bool = False
) -> list[Fraction]:
    """The trace of the average S over ``group`` on the harmonics of each degree from 0.

    For a group it is the whole number of invariant harmonics. ``two_sided`` gives the trace of
    S S^T, which is the same for a group, and is what a kernel averaged over a set applies.
    """
    if problems := [problem.under("group") for problem in group.problems(d)]:
        raise SpecError(problems)
    try:
        if group.closed or not two_sided:
            return molien.harmonics(group.molien(d, max_degree))
        group.terms(d)
        types = permutations.cycle_types(*permutations.quotients(group.members(d)))
    except TooLargeError as error:
        raise SpecError([Problem("group", str(error))]) from None
    return molien.harmonics(molien.mean_series(types, max_degree))


def gammas(d: int, counts: Sequence[Fraction]) -> list[Fraction]:
    """gamma(k), the share of each degree's harmonics that ``counts`` are."""
    return [count / multiplicity(d, k) for k, count in enumerate(counts)]


def degrees_of_freedom(mu: Reals, counts: Sequence[int | Fraction], *, penalty: float) -> float:
    """The sum over degrees of count × mu / (mu + lambda), where lambda is the ridge over n."""
    return float(np.array(counts, dtype=np.float64) @ (mu / (mu + penalty)))
