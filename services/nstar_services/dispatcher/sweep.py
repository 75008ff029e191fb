"""A sweep under way: its search, its counters, and what is yet to be written of them."""

import logging
import math
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, cast

from nstar.ladder import Outcome
from nstar.search import asked_cells, expected_cells
from nstar.spec.arms import SampleRange
from nstar.spec.base import PILOT, Device
from nstar.spec.engines import arm_engines
from nstar.spec.findings import Findings
from nstar.spec.placement import prefers_gpu
from nstar.spec.recipe import Recipe
from nstar.spec.surveys import Examined, sizes_fault, task_notices
from nstar.status import Fault, TrialCounts
from nstar.trials import Cell, CurveKey
from nstar_services.dispatcher.curve import ActiveCurve, seeds_in
from nstar_services.dispatcher.retries import Trial
from nstar_services.dispatcher.subject import Subject
from nstar_services.executors.messages import WorkerReply
from nstar_services.store.queue import Queue
from nstar_services.store.updates import Errors, Member, Place, Stored, Update

log = logging.getLogger(__name__)

MOST_FAULTS = 20
MOST_EVENTS = 500
SMALLEST_GPU_SHARE = 1 / 32  # each worker is a process, with a CUDA context of its own
NO_GPU = "No GPU can be used ({fault}), so trials run on CPUs."
NOT_ON_A_GPU = "Arm {arm!r} cannot use the GPU, so it trains on CPUs. {obstacle}"
CHANGED = (
    "The code of arm {arm!r} no longer does what it did when the sweep began (changed: {parts}), "
    "so its trials start again."
)
EARLIER_KEYS = (
    "Arm {arm!r} keeps its trials from an earlier release, which did not notice a change to a "
    "file, variable or library that its code uses. If there has been one, submit the sweep again."
)


def _at_any_d(message: str) -> str:
    return re.sub(r"\bd=\d+", "d", message)


