"""The workers: one for each CPU or share of a GPU, started on demand and stopped when idle."""

import logging
import math
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from functools import partial
from typing import Any

from nstar import __version__
from nstar.settings import Settings
from nstar.spec.pieces import Making, pieces
from nstar.spec.recipe import Recipe
from nstar.trials import Job
from nstar_services.data_files import needs_of
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.diagnoses import DIED, Diagnosis
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.slot import Slot
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.executors.base import Executor, Greeting
from nstar_services.executors.messages import (
    JobOrder,
    JobReport,
    WorkerReply,
    WorkerRequest,
    next_action,
    request,
)
from nstar_services.executors.output import Origin
from nstar_services.pieces import PieceFolder
from nstar_services.plugins import code_for
from nstar_services.store import Store, Worker

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
"""How long a job that nobody wants may run on. Most end sooner, and their worker stays warm."""

REPORT_SECONDS = 2.0
"""A worker reports at least so often, and only then can a job be suspended or ended."""

CHECK_SECONDS, ANSWER_SECONDS, START_SECONDS = 5.0, 30.0, 300.0
SMALL_SHARE = 0.02
"""A job that needs less of its node's memory is not worth planning for."""
SHARED_PROCESS_SECONDS = 60.0
"""After so much work the process of built-in models ends with a sweep too, with its caches."""

SUSPENDED_SHARE = 0.5
"""With more of a node's memory in suspended jobs, each of its workers suspends only one."""

Ending = tuple[Assignment, WorkerReply | Failure]
_BLAMELESS = Failure(Cause.WITHDRAWN, "")


