"""What the dispatcher reads and writes of one sweep."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, delete, func, update

from nstar.spec.sweep import SweepSpec
from nstar.status import ArmEngine, Fault, SweepState, TrialCounts
from nstar_services.store.database import Now, put
from nstar_services.store.schema import documents, members, sweeps
from nstar_services.store.sweeps import add_event

_CHUNK = 5000


class Header(NamedTuple):
    id: str
    number: int
    epoch: int
    state: SweepState
    priority: int
    owner: str
    urgent: bool


class Place(NamedTuple):
    """A cell of a sweep. ``arm`` is its position in the spec. The last three are its choice."""

    arm: int
    effort: float
    x: float
    n: int
    steps: int = 0
    lr: float = 0.0
    settled: bool = False


class Member(NamedTuple):
    """A trial that a sweep no longer waits for. Without a recipe's key, it failed."""

    place: Place
    seed: int
    recipe: str | None
    cached: bool = False


class Errors(NamedTuple):
    test: float
    train: float


@dataclass(frozen=True, kw_only=True)
class Stored:
    """What an earlier dispatcher left of a sweep."""

    header: Header
    spec: SweepSpec
    placement: dict[str, Any]
    notices: list[str]
    faults: list[Fault]
    progress: float
    members: dict[Place, list[tuple[Member, Errors | None]]]


@dataclass(kw_only=True)
class Update:
    """A sweep's counters as they now stand, and what else has happened since the last update."""

    header: Header
    counts: TrialCounts = field(default_factory=TrialCounts)
    progress: float = 0.0
    waiting_for: str | None = None
    seconds_left: float | None = None
    started: bool = False
    dropped: list[Place] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    events: list[tuple[str, str]] = field(default_factory=list)
    faults: list[Fault] | None = None
    notices: list[str] | None = None
    engines: tuple[ArmEngine, ...] | None = None
    placement: dict[str, Any] | None = None


_UPDATE = (
    update(sweeps)
    .where(sweeps.c.number == bindparam("sweep"), sweeps.c.epoch == bindparam("its_epoch"))
    .where(sweeps.c.ended_at.is_(None))
    .values(revision=sweeps.c.revision + bindparam("news"))
)
_START = _UPDATE.values(
    state=case((sweeps.c.state == "queued", "running"), else_=sweeps.c.state),
    started_at=func.coalesce(sweeps.c.started_at, Now()),
)


def apply(connection: Connection, change: Update) -> None:
    number = change.header.number
    values: dict[str, Any] = {
        **change.counts.model_dump(),
        "progress": change.progress,
        "waiting_for": change.waiting_for,
        "seconds_left": change.seconds_left,
        "sweep": number,
        "its_epoch": change.header.epoch,
        "news": int(bool(change.members or change.dropped or change.started)),
    }
    if change.faults is not None:
        values["faults"] = [fault.model_dump() for fault in change.faults]
    if change.engines is not None:
        values["engines"] = [engine.model_dump() for engine in change.engines]
    if change.notices is not None:
        values["notices"] = change.notices
    if not connection.execute(_START if change.started else _UPDATE, values).rowcount:
        return  # cancelled, retried or deleted in the meantime
    if change.dropped:
        at_place = (members.c[name] == bindparam(name) for name in Place._fields)
        drop = delete(members).where(members.c.sweep == number, *at_place)
        connection.execute(drop, [place._asdict() for place in change.dropped])
    for start in range(0, len(change.members), _CHUNK):
        rows = [
            {**place._asdict(), "sweep": number, "seed": seed, "recipe": key, "cached": cached}
            for place, seed, key, cached in change.members[start : start + _CHUNK]
        ]
        put(connection, members, rows)
    if change.placement is not None:
        record = update(documents).where(documents.c.sweep == number)
        connection.execute(record.values(placement=change.placement))
    for kind, message in change.events:
        add_event(connection, number, kind, message)
