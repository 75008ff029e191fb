"""The search at one x: which training set sizes to try next, given the errors so far."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median

from nstar.estimates import Statistic
from nstar.statistics import rules

MOST_MARGIN = 4
"""Rungs on each side of the crossing, at most, that are tried to contain its interval."""
MOST_LOST = 3
"""The search at one x gives up once so many cells have lost every trial."""
CHEAP_CURVE = 128
"""Up to this n, fitting a whole curve costs next to nothing."""
DEAR_CURVE = 512
"""Past this n, one clear rung confirms a whole curve's crossing: a second would triple the cost."""
HEADROOM = 1.1
"""That rung must be at least this multiple of n*."""


@lru_cache(maxsize=256)
def ladder(smallest: int, largest: int) -> tuple[int, ...]:
    """Both ends, and round(2^(k/2)) between them. Anchored at 1, so that sweeps share cells."""
    rungs = (round(2 ** (k / 2)) for k in range(2 * largest.bit_length()))
    return tuple(sorted({smallest, largest, *(n for n in rungs if smallest < n < largest)}))


class Outcome:
    """A finished cell, from its errors by seed. A diverged trial has infinity, a lost one NaN."""

    def __init__(self, test_errors: Iterable[float], train_errors: Iterable[float]) -> None:
        pairs = zip(map(float, test_errors), map(float, train_errors), strict=True)
        kept = [pair for pair in pairs if not math.isnan(pair[0])]
        self.test_errors = array("d", (test for test, _ in kept))
        """Without the lost trials."""
        self.median = median(self.test_errors or [math.nan])
        self.mean = sum(self.test_errors) / len(kept) if kept else math.nan
        self.train = median([train for _, train in kept] or [math.nan])

    def clear_of(self, target: float, statistic: Statistic) -> bool:
        """Whether the statistic is about two standard errors or more from the target."""
        count = len(self.test_errors)
        if statistic == "median":
            misses = sum(error > target for error in self.test_errors)
            return misses in (0, count) or abs(misses - count / 2) >= math.sqrt(count)
        spread = math.hypot(*(error - self.mean for error in self.test_errors))
        return math.isinf(self.mean) or abs(self.mean - target) >= 2 * spread / count


