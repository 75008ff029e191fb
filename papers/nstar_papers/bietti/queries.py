"""The questions about kernels that the API and the command line answer, with their limits."""

from itertools import accumulate
from typing import Annotated

from pydantic import BaseModel, Field

from nstar.maths.sphere import eigenvalues, multiplicity
from nstar.spec.fields import Count, Index, Positive, Section
from nstar.spec.groups import AnyGroup
from nstar.spec.kappas import AnyKappa
from nstar_papers.bietti.harmonics import degrees_of_freedom, gammas, invariant_counts
from nstar_papers.bietti.rates import Rate, rate_exponent, rates

MOST_D = 1024
MOST_DEGREE = 200
"""With these two, every count is within the range of a float, as readers of JSON need."""


class _GroupRequest(Section):
    d: Annotated[Count, Field(ge=2, le=MOST_D)]
    """The input dimension."""
    group: AnyGroup
    """As in a spec."""


class HarmonicsRequest(_GroupRequest):
    """Count the harmonics that a group preserves."""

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
    counts = invariant_counts(d, group, max_degree=request.max_degree)
    total = [multiplicity(d, k) for k in range(len(counts))]
    return Harmonics(
        total=total,
        invariant=list(map(int, counts)) if group.closed else list(map(float, counts)),
        gamma=list(map(float, gammas(d, counts))),
        ratio=[float(a / b) for a, b in zip(accumulate(total), accumulate(counts), strict=True)],
        size=group.size(d) if group.log10_size(d) < 300 else None,
        decay=group.decay(d),
    )


class SpectrumRequest(HarmonicsRequest):
    kappa: AnyKappa
    penalty: Positive
    """lambda, which is the ridge over n."""


class Spectrum(BaseModel, frozen=True):
    """Lists are by degree, and sums are over the degrees listed."""

    eigenvalues: list[float]
    total: list[int]
    invariant: list[int] | list[float]
    """For a set, the trace of its average on both sides."""
    trace_share: float
    """How much of kappa(1) = 1 these degrees hold. Near 1, the sums miss little."""
    degrees_of_freedom: float
    invariant_degrees_of_freedom: float
    """Exact for a group, and an upper bound for a set."""
    is_group: bool


def spectrum(request: SpectrumRequest) -> Spectrum:
    request = request.at(request.d)
    d, group, penalty = request.d, request.group, request.penalty
    counts = invariant_counts(d, group, max_degree=request.max_degree, two_sided=True)
    total = [multiplicity(d, k) for k in range(len(counts))]
    mu = eigenvalues(d, request.kappa, max_degree=request.max_degree)
    if group.closed:
        averaged = degrees_of_freedom(mu, counts, penalty=penalty)
    else:
        # A set scales each eigenvalue by some factor up to 1, and the sum is concave in those.
        shrunk = mu * list(map(float, gammas(d, counts)))
        averaged = degrees_of_freedom(shrunk, total, penalty=penalty)
    return Spectrum(
        eigenvalues=mu.tolist(),
        total=total,
        invariant=list(map(int, counts)) if group.closed else list(map(float, counts)),
        trace_share=float(mu @ list(map(float, total))),
        degrees_of_freedom=degrees_of_freedom(mu, total, penalty=penalty),
        invariant_degrees_of_freedom=averaged,
        is_group=group.closed,
    )


class RateRequest(_GroupRequest):
    n: Annotated[tuple[Annotated[Positive, Field(ge=1, le=1e30)], ...], Field(max_length=1000)]
    capacity: Annotated[Positive, Field(ge=1, le=100)] | None
    """alpha. None stands for d / (d - 1), that of a kappa whose eigenvalues fall like k^-d."""
    source: Annotated[Positive, Field(le=1)]


class Rates(BaseModel, frozen=True):
    exponent: float
    rates: list[Rate]
    note: str = "These are shapes, not bounds: unknown constants are set to 1."


def rate(request: RateRequest) -> Rates:
    request = request.at(request.d)
    d, sizes = request.d, list(map(round, request.n))
    smoothness = {"capacity": request.capacity or d / (d - 1), "source": request.source}
    found = rates(d, request.group, sizes, **smoothness)
    return Rates(exponent=rate_exponent(**smoothness), rates=found)
