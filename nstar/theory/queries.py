"""The question about harmonics that the API and the command line answer, with its limits."""

from itertools import accumulate
from typing import Annotated

from pydantic import BaseModel, Field

from nstar.errors import Problem, SpecError, TooLargeError
from nstar.spec.fields import Count, Index, Section
from nstar.spec.groups import AnyGroup
from nstar.theory.harmonics import gammas, invariant_counts, multiplicity

MOST_D = 1024
MOST_DEGREE = 200
"""With these two, every count is within the range of a float, as readers of JSON need."""


class HarmonicsRequest(Section):
    """Count the harmonics that a group preserves."""

    d: Annotated[Count, Field(ge=2, le=MOST_D)]
    """The input dimension."""
    group: AnyGroup
    """As in a spec."""
    max_degree: Annotated[Index, Field(le=MOST_DEGREE)] = 10
    """The highest degree to count."""


class Harmonics(BaseModel, frozen=True, use_attribute_docstrings=True):
    """Each list is by degree, from 0."""

    total: list[int]
    """N(d, k), the number of harmonics."""
    invariant: list[int] | list[float]
    """The number of invariant ones. For a set that is no group, the trace of its average."""
    gamma: list[float]
    """`invariant` over `total`."""
    ratio: list[float]
    """R_K: `total` over `invariant`, each summed up to this degree."""
    size: int | None
    """Members of the group, or null if they are more than 1e300."""
    decay: int | None
    """The beta of gamma(k) = 1/size + O(k^-beta), or null if there is only the identity."""


def harmonics(request: HarmonicsRequest) -> Harmonics:
    """Raises ``SpecError`` if the group does not act on d, or is too large to list."""
    request = request.at(request.d)
    d, group = request.d, request.group
    try:
        counts = invariant_counts(d, group, max_degree=request.max_degree)
    except TooLargeError as error:
        raise SpecError([Problem("group", str(error))]) from None
    total = [multiplicity(d, k) for k in range(len(counts))]
    return Harmonics(
        total=total,
        invariant=list(map(int, counts)) if group.closed else list(map(float, counts)),
        gamma=list(map(float, gammas(d, counts))),
        ratio=[float(a / b) for a, b in zip(accumulate(total), accumulate(counts), strict=True)],
        size=group.size(d) if group.log10_size(d) < 300 else None,
        decay=group.decay(d),
    )
