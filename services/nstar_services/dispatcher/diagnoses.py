"""Puts what a worker has seen of a job into words, with the lines of the user's own code."""

import signal
from collections.abc import Iterator
from functools import cached_property

from nstar.plugins.importing import parsed
from nstar.plugins.stacks import CRASHES, FATAL, Line, Source, ending
from nstar.spec.recipe import Recipe
from nstar.trials import Job
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.retries import Cause
from nstar_services.executors.messages import JobReport, WorkerReply
from nstar_services.executors.processes import WorkerImportError
from nstar_services.plugins import code_for
from nstar_services.store import Store

DIED = "The worker died during a job: it ran out of memory, or was killed."
LATE_SECONDS, LATE_FACTOR = 3.0, 3.0
"""The status tells of a job that has run for longer, and for so many times what was expected."""


class Diagnosis:
    """Of a task's latest report."""

    def __init__(self, store: Store, task: Assignment, report: JobReport, host: str) -> None:
        self._store, self._task, self._report, self._host = store, task, report, host
        self._recipe = task.work if isinstance(task.work, Recipe) else task.work.recipe

    @cached_property
    def _source(self) -> Source:
        return Source(map(parsed, code_for(self._store, self._recipe)))

    def _definition(self) -> Line | None:
        """The model's if that is the user's, or else that of whatever is."""
        sections = sorted(self._recipe.users_sections, key=lambda own: own.role != "model")
        return next(filter(None, (self._source.definition(s.role, s.kind) for s in sections)), None)

    def _lines(self) -> str | None:
        if traceback := self._source.traceback(self._report.stacks):
            return traceback
        return f"  {line.place}" if (line := self._definition()) else None

    def error(self, reply: WorkerReply) -> Failure:
        crashed = FATAL in self._report.stacks  # in a fork, which the worker has outlived
        lines = self._source.traceback(self._report.stacks) if crashed else None
        return Failure(Cause.ERROR, reply.error or "", lines or reply.traceback)

    def loss(self) -> Failure:
        error = self._report.lost
        if isinstance(error, WorkerImportError):
            reason = f"A worker on {self._host} cannot import what it needs: {error.args[0]}"
            return Failure(Cause.ERROR, reason)
        code = getattr(error, "code", None)
        if code is not None and (code >= 0 or -code in CRASHES):
            message = f"A job crashed: its process {ending(code)}."
            return Failure(Cause.CRASH, message, self._lines() or f"On {self._host}.")
        held = self._task.held
        memory = (
            f", and last held {held / 2**30:.1f} GiB" if held and code == -signal.SIGKILL else ""
        )
        details = [f"On {self._host}: {error}{memory}", self._lines()]
        return Failure(Cause.WORKER_DIED, DIED, "\n".join(filter(None, details)))

    def time_limit(self, limit: float) -> Failure:
        message = f"A job passed the time limit of {limit:g} s (NSTAR_JOB_SECONDS)."
        return Failure(Cause.TIME_LIMIT, message, self._lines() or f"It ran on {self._host}.")

    def lateness(self) -> str | None:
        """What the sweep waits for, if the job is taking longer than it should."""
        task = self._task
        if task.ran < max(LATE_SECONDS, LATE_FACTOR * task.seconds * bool(task.curve.pace)):
            return None
        if not (frames := self._source.frames(self._report.stacks)):
            return None
        what = "a job" if isinstance(task.work, Job) else "the examination"
        where = f"arm {task.curve.arm!r} at {task.sweep.spec.axis_name}={task.curve.x}"
        return f"{what} of {where} has run for {task.ran:.0f} s, and is at {frames[-1]}"

    def notices(self) -> Iterator[str]:
        for trace in self._report.traces:
            line = self._source.find(*trace.patterns)
            if line or trace.certain:
                place = f", at {line}" if line else ""
                if not line and (definition := self._definition()):
                    place = f". It is defined at {definition.place}"
                yield f"The code of arm {self._task.curve.arm!r} {trace.deed}{place}"
