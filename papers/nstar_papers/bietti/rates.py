"""The rates of Bietti, Venturi and Bruna (2021). Their constants are unknown, and are set to 1."""

from collections.abc import Sequence
from itertools import accumulate

from pydantic import BaseModel

from nstar.errors import TooLargeError
from nstar.maths.sphere import multiplicity
from nstar.spec.groups import Group
from nstar_papers.bietti.harmonics import gammas, invariant_counts

HORIZON = 400
"""nu(l), the supremum of gamma from degree l on, is taken up to this degree."""


class Rate(BaseModel, frozen=True):
    """The shape of the bound on the risk at one n."""

    n: int
    degree: int
    """l_n, the highest degree that n samples resolve."""
    nu: float
    gain: float
    """In samples, over the kernel that is not averaged."""
    bound: float


def rate_exponent(*, capacity: float, source: float) -> float:
    """The p of a risk that falls like n^-p."""
    return 2 * capacity * source / (2 * capacity * source + 1)


def rates(
    d: int, group: Group, sizes: Sequence[int], *, capacity: float, source: float = 0.5
) -> list[Rate]:
    """The bound at each n, for eigenvalues that fall like m^-capacity in their rank m."""
    p = rate_exponent(capacity=capacity, source=source)
    counts = invariant_counts(d, group, max_degree=HORIZON, two_sided=True)
    nus = [float(nu) for nu in accumulate(reversed(gammas(d, counts)), max)][::-1]
    # A set is no projection: it removes no harmonic, and gains only a root of 1 / nu.
    root = 1 if group.closed else 1 / capacity
    each = counts if group.closed else [multiplicity(d, k) for k in range(HORIZON + 1)]
    dimensions = list(accumulate(map(int, each)))

    def at(n: int) -> Rate:
        fits = (dimensions[k] <= nus[k] ** (root * p) * n ** (1 - p) for k in range(HORIZON + 1))
        degree = max(k for k, fit in enumerate(fits) if fit)
        if degree > HORIZON // 2:
            raise TooLargeError(f"n={n:g} resolves degrees beyond {HORIZON // 2}; use a smaller n")
        saving = nus[degree] ** root
        return Rate(n=n, degree=degree, nu=nus[degree], gain=1 / saving, bound=(saving / n) ** p)

    return [at(n) for n in sizes]
