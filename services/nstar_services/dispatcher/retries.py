"""What a fault costs a trial, and who holds which trials now."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

Trial = tuple[int, int]
"""n and seed."""


class Cause(Enum):
    """Why a job gave no results. The value names the event in a sweep's history."""

    ERROR = "error"
    TIME_LIMIT = "time_limit"
    CRASH = "crash"
    WORKER_DIED = "worker_died"
    RESTART = "restart"
    WITHDRAWN = "withdrawn"

    @property
    def strike(self) -> float:
        """What it counts against each trial. A trial fails when it reaches ``max_attempts``.

        What is seldom a trial's own doing counts for less, but for something, so that a trial
        that does kill its worker or its machine still ends.
        """
        return {Cause.WORKER_DIED: 0.5, Cause.RESTART: 0.125, Cause.WITHDRAWN: 0.0}.get(self, 1.0)


@dataclass
class Attempts:
    """The trials of one recipe that are running or have strikes, whichever sweep wants them."""

    held: dict[int, int] = field(default_factory=dict)
    """For each n, the seeds under a lease, as bits."""
    strikes: dict[Trial, float] = field(default_factory=dict)

    def hold(self, trials: Iterable[Trial]) -> None:
        for n, seed in trials:
            self.held[n] = self.held.get(n, 0) | 1 << seed

    def release(self, trials: Iterable[Trial]) -> None:
        for n, seed in trials:
            self.held[n] &= ~(1 << seed)
            if not self.held[n]:
                del self.held[n]

    def clear(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.strikes.pop(trial, None)

    def strike(self, trials: Iterable[Trial], cause: Cause, limit: float) -> list[Trial]:
        """Count a fault against the trials, and return those that have had their last chance."""
        struck = {trial: self.strikes.get(trial, 0.0) + cause.strike for trial in trials}
        self.strikes.update(struck)
        return [trial for trial, strikes in struck.items() if strikes >= limit]

    def suspects(self, free: dict[int, int], limit: float) -> list[Trial]:
        """The next job among trials that have failed before, if any is free.

        A second attempt keeps to one cell, and the last is made alone. So a trial fails only by
        its own fault, and never takes its neighbours with it.
        """
        waiting = {
            (n, seed): strikes
            for (n, seed), strikes in self.strikes.items()
            if strikes >= 1 and free.get(n, 0) >> seed & 1
        }
        if not waiting:
            return []
        worst = max(waiting, key=waiting.__getitem__)
        if waiting[worst] >= limit - 1:
            return [worst]
        return [trial for trial in waiting if trial[0] == worst[0]]
