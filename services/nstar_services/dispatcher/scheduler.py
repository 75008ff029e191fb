"""Who goes next, and with how large a job."""

import math
import time
from collections import Counter, defaultdict

from nstar.settings import Settings
from nstar.trials import Job
from nstar_services.dispatcher.active import ActiveSweeps
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.forecast import seconds_left
from nstar_services.dispatcher.pool import WorkerPool
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.slot import Slot
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.dispatcher.turns import Turns
from nstar_services.dispatcher.waits import behind

SHORTEST_JOB, LONGEST_JOB, LONGEST_GPU_JOB = 0.05, 1.0, 20.0
LONGEST_SHARED_JOB = 10.0
"""Where hosts take turns at one SQLite file, each job's commit holds up all the others."""
LOOKAHEAD_SECONDS = 0.25
"""A worker gets its next job this long before the present one should end."""
FORECAST_SECONDS = 1.0

_TOO_MANY_RESTARTS = Failure(
    Cause.RESTART, "The service went down again and again while this trial was running."
)


class Scheduler:
    """Jobs are cut at the last moment, so that priorities and measured speeds apply at once."""

    def __init__(
        self, active: ActiveSweeps, pool: WorkerPool, settings: Settings, *, shared: bool = False
    ) -> None:
        self._cpu_job = LONGEST_SHARED_JOB if shared else LONGEST_JOB
        self._active, self._pool = active, pool
        self._longest = settings.job_seconds / 10
        self.turns = Turns()
        self._forecast_at = -math.inf

    def _unpaused(self) -> list[ActiveSweep]:
        return [sweep for sweep in self._active.sweeps.values() if not sweep.paused]

    def demand(self) -> dict[float, int]:
        """How many workers of each kind could be kept busy, the most urgent kind first."""
        demand: Counter[float] = Counter()
        for sweep in self.turns.call_on_gpus(self._unpaused()):
            demand.update(+sweep.pending or +Counter({0.0: len(sweep.unexamined())}))
            demand.update(self._active.workshop.left(sweep))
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
                if len(slot.tasks) != depth or (depth and slot.suspended):
                    continue
                if not slot.suspended and (slot.surplus or slot.gpus in exhausted):
                    continue
                if slot.greeting is not None or (depth and not self._ends_soon(slot)):
                    continue
                if order is None:
                    self.turns.seat(order := self._unpaused())
                order = self.turns.order(order, slot.gpus)
                if task := self._next(slot, order):
                    self._start(slot, task)
                elif not slot.suspended:
                    exhausted.add(slot.gpus)

    def _next(self, slot: Slot, order: list[ActiveSweep]) -> Assignment | None:
        """A sweep that has a job suspended on the slot spends its turn on that one."""
        own = {s: task for task in slot.suspended for _, s in self._active.waiting_on(task)}
        if own and slot.lent:  # those go last, and the longest suspended first among them
            places = {sweep: slot.suspended.index(task) for sweep, task in own.items()}
            order = sorted(order, key=lambda sweep: places.get(sweep, -1))
        takes_new = not slot.suspended or self._pool.can_lend(slot)
        tasks = (own.get(s) or (self._task(s, slot) if takes_new else None) for s in order)
        return next(filter(None, tasks), None)

    def _ends_soon(self, slot: Slot) -> bool:
        task = slot.tasks[0][0]
        left = task.seconds - slot.running_for()
        timed = isinstance(task.work, Job) and task.curve.pace is not None
        return timed and abs(left) < LOOKAHEAD_SECONDS

    def _start(self, slot: Slot, task: Assignment) -> None:
        self.turns.begin(task, slot.gpus)
        if task not in slot.suspended:
            self._active.begin(task)
        self._pool.send(slot, task)

    def account(self, task: Assignment) -> None:
        """A task that has ended pays what it took, even if it failed."""
        if task.ran:
            self.turns.charge(task, task.ran, final=True)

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
                if not curve.subject.prepared:
                    continue
                if self._active.workshop.lacking(curve):
                    task = self._active.workshop.task(sweep, curve, curves)
                else:
                    task = self._job(sweep, curve, left)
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
        return min(self._cpu_job, self._longest, max(SHORTEST_JOB, share))

    def review(self) -> None:
        """Mark the tasks that nobody waits for, and tell each sweep without one why it waits."""
        for slot in self._pool.slots:
            if slot.tasks:
                self.turns.charge(slot.tasks[0][0], slot.running_for())
        self.turns.seat(self._unpaused())
        served, late = set(), dict[ActiveSweep, str]()
        suspended = {task for slot in self._pool.slots for task in slot.suspended}
        for task in self._pool.tasks():
            gainers = [sweep for _, sweep in self._active.waiting_on(task) if not sweep.paused]
            if task not in suspended:
                served.update(gainers)
            late.update(dict.fromkeys(gainers, task.lateness) if task.lateness else {})
            task.unwanted_since = None if gainers else task.unwanted_since or time.monotonic()
        reasons = self._reasons([sweep for sweep in self._unpaused() if sweep not in served])
        for sweep in self._unpaused():
            reason = self._active.room.reason_of(sweep) or reasons.get(sweep)
            to_make = self._active.workshop.left(sweep).total()
            features = f"features, with {to_make:,} pieces still to make" if to_make else None
            if sweep.wait_for("; ".join(filter(None, [reason, features, late.get(sweep)])) or None):
                self._active.touch(sweep)
        if time.monotonic() - self._forecast_at > FORECAST_SECONDS:
            self._forecast()

    def _reasons(self, unserved: list[ActiveSweep]) -> dict[ActiveSweep, str]:
        """What each lacks, and whose sweeps have it."""
        kinds: defaultdict[float, list[ActiveSweep]] = defaultdict(list)
        for sweep in unserved:
            if +sweep.pending or sweep.unexamined():
                kinds[min(+sweep.pending, default=0.0)].append(sweep)
        reasons: dict[ActiveSweep, str] = {}
        for gpus, waiting in kinds.items():
            busy = (s for s in self._pool.slots if s.tasks and bool(s.gpus) == bool(gpus))
            holders = {slot.tasks[0][0].sweep for slot in busy}
            words = behind(waiting, holders, self.turns, gpus) if holders else {}
            shortage = self._pool.shortage(gpus)
            reasons |= {s: "; ".join(filter(None, [shortage, words.get(s)])) for s in waiting}
        return reasons

    def _forecast(self) -> None:
        ran = {task: task.ran for task in self._pool.tasks()}
        ran |= {slot.tasks[0][0]: slot.running_for() for slot in self._pool.slots if slot.tasks}
        workers = Counter(bool(slot.gpus) for slot in self._pool.ready())
        sweeps = self._unpaused()
        left = seconds_left([s for s in sweeps if not self._active.room.reason_of(s)], ran, workers)
        for sweep in sweeps:
            if sweep.expect(left.get(sweep.id)):
                self._active.touch(sweep)
        self._forecast_at = time.monotonic()
