"""The sweeps under way, and the way of a worker's reply into each that waits for it."""

import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest

from sqlalchemy.exc import IntegrityError

from nstar.errors import UnavailableError
from nstar.spec.pieces import Making
from nstar.status import ENDED, Fault
from nstar.trials import Job
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.finisher import Finisher
from nstar_services.dispatcher.retries import Attempts, Cause, Trial
from nstar_services.dispatcher.room import Room
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.dispatcher.workshop import Workshop
from nstar_services.executors.messages import WorkerReply
from nstar_services.store.queue import LeadLostError, Queue
from nstar_services.store.updates import Errors, Header

log = logging.getLogger(__name__)

ADMISSION_SECONDS = 0.03
"""The longest spell of loading sweeps, so that a flood of them does not leave workers idle."""


def _in_turn(headers: Iterable[Header]) -> Iterator[Header]:
    """One of each owner's, and so on round, so that nobody waits for another's flood to load."""
    owned: defaultdict[str, list[Header]] = defaultdict(list)
    for header in sorted(headers, key=lambda h: (-h.priority, h.number)):
        owned[header.owner].append(header)
    return filter(None, chain.from_iterable(zip_longest(*owned.values())))


class ActiveSweeps:
    def __init__(
        self, queue: Queue, finisher: Finisher, room: Room, workshop: Workshop, *, max_attempts: int
    ) -> None:
        self.room, self.workshop = room, workshop
        self.sweeps: dict[str, ActiveSweep] = {}
        self.arrivals: dict[str, Header] = {}
        """Sweeps to load."""
        self.unplaced: dict[str, Header] = {}
        """Sweeps that cannot be loaded before the cluster's GPUs are known."""
        self.max_attempts = max_attempts
        self._queue, self._finisher = queue, finisher
        self._attempts = {key: Attempts(strikes=found) for key, found in queue.strikes().items()}
        self._watchers: defaultdict[str, dict[ActiveCurve, ActiveSweep]] = defaultdict(dict)
        self._touched: set[ActiveSweep] = set()
        self._stalls: dict[tuple[str, int], tuple[int, int]] = {}
        """By id and epoch: the most trials done at a fresh start, and the fresh starts since."""

    def attempts(self, curve: ActiveCurve) -> Attempts:
        return self._attempts.get(curve.recipe.key) or Attempts()

    def touch(self, sweep: ActiveSweep) -> None:
        """Have the next ``settle`` advance the sweep and write what has changed."""
        self._touched.add(sweep)

    def on_change(self, sweep_id: str, header: Header | None) -> None:
        """Follow a change that a user has made."""
        self.arrivals.pop(sweep_id, None)
        self.unplaced.pop(sweep_id, None)
        log.info("sweep=%s is %s", sweep_id, header.state if header else "deleted")
        if sweep := self.sweeps.get(sweep_id):
            if header and header.state not in ENDED and header.epoch == sweep.header.epoch:
                sweep.header, sweep.paused = header, header.state == "paused"
                sweep.wait_for(None)
                sweep.expect(None)
                self.touch(sweep)
                return
            self._remove(sweep)
        if header and header.state in ("queued", "running"):
            self.arrivals[sweep_id] = header

    def admit(self, cores_per_gpu: float | None) -> None:
        """Load sweeps that have arrived, the most urgent first."""
        if cores_per_gpu is not None:
            self.arrivals |= self.unplaced
            self.unplaced.clear()
        deadline = time.monotonic() + ADMISSION_SECONDS
        for header in _in_turn(self.arrivals.values()):
            del self.arrivals[header.id]
            with self.isolated(header):
                if stored := self._queue.load(header.id):
                    sweep = ActiveSweep(stored, self._queue)
                    if sweep.place(cores_per_gpu):
                        self.sweeps[sweep.id] = sweep
                        self.touch(sweep)
                        self.settle()
                    else:
                        self.unplaced[header.id] = header
            if time.monotonic() > deadline:
                break

    @contextmanager
    def isolated(self, header: Header) -> Iterator[None]:
        """A sweep that breaks the dispatcher's own code fails, and the others go on."""
        try:
            yield
        except (UnavailableError, LeadLostError):
            raise
        except Exception as error:
            log.exception("sweep=%s cannot go on", header.id)
            if sweep := self.sweeps.get(header.id):
                self._remove(sweep)
            message = f"The sweep cannot go on: {error}"[:1000]
            self._queue.finish(
                header, None, Fault(message=message, traceback=traceback.format_exc())
            )

    def settle(self) -> None:
        """Advance the searches that can, write what has changed, and end what is complete."""
        touched, self._touched = self._touched, set()
        for sweep in touched:
            with self.isolated(sweep.header):
                sweep.advance()
                for curve in sweep.curves.values():
                    if curve.missing and curve.recipe.settled:
                        self._watchers[curve.recipe.key][curve] = sweep
        touched = {sweep for sweep in touched if self._is_on(sweep)}
        try:
            if updates := [update for sweep in touched if (update := sweep.take_update())]:
                self._queue.save(updates)
        except IntegrityError:  # trials were pruned between finding them and taking them up
            self._reload(touched)
            return
        for sweep in touched:
            if sweep.complete and not sweep.paused:
                self._remove(sweep)
                self._finisher.finish(sweep.header)

    def _is_on(self, sweep: ActiveSweep) -> bool:
        return self.sweeps.get(sweep.id) is sweep

    def _reload(self, sweeps: Iterable[ActiveSweep]) -> None:
        for sweep in sweeps:
            self._remove(sweep)
            self.arrivals[sweep.id] = sweep.header

    def _remove(self, sweep: ActiveSweep) -> None:
        del self.sweeps[sweep.id]
        self._touched.discard(sweep)
        for curve in sweep.curves.values():
            self._unwatch(curve, curve.recipe.key)

    def _unwatch(self, curve: ActiveCurve, key: str) -> None:
        self._watchers.get(key, {}).pop(curve, None)
        self._tidy(key)

    def _tidy(self, key: str) -> None:
        if not self._watchers.get(key):
            self._watchers.pop(key, None)
            if (attempts := self._attempts.get(key)) and not attempts.held:
                del self._attempts[key]
                if attempts.strikes:
                    self._queue.forgive(key)

    def waiting_on(self, task: Assignment) -> list[tuple[ActiveCurve, ActiveSweep]]:
        """Whoever would gain by the task."""
        if not isinstance(job := task.work, Job):
            return [(task.curve, task.sweep)] if self._is_on(task.sweep) else []
        return [
            (curve, sweep)
            for curve, sweep in self._watchers.get(job.recipe.key, {}).items()
            if any(curve.wants(*trial) for trial in job.trials)
        ]

    def begin(self, task: Assignment) -> None:
        if isinstance(job := task.work, Job):
            if not self._queue.claim(task.token, job):
                raise LeadLostError("Another dispatcher holds trials that this one took for free.")
            self._attempts.setdefault(job.recipe.key, Attempts()).hold(job.trials)
        elif isinstance(job, Making):
            self.workshop.begin(job)
        else:
            task.curve.subject.busy = True
        task.sweep.start()
        self.touch(task.sweep)

    def end(self, task: Assignment, outcome: WorkerReply | Failure) -> None:
        if isinstance(outcome, WorkerReply) and outcome.edited:
            outcome = self._start_over(task.sweep, f"{outcome.edited[0]} has changed")
        if isinstance(job := task.work, Making):
            outcome = self.workshop.end(job, outcome)
        if isinstance(outcome, Failure):
            outcome = self.room.excused(task.sweep, outcome)
        if isinstance(job, Making):
            if isinstance(outcome, WorkerReply):
                task.curve.subject.strikes = 0
            elif self._is_on(task.sweep):
                self._strike(task.sweep, task.curve, outcome)
            return
        if not isinstance(job, Job):
            task.curve.subject.busy = False
            if self._is_on(task.sweep):
                with self.isolated(task.sweep.header):
                    self._prepared(task.sweep, task.curve, outcome)
                self.settle()  # before another reply can pass the curve by, under a new key
            return
        self._attempts[job.recipe.key].release(job.trials)
        if isinstance(outcome, WorkerReply):
            self._commit(task, job, outcome)
        else:
            self._release(task, job, outcome)
        self._tidy(job.recipe.key)

    def _start_over(self, sweep: ActiveSweep, why: str) -> Failure:
        """Load the sweep afresh, which has all its code examined again, unless that never helps."""
        if self._is_on(sweep):
            most, stalls = self._stalls.get(run := (sweep.id, sweep.header.epoch), (-1, 0))
            self._stalls[run] = (sweep.done, 0) if sweep.done > most else (most, stalls + 1)
            if self._stalls[run][1] > self.max_attempts:
                again = "again and again, or differs between nodes. Retry once it is at rest."
                return Failure(Cause.ERROR, f"{why} {again}")
            sweep.note("edited", f"{why}, so the sweep's code is examined again.")
            if update := sweep.take_update():
                with suppress(IntegrityError):  # trials were pruned, which the load will see
                    self._queue.save([update])
            self._reload([sweep])
        return Failure(Cause.WITHDRAWN, "")

    @contextmanager
    def _changing_keys(self, sweep: ActiveSweep) -> Iterator[None]:
        keys = {curve: curve.recipe.key for curve in sweep.curves.values()}
        yield
        for curve, key in keys.items():
            if curve.recipe.key != key:
                self._unwatch(curve, key)

    def leave_gpus(self, gpus: float, fault: str) -> None:
        """Move to CPUs all the work that waits for such workers, since none of them is sound."""
        for sweep in [sweep for sweep in self.sweeps.values() if not sweep.paused]:
            if sweep.pending[gpus] > 0:
                with self.isolated(sweep.header), self._changing_keys(sweep):
                    sweep.leave_gpus(gpus, fault)
                    self.touch(sweep)

    def _prepared(
        self, sweep: ActiveSweep, curve: ActiveCurve, outcome: WorkerReply | Failure
    ) -> None:
        self.touch(sweep)
        if isinstance(outcome, WorkerReply):
            with self._changing_keys(sweep):
                if sweep.prepared(curve, outcome):
                    return
            outcome = self._start_over(sweep, f"What arm {curve.arm!r} reads has changed")
        self._strike(sweep, curve, outcome)

    def _strike(self, sweep: ActiveSweep, curve: ActiveCurve, failure: Failure) -> None:
        """For what comes before any trial. An exception there would only come again."""
        if failure.cause is not Cause.WITHDRAWN:
            subject = curve.subject
            subject.strikes += failure.cause.strike
            final = failure.cause is Cause.ERROR or subject.strikes >= self.max_attempts
            self._report(sweep, curve, failure, final=final)
            if final:
                sweep.abandon(subject)
            self.touch(sweep)

    def _commit(self, task: Assignment, job: Job, reply: WorkerReply) -> None:
        task.curve.measured(job.trials, reply.seconds)
        self._attempts[job.recipe.key].clear(job.trials)
        errors = {(r.n, r.seed): Errors(r.test_error, r.train_error) for r in reply.records}
        gainers = set()
        for curve, sweep in self.waiting_on(task):
            its_own = (sweep.id, curve.arm) == (task.sweep.id, task.curve.arm)
            sweep.credit(curve, errors, cached=not its_own)
            gainers.add(sweep)
        self._touched |= gainers
        updates = [update for sweep in gainers if (update := sweep.take_update())]
        if not self._queue.commit(
            task.token, job, reply.records, versions=reply.versions, updates=updates
        ):
            self._reload(gainers)  # the commit's reply was lost; the database knows best

    def _release(self, task: Assignment, job: Job, failure: Failure) -> None:
        self._queue.release(task.token, strike=failure.cause.strike, limit=self.max_attempts)
        if failure.cause is not Cause.WITHDRAWN:
            attempts = self._attempts[job.recipe.key]
            self.give_up(
                task, attempts.strike(job.trials, failure.cause, self.max_attempts), failure
            )

    def give_up(self, task: Assignment, spent: list[Trial], failure: Failure) -> None:
        """Report a task's failure, and fail the spent trials and those that have no hope."""
        attempts = self.attempts(task.curve)
        attempts.clear(spent)
        for curve, sweep in self.waiting_on(task):
            self._report(sweep, curve, failure, final=bool(spent))
            sweep.fail(curve, spent)
            sweep.fail(curve, curve.hopeless(attempts.held))
            self.touch(sweep)

    def _report(
        self, sweep: ActiveSweep, curve: ActiveCurve, failure: Failure, *, final: bool
    ) -> None:
        then = "Trials have failed." if final else "Trying again."
        where = f"{curve.arm} at {sweep.spec.axis_name}={curve.x}"
        sweep.note(failure.cause.value, f"{where}: {failure.message.rstrip('.')}. {then}")
        if final or failure.cause is not Cause.WORKER_DIED:  # workers come and go
            sweep.blame(curve, failure.message, failure.details)
