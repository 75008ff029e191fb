"""A sweep's life as its users steer it: submit, watch, pause, resume, cancel, retry, delete."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    Connection,
    Row,
    bindparam,
    case,
    delete,
    false,
    func,
    insert,
    or_,
    select,
    tuple_,
    update,
)

from nstar.errors import ConflictError, DiskFullError, NotFoundError
from nstar.spec.kinds import AS_STORED
from nstar.spec.sweep import SweepSpec
from nstar.status import (
    ENDED,
    Event,
    Fault,
    Links,
    Status,
    SweepPage,
    SweepState,
    TrialCounts,
    person_name,
)
from nstar_services.store.database import Now, Transactional, changes, reads, upsert, writes
from nstar_services.store.files import Bound, bind
from nstar_services.store.health import NO_DISPATCHER, full_disk, heartbeat
from nstar_services.store.people import THE_OPERATOR, Caller
from nstar_services.store.room import ROWS_AT_A_TIME, give_back, making_room
from nstar_services.store.schema import documents, events, inbox, members, sweeps

ACTIVE = ("queued", "running")
_UNSEEN = "the dispatcher has yet to take it up"
_RECENT = 1000
_BY_ID = select(sweeps).where(sweeps.c.id == bindparam("id"))


def find(connection: Connection, sweep_id: str, *, lock: bool = False) -> Row[Any]:
    query = _BY_ID.with_for_update() if lock else _BY_ID
    if (row := connection.execute(query, {"id": sweep_id}).first()) is None:
        raise NotFoundError(f"There is no sweep {sweep_id[:64]!r}.")
    return row


def _owned(connection: Connection, sweep_id: str, by: Caller, verb: str) -> Row[Any]:
    row = find(connection, sweep_id, lock=True)
    by.must_own(row.owner, f"Sweep {row.id}", verb)
    return row


def spec_of(connection: Connection, number: int) -> SweepSpec:
    stored = select(documents.c.spec).where(documents.c.sweep == number)
    return _parsed(connection.execute(stored).scalar_one())


@lru_cache(32)
def _parsed(stored: str) -> SweepSpec:
    return SweepSpec.model_validate_json(stored, context=AS_STORED)


def add_event(connection: Connection, number: int, kind: str, message: str) -> None:
    connection.execute(insert(events).values(sweep=number, at=Now(), kind=kind, message=message))


def bounded(count: int) -> int:
    """A limit or offset that both databases accept."""
    return min(max(count, 0), 2**31 - 1)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


def statuses(connection: Connection, rows: Sequence[Row[Any]]) -> list[Status]:
    active = any(row.state in ACTIVE for row in rows)
    workers = heartbeat(connection, "workers") if active else None
    found = [_status(row, workers) for row in rows]
    if active and (reason := full_disk(connection, workers)):
        paused = {"waiting_for": reason}
        return [each.model_copy(update=paused) if each.state in ACTIVE else each for each in found]
    return found


def _waiting_for(row: Row[Any], workers: Row[Any] | None) -> str | None:
    if row.state not in ACTIVE:
        return None
    if workers is None:
        return NO_DISPATCHER
    unseen = _UNSEEN if row.state == "queued" and not row.done else None
    return row.waiting_for or (unseen if workers.up else workers.detail)


def _status(row: Row[Any], workers: Row[Any] | None) -> Status:
    exported = row.revision == row.exported_revision
    return Status(
        id=row.id,
        name=row.name,
        state=row.state,
        owner=row.owner,
        waiting_for=_waiting_for(row, workers),
        seconds_left=row.seconds_left
        if row.state == "running" and workers and workers.up
        else None,
        trials=TrialCounts(
            done=row.done, cached=row.cached, failed=row.failed, pending=row.pending
        ),
        progress=row.progress,
        links=Links(mlflow=row.mlflow_link),
        priority=row.priority,
        notices=row.notices,
        faults=row.faults,
        engines=row.engines or (),
        has_logs=row.printed > 0,
        mlflow_backlog=0 if exported else max(1, row.done - row.exported_trials),
        created_at=_time(row.created_at),
        started_at=row.started_at and _time(row.started_at),
        ended_at=row.ended_at and _time(row.ended_at),
    )


def _scoped(key: str, by: Caller) -> str:
    """An idempotency key as it is stored, so that no two people's can meet."""
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return digest if by.is_operator else f"{by.name}:{digest}"


def _announce(connection: Connection, row: Row[Any], kind: str, message: str) -> Status:
    add_event(connection, row.number, kind, message)
    connection.execute(insert(inbox), {"sweep_id": row.id})
    return statuses(connection, [row])[0]


def _move(
    connection: Connection, row: Row[Any], by: Caller, kind: str, message: str, **values: Any
) -> Status:
    message += "" if by.name == row.owner else " The operator did this."
    values["seconds_left"] = None
    change = update(sweeps).where(sweeps.c.number == row.number)
    change = change.values(revision=sweeps.c.revision + 1, waiting_for=None, **values)
    connection.execute(change)
    return _announce(connection, find(connection, row.id), kind, message)


