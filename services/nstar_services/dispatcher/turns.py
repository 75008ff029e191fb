"""The order of turns: between owners, and then between each owner's sweeps.

Owners share the workers equally, whatever their priorities and however many sweeps they have. A
priority orders an owner's own sweeps, and says who goes first in a round. Only an urgent sweep,
which the operator has put above the cap, goes ahead of other people's turns.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nstar_services.dispatcher.assignments import Assignment
from nstar_services.dispatcher.sweep import ActiveSweep

TURN_SECONDS = 4.0
"""Worker seconds that an owner, or a sweep, has before the next. Small sweeps finish in one."""
GPU_TENURE_SECONDS = 60.0
"""The same for the say in how GPUs are divided, a change of which restarts their workers."""


class Standing(NamedTuple):
    """A sweep's place in the queue. The least goes first."""

    urgency: int
    owner_lead: int
    """How many turns its owner has had beyond the present round."""
    deference: int
    """Its priority, negated."""
    lead: int
    """The same, for the sweep among its owner's of that priority."""
    had: float
    """Its worker seconds in earlier rounds. A small sweep thus loses no place by waiting for one of
    its own jobs, during which the others begin a new round."""
    number: int


class _Ring:
    """Members who take turns. Time spent waiting, paused or not yet submitted earns no credit."""

    def __init__(self, seconds: float = TURN_SECONDS) -> None:
        self.served: dict[str, float] = {}
        """Rounds that a member has missed count as served, but not towards its total."""
        self._totals: dict[str, float] = {}
        self._seconds = seconds
        self._round = 0
        self._present: set[str] = set()

    def lead(self, member: str) -> int:
        return max(0, int(self.served.get(member, 0.0) // self._seconds) - self._round)

    def had(self, member: str) -> float:
        this_round = max(0.0, self.served.get(member, 0.0) - self._round * self._seconds)
        return round(self._totals.get(member, 0.0) - this_round, 3)

    def seat(self, members: set[str]) -> None:
        """Newcomers join level with the others, who owe nothing for workers that nobody wanted."""
        self._round += min(map(self.lead, self._present), default=0)
        self._present = members

    def call(self, member: str) -> None:
        """It starts a job, so any who are behind it could not use their turn."""
        self._round += self.lead(member)

    def charge(self, member: str, seconds: float) -> None:
        served = self.served.get(member, 0.0)
        if seconds >= 0:
            served = max(served, self._round * self._seconds)
        self.served[member] = served + seconds
        self._totals[member] = self._totals.get(member, 0.0) + seconds

    def forget_absent(self) -> None:
        for member in self.served.keys() - self._present:
            del self.served[member], self._totals[member]


class Turns:
    """CPUs and GPUs are counted apart, so that the use of one costs no turns on the other."""

    def __init__(self) -> None:
        self._owners = {False: _Ring(), True: _Ring()}
        self._sweeps: defaultdict[tuple[bool, str, int], _Ring] = defaultdict(_Ring)
        self._tenure = _Ring(GPU_TENURE_SECONDS)

    def _ring(self, sweep: ActiveSweep, gpus: float) -> _Ring:
        return self._sweeps[bool(gpus), sweep.header.owner, sweep.header.priority]

    def seat(self, sweeps: Iterable[ActiveSweep]) -> None:
        """Say which sweeps want workers now."""
        present: defaultdict[tuple[bool, str, int], set[str]] = defaultdict(set)
        for sweep in sweeps:
            for gpus in +sweep.pending or (0.0,):
                present[bool(gpus), sweep.header.owner, sweep.header.priority].add(sweep.id)
        for on_gpus, ring in self._owners.items():
            ring.seat({owner for kind, owner, _ in present if kind == on_gpus})
        self._tenure.seat({owner for on_gpus, owner, _ in present if on_gpus})
        self._sweeps = defaultdict(_Ring, {key: self._sweeps[key] for key in present})
        for key, ring in self._sweeps.items():
            ring.seat(present[key])
            ring.forget_absent()

    def standing(self, sweep: ActiveSweep, gpus: float) -> Standing:
        """Its place in the queue for workers that reserve so much of a GPU."""
        header = sweep.header
        return Standing(
            urgency=-header.priority if header.urgent else 0,
            owner_lead=self._owners[bool(gpus)].lead(header.owner),
            deference=-header.priority,
            lead=self._ring(sweep, gpus).lead(sweep.id),
            had=self._ring(sweep, gpus).had(sweep.id),
            number=header.number,
        )

    def order(self, sweeps: Iterable[ActiveSweep], gpus: float) -> list[ActiveSweep]:
        return sorted(sweeps, key=lambda sweep: self.standing(sweep, gpus))

    def call_on_gpus(self, sweeps: Iterable[ActiveSweep]) -> list[ActiveSweep]:
        """In the order in which their wishes for shares of GPUs are met."""

        def standing(sweep: ActiveSweep) -> Standing:
            tenure = self._tenure.lead(sweep.header.owner)
            return self.standing(sweep, 1)._replace(owner_lead=tenure, lead=0, had=0)

        return sorted(sweeps, key=standing)

    def begin(self, task: Assignment, gpus: float) -> None:
        """A worker that reserves so much of a GPU takes the task, which pays its estimate."""
        self._owners[bool(gpus)].call(task.sweep.header.owner)
        self._ring(task.sweep, gpus).call(task.sweep.id)
        task.on_gpu = bool(gpus)
        self.charge(task, task.seconds)

    def charge(self, task: Assignment, seconds: float, *, final: bool = False) -> None:
        """The task has run for so long in all. Only at its end is an excess given back."""
        more = seconds - task.charged
        if more > 0 or final:
            task.charged = seconds
            self._owners[task.on_gpu].charge(task.sweep.header.owner, more)
            self._ring(task.sweep, task.on_gpu).charge(task.sweep.id, more)
            if task.on_gpu:
                self._tenure.charge(task.sweep.header.owner, more)
