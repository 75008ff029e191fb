"""One worker as the dispatcher sees it: its jobs, and whether a long one must make way."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nstar_services.dispatcher.assignments import Assignment
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.executors.base import Greeting, WorkerHandle
from nstar_services.executors.messages import JobReport

GPU_SLICES = 15
"""A GPU's slice is so many times a CPU's, and so longer than its ordinary jobs."""
SLICES_BEFORE_A_LOAN = 2


@dataclass(eq=False)
class Slot:
    handle: WorkerHandle
    gpus: float
    greeting: Future[Greeting] | None
    """Awaited from a new worker, and now and then from an idle one, to see that it lives."""
    greeted: float = field(default_factory=time.monotonic)
    """When the last greeting was asked for."""
    node: str = ""
    host: str = ""
    pid: int = 0
    tasks: deque[tuple[Assignment, Future[JobReport]]] = field(default_factory=deque)
    """The first is running, and the second waits at the worker."""
    suspended: list[Assignment] = field(default_factory=list)
    """Unfinished tasks that have used up a slice, and wait here for their sweeps' next turns."""
    owners: dict[str, ActiveSweep] = field(default_factory=dict)
    """Those that may have a process here, as in `WorkerRequest`, and their sweeps."""
    since: float = field(default_factory=time.monotonic)
    """When it last reported, began a task, or fell idle."""
    worked: float = 0.0
    """Seconds of jobs since its process for built-in models was last ended."""
    surplus: bool = False
    """Its share of the cluster is wanted for something else."""
    gpu_fault: str | None = None
    """With one, it takes no work. It stays, so that the next worker gets another GPU."""
    _spell: float = 0.0
    """How long the running task has had it without a break."""
    _slices: int = 0
    """Those that have been used up since a job ended here, or it was lent."""
    _lent_until: float = 0.0

    @property
    def awaited(self) -> Future[Any] | None:
        return self.tasks[0][1] if self.tasks else self.greeting

    @property
    def busy(self) -> bool:
        return bool(self.tasks or self.suspended)

    @property
    def lent(self) -> bool:
        """Whether sweeps with a job suspended here go last for now, whatever their priority."""
        return time.monotonic() < self._lent_until

    def running_for(self) -> float:
        """The seconds that its running task has had in all."""
        return self.tasks[0][0].ran + time.monotonic() - self.since

    def slice_is_over(self, ran: float, slice_seconds: float) -> bool:
        """Count so many more seconds of a task that is unfinished."""
        length = slice_seconds * (GPU_SLICES if self.gpus else 1)
        self._spell += ran
        if self._spell < 0.9 * length:  # or the worker's clock could cost it a whole report
            return False
        self._slices += time.monotonic() - self._spell >= self._lent_until
        self._spell = 0.0
        if self._slices >= SLICES_BEFORE_A_LOAN:
            self._slices, self._lent_until = 0, time.monotonic() + length
        return True

    def job_ended(self) -> None:
        self._spell, self._slices = 0.0, 0