@dataclass(kw_only=True)
class ThresholdSearch:
    """Brackets the last crossing of the target, closes in on it, and confirms it from above.

    A rung is an index into ``sizes``.
    """

    sizes: tuple[int, ...]
    start: float | None
    """Where n* is expected, if anything is known."""
    target: float
    statistic: Statistic
    noise: float | None
    """None unless the model is trained by gradients, and so can fail to optimise."""
    whole_curve: bool
    hint: float | None = None
    """n* as it stood when first bracketed closely. It never changes, so larger x can use it."""
    hint_is_failure: bool = False
    """Whether the hint is only where training was seen to fail, which says nothing of growth."""
    _outcomes: dict[int, Outcome] = field(default_factory=dict)
    _lost: set[int] = field(default_factory=set)
    _tried: set[int] = field(default_factory=set)
    _rounds: int = 0
    _abandoned: bool = False

    def next_round(self) -> list[int]:
        """The sizes to run now, ascending. None are left when the search at this x is over."""
        if self._abandoned:
            return []
        wanted = self._follow_up() if self._rounds else self._opening()
        last = len(self.sizes) - 1
        if self._lost and max(self._lost) > max(self._outcomes):
            last = max(self._lost)  # what failed for its size would fail above it too
        rungs = {min(max(rung, 0), last) for rung in wanted}
        if self.whole_curve and rungs:
            rungs = set(range(max(rungs) + 1))
        sizes = {self.sizes[rung] for rung in rungs} | self._halfway()
        return sorted(sizes - self._tried)

    def record(self, outcomes: Mapping[int, Outcome]) -> None:
        """Take in a complete round, by size."""
        for n, outcome in outcomes.items():
            rung = bisect_left(self.sizes, n)
            if self.sizes[rung] != n:
                continue  # halfway between two rungs: it sharpens n*, and steers nothing
            if not outcome.test_errors:
                self._lost.add(rung)
            else:
                self._outcomes[rung] = outcome
        self._tried.update(outcomes)
        self._rounds += 1
        self._abandoned = not self._outcomes or len(self._lost) >= MOST_LOST
        if self.hint is None:
            miss, hit = self._bracket()
            if (miss is not None and hit is not None and hit - miss <= 2) or not self.next_round():
                self.hint, self.hint_is_failure = self.estimate(), hit is None and self._failing()

    def estimate(self) -> float | None:
        """n*, or its bound, from the rounds so far."""
        miss, hit = self._bracket()
        if miss is None or hit is None:
            end = hit if miss is None else miss
            return None if end is None else self.sizes[end]
        errors = rules.log_of([self._error(miss), self._error(hit)])
        share = float(rules.crossing_share(*rules.excess(errors, math.log(self.target))))
        return self.sizes[miss] * (self.sizes[hit] / self.sizes[miss]) ** share

    def _failing(self) -> bool:
        """Whether the last rungs show an optimisation failure."""
        top = max(self._outcomes, default=0)
        return all(self._underfitted(top - step) for step in range(rules.FAILURE_SIZES))

    def _opening(self) -> Iterable[int]:
        if self.whole_curve:
            # The cost is cubic in the largest n, so falling short wastes less than overshooting.
            start = self.start or 0
            reach = max(HEADROOM * start, min(1.4 * start, DEAR_CURVE))
            return [bisect_left(self.sizes, max(reach, CHEAP_CURVE / 2))]
        if self.start is None:
            return [0, 3, 6]
        nearest = bisect_left(self.sizes, self.start / 2**0.25)
        nearest = min(nearest, len(self.sizes) - 2)
        return [nearest - 1, nearest, nearest + 1]

    def _follow_up(self) -> Iterable[int]:
        miss, hit = self._bracket()
        if hit is None:
            assert miss is not None
            return self._upwards(miss)
        if miss is None:
            return [hit - self._stride(), hit - 2 * self._stride()] if hit else self._above(-1)
        if between := [rung for rung in range(miss + 1, hit) if rung not in self._lost]:
            return between
        below = self._margin(miss, -1)
        return [*below, *self._above(miss)]

    def _halfway(self) -> set[int]:
        """The size between two neighbouring rungs, where the error falls steeply."""
        miss, hit = self._bracket()
        if miss is None or hit != miss + 1 or self._error(miss) <= rules.STEEP * self._error(hit):
            return set()
        return {round(math.sqrt(self.sizes[miss] * self.sizes[hit]))}

    def _upwards(self, top: int) -> list[int]:
        """The target is missed at the largest size tried."""
        if self._failing():
            return []
        if self.whole_curve:
            if self.sizes[top] >= DEAR_CURVE and self._error(top) < 1.35 * self.target:
                return [top + 1]
            return [top + (4 if self.sizes[top] < CHEAP_CURVE else 2)]
        if self._underfitted(top):
            run = range(max(top + 1 - rules.FAILURE_SIZES, 0), top)
            untried = [rung for rung in run if self.sizes[rung] not in self._tried]
            return untried or [top + 1]
        stride = self._stride() + (self._error(top) > 5 * self.target)
        # A net that no longer fits its training set is close to n*, or to failing.
        fitted = math.inf if self.noise is None else self.noise * self.noise + self.target
        straining = self._outcomes[top].train > fitted
        stride = min(stride, 2 if straining else 3)
        return [top + stride, top + 2 * stride]

    def _stride(self) -> int:
        """Short steps near a hint, and longer ones as it proves wrong."""
        return 3 if self.start is None else min(self._rounds, 3)

    def _above(self, miss: int) -> list[int]:
        """The rungs that confirm that the error stays under the target."""
        rungs = self._margin(miss + 1, +1)
        if self.whole_curve and miss + 1 in self._outcomes:
            enough = max(DEAR_CURVE + 1, HEADROOM * (self.estimate() or 0))
            clear = self._outcomes[miss + 1].clear_of(self.target, self.statistic)
            return [] if clear and self.sizes[miss + 1] >= enough else rungs
        if self.whole_curve or max(self._outcomes) >= miss + 4:
            return rungs
        # A second descent can start well past the first crossing.
        return [*rungs, miss + 4]

    def _margin(self, edge: int, direction: int) -> list[int]:
        """Two rungs from the crossing outwards, and more while the outermost is a close call."""
        rungs = [edge, edge + direction]
        while len(rungs) < MOST_MARGIN:
            outcome = self._outcomes.get(rungs[-1])
            if outcome is None or outcome.clear_of(self.target, self.statistic):
                break
            rungs.append(rungs[-1] + direction)
        return rungs

    def _bracket(self) -> tuple[int | None, int | None]:
        """The last rung tried that misses the target, and the next one tried."""
        hit = None
        for rung in sorted(self._outcomes, reverse=True):
            if self._error(rung) > self.target:
                return rung, hit
            hit = rung
        return None, hit

    def _error(self, rung: int) -> float:
        outcome = self._outcomes[rung]
        return outcome.median if self.statistic == "median" else outcome.mean

    def _underfitted(self, rung: int) -> bool:
        outcome = self._outcomes.get(rung)
        if outcome is None or self.noise is None:
            return False
        return rules.underfitted(outcome.train, outcome.median, self.noise, self.target)
