"""How fast trials have turned out to be, against their models' own estimates."""

from collections.abc import Iterable
from dataclasses import dataclass

MEMORY = 0.9
"""The weight that earlier jobs keep at each new one."""


@dataclass
class Pace:
    seconds: float = 0.0
    estimate: float = 0.0
    jobs: int = 0

    def add(self, seconds: float, estimate: float) -> None:
        """The first job may have compiled, or read a file, so it counts only while it is alone."""
        kept = MEMORY if self.jobs > 1 else 0.0
        self.seconds = kept * self.seconds + seconds
        self.estimate = kept * self.estimate + estimate
        self.jobs += 1


def pooled(paces: Iterable[Pace], *, jobs: int) -> float | None:
    """Seconds for each estimated second, over those that have had at least so many jobs."""
    timed = [pace for pace in paces if pace.jobs >= jobs]
    return sum(p.seconds for p in timed) / sum(p.estimate for p in timed) if timed else None
