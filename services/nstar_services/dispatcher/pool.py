"""The workers: one for each CPU or share of a GPU, started on demand and stopped when idle."""

import logging
import math
import pickle
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from nstar import __version__
from nstar.settings import Settings
from nstar.trials import Job
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.retries import Cause
from nstar_services.executors.base import Executor, Greeting, WorkerHandle
from nstar_services.executors.messages import Action, WorkerReply, next_action, request
from nstar_services.executors.output import Origin
from nstar_services.executors.processes import WorkerImportError
from nstar_services.plugins import code_for
from nstar_services.store import Store, Worker

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
"""How long a job that nobody wants may run on. Most end sooner, and their worker stays warm."""

CHECK_SECONDS, ANSWER_SECONDS, START_SECONDS = 5.0, 30.0, 300.0
SMALL_SHARE = 0.02
"""A job that needs less of its node's memory is not worth planning for."""

Ending = tuple[Assignment, WorkerReply | Failure]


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
    tasks: deque[tuple[Assignment, Future[bytes]]] = field(default_factory=deque)
    """The first is running, and the second waits at the worker."""
    since: float = field(default_factory=time.monotonic)
    """When it began its task, or fell idle."""
    surplus: bool = False
    """Its share of the cluster is wanted for something else."""
    gpu_fault: str | None = None
    """With one, it takes no work. It stays, so that the next worker gets another GPU."""

    @property
    def awaited(self) -> Future[Any] | None:
        return self.tasks[0][1] if self.tasks else self.greeting


class WorkerPool:
    def __init__(self, executor: Executor, store: Store, settings: Settings) -> None:
        self.slots: list[Slot] = []
        self._executor, self._store, self._settings = executor, store, settings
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
        return (task for slot in self.slots for task, _ in slot.tasks)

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

    def has_memory(self, slot: Slot, task: Assignment) -> bool:
        """Whether the task fits beside the large ones on the slot's node. Alone, it always may."""
        total = next(
            (node.memory for node in self._executor.nodes if node.id == slot.node), math.inf
        )
        neighbours = (s for s in self.slots if s.node == slot.node and s is not slot and s.tasks)
        peaks = (max(other.memory for other, _ in s.tasks) for s in neighbours)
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
            return "; ".join([f"needs {gpus or 1:g} {unit}; the cluster has 0", *self.refusals()])
        if ready := self.ready(gpus):
            if any(slot.awaited is None and not slot.surplus for slot in ready):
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
            slots.sort(key=lambda slot: (not slot.gpu_fault, not slot.pid, not slot.tasks))
            wanted = min(room, asked)
            # An idle GPU worker stays only while no other kind of worker could want its place.
            rivals = gpus and any(other and other != gpus for other in demand)
            for index, slot in enumerate(slots):
                slot.surplus = index >= (wanted if rivals else room)
                tired = index >= wanted and now - slot.since > self._settings.idle_seconds
                if not slot.tasks and (slot.surplus or tired):
                    self._stop(slot)
            if now >= self._next_start:
                for _ in range(wanted - len(slots)):
                    if handle := self._executor.start_worker(gpus, self._refused):
                        self.slots.append(Slot(handle, gpus, handle.greet()))

    def send(self, slot: Slot, task: Assignment) -> None:
        if not slot.tasks:
            slot.since = time.monotonic()
        work, arm = task.work, f"{task.sweep.id}/{task.sweep.loading}/{task.curve.arm}"
        recipe, trials = (work.recipe, work.trials) if isinstance(work, Job) else (work, ())
        action: Action = "run" if trials else next_action(recipe)
        asked = request(action, recipe, trials, code=code_for(self._store, recipe), arm=arm)
        place = task.curve.arm, task.sweep.spec.axis_name, task.curve.x
        asked = asked._replace(origin=Origin(task.sweep.id, *place, slot.host))
        slot.tasks.append((task, slot.handle.send(asked)))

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
        slot.since = time.monotonic()
        task, _ = slot.tasks.popleft()
        reply: WorkerReply = pickle.loads(message)
        if reply.error is None:
            return [(task, reply)]
        endings: list[Ending] = [(task, Failure(Cause.ERROR, reply.error, reply.traceback))]
        if slot.gpus:  # after some errors a process can never use its GPU again
            endings += self._stop(slot)
        return endings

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
        if isinstance(error, WorkerImportError):
            reason = f"A worker on {slot.host} cannot import what it needs: {error.args[0]}"
            return self._stop(slot, Failure(Cause.ERROR, reason))
        if slot.tasks:  # its neighbours may have gone with it, and must not cost strikes too
            for other in self.slots:
                self._check(other)
        elif not slot.pid:
            self._false_starts += 1
            self._start_fault = str(error).strip().rpartition("\n")[2][:300]
            self._next_start = time.monotonic() + min(10.0, 0.1 * 2**self._false_starts)
            log.warning("A worker died as it started: %s", self._start_fault)
        message = "The worker died during a job: it crashed, ran out of memory, or was killed."
        return self._stop(slot, Failure(Cause.WORKER_DIED, message, f"On {slot.host}: {error}"))

    def _check(self, slot: Slot) -> None:
        """Keep an idle worker from work until it has shown that it lives."""
        if slot.awaited is None:
            slot.greeting, slot.greeted = slot.handle.greet(), time.monotonic()

    def enforce(self) -> list[Ending]:
        """End jobs that are past the time limit or unwanted, and workers that do not answer."""
        now, limit = time.monotonic(), self._settings.job_seconds
        for slot in [slot for slot in self.slots if not slot.tasks]:
            patience = min(limit, ANSWER_SECONDS) if slot.pid else START_SECONDS
            if slot.greeting is not None and now - slot.greeted > patience:
                self._stop(slot)
            elif now - max(slot.greeted, slot.since) > CHECK_SECONDS:
                self._check(slot)
        endings: list[Ending] = []
        # A reply that came while the loop waited for the database is not late.
        for slot in [slot for slot in self.slots if slot.tasks and not slot.tasks[0][1].done()]:
            unwanted_since = slot.tasks[0][0].unwanted_since
            if now - slot.since > limit:
                message = f"A job passed the time limit of {limit:g} s (NSTAR_JOB_SECONDS)."
                where = f"Its worker on {slot.host} was ended and replaced."
                endings += self._stop(slot, Failure(Cause.TIME_LIMIT, message, where))
            elif unwanted_since is not None and now - unwanted_since > GRACE_SECONDS:
                endings += self._stop(slot)
        return endings

    def _stop(self, slot: Slot, failure: Failure | None = None) -> list[Ending]:
        """Only the task that was running can be to blame."""
        self.slots.remove(slot)
        slot.handle.stop()
        blameless = Failure(Cause.WITHDRAWN, "")
        return [
            (task, failure if failure and not index else blameless)
            for index, (task, _) in enumerate(slot.tasks)
        ]