class WorkerPool:
    def __init__(self, executor: Executor, store: Store, settings: Settings) -> None:
        self.slots: list[Slot] = []
        self._executor, self._store, self._settings = executor, store, settings
        self._pieces = PieceFolder(settings)
        self._refused: dict[str, str] = {}
        self._false_starts = 0
        self._start_fault = ""
        self._next_start = 0.0

    def ready(self, gpus: float | None = None) -> list[Slot]:
        sound = (slot for slot in self.slots if slot.pid and not slot.gpu_fault)
        return [slot for slot in sound if gpus in (None, slot.gpus)]

    def _faulty(self, gpus: float) -> list[Slot]:
        return [slot for slot in self.slots if slot.gpu_fault and slot.gpus == gpus]

    def gpu_fault(self, gpus: float) -> str | None:
        """Why no such worker can be had, once every place for one has been tried."""
        faulty = self._faulty(gpus)
        return faulty[0].gpu_fault if faulty and len(faulty) >= self.capacity(gpus) else None

    def tasks(self) -> Iterator[Assignment]:
        for slot in self.slots:
            yield from (task for task, _ in slot.tasks)
            yield from slot.suspended

    def workers(self) -> list[Worker]:
        return [
            Worker(
                host=slot.host,
                pid=slot.pid,
                gpus=slot.gpus,
                sweep_id=slot.tasks[0][0].sweep.id if slot.tasks else None,
            )
            for slot in self.ready()
        ]

    def refusals(self) -> list[str]:
        """Why nodes that are in the cluster go unused."""
        return [self._refused[node.id] for node in self._executor.nodes if node.id in self._refused]

    def capacity(self, gpus: float) -> int:
        """How many such workers the cluster could hold."""
        nodes = [node for node in self._executor.nodes if node.id not in self._refused]
        if gpus:
            return sum(int(node.gpus) for node in nodes) * int(1 / gpus + 1e-9)
        cpus = sum(int(node.cpus) for node in nodes)
        return min(cpus, self._settings.workers or cpus)

    def _memory(self, slot: Slot) -> float:
        nodes = self._executor.nodes
        return next((node.memory for node in nodes if node.id == slot.node), math.inf)

    def _suspended_memory(self, slot: Slot) -> list[float]:
        tasks = (task for s in self.slots if s.node == slot.node for task in s.suspended)
        return [max(task.memory, task.held) for task in tasks]

    def can_lend(self, slot: Slot) -> bool:
        """Whether a new task may start beside those that are suspended on the slot."""
        roomy = sum(self._suspended_memory(slot)) <= SUSPENDED_SHARE * self._memory(slot)
        return not slot.surplus and (len(slot.suspended) < 2 or roomy)

    def has_memory(self, slot: Slot, task: Assignment) -> bool:
        """Whether the task fits beside the large ones on the slot's node. Alone, it always may."""
        total = self._memory(slot)
        neighbours = (s for s in self.slots if s.node == slot.node and s is not slot and s.tasks)
        peaks = [max(max(t.memory, t.held) for t, _ in s.tasks) for s in neighbours]
        peaks += self._suspended_memory(slot)
        # Small jobs neither wait nor count, or a stream of them would starve a large one.
        taken = sum(peak for peak in peaks if peak > total * SMALL_SHARE)
        return not taken or task.memory <= max(total - taken, total * SMALL_SHARE)

    def fault(self) -> str | None:
        """Why no work at all can run."""
        if not self._executor.connected:
            return self._executor.outage
        if not self.capacity(0) and not self.capacity(1):
            return "; ".join(["the cluster has no node to train on", *self.refusals()])
        if self._false_starts > 2 and not self.ready():
            return f"workers die as they start: {self._start_fault}"
        return None

    def shortage(self, gpus: float) -> str:
        """Why work that needs such a worker is not running."""
        unit = "GPU" if gpus else "CPU"
        if not self._executor.connected:
            return self._executor.outage
        if not self.capacity(gpus):
            lack = f"needs {gpus or 1:g} {unit}; the cluster has 0"
            lack += ", so it waits for nodes to join" if self._executor.can_grow else ""
            return "; ".join([lack, *self.refusals()])
        if ready := self.ready(gpus):
            if any(not (slot.awaited or slot.suspended or slot.surplus) for slot in ready):
                return "needs memory that other jobs are using"
            plural = len(ready) > 1
            return f"{'all' if plural else 'the'} {unit} worker{'s are' if plural else ' is'} busy"
        if fault := self.fault():
            return fault
        starting = [time.monotonic() - slot.since for slot in self.slots if slot.gpus == gpus]
        if starting and min(starting) < 20:
            return "a worker is starting"
        return f"the cluster's {unit}s are taken by other work"

    def resize(self, demand: Mapping[float, int]) -> None:
        """Start and stop workers to suit the demand, of which the first has first call on GPUs."""
        now, gpus_left = time.monotonic(), self.capacity(1)
        for gpus in dict.fromkeys([*demand, *(slot.gpus for slot in self.slots)]):
            room = self.capacity(gpus)
            asked = demand[gpus] + len(self._faulty(gpus)) if gpus in demand else 0
            if gpus:
                each = int(1 / gpus + 1e-9)
                room = gpus_left * each
                gpus_left -= math.ceil(min(room, asked) / each)
            slots = [slot for slot in self.slots if slot.gpus == gpus]
            slots.sort(key=lambda slot: (not slot.gpu_fault, not slot.pid, not slot.busy))
            wanted = min(room, asked)
            # An idle GPU worker stays only while no other kind of worker could want its place.
            rivals = gpus and any(other and other != gpus for other in demand)
            for index, slot in enumerate(slots):
                slot.surplus = index >= (wanted if rivals else room)
                tired = index >= wanted and now - slot.since > self._settings.idle_seconds
                if not slot.busy and (slot.surplus or tired):
                    self._stop(slot)
            if now >= self._next_start:
                for _ in range(wanted - len(slots)):
                    if handle := self._executor.start_worker(gpus, self._refused):
                        self.slots.append(Slot(handle, gpus, handle.greet()))

    def send(self, slot: Slot, task: Assignment) -> None:
        """Start the task, or resume it if it is suspended on the slot."""
        if task in slot.suspended:
            slot.suspended.remove(task)
            self._order(slot, task, None)
            return
        work, arm = task.work, f"{task.sweep.id}/{task.sweep.loading}/{task.curve.arm}"
        recipe = work if isinstance(work, Recipe) else work.recipe
        needs = needs_of(recipe, self._store, self._settings, task.sweep.id)
        ask, stored = partial(request, code=code_for(self._store, recipe), arm=arm), self._pieces
        if isinstance(work, Job):
            asked = ask("run", recipe, work.trials, needs=needs + stored.needs(pieces(recipe)))
        elif isinstance(work, Making):
            asked = ask("make", recipe, work, needs=needs + stored.needs(pieces(recipe)[:1]))
        else:
            asked = ask(next_action(recipe), recipe, (), needs=needs)
        place = task.curve.arm, task.sweep.spec.axis_name, task.curve.x
        asked = asked._replace(origin=Origin(task.sweep.id, *place, slot.host))
        slot.owners[asked.owner] = task.sweep
        self._order(slot, task, asked)

    def _order(self, slot: Slot, task: Assignment, asked: WorkerRequest | None) -> None:
        if not slot.tasks:
            slot.since = time.monotonic()
        seconds = min(REPORT_SECONDS, self._settings.slice_seconds, self._settings.job_seconds)
        order = JobOrder(task.token, asked, seconds, behind=bool(slot.tasks))
        slot.tasks.append((task, slot.handle.send(order)))

    def release_all_but(self, sweeps: Iterable[ActiveSweep]) -> None:
        """End the idle processes of other sweeps' code, which gives their memory back."""
        under_way = {*sweeps, *(task.sweep for task in self.tasks())}
        for slot in self.slots:
            ended = [owner for owner, s in slot.owners.items() if s not in under_way]
            slot.owners = {o: s for o, s in slot.owners.items() if s in under_way}
            if "" in ended and slot.worked < SHARED_PROCESS_SECONDS:
                ended.remove("")
            elif "" in ended:
                slot.worked = 0.0
            if ended:
                slot.handle.release(ended)

    def collect(self, seconds: float) -> list[Ending] | None:
        """Wait for workers to answer, and return the tasks that ended. None if none answered."""
        waiting = {slot.awaited: slot for slot in self.slots if slot.awaited}
        if not waiting:
            time.sleep(seconds)
        if not (answered := wait(waiting, seconds, FIRST_COMPLETED).done):
            return None
        endings: list[Ending] = []
        for future in answered:
            if error := future.exception():
                endings += self._on_loss(waiting[future], error)
            else:
                endings += self._on_reply(waiting[future], future.result())
        return endings

    def _on_reply(self, slot: Slot, message: Any) -> list[Ending]:
        if slot.greeting is not None:
            slot.greeting = None
            if not slot.pid:
                self._greet(slot, message)
            return []
        return self._on_report(slot, message)

    def _on_report(self, slot: Slot, report: JobReport) -> list[Ending]:
        slot.since = time.monotonic()
        task, _ = slot.tasks.popleft()
        more, task.ran = report.ran - task.ran, report.ran
        slot.worked += more
        diagnosis = Diagnosis(self._store, task, report, slot.host)
        if report.unfinished:
            void = [self._end(slot, behind, _BLAMELESS) for behind, _ in slot.tasks]
            slot.tasks.clear()
            task.held, task.lateness = report.memory, diagnosis.lateness()
            if task.ran > (limit := self._settings.job_seconds):
                return [*void, self._end(slot, task, diagnosis.time_limit(limit))]
            over = slot.slice_is_over(more, self._settings.slice_seconds) and not report.crowded
            if over or _unwanted(task):
                slot.suspended.append(task)
            else:
                self._order(slot, task, None)
            return void
        slot.job_ended()
        task.sweep.tell(diagnosis.notices())
        reply: WorkerReply | None = pickle.loads(report.reply) if report.reply else None
        if reply and reply.error is None:
            return [(task, _without_rest(reply, report))]
        endings: list[Ending] = [(task, diagnosis.error(reply) if reply else diagnosis.loss())]
        if slot.gpus and slot.suspended:  # after some errors a process can never use its GPU again
            slot.handle.release(["", *slot.owners])
        elif slot.gpus:  # and a new worker sees whether the GPU itself still works
            endings += self._stop(slot)
        return endings

    def _end(self, slot: Slot, task: Assignment, failure: Failure) -> Ending:
        """End an unfinished task's process, and leave the worker as it is."""
        slot.handle.release([task.token])
        return task, failure

    def _greet(self, slot: Slot, greeting: Greeting) -> None:
        slot.since, slot.host, slot.pid = time.monotonic(), greeting["host"], greeting["pid"]
        slot.node, self._false_starts = greeting["node"], 0
        if greeting["gpu_fault"]:
            slot.gpu_fault = f"on {slot.host}, {greeting['gpu_fault']}"
            log.warning("A GPU goes unused: %s", slot.gpu_fault)
        if greeting["version"] not in (None, __version__):
            fault = f"it has nstar {greeting['version']}, and the dispatcher has {__version__}"
        elif greeting["problem"]:
            fault = f"it cannot load nstar ({greeting['problem']})"
        else:
            return
        refusal = f"node {slot.host} ({greeting['node'][:8]}) is refused: {fault}"
        if greeting["node"] not in self._refused:
            log.warning("%s", refusal)
        self._refused[greeting["node"]] = refusal
        self._stop(slot)

    def _on_loss(self, slot: Slot, error: BaseException) -> list[Ending]:
        if slot.tasks:  # its neighbours may have gone with it, and must not cost strikes too
            for other in self.slots:
                self._check(other)
        elif not slot.pid:
            self._false_starts += 1
            self._start_fault = str(error).strip().rpartition("\n")[2][:300]
            self._next_start = time.monotonic() + min(10.0, 0.1 * 2**self._false_starts)
            log.warning("A worker died as it started: %s", self._start_fault)
        return self._stop(slot, Failure(Cause.WORKER_DIED, DIED, f"On {slot.host}: {error}"))

    def _check(self, slot: Slot) -> None:
        """Keep an idle worker from work until it has shown that it lives."""
        if slot.awaited is None:
            slot.greeting, slot.greeted = slot.handle.greet(), time.monotonic()

    def enforce(self) -> list[Ending]:
        """End jobs that nobody wants, and workers that do not answer."""
        now, limit = time.monotonic(), self._settings.job_seconds
        endings: list[Ending] = []
        for slot in [slot for slot in self.slots if not slot.tasks]:
            patience = min(limit, ANSWER_SECONDS) if slot.pid else START_SECONDS
            if slot.greeting is not None and now - slot.greeted > patience:
                endings += self._stop(slot)
            elif now - max(slot.greeted, slot.since) > CHECK_SECONDS:
                self._check(slot)
        for slot in list(self.slots):
            for task in [task for task in slot.suspended if _unwanted(task)]:
                slot.suspended.remove(task)
                endings.append(self._end(slot, task, _BLAMELESS))
            # Before its first report, a worker may have to import torch.
            patience = min(limit, START_SECONDS) + ANSWER_SECONDS
            # A report that came while the loop waited for the database is not late.
            if slot.tasks and now - slot.since > patience and not slot.tasks[0][1].done():
                silent = f"On {slot.host}: it did not answer for {patience:g} s."
                endings += self._stop(slot, Failure(Cause.WORKER_DIED, DIED, silent))
        return endings

    def _stop(self, slot: Slot, failure: Failure | None = None) -> list[Ending]:
        """Only the task that was running can be to blame."""
        self.slots.remove(slot)
        slot.handle.stop()
        running = [task for task, _ in slot.tasks]
        return [
            (task, failure if failure and task in running[:1] else _BLAMELESS)
            for task in [*running, *slot.suspended]
        ]


def _unwanted(task: Assignment) -> bool:
    since = task.unwanted_since
    return since is not None and time.monotonic() - since > GRACE_SECONDS


def _without_rest(reply: WorkerReply, report: JobReport) -> WorkerReply:
    """A job's own clock runs on while it is suspended."""
    if not report.rested:
        return reply
    share = report.ran / (report.ran + report.rested)
    records = [replace(record, seconds=record.seconds * share) for record in reply.records]
    return replace(reply, records=records, seconds=reply.seconds * share)
