"""One arm at one x: the trials that it still needs, and how they are cut into jobs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_

import numpy as np

from nstar.ladder import Outcome
from nstar.spec.recipe import Recipe
from nstar.trials import CurveKey
from nstar_services.dispatcher.pace import Pace
from nstar_services.dispatcher.retries import Trial
from nstar_services.dispatcher.subject import Subject
from nstar_services.store.updates import Errors

MOST_TRIALS = 2000
"""In one job, so that no commit holds the database for long."""
JOB_BYTES = {"cpu": 2**30, "cuda": 2**35}
"""Cells join a job until their estimates add up to this. A worker splits what does not fit."""
GPU_PACE = 0.01
"""A GPU's time as a share of one core's, until it has been measured."""
HOPELESS = 3
"""So many failed trials and no success end a cell, or a whole curve."""


def seeds_in(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class ActiveCurve:
    """Seeds are kept as the bits of an integer, so a million trials take little memory."""

    def __init__(self, key: CurveKey, recipe: Recipe, subject: Subject, *, seeds: int) -> None:
        self.key, self.arm, self.x, self.subject = key, key.arm, key.x, subject
        self.recipe = subject.applied(recipe)
        self.missing: dict[int, int] = {}
        """For each unfinished n, the seeds still to come."""
        self.more: dict[int, range | None] = {}
        """For each n, which further seeds it was last opened for."""
        self.pace: float | None = None
        """Measured seconds for each estimated second."""
        self.mean_pace = Pace()
        """The same over several jobs, for each estimated second of ``estimate_left``."""
        self.last_job_seconds = 0.0
        self.estimate_left = 0.0
        self.estimate_unasked = 0.0
        """For the cells that its search is expected to ask for later."""
        self.seeds = seeds
        self._errors: dict[int, np.ndarray] = {}
        self._estimates: dict[int, float] = {}
        self._worked: set[int] = set()
        self._failures: Counter[int] = Counter()

    @property
    def gpus(self) -> float:
        return self.subject.gpus

    def follow_subject(self) -> None:
        """Take on the key, the engine and the costs that workers have found."""
        self.recipe = self.subject.applied(self.recipe)
        self._estimates.clear()
        self.estimate_left = sum(self.estimate(n) * s.bit_count() for n, s in self.missing.items())

    def estimate(self, n: int) -> float:
        """One trial's seconds on one core, by the model's own reckoning."""
        if n not in self._estimates:
            self._estimates[n] = max(self.recipe.seconds(n), 1e-6)
        return self._estimates[n]

    def cost(self, trials: Iterable[Trial]) -> float:
        """The estimate for trials that run in one job."""
        if self.recipe.whole_curve:  # the largest n of a seed brings the others with it
            return sum(map(self.estimate, {seed: n for n, seed in sorted(trials)}.values()))
        return sum(self.estimate(n) for n, _ in trials)

    def seconds(self, estimate: float) -> float:
        return estimate * (self.pace or (GPU_PACE if self.recipe.device == "cuda" else 1.0))

    def measured(self, trials: tuple[Trial, ...], seconds: float) -> None:
        self.last_job_seconds = seconds
        self.pace = max(seconds, 1e-6) / self.cost(trials)
        self.mean_pace.add(max(seconds, 1e-6), sum(self.estimate(n) for n, _ in trials))

    def open(self, n: int, more: range | None = None) -> range:
        """The usual seeds, or ``more`` once those before them have finished."""
        seeds = more or range(self.seeds)
        self.more[n] = more
        self.missing[n] = (1 << seeds.stop) - (1 << seeds.start)
        self._errors[n] = np.full((2, len(seeds)), math.nan)
        self.estimate_left += self.estimate(n) * len(seeds)
        return seeds

    def wants(self, n: int, seed: int) -> bool:
        return bool(self.missing.get(n, 0) >> seed & 1)

    def settle(self, n: int, seed: int, errors: Errors | None) -> Outcome | None:
        """Take in a trial, or its loss. The cell's outcome comes back with its last seed."""
        self.missing[n] &= ~(1 << seed)
        self.estimate_left -= self.estimate(n)
        if errors is None:
            self._failures[n] += 1
        else:
            self._worked.add(n)
            self._errors[n][:, seed - (self.more[n] or range(1)).start] = errors
        if self.missing[n]:
            return None
        del self.missing[n]
        return Outcome(*self._errors.pop(n))

    def free(self, held: dict[int, int]) -> dict[int, int]:
        """For each n, the missing seeds that no job holds."""
        unheld = ((n, seeds & ~held.get(n, 0)) for n, seeds in self.missing.items())
        return {n: seeds for n, seeds in unheld if seeds}

    def hopeless(self, held: dict[int, int]) -> list[Trial]:
        """The trials that are not worth trying, because all like them have failed.

        The whole curve is given up only when its least and its greatest n have both failed.
        """
        free = self.free(held)
        doomed = self.subject.broken or (
            not self._worked
            and self._failures.total() >= HOPELESS
            and all(self._failures[end(free, default=0)] for end in (min, max))
        )
        return [
            (n, seed)
            for n, seeds in free.items()
            if doomed or (n not in self._worked and self._failures[n] >= HOPELESS)
            for seed in seeds_in(seeds)
        ]

    def cut(self, free: dict[int, int], budget: float) -> list[Trial]:
        """A job of about ``budget`` seconds, and never less than one pack of seeds."""
        if self.pace is None and self.recipe.device == "cpu":
            budget = 0.0  # an estimate can be far off, so the first job is there to be timed
        trials: list[Trial] = []
        estimate = memory = 0.0
        for unit in self._units(free):
            estimate += self.cost(unit)
            memory += self.recipe.memory_bytes(max(unit)[0])
            if trials and (
                self.seconds(estimate) > budget
                or memory > JOB_BYTES[self.recipe.device]
                or len(trials) + len(unit) > MOST_TRIALS
            ):
                break
            trials += unit
        return trials

    def _units(self, free: dict[int, int]) -> Iterator[list[Trial]]:
        """What is not worth splitting. All the n of a pack come together, as they share data."""
        sizes = sorted(free, reverse=True)  # the longest first, for a short tail
        if self._failures and not self._worked:
            sizes = [min(sizes[0], sizes[-1], key=self._failures.__getitem__)]  # try both ends
        left, width = reduce(or_, (free[n] for n in sizes)), self.recipe.seeds_per_pack()
        while left:
            first = next(seeds_in(left))
            pack = ((1 << width) - 1) << (first - first % width)
            left &= ~pack
            units = ([(n, seed) for seed in seeds_in(free[n] & pack)] for n in sizes)
            if self.recipe.whole_curve:
                yield sorted(trial for unit in units for trial in unit)
            else:
                yield from filter(None, units)
