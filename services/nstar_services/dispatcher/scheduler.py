"""Who goes next, and with how large a job."""

import math
import time
from collections import Counter

from nstar.settings import Settings
from nstar.trials import Job
from nstar_services.dispatcher.active import ActiveSweeps
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.pool import Slot, WorkerPool
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.dispatcher.turns import Turns
from nstar_services.executors.messages import WorkerReply

SHORTEST_JOB, LONGEST_JOB, LONGEST_GPU_JOB = 0.05, 1.0, 20.0
LOOKAHEAD_SECONDS = 0.25
"""A worker gets its next job this long before the present one should end."""

_TOO_MANY_RESTARTS = Failure(
    Cause.RESTART, "The service went down again and again while this trial was running."
)


class Scheduler:
    """Jobs are cut at the last moment, so that priorities and measured speeds apply at once."""

    def __init__(self, active: ActiveSweeps, pool: WorkerPool, settings: Settings) -> None:
        self._active, self._pool = active, pool
        self._longest = settings.job_seconds / 10
        self.turns = Turns()

    def _unpaused(self) -> list[ActiveSweep]:
        return [sweep for sweep in self._active.sweeps.values() if not sweep.paused]

    def demand(self) -> dict[float, int]:
        """How many workers of each kind could be kept busy, the most urgent kind first."""
        demand: Counter[float] = Counter()
        for sweep in self.turns.call_on_gpus(self._unpaused()):
            demand.update(+sweep.pending or +Counter({0.0: len(sweep.unexamined())}))
        for task in self._pool.tasks():
            if isinstance(task.work, Job) and task.unwanted_since is None:
                demand[task.curve.gpus] -= len(task.work.trials) - 1
        return {gpus: max(count, 1) for gpus, count in demand.items()}

    def assign(self) -> None:
        """Give a task to each idle worker, then a second to those that are about to need it."""
        order = None
        for depth in (0, 1):
            exhausted = set()
            for slot in self._pool.ready():
                if len(slot.tasks) != depth or slot.surplus or slot.gpus in exhausted:
                    continue
                if slot.greeting is not None or (depth and not self._ends_soon(slot)):
                    continue
                if order is None:
                    self.turns.seat(order := self._unpaused())
                order = self.turns.order(order, slot.gpus)
                if task := next(filter(None, (self._task(sweep, slot) for sweep in order)), None):
                    self._start(slot, task)
                else:
                    exhausted.add(slot.gpus)

    def _ends_soon(self, slot: Slot) -> bool:
        task = slot.tasks[0][0]
        left = task.seconds - (time.monotonic() - slot.since)
        timed = isinstance(task.work, Job) and task.curve.pace is not None
        return timed and abs(left) < LOOKAHEAD_SECONDS

    def _start(self, slot: Slot, task: Assignment) -> None:
        self.turns.begin(task, slot.gpus)
        self._active.begin(task)
        self._pool.send(slot, task)

    def account(self, task: Assignment, outcome: WorkerReply | Failure) -> None:
        """A job that has ended pays what it took. One that failed has paid while it ran."""
        if isinstance(task.work, Job) and isinstance(outcome, WorkerReply):
            self.turns.charge(task, outcome.seconds, final=True)

    def _task(self, sweep: ActiveSweep, slot: Slot) -> Assignment | None:
        if self._active.room.awaited_by(sweep):
            return None
        for subject in sweep.unexamined():
            # On a worker like those that will train it, unless none of that kind is asked for.
            suits = subject.gpus == slot.gpus or sweep.pending[subject.gpus] <= 0
            if suits and not subject.busy:
                curve = sweep.curves_of(subject)[0]
                return Assignment(sweep, curve, curve.recipe.as_examined(None, None, "cpu"))
        if sweep.pending[slot.gpus] <= 0:
            return None
        with self._active.isolated(sweep.header):
            curves = [c for c in sweep.curves.values() if c.missing and c.gpus == slot.gpus]
            left = self._seconds_left(sweep, curves)
            for curve in sorted(curves, key=self._urgency, reverse=True):
                if not (curve.subject.prepared or curve.subject.busy):
                    return Assignment(sweep, curve, curve.recipe)
                task = self._job(sweep, curve, left) if curve.subject.prepared else None
                if task and self._pool.has_memory(slot, task):
                    # The last jobs wait for whichever worker is free first.
                    workers = len(self._pool.ready(slot.gpus))
                    last = slot.tasks and workers > 1 and left < task.seconds * workers
                    return None if last else task
        return None

    def _job(self, sweep: ActiveSweep, curve: ActiveCurve, left: float) -> Assignment | None:
        attempts, limit = self._active.attempts(curve), self._active.max_attempts
        if not (free := curve.free(attempts.held)):
            return None
        trials = attempts.suspects(free, limit) or curve.cut(free, self._budget(curve, left))
        task = Assignment(
            sweep,
            curve,
            Job(recipe=curve.recipe, trials=tuple(trials)),
            seconds=curve.seconds(curve.cost(trials)),
            memory=curve.recipe.memory_bytes(max(trials)[0]) * (curve.recipe.device == "cpu"),
        )
        if attempts.strikes.get(trials[0], 0) >= limit:
            self._active.give_up(task, trials, _TOO_MANY_RESTARTS)
            return None
        return task

    def _urgency(self, curve: ActiveCurve) -> tuple[bool, float]:
        """The longest trials first. A curve's first job may compile, which once is enough."""
        being_timed = curve.pace is None and bool(self._active.attempts(curve).held)
        return not being_timed, curve.seconds(curve.estimate(max(curve.missing)))

    def _seconds_left(self, sweep: ActiveSweep, curves: list[ActiveCurve]) -> float:
        """The work that the sweep has asked for and no worker has."""
        left = sum(curve.seconds(curve.estimate_left) for curve in curves)
        running = (task for task in self._pool.tasks() if task.sweep is sweep)
        return left - sum(
            task.curve.seconds(sum(task.curve.estimate(n) for n, _ in task.work.trials))
            for task in running
            if isinstance(task.work, Job) and task.curve.gpus == curves[0].gpus
        )

    def _budget(self, curve: ActiveCurve, left: float) -> float:
        """Jobs shrink as the work runs out, so that all workers finish together."""
        workers = sum(slot.gpus == curve.gpus for slot in self._pool.slots)
        if curve.recipe.device == "cuda":
            # A GPU takes about as long for many nets as for a few.
            longest = max(LONGEST_GPU_JOB, 4 * curve.last_job_seconds)
            idle = sum(not slot.tasks for slot in self._pool.ready(curve.gpus))
            return min(longest, self._longest, 1.01 * left / idle if idle else math.inf)
        share = left / (2 * workers) if workers > 1 else math.inf
        return min(LONGEST_JOB, self._longest, max(SHORTEST_JOB, share))

    def review(self) -> None:
        """Mark the tasks that nobody waits for, and tell each sweep without one why it waits."""
        for slot in self._pool.slots:
            if slot.tasks:
                self.turns.charge(slot.tasks[0][0], time.monotonic() - slot.since)
        self.turns.seat(self._unpaused())
        served = set()
        for task in self._pool.tasks():
            gainers = [sweep for _, sweep in self._active.waiting_on(task) if not sweep.paused]
            served.update(gainers)
            task.unwanted_since = None if gainers else task.unwanted_since or time.monotonic()
        reasons: dict[float, str] = {}
        for sweep in self._unpaused():
            reason = self._active.room.reason_of(sweep)
            if not reason and sweep not in served and (kinds := +sweep.pending):
                gpus = min(kinds)
                reason = reasons[gpus] = reasons.get(gpus) or self._pool.shortage(gpus)
            if sweep.wait_for(reason):
                self._active.touch(sweep)