def _steer(
    connection: Connection, row: Row[Any], by: Caller, verb: str, message: str, **values: Any
) -> Status:
    """Cancel, pause or resume a sweep, unless that is how it stands."""
    if verb == ("resumed" if row.state in ACTIVE else row.state):
        return statuses(connection, [row])[0]
    if row.state in ENDED:
        raise ConflictError(f"Sweep {row.id} has ended ({row.state}), so it cannot be {verb}.")
    return _move(connection, row, by, verb, message, **values)


class Sweeps(Transactional):
    """An unknown id raises ``NotFoundError``. A request that is already met changes nothing.

    A change ``by`` anyone but the sweep's owner or the operator raises ``ForbiddenError``.
    """

    def submit(
        self,
        spec: SweepSpec,
        *,
        notices: Iterable[str] = (),
        idempotency_key: str | None = None,
        files: Sequence[Bound] = (),
        by: Caller = THE_OPERATOR,
    ) -> Status:
        """Store a sweep durably. A key seen before gives its sweep, if the spec is the same."""
        values = {
            "id": secrets.token_hex(6),
            "idempotency_key": None if idempotency_key is None else _scoped(idempotency_key, by),
            "name": spec.name,
            "owner": by.name,
            **by.ranking(spec.priority),
            "state": "queued",
            "notices": list(notices),
        }
        return self._submit(values, spec.model_dump_json(), files)

    @reads
    def plugged_specs(self, connection: Connection, kinds: Sequence[str]) -> dict[str, str]:
        """By id, the stored specs of recent sweeps that have a plug-in and any of the kinds."""
        spec = documents.c.spec
        named = or_(false(), *(spec.contains(f'"{kind}"', autoescape=True) for kind in kinds))
        query = select(sweeps.c.id, spec).join(documents).where(spec.contains('"plugin"'), named)
        latest = connection.scalar(select(func.max(sweeps.c.number))) or 0
        query = query.where(sweeps.c.number > latest - _RECENT)
        rows = connection.execute(query.order_by(sweeps.c.number.desc()).limit(200))
        return {row.id: row.spec for row in rows}

    @writes
    def _submit(
        self, connection: Connection, values: dict[str, Any], spec: str, files: Sequence[Bound]
    ) -> Status:
        if reason := full_disk(connection, heartbeat(connection, "workers")):
            raise DiskFullError(f"The sweep was not accepted. {reason}")
        new = upsert(connection.dialect.name, sweeps).values(created_at=Now(), **values)
        if changes(connection, new.on_conflict_do_nothing()):
            row = find(connection, values["id"])
            connection.execute(insert(documents), {"sweep": row.number, "spec": spec})
            bind(connection, row.number, files)
            return _announce(connection, row, "submitted", "Submitted.")
        # With no key, this is a repeat of a commit whose reply was lost.
        same = "idempotency_key" if values["idempotency_key"] else "id"
        row = connection.execute(select(sweeps).where(sweeps.c[same] == values[same])).one()
        if spec_of(connection, row.number).model_dump_json() != spec:
            raise ConflictError(f"This Idempotency-Key was used for another spec: sweep {row.id}.")
        return statuses(connection, [row])[0]

    @reads
    def status(self, connection: Connection, sweep_id: str) -> Status:
        return statuses(connection, [find(connection, sweep_id)])[0]

    @reads
    def sweeps(
        self,
        connection: Connection,
        *,
        limit: int = 100,
        offset: int = 0,
        state: SweepState | None = None,
        owner: str | None = None,
    ) -> SweepPage:
        """A page of sweeps, newest first, and how many there are in all."""
        chosen = [] if state is None else [sweeps.c.state == state]
        chosen += [] if owner is None else [sweeps.c.owner == person_name(owner)]
        page = select(sweeps).where(*chosen).order_by(sweeps.c.number.desc())
        rows = connection.execute(page.limit(bounded(limit)).offset(bounded(offset))).all()
        total = connection.execute(select(func.count()).select_from(sweeps).where(*chosen))
        items = tuple(statuses(connection, rows))
        return SweepPage(items=items, total=total.scalar_one(), limit=limit, offset=offset)

    @reads
    def spec(self, connection: Connection, sweep_id: str) -> SweepSpec:
        return spec_of(connection, find(connection, sweep_id).number)

    @reads
    def events(self, connection: Connection, sweep_id: str, *, offset: int = 0) -> list[Event]:
        """Its history, oldest first, without the first ``offset`` events."""
        history = select(events).where(events.c.sweep == find(connection, sweep_id).number)
        rows = connection.execute(history.order_by(events.c.number).offset(bounded(offset)))
        return [Event(at=_time(row.at), kind=row.kind, message=row.message) for row in rows]

    def cancel(self, sweep_id: str, *, by: Caller = THE_OPERATOR) -> Status:
        return making_room(self.database, lambda: self._cancel(sweep_id, by))

    @writes
    def _cancel(self, connection: Connection, sweep_id: str, by: Caller) -> Status:
        row = _owned(connection, sweep_id, by, "cancel it")
        ended = {"state": "cancelled", "pending": 0, "ended_at": Now()}
        message = "Cancelled. Finished trials are kept."
        return _steer(connection, row, by, "cancelled", message, **ended)

    @writes
    def pause(self, connection: Connection, sweep_id: str, *, by: Caller = THE_OPERATOR) -> Status:
        row = _owned(connection, sweep_id, by, "pause it")
        return _steer(connection, row, by, "paused", "Paused.", state="paused")

    @writes
    def resume(self, connection: Connection, sweep_id: str, *, by: Caller = THE_OPERATOR) -> Status:
        row = _owned(connection, sweep_id, by, "resume it")
        state = case((sweeps.c.started_at.is_(None), "queued"), else_="running")
        return _steer(connection, row, by, "resumed", "Resumed.", state=state)

    @writes
    def set_priority(
        self, connection: Connection, sweep_id: str, priority: int, *, by: Caller = THE_OPERATOR
    ) -> Status:
        """Its spec keeps the priority that it was submitted with."""
        row = _owned(connection, sweep_id, by, "change its priority")
        ranking = by.ranking(priority)
        if row.state in ENDED:
            raise ConflictError(f"Sweep {row.id} has ended ({row.state}), so it is in no queue.")
        if ranking == {"priority": row.priority, "urgent": row.urgent}:
            return statuses(connection, [row])[0]
        message = f"Priority changed from {row.priority} to {priority}."
        return _move(connection, row, by, "priority", message, **ranking)

    @writes
    def retry(self, connection: Connection, sweep_id: str, *, by: Caller = THE_OPERATOR) -> Status:
        """Queue the trials that failed, or that a cancelled sweep never reached."""
        row = _owned(connection, sweep_id, by, "retry it")
        if row.state not in ("partial", "failed", "cancelled"):
            raise ConflictError(
                f"Sweep {row.id} is {row.state}; only a partial, failed or cancelled sweep "
                "can be retried."
            )
        failed = (members.c.sweep == row.number) & members.c.recipe.is_(None)
        connection.execute(delete(members).where(failed))
        stale = update(documents).where(documents.c.sweep == row.number)
        connection.execute(stale.values(results=None, versions=None))
        return _move(
            connection,
            row,
            by,
            "retried",
            f"Queued again, with {row.failed} failed trials to repeat.",
            state="queued",
            epoch=row.epoch + 1,
            failed=0,
            pending=row.failed,
            progress=row.progress * row.done / max(1, row.done + row.failed),
            faults=[],
            ended_at=None,
        )

    def delete(
        self, sweep_id: str, *, by: Caller = THE_OPERATOR, wait_seconds: float = 10.0
    ) -> None:
        """Forget a sweep that has ended. Its trials stay in the cache until it is pruned.

        It waits for MLflow to show the end, as runs left open there could never be closed.
        """
        deadline = time.monotonic() + wait_seconds
        while not self._delete_somehow(sweep_id, by):
            if time.monotonic() > deadline:
                raise ConflictError(
                    f"MLflow does not show the end of sweep {sweep_id} yet; delete it once it does."
                )
            time.sleep(0.2)
        give_back(self.database)

    def _delete_somehow(self, sweep_id: str, by: Caller) -> bool:
        """A full disk has no room for the log of one large deletion, but has for small ones."""
        with suppress(DiskFullError):
            return self._delete(sweep_id, by)
        while making_room(self.database, lambda: self._shed(sweep_id, by)):
            pass
        return making_room(self.database, lambda: self._delete(sweep_id, by))

    @writes
    def _shed(self, connection: Connection, sweep_id: str, by: Caller) -> bool:
        """Drop some of an ended sweep's rows. If no more follows, it must not pass for whole."""
        if (row := _owned(connection, sweep_id, by, "delete it")).state not in ENDED:
            return False
        fault = Fault(message="The sweep is partly deleted. Delete it again, or retry it.")
        marked = update(sweeps).values(state="failed", faults=[fault.model_dump()])
        connection.execute(marked.where(sweeps.c.number == row.number))
        key = members.primary_key.columns
        some = select(*key).where(members.c.sweep == row.number).limit(ROWS_AT_A_TIME)
        return bool(connection.execute(delete(members).where(tuple_(*key).in_(some))).rowcount)

    @writes
    def _delete(self, connection: Connection, sweep_id: str, by: Caller) -> bool:
        row = _owned(connection, sweep_id, by, "delete it")
        if row.state not in ENDED:
            raise ConflictError(f"Sweep {row.id} is {row.state}; cancel it before deleting it.")
        if row.mlflow_link and row.revision != row.exported_revision:
            return False
        connection.execute(delete(sweeps).where(sweeps.c.number == row.number))
        return True
