"""Which rows each seed is tested on and trains on, and which are left to choose a training by.

Test sets come from a pool of the rows. With a reserve, the pool is a fixed part of them. The others
are then never tested on, whatever the seed, so pilot trials can use them to choose for all seeds.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nstar.errors import InputError

Rows = NDArray[np.intp]


class Sizes(NamedTuple):
    """The rows that every seed can count on."""

    test: int
    train: int
    pilot_train: int
    shared: int
    """Independent rows or groups in the pool."""


def independent_sizes(rows: int, test_rows: int, *, reserve: bool) -> Sizes:
    """Those of ``Split`` where each row is a unit, without making one."""
    pool = min(_pool_rows(rows, test_rows), rows - 1) if reserve else rows
    spare = rows - pool
    pilot_train = spare and spare - _pilot_test_rows(spare, test_rows)
    return Sizes(test_rows, rows - test_rows, pilot_train, pool)


def _pool_rows(rows: int, test_rows: int) -> int:
    """Half of the rows when a quarter is tested: seeds' test sets differ, and pilots have room."""
    return test_rows and test_rows + (rows - test_rows) // 3


def _pilot_test_rows(spare: int, test_rows: int) -> int:
    return max(1, min(test_rows or spare, spare // 4))


def _apart_in_time(times: NDArray[np.float64], held: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The held rows from some moment on, and the others before it.

    That is all rows if they do not overlap, and a third and two thirds if they cover one period.
    """
    tested, trained = np.sort(times[held]), np.sort(times[~held])
    later = len(tested) - np.searchsorted(tested, tested)
    worth = later * np.searchsorted(trained, tested).astype(np.float64) ** 2
    if not worth.any():
        return np.ones(len(times), dtype=bool)
    return np.equal(held, times >= tested[worth.argmax()])


class Split:
    """Rows of one unit stay on one side. If ``ordered``, the highest units are the test set."""

    def __init__(
        self,
        units: Rows,
        test_rows: int,
        *,
        ordered: bool = False,
        reserve: bool = False,
        rows: Rows | None = None,
        times: NDArray[np.float64] | None = None,
        pool_rows: int | None = None,
        pilot_test_rows: int | None = None,
    ) -> None:
        """``rows`` are the numbers of the rows, if they are only some of a table's.

        With ``times``, an ordered split also tests only on rows later than all that it trains on.
        ``pool_rows`` and ``pilot_test_rows`` take the place of a table's shares.
        """
        self._units, self._wanted, self._ordered = units, test_rows, ordered
        self._reserve, self._times, self._pilot_test_rows = reserve, times, pilot_test_rows
        self._rows = np.arange(len(units)) if rows is None else rows
        self._unit = np.unique(units, return_inverse=True)[1]
        self._counts = counts = np.bincount(self._unit)
        pool = np.arange(len(counts))
        if ordered:
            pool = self._first(pool[::-1], test_rows)
        else:
            # A unit larger than the test set would be all of it, and cost the most training rows.
            small = pool[counts <= test_rows]
            pool = small if counts[small].sum() >= test_rows > 0 else pool
            if reserve:
                pool = np.random.Generator(np.random.SFC64(0)).permutation(pool)
                pool = self._first(pool, pool_rows or _pool_rows(len(units), test_rows))
        could_take_all = ordered or reserve or test_rows + counts.max() > len(units)
        self._pool = pool[: len(counts) - could_take_all]
        self._used = np.ones(len(units), dtype=bool)
        if ordered and times is not None:
            self._used = _apart_in_time(times, self._holds(self._pool))

    def draw(self, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """One seed's test rows and training rows, each in random order."""
        order = self._pool if self._ordered else rng.permutation(self._pool)
        if len(order) == len(self._rows):  # each row is a unit, so they are shuffled already
            return self._rows[order[: self._wanted]], self._rows[order[self._wanted :]]
        held = self._holds(self._first(order, self._wanted))
        test, train = self._rows[held & self._used], self._rows[~held & self._used]
        return rng.permutation(test)[: self._wanted], rng.permutation(train)

    def untested(self) -> Rows:
        """The rows that no draw tests on."""
        return self._rows[self._spare()] if self._wanted else self._rows

    @cached_property
    def pilot(self) -> "Split":
        """The same rules, on the rows that no draw of this split tests on."""
        if not self._reserve:
            raise InputError("pilot trials need rows that are never tested on; set `reserve: true`")
        spare = self._spare()
        units, rows = self._units[spare], self._rows[spare]
        whole = units.min() < units.max()
        return Split(
            units if whole else np.arange(len(rows)),
            self._pilot_test_rows or _pilot_test_rows(len(rows), self._wanted),
            ordered=self._ordered and whole,
            rows=rows,
            times=None if self._times is None else self._times[spare],
        )

    def sizes(self, *, by_group: bool) -> Sizes:
        pooled = int((self._holds(self._pool) & self._used).sum())
        units = len(np.unique(self._unit[self._holds(self._pool) & self._used]))
        shared = pooled if self._ordered and not by_group else units
        pilot_train = self.pilot._least() if self._reserve and self._spare().sum() > 1 else 0
        return Sizes(min(self._wanted, pooled), self._least(), pilot_train, shared)

    def _least(self) -> int:
        """No draw has fewer training rows."""
        counts = np.sort(self._counts[self._pool])
        if self._ordered or not len(counts):
            return int(self._spare().sum())
        if not self._wanted:
            return len(self._rows)
        most_units = int(np.searchsorted(np.cumsum(counts), self._wanted)) + 1
        return len(self._rows) - int(min(self._wanted - 1 + counts[-1], counts[-most_units:].sum()))

    def _first(self, order: Rows, rows: int) -> Rows:
        """As few of these units as hold that many rows."""
        before = np.cumsum(self._counts[order]) - self._counts[order]
        return order[before < rows]

    def _spare(self) -> NDArray[np.bool_]:
        return ~self._holds(self._pool) & self._used

    def _holds(self, units: Rows) -> NDArray[np.bool_]:
        return np.isin(self._unit, units, kind="table")
