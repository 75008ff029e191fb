"""Lower bounds on n by Fano's method, after Wang and Wu.

Distances are squared, in L2 of the standard normal, between copies of the paper's unclipped target
``q1 q2 / k``, whose variance is 16. Throughout, ``k = d / 4``.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nstar.errors import InputError

TARGET_VARIANCE = 16
LARGEST_D = 2**24


@dataclass(frozen=True, kw_only=True)
class LowerBound:
    """With fewer than ``n`` samples, the expected error on some target of a packing is too high."""

    n: float
    log_packing: float
    """The natural logarithm of the number of targets, at least."""
    swaps: int
    """Any two of them differ in at least this many pairs."""


def swap_distance(d: int, swaps: int) -> float:
    """How far the target moves when so many pairs of its first half are swapped: eq. (120)."""
    k = _pairs(d)
    if not 0 <= swaps <= k:
        raise InputError(f"swaps must be between 0 and d/4 = {k}, not {swaps}")
    return 64 * swaps / k


def rotation_distance(first: ArrayLike, second: ArrayLike) -> float:
    """The distance between the targets with ``2 a @ U @ b`` for q1, for two ``[k, k]`` matrices U.

    For an orthogonal U that is the target of rotated inputs. Lemma H.2 omits the 2, which is why
    eq. (128) to (130) come to a quarter of this.
    """
    one, other = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    if one.ndim != 2 or not one.size or not one.shape == other.shape == one.shape[::-1]:
        raise InputError(f"the matrices must both be k by k, not {one.shape} and {other.shape}")
    return 16 * float(np.square(one - other).sum()) / len(one)


def hamming_log_packing(bits: int) -> NDArray[np.float64]:
    """Lemma G.4, in logarithms: entry m counts words of ``bits`` that differ in more than m."""
    radius = np.arange(1, bits)
    log_binomials = np.concatenate([[0.0], np.cumsum(np.log((bits + 1 - radius) / radius))])
    return np.maximum(bits * math.log(2) - np.logaddexp.accumulate(log_binomials), 0)


def lcn_lower_bound(d: int, *, noise: float = 0.1, target_error: float = 0.1) -> LowerBound:
    """Theorem 5.4 with its constants, for the unclipped target. Units are those of a spec.

    It holds for any learner that is equivariant under swaps of neighbours. Of the packings that
    Lemma G.4 offers, it takes the one for which Proposition B.20 gives the largest n.
    """
    for name, value in {"noise": noise, "target_error": target_error}.items():
        if not 0 < value < 1e100:
            raise InputError(f"{name} must be above 0 and below 1e100, not {value}")
    k = _pairs(d)
    log_packing = hamming_log_packing(k)
    unit = swap_distance(d, 1) / TARGET_VARIANCE
    reach = unit * np.arange(1, k + 1) / 4
    # At each place, at most half of all ordered pairs of words differ.
    mean_distance = unit * k / 2
    information = log_packing * np.maximum(1 - target_error / reach, 0) - math.log(2)
    best = int(np.argmax(information))
    n = max(0.0, float(information[best])) * 2 * noise * noise / mean_distance
    return LowerBound(n=n, log_packing=float(log_packing[best]), swaps=best + 1)


def _pairs(d: int) -> int:
    if d % 4 or not 4 <= d <= LARGEST_D:
        raise InputError(f"d must be a multiple of 4 between 4 and {LARGEST_D}, not {d}")
    return d // 4
