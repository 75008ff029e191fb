"""Harmonics on the unit sphere of R^d, and the eigenvalues of a dot-product kernel there."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]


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


def surface_ratio(d: int) -> float:
    """c_d, which makes c_d sin(a)^(d-2) the density of the angle a between two inputs."""
    return math.exp(math.lgamma(d / 2) - math.lgamma((d - 1) / 2)) / math.sqrt(math.pi)


def eigenvalues(d: int, kappa: Callable[[Any, ModuleType], Any], *, max_degree: int) -> Reals:
    """mu_k for each degree k from 0, to about 1e-14. Each has multiplicity N(d, k).

    The integral is taken in the angle, where every kappa here is smooth, and not in the cosine.
    """
    angles, weights = _panels(8 + max_degree // 6 + math.isqrt(d))
    cosines = np.cos(angles)
    weighted = surface_ratio(d) * weights * np.sin(angles) ** (d - 2) * kappa(cosines, np)
    terms = weighted * np.array(list(islice(gegenbauer(d, cosines), max_degree + 1)))
    # What cancels to within rounding is 0. Left as noise, a vast multiplicity would magnify it.
    rounding = 1e-15 * (16 + d + np.arange(max_degree + 1)) * np.abs(terms).sum(axis=1)
    values = terms.sum(axis=1)
    return np.where(values < rounding, 0.0, values)


@lru_cache(maxsize=8)
def _panels(count: int) -> tuple[Reals, Reals]:
    """A composite Gauss-Legendre rule on [0, pi], finer near 0, where a narrow kappa lives."""
    width = math.pi / count
    edges = np.concatenate([[0], width * 2.0 ** np.arange(-10, 0), width * np.arange(1, count + 1)])
    nodes, weights = np.polynomial.legendre.leggauss(24)
    halves = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()
