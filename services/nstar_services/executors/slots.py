"""The processes of one slot. Both executors run their jobs through these.

A job is waited for only briefly. One that takes longer is reported as unfinished and runs on, until
the next order says to carry on with it, or suspends it by naming another.
"""

import math
import pickle
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import psutil

from nstar.errors import UnavailableError
from nstar.plugins.stacks import ASK, FATAL, INSIST
from nstar_services.executors import machine
from nstar_services.executors.messages import GPU_CHECK, JobOrder, JobReport, WorkerRequest
from nstar_services.executors.output import Piece, Sink
from nstar_services.executors.processes import (
    WORKER_VARIABLES,
    WarmParent,
    WorkerLostError,
    WorkerProcess,
)

GPU_CHECK_SECONDS = 120
"""It may include the import of torch."""
WARM_PER_CPU, WARM_PER_GPU = 4, 2
"""How many idle processes a slot keeps. Each holds its arm's data, and on a GPU a context."""
_MOST_ASKED = 8


@dataclass(eq=False)
class _Job:
    request: WorkerRequest
    process: WorkerProcess
    stacks: str = ""
    """The latest that it has written."""
    started: float = 0.0
    rested: float = 0.0
    suspended: float | None = None

    def ran(self) -> float:
        return time.monotonic() - self.started - self.rested if self.started else 0.0


class SlotProcesses:
    """One for each recent owner and each unfinished job, of which one runs at a time."""

    def __init__(
        self,
        parent: WarmParent,
        environment: Mapping[str, str],
        *,
        gpus: str,
        sink: Sink | None = None,
    ) -> None:
        """``gpus`` are the devices that its processes may see. ``sink`` gets what they print."""
        self._parent, self._sink, self._gpus = parent, sink, gpus
        self._environment = {**environment, **WORKER_VARIABLES, "CUDA_VISIBLE_DEVICES": gpus}
        self._most = WARM_PER_GPU if gpus else WARM_PER_CPU
        self._warm: dict[tuple[str, tuple[str, ...]], WorkerProcess] = {}
        """The least recently used first."""
        self._jobs: dict[str, _Job] = {}
        """Those that are unfinished, by token."""
        self._lock = threading.Lock()
        self._killed = False

    def advance(self, order: JobOrder) -> JobReport:
        running = [j for t, j in self._jobs.items() if t != order.token and j.suspended is None]
        if running and order.behind:
            return JobReport()
        for other in running:
            other.suspended = time.monotonic()
            other.process.pause(strays=True)
        job = (
            self._new_job(order.token, order.request) if order.request else self._jobs[order.token]
        )
        try:
            report = self._watch(job, order)
        except UnavailableError as error:
            report = JobReport(lost=error)
        report = replace(report, ran=job.ran(), rested=job.rested, stacks=self._stacks(job))
        if report.lost:
            self.release([order.token])
        elif report.reply is not None:
            self._retire(order.token)
        return report

    def _new_job(self, token: str, request: WorkerRequest) -> _Job:
        with self._lock:
            if self._killed:
                raise WorkerLostError("The worker was stopped.")
            key = request.owner, request.preload
            if key in self._warm and self._warm[key].died_idle():
                self._warm.pop(key).close()
            process = self._warm.pop(key, None)
            while len(self._warm) >= self._most:
                self._warm.pop(next(iter(self._warm))).close()
            process = process or WorkerProcess(
                self._parent, key[1], self._environment, self._sink, audited=bool(request.owner)
            )
            self._jobs[token] = _Job(request, process)
            return self._jobs[token]

    def _watch(self, job: _Job, order: JobOrder) -> JobReport:
        process = job.process
        if job.suspended is not None:
            job.rested, job.suspended = job.rested + time.monotonic() - job.suspended, None
        process.resume()
        if order.request:
            process.begin(order.request.call, order.request.origin)
            job.started = time.monotonic()
        if math.isinf(order.seconds):
            process.wait(None)
        elif not self._ends_within(job, order.seconds):
            crowded = bool(self._gpus) and machine.gpu_memory_used(self._gpus) > 0.5
            return JobReport(memory=process.family.memory(), crowded=crowded)
        reply, aftermath = process.receive()
        return JobReport(reply=reply, traces=aftermath.traces)

    def _ends_within(self, job: _Job, seconds: float) -> bool:
        """Towards the end of that time, a user's code is asked where it is."""
        process, deadline = job.process, time.monotonic() + seconds
        if job.request.owner and not process.wait(0.6 * seconds):
            process.family.signal(ASK)
            if not (process.wait(0.25 * seconds) or process.has_written_stacks()):
                for member in process.family.members()[-_MOST_ASKED:]:
                    with suppress(psutil.Error):
                        member.send_signal(INSIST)
                    process.wait(0.02)  # or their answers would mix
        return process.wait(max(0.0, deadline - time.monotonic()))

    def _stacks(self, job: _Job) -> str:
        stacks, origin = job.process.stacks(), job.request.origin
        _, fatal, rest = stacks.partition(FATAL)
        if fatal and self._sink and origin:
            self._sink(Piece(origin, time.time(), (fatal + rest).encode()))
        job.stacks = fatal + rest or stacks or job.stacks
        return job.stacks

    def _retire(self, token: str) -> None:
        """Keep a finished job's process for the next of its owner, unless it has grown too much."""
        with self._lock:
            job = self._jobs.pop(token)
            key = job.request.owner, job.request.preload
            if job.process.worn or key in self._warm:
                job.process.close()
                return
            self._warm[key] = job.process
            if job.request.owner:  # whatever it has left running must take no other job's time
                job.process.pause(strays=job.process.has_children)

    def release(self, names: Collection[str]) -> None:
        """End the unfinished jobs with these tokens, and the idle processes of these owners."""
        with self._lock:
            ended = [self._jobs.pop(token).process for token in names if token in self._jobs]
            ended += [self._warm.pop(key) for key in list(self._warm) if key[0] in names]
        for process in ended:
            process.close()

    @cached_property
    def gpu_fault(self) -> str | None:
        """Why its GPU is of no use, by a real product in a process that then frees its context."""
        if not self._gpus:
            return None
        with closing(WorkerProcess(self._parent, GPU_CHECK.preload, self._environment)) as process:
            deadline = time.monotonic() + GPU_CHECK_SECONDS
            (timer := threading.Timer(GPU_CHECK_SECONDS, process.kill)).daemon = True
            timer.start()
            try:
                process.begin(GPU_CHECK.call)
                error = pickle.loads(process.receive()[0]).error
            except UnavailableError as ending:
                error = "it does not answer" if time.monotonic() > deadline else str(ending)
            finally:
                timer.cancel()
        return error and error.partition("\n")[0].partition(". ")[0].rstrip(".")

    def warm_up(self, preload: tuple[str, ...]) -> None:
        """Raises if no job could run here. Any reply will do."""
        with closing(WorkerProcess(self._parent, preload, self._environment)) as process:
            process.begin(b"")
            process.receive()

    def kill(self) -> None:
        """From any thread. `close` must follow."""
        with self._lock:
            self._killed = True
            for process in [*self._warm.values(), *(job.process for job in self._jobs.values())]:
                process.kill()

    def close(self) -> None:
        self.kill()
        self.release([*self._jobs, *(owner for owner, _ in self._warm)])
