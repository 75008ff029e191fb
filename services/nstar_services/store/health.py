"""Who is alive: locks that expire, heartbeats, and the figures that come with them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, select

from nstar.errors import UnavailableError
from nstar.status import Component
from nstar_services import disk
from nstar_services.sharing.holders import known_dead, new_holder
from nstar_services.store.database import Now, Transactional, changes, reads, upsert, writes
from nstar_services.store.schema import heartbeats, leases, locks, sweeps

HEARTBEAT_SECONDS = 15.0
NO_DISPATCHER = "no dispatcher is running"
NO_EXPORTER = "no exporter is running"
_SILENT = {"workers": NO_DISPATCHER, "mlflow": NO_EXPORTER}


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One slot of the cluster."""

    host: str
    pid: int
    gpus: float
    sweep_id: str | None
    """The sweep that it is working for, or None while it is idle."""


@dataclass(frozen=True, kw_only=True)
class ServiceStats:
    """The service at a glance. Trials are summed over the sweeps that are stored."""

    sweeps: dict[str, int]
    """By state."""
    trials: dict[str, int]
    """``done``, ``cached``, ``failed``, ``pending`` and ``running``."""
    jobs: int
    """Under a lease."""
    unexported: int
    """Sweeps of which MLflow shows an earlier state."""
    workers: tuple[Worker, ...]
    cpus: float
    gpus: float


def take_lock(connection: Connection, name: str, holder: str, seconds: float) -> bool:
    free = (locks.c.holder == holder) | (locks.c.expires_at < Now())
    present = connection.scalar(select(locks.c.holder).where(locks.c.name == name))
    if present is not None and known_dead(present):
        free |= locks.c.holder == present
    values = {"holder": holder, "expires_at": Now() + seconds}
    take = upsert(connection.dialect.name, locks).values(name=name, **values)
    take = take.on_conflict_do_update(index_elements=["name"], set_=values, where=free)
    return changes(connection, take)


_FRESH = select(heartbeats).where(
    heartbeats.c.component == bindparam("component"), heartbeats.c.expires_at >= Now()
)


def heartbeat(connection: Connection, component: str) -> Row[Any] | None:
    """What a live process last said of a component."""
    row = connection.execute(_FRESH, {"component": component}).first()
    return None if row is None or known_dead(row.process) else row


def full_disk(connection: Connection, workers: Row[Any] | None) -> str | None:
    """Why all work waits for room, given that heartbeat. On SQLite's disk, none may be written."""
    if workers is not None and (told := workers.figures.get("full_disk")):
        return told
    url = connection.engine.url
    sqlite = url.get_backend_name() == "sqlite"
    return disk.shortage(Path(url.database or "").parent) if sqlite else None


class Liveness(Transactional):
    @writes
    def hold(self, connection: Connection, name: str, holder: str, seconds: float) -> bool:
        """Take or renew a lock, if it is free, expired, or held by a dead process."""
        return take_lock(connection, name, holder, seconds)

    @writes
    def release(self, connection: Connection, name: str, holder: str) -> None:
        connection.execute(delete(locks).where(locks.c.name == name, locks.c.holder == holder))

    @writes
    def beat(
        self,
        connection: Connection,
        component: str,
        *,
        up: bool,
        detail: str | None = None,
        seconds: float = HEARTBEAT_SECONDS,
        workers: Sequence[Worker] = (),
        cpus: float = 0,
        gpus: float = 0,
        full_disk: str | None = None,
    ) -> None:
        """Say how a component is. It counts as down after ``seconds``, or this process's death."""
        figures = {"workers": list(map(asdict, workers)), "cpus": cpus, "gpus": gpus}
        values = {
            "process": new_holder(),
            "up": up,
            "detail": detail,
            "figures": figures | {"full_disk": full_disk},
            "expires_at": Now() + seconds,
        }
        beat = upsert(connection.dialect.name, heartbeats).values(component=component, **values)
        connection.execute(beat.on_conflict_do_update(index_elements=["component"], set_=values))

    @reads
    def has_dispatcher(self, connection: Connection) -> bool:
        """Whether one leads, with or without workers."""
        return heartbeat(connection, "workers") is not None

    def health(self) -> dict[str, Component]:
        """``database``, ``workers`` and ``mlflow``. It answers even when the database does not."""
        try:
            return {"database": Component(up=True)} | {part: self._part(part) for part in _SILENT}
        except UnavailableError as error:
            unknown = Component(up=False, detail="unknown while the database is down")
            down = Component(up=False, detail=str(error))
            return {"database": down, **dict.fromkeys(_SILENT, unknown)}

    @reads
    def _part(self, connection: Connection, name: str) -> Component:
        beat = heartbeat(connection, name)
        if name == "workers" and (reason := full_disk(connection, beat)):
            return Component(up=False, detail=reason)
        return Component(up=bool(beat and beat.up), detail=beat.detail if beat else _SILENT[name])

    @reads
    def figures(self, connection: Connection) -> ServiceStats:
        kinds = ("done", "cached", "failed", "pending")
        sums = [func.sum(sweeps.c[kind]).label(kind) for kind in kinds]
        by_state = select(sweeps.c.state, func.count().label("sweeps"), *sums)
        rows = connection.execute(by_state.group_by(sweeps.c.state)).mappings().all()
        held = select(func.count(leases.c.job), func.count(leases.c.job.distinct()))
        running, jobs = connection.execute(held).one()
        behind = select(func.count()).where(sweeps.c.revision != sweeps.c.exported_revision)
        cluster = beat.figures if (beat := heartbeat(connection, "workers")) else {}
        return ServiceStats(
            sweeps={row["state"]: row["sweeps"] for row in rows},
            trials={kind: int(sum(row[kind] for row in rows)) for kind in kinds}
            | {"running": running},
            jobs=jobs,
            unexported=connection.execute(behind).scalar_one(),
            workers=tuple(Worker(**worker) for worker in cluster.get("workers", ())),
            cpus=cluster.get("cpus", 0),
            gpus=cluster.get("gpus", 0),
        )
