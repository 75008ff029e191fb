"""Molien series: how many polynomials of each degree a group leaves unchanged.

A series is its coefficients from degree 0, in exact arithmetic.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from nstar.maths.permutations import CycleType


def mean_series(types: Mapping[CycleType, int], max_degree: int) -> list[Fraction]:
    """The mean over permutations of the product over their cycles of 1 / (1 - t^length)."""
    total = [0] * (max_degree + 1)
    for cycles, count in types.items():
        for k, coefficient in enumerate(cycle_series(cycles, max_degree)):
            total[k] += count * coefficient
    size = sum(types.values())
    return [Fraction(value, size) for value in total]


def harmonics(series: Sequence[Fraction]) -> list[Fraction]:
    """The polynomials of degree k are the harmonics, and |x|² times those of degree k - 2."""
    return [count - (series[k - 2] if k >= 2 else 0) for k, count in enumerate(series)]


def cycle_series(cycles: CycleType, max_degree: int) -> list[int]:
    """The product over cycles of 1 / (1 - t^length)."""
    (length, count), *others = sorted(cycles, key=lambda cycle: -cycle[1])
    series = [0] * (max_degree + 1)
    series[::length] = [math.comb(j + count - 1, j) for j in range(max_degree // length + 1)]
    for length, count in others:
        for _ in range(count):
            for k in range(length, max_degree + 1):
                series[k] += series[k - length]
    return series


def rotation_types(d: int, order: int) -> Counter[CycleType]:
    """The cycle types in the cyclic group of that order, acting freely on d coordinates."""
    lengths = (order // math.gcd(shift, order) for shift in range(order))
    return Counter(((length, d // length),) for length in lengths)


def power(series: Sequence[int], exponent: int) -> list[int]:
    """A power of a series that starts with 1, by Miller's recurrence."""
    result = [1]
    for k in range(1, len(series)):
        terms = (((exponent + 1) * j - k) * series[j] * result[k - j] for j in range(1, k + 1))
        result.append(sum(terms) // k)
    return result


def decay_exponent(types: Mapping[CycleType, int], d: int) -> int | None:
    """The beta of gamma(k) = 1/|G| + O(k^-beta), or None if there is only the identity."""
    return min(
        (
            d - sum(count for _, count in cycles) - (math.gcd(*dict(cycles)) >= 3)
            for cycles in types
            if cycles != ((1, d),)
        ),
        default=None,
    )