class ActiveSweep:
    """All of it can be rebuilt from the database, since the search is a pure function."""

    def __init__(self, stored: Stored, queue: Queue) -> None:
        self.header, self.spec = stored.header, stored.spec
        self.id = stored.header.id
        self.paused = stored.header.state == "paused"
        self.loading = secrets.token_hex(4)
        """Its code runs in processes of this load alone, which hold nothing from before it."""
        self.curves: dict[CurveKey, ActiveCurve] = {}
        self.pending: Counter[float] = Counter()
        """Trials to come, by the GPUs that their workers reserve."""
        self._queue = queue
        self._arms = {label: index for index, label in enumerate(self.spec.arms)}
        self._placement: dict[str, Any] = {"gpus": [], "subjects": {}} | stored.placement
        self._subjects: dict[tuple[str, float], Subject] = {}
        self._files: dict[str, str] = {}
        """What its code has read since it was loaded, as in ``Fingerprint.files``."""
        self._earlier = stored.members
        self._kept: dict[Place, list[Member]] = {}
        self._earlier_keys: defaultdict[tuple[int, float], set[str | None]] = defaultdict(set)
        for place, members in stored.members.items():
            self._earlier_keys[place.arm, place.x] |= {member.recipe for member, _ in members}
        self._engines_told = False
        self._notices, self._faults = stored.notices, stored.faults
        self._progress = stored.progress
        self._started = stored.header.state == "running"
        self._waiting_for: str | None = None
        self._seconds_left: float | None = None
        self._counts: Counter[str] = Counter()
        self._finished: dict[Cell, Outcome] = {}
        self._to_ask = set(self._arms)
        self._untold = set(self._arms)
        self._to_estimate: set[str] = set()
        self._expected: dict[str, float] = {}
        self._estimate_done = 0.0
        self._events = 0
        self._update: Update | None = Update(header=self.header)

    @property
    def complete(self) -> bool:
        return not (self._to_ask or self.pending.total() or self.unexamined())

    def unexamined(self) -> list[Subject]:
        """Finished ones too, or a resumed sweep could give results of code that has changed."""
        return [each for each in self._subjects.values() if not (each.examined or each.broken)]

    @property
    def done(self) -> int:
        return self._counts["done"]

    def place(self, cores_per_gpu: float | None) -> bool:
        """Settle what each arm reserves, once. False if that must wait to see the cluster.

        An arm stays `auto` if that may yet be a GPU at some x.
        """
        if self._placement["gpus"]:
            return True
        shares: list[float | str] = []
        for arm in self._arms:
            if (gpus := self.spec.resources_of(arm).gpus) != "auto":
                shares.append(gpus and max(gpus, SMALLEST_GPU_SHARE))
                continue
            recipes = (self.spec.recipe(arm, x) for x in self.spec.values_of(arm))
            cores = 1 if cores_per_gpu is None else cores_per_gpu
            may = cores and any(not each.settled or prefers_gpu(each, cores) for each in recipes)
            if may and cores_per_gpu is None:
                return False
            shares.append("auto" if may else 0)
        self._placement |= {"gpus": shares, "cores_per_gpu": cores_per_gpu}
        self._change().placement = self._placement
        words = (share if isinstance(share, str) else f"{share:g}" for share in shares)
        each = ", ".join(map(": ".join, zip(self._arms, words, strict=True)))
        self.note("placed", f"GPUs for each worker: {each}." if any(shares) else "Runs on CPUs.")
        return True

    def advance(self) -> None:
        """Ask the search for cells, until each arm is done or waits for a worker."""
        grown, self._to_estimate = self._to_estimate, set()
        while self._to_ask:
            arm = self._to_ask.pop()
            if self.spec.task_of(arm).declared().finite:  # no cell is asked for until it is counted
                for x in self.spec.values_of(arm):
                    self._curve(CurveKey(arm, x))
            new: dict[ActiveCurve, list[Cell]] = {}
            for cell in asked_cells(self.spec, arm, self._finished, self._findings(arm)):
                curve = self._curve(cell.curve)
                if cell not in self._finished and cell.n not in curve.missing:
                    new.setdefault(curve, []).append(cell)
            for curve, cells in new.items():
                self._open(curve, cells)
                grown.add(arm)
            if arm in self._untold:
                self._tell_of_task(arm)
        for arm in grown:
            self._estimate(arm)
        if self._earlier:  # a retry has led the search down another path
            self._change().dropped += self._earlier
            # A place is dropped whole, even if the search now wants only fewer seeds of it.
            self._change().members += (m for p in self._earlier for m in self._kept.get(p, ()))
        self._earlier, self._kept = {}, {}

    def _estimate(self, arm: str) -> None:
        """Guess at the arm's whole search, for the progress and the time left."""
        self._expected[arm] = 0.0
        for curve in self.curves.values():
            if curve.arm == arm:
                curve.estimate_unasked = 0.0
        for cell in expected_cells(self.spec, arm, self._finished, self._findings(arm)):
            curve = self._curve(cell.curve)
            estimate = len(cell.more or range(curve.seeds)) * curve.estimate(cell.n)
            self._expected[arm] += estimate
            is_open = cell.n in curve.missing and curve.more[cell.n] == cell.more
            if not (is_open or cell in self._finished):
                curve.estimate_unasked += estimate

    def _findings(self, arm: str) -> Examined:
        """A broken subject has empty ones, so that its trials are asked for, and fail."""
        subjects = ((x, subject) for (own, x), subject in self._subjects.items() if own == arm)
        return {x: each.findings or (Findings() if each.broken else None) for x, each in subjects}

    def _tell_of_task(self, arm: str) -> None:
        """Once it is known at every x, so that one message serves for all."""
        findings = self._findings(arm)
        if not all(map(findings.get, self.spec.values_of(arm))):
            return
        self._untold.remove(arm)
        for notice in task_notices(self.spec, arm, findings):
            self._notice("task", notice)
        if message := sizes_fault(self.spec, arm, findings):
            fault = Fault(arm=arm, axis=self.spec.axis_name, message=message)
            if fault not in self._faults:
                self._change().faults = self._faults = [*self._faults, fault]

    def _curve(self, key: CurveKey) -> ActiveCurve:
        if key not in self.curves:
            arm, x, effort, choice = key
            recipe = self.spec.recipe(arm, x, effort=effort, choice=choice)
            subject = self._subjects.get((arm, x)) or self._new_subject(arm, x, recipe)
            self.curves[key] = ActiveCurve(key, recipe, subject, seeds=self.spec.seeds_of(effort))
        return self.curves[key]

    def _new_subject(self, arm: str, x: float, recipe: Recipe) -> Subject:
        index = self._arms[arm]
        share = self._placement["gpus"][index]
        # An earlier release noted under `engines` where a GPU had turned out to be of no use.
        noted = self._placement.get("engines", {}).get(f"{index}/{x}/1")
        device: Device = noted[0] if noted else "cuda" if self._takes_gpu(arm, recipe) else "cpu"
        subject = self._subjects[arm, x] = Subject(gpus=0.0, device=device)
        if stored := self._placement["subjects"].get(f"{index}/{x}"):
            subject.restore(stored)
        else:
            subject.begin(subject.applied(recipe), self._earlier_keys[index, x])
            if subject.findings and recipe.user_code:
                self._notice("earlier_keys", EARLIER_KEYS.format(arm=arm))
        if recipe.task.declared().finite and not subject.findings:
            subject.examined = False
        if subject.device == "cuda":
            subject.gpus = 1.0 if share == "auto" else share
        self._engines_told = False
        return subject

    def _takes_gpu(self, arm: str, recipe: Recipe) -> bool:
        if (share := self._placement["gpus"][self._arms[arm]]) == "auto":
            return prefers_gpu(recipe, self._placement["cores_per_gpu"])
        return share > 0

    def curves_of(self, subject: Subject) -> list[ActiveCurve]:
        return [curve for curve in self.curves.values() if curve.subject is subject]

    def _place_of(self, curve: ActiveCurve, n: int) -> Place:
        return Place(self._arms[curve.arm], curve.key.effort, curve.x, n, *curve.key.choice)

    def _open(self, curve: ActiveCurve, cells: list[Cell]) -> None:
        self._change()
        for cell in cells:
            seeds = curve.open(cell.n, cell.more)
            self.pending[curve.gpus] += len(seeds)
            earlier = self._earlier.pop(place := self._place_of(curve, cell.n), [])
            if any(member.recipe not in (None, curve.recipe.key) for member, _ in earlier):
                self._change().dropped.append(place)  # of other numerics, or code that has changed
                continue
            for member, errors in earlier:
                if member.seed in seeds:
                    self._kept.setdefault(place, []).append(member)
                    self._count(curve, member, errors)
                else:  # added for precision, which will ask for it again
                    self._earlier.setdefault(place, []).append((member, errors))
        self._take_from_cache(curve, [cell.n for cell in cells])
        if curve.subject.broken:
            self.fail(curve, curve.hopeless({}))
        elif most := curve.recipe.most_samples():
            beyond = [(n, seeds) for n, seeds in curve.missing.items() if n > most]
            self.fail(curve, [(n, seed) for n, seeds in beyond for seed in seeds_in(seeds)])

    def _take_from_cache(self, curve: ActiveCurve, sizes: Iterable[int]) -> None:
        if curve.recipe.settled and (wanted := [n for n in sizes if n in curve.missing]):
            seeds = max(curve.missing[n] for n in wanted).bit_length()
            found = self._queue.cached(curve.recipe.key, wanted, seeds)
            self.credit(curve, found, cached=True)

    def prepared(self, curve: ActiveCurve, reply: WorkerReply) -> bool:
        """Adopt what a worker has found.

        False if the code no longer does what it did, so that the sweep must be loaded afresh.
        """
        subject, index = curve.subject, self._arms[curve.arm]
        before = subject.stored()
        unplaced = self._placement["gpus"][index] == "auto" and not curve.recipe.settled
        if changed := subject.adopt(cast("Recipe", reply.recipe)):
            self._notice("changed", CHANGED.format(arm=curve.arm, parts=", ".join(changed)))
            stored = self._placement["subjects"]
            kept = {name: each for name, each in stored.items() if not name.startswith(f"{index}/")}
            self._change().placement = self._placement | {"subjects": kept}
            return False
        files = subject.fingerprint.files if subject.fingerprint else {}
        if any(self._files.setdefault(path, digest) != digest for path, digest in files.items()):
            return False  # it was edited after other x were examined, which may have finished
        if reply.gpu_obstacle:
            obstacle = _at_any_d(reply.gpu_obstacle).replace(" at d ", " ")
            self._notice("no_cuda", NOT_ON_A_GPU.format(arm=curve.arm, obstacle=obstacle))
            self._move(subject, 0.0)
        elif unplaced and self._takes_gpu(curve.arm, subject.applied(curve.recipe)):
            self._move(subject, 1.0)
        self._follow(curve.arm, curve.x, before)
        if subject.findings and not before["findings"]:
            self._to_ask.add(curve.arm)
        return True

    def leave_gpus(self, gpus: float, fault: str) -> None:
        self._notice("no_cuda", NO_GPU.format(fault=fault))
        waiting = (c for c in self.curves.values() if c.missing and c.gpus == gpus)
        for arm, x in {(curve.arm, curve.x) for curve in waiting}:
            before = self._subjects[arm, x].stored()
            self._move(self._subjects[arm, x], 0.0)
            self._follow(arm, x, before)

    def _move(self, subject: Subject, gpus: float) -> None:
        """To workers that reserve so much of a GPU, one of which must then prepare it."""
        missing = (seeds for curve in self.curves_of(subject) for seeds in curve.missing.values())
        left = sum(seeds.bit_count() for seeds in missing)
        self.pending[subject.gpus] -= left
        self.pending[gpus] += left
        subject.gpus, subject.device, subject.prepared = gpus, "cuda" if gpus else "cpu", False

    def _follow(self, arm: str, x: float, before: dict[str, Any]) -> None:
        """Store what has changed of a subject, and give its curves their keys."""
        subject = self._subjects[arm, x]
        if subject.stored() != before:
            self._placement["subjects"][f"{self._arms[arm]}/{x}"] = subject.stored()
            self._change().placement = self._placement
            self._to_estimate.add(arm)
            self._engines_told = False
        for curve in self.curves_of(subject):
            key = curve.recipe.settled and curve.recipe.key
            curve.follow_subject()
            if curve.recipe.key != key:
                self._take_from_cache(curve, list(curve.missing))

    def abandon(self, subject: Subject) -> None:
        """Fail all the trials that it lacks, and any that are asked of it later."""
        subject.broken = True
        for curve in self.curves_of(subject):
            self._to_ask.add(curve.arm)
            self.fail(curve, curve.hopeless({}))

    def credit(
        self, curve: ActiveCurve, trials: Mapping[Trial, Errors | None], *, cached: bool
    ) -> None:
        """Take in those of the trials that the curve is waiting for. None is a failure."""
        for (n, seed), errors in trials.items():
            if curve.wants(n, seed):
                key = None if errors is None else curve.recipe.key
                member = Member(self._place_of(curve, n), seed, key, cached)
                self._change().members.append(member)
                self._count(curve, member, errors)

    def fail(self, curve: ActiveCurve, trials: Iterable[Trial]) -> None:
        self.credit(curve, dict.fromkeys(trials), cached=False)

    def _count(self, curve: ActiveCurve, member: Member, errors: Errors | None) -> None:
        n = member.place.n
        self.pending[curve.gpus] -= 1
        self._counts["failed" if errors is None else "done"] += 1
        self._counts["cached"] += member.cached
        self._estimate_done += curve.estimate(n)
        if outcome := curve.settle(n, member.seed, errors):
            self._finished[curve.key.at(n, curve.more[n])] = outcome
            # A list of n is asked for whole, and replaying it would cost more with every trial.
            searched = isinstance(self.spec.samples_of(curve.arm, curve.x), SampleRange)
            if searched or curve.key.effort == PILOT or (self.spec.precision and not curve.missing):
                self._to_ask.add(curve.arm)

    def blame(self, curve: ActiveCurve, message: str, traceback: str | None) -> None:
        """Show a fault in the status. One that recurs at another x is shown once, for the arm."""
        where = {"axis": self.spec.axis_name, "x": curve.x, "d": curve.recipe.d}
        fault = Fault(
            arm=curve.arm, **where, values=(curve.x,), message=message, traceback=traceback
        )
        for index, known in enumerate(self._faults):
            if (known.arm, known.cause) == (fault.arm, fault.cause):
                if fault.x not in known.values:
                    self._faults[index] = known.joined(fault)
                    self._change().faults = self._faults
                return
        here = sum((known.arm, known.x) == (fault.arm, fault.x) for known in self._faults)
        if here < 2 and len(self._faults) < MOST_FAULTS:
            self._change().faults = self._faults = [*self._faults, fault]

    def _notice(self, kind: str, message: str) -> None:
        if message not in self._notices:
            self._change().notices = self._notices = [*self._notices, message]
            self.note(kind, message)

    def tell(self, traces: Iterable[str]) -> None:
        """Show what its code does to its process."""
        for trace in traces:
            if len(self._notices) < MOST_FAULTS:
                self._notice("trace", trace)

    def note(self, kind: str, message: str) -> None:
        log.info("sweep=%s %s: %s", self.id, kind, message)
        self._events += 1
        if self._events <= MOST_EVENTS:
            self._change().events.append((kind, message))

    def wait_for(self, reason: str | None) -> bool:
        """Say why nothing of it is running. True if that is news."""
        if news := reason != self._waiting_for:
            self._waiting_for = reason
            self._change()
        return news

    def expect(self, seconds: float | None) -> bool:
        """Say how long it has to go. True if that is news: it is not known to a twentieth."""
        old, new = self._seconds_left, None if seconds is None else float(math.ceil(seconds))
        same = old == new if old is None or new is None else math.isclose(old, new, rel_tol=0.05)
        if not same:
            self._seconds_left = new
            self._change()
        return not same

    def start(self) -> None:
        self.wait_for(None)
        if not self._started:
            self._started = self._change().started = True
            self.note("started", "A worker took its first job.")

    def _change(self) -> Update:
        self._update = self._update or Update(header=self.header)
        return self._update

    def take_update(self) -> Update | None:
        """What has changed since the last call."""
        update, self._update = self._update, None
        if update is not None:
            if expected := sum(self._expected.values()):
                self._progress = max(self._progress, min(0.99, self._estimate_done / expected))
            if not self._engines_told:
                recipes = ((curve.arm, curve.x, curve.recipe) for curve in self.curves.values())
                update.engines, self._engines_told = arm_engines(self.spec.axis_name, recipes), True
            update.counts = TrialCounts(**self._counts, pending=self.pending.total())
            update.progress, update.waiting_for = self._progress, self._waiting_for
            update.seconds_left = self._seconds_left
        return update
