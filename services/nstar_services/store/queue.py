"""The dispatcher's side of the store.

Every write is fenced three ways: by the lead, by the job's lease, and by the sweep's epoch. A
writer that has lost any of them changes nothing. Every write also bears repeating.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select, update

from nstar.errors import NstarError
from nstar.status import ENDED, Fault, SweepState
from nstar.trials import Job, TrialRecord
from nstar_services.store.database import (
    MOST_PARAMETERS,
    Database,
    Now,
    Transactional,
    put,
    reads,
    writes,
)
from nstar_services.store.health import take_lock
from nstar_services.store.records import ITS_TRIAL, trial_row
from nstar_services.store.results import versions_of
from nstar_services.store.schema import (
    documents,
    inbox,
    leases,
    locks,
    members,
    recipes,
    sweeps,
    trials,
)
from nstar_services.store.sweeps import ACTIVE, add_event, spec_of
from nstar_services.store.updates import Errors, Header, Member, Place, Stored, Update, apply

LEAD = "dispatcher"
_MOST_MEMBERS = 50_000
_WRITERS_TURN_SECONDS = 0.11  # SQLite's waiting writers look every 0.1 s


class LeadLostError(NstarError):
    """Another dispatcher has taken over."""


_HEADERS = select(*(sweeps.c[name] for name in Header._fields))
_HOLDER = select(locks.c.holder).where(locks.c.name == LEAD).with_for_update(read=True)
_OF_JOB = leases.c.job == bindparam("token")
_HELD = select(func.count()).select_from(leases).where(_OF_JOB)
_END_LEASE = delete(leases).where(_OF_JOB)


class Queue(Transactional):
    """One dispatcher's view. Its writes raise ``LeadLostError`` unless it has the lead."""

    def __init__(self, database: Database, holder: str) -> None:
        super().__init__(database)
        self.holder = holder

    def _fence(self, connection: Connection) -> None:
        if connection.scalar(_HOLDER) != self.holder:
            raise LeadLostError("Another dispatcher has taken the lead.")

    @writes
    def take_lead(self, connection: Connection, seconds: float, *, strike: float) -> bool:
        """Take the lead if it is free, which ends every lease with a strike for its trials."""
        if not take_lock(connection, LEAD, self.holder, seconds):
            return False
        held = update(leases).where(leases.c.job.is_not(None))
        connection.execute(held.values(job=None, strikes=leases.c.strikes + strike))
        return True

    @writes
    def renew(self, connection: Connection, seconds: float) -> None:
        """The heartbeat that keeps the lead, and with it the lease of every job."""
        mine = update(locks).where(locks.c.name == LEAD, locks.c.holder == self.holder)
        if not connection.execute(mine.values(expires_at=Now() + seconds)).rowcount:
            raise LeadLostError("Another dispatcher has taken the lead.")

    @writes
    def resign(self, connection: Connection) -> None:
        """Give up the lead and every lease, with no blame for the trials."""
        mine = delete(locks).where(locks.c.name == LEAD, locks.c.holder == self.holder)
        if connection.execute(mine).rowcount:
            connection.execute(delete(leases).where(leases.c.strikes == 0))
            connection.execute(update(leases).values(job=None))

    @reads
    def unended(self, connection: Connection) -> list[Header]:
        rows = connection.execute(_HEADERS.where(sweeps.c.state.not_in(ENDED)))
        return [Header(*row) for row in rows]

    def has_news(self) -> bool:
        """Whether a user has changed a sweep. Cheap enough to ask fifty times a second."""
        return self.database.any_rows(inbox)

    def news(self) -> dict[str, Header | None]:
        """The sweeps that users have changed since the last call. None stands for deleted."""
        numbers, changed = self._unread()
        self._mark_read(numbers)
        return changed

    @reads
    def _unread(self, connection: Connection) -> tuple[list[int], dict[str, Header | None]]:
        rows = connection.execute(select(inbox).limit(MOST_PARAMETERS)).all()
        changed = dict.fromkeys(row.sweep_id for row in rows)
        found = connection.execute(_HEADERS.where(sweeps.c.id.in_(list(changed))))
        return [row.number for row in rows], changed | {row.id: Header(*row) for row in found}

    @writes
    def _mark_read(self, connection: Connection, numbers: list[int]) -> None:
        self._fence(connection)
        connection.execute(delete(inbox).where(inbox.c.number.in_(numbers)))

    @reads
    def load(self, connection: Connection, sweep_id: str) -> Stored | None:
        """A sweep that has not ended, with the trials that it has so far."""
        query = select(sweeps, documents.c.placement).join(documents)
        row = connection.execute(query.where(sweeps.c.id == sweep_id)).first()
        if row is None or row.state in ENDED:
            return None
        columns = (members.c[name] for name in (*Place._fields, "seed", "recipe", "cached"))
        its = select(*columns, trials.c.test_error, trials.c.train_error)
        its = its.outerjoin(trials, ITS_TRIAL).where(members.c.sweep == row.number)
        found: dict[Place, list[tuple[Member, Errors | None]]] = {}
        rows: Iterable[Any] = connection.execute(its)
        for *place, seed, key, cached, test, train in rows:
            member = Member(Place(*place), seed, key, cached)
            errors = Errors(test, train) if key else None
            found.setdefault(member.place, []).append((member, errors))
        return Stored(
            header=Header(*(row._mapping[name] for name in Header._fields)),
            spec=spec_of(connection, row.number),
            placement=row.placement,
            notices=row.notices,
            faults=[Fault(**fault) for fault in row.faults],
            progress=row.progress,
            members=found,
        )

    @reads
    def cached(
        self, connection: Connection, key: str, sizes: Collection[int], seeds: int
    ) -> dict[tuple[int, int], Errors]:
        """The finished trials of a recipe among the first ``seeds``, by n and seed."""
        query = select(trials.c.n, trials.c.seed, trials.c.test_error, trials.c.train_error)
        query, listed = query.where(trials.c.recipe == key, trials.c.seed < seeds), list(sizes)
        return {
            (n, seed): Errors(test, train)
            for start in range(0, len(listed), MOST_PARAMETERS)
            for n, seed, test, train in connection.execute(
                query.where(trials.c.n.in_(listed[start : start + MOST_PARAMETERS]))
            )
        }

    @reads
    def strikes(self, connection: Connection) -> dict[str, dict[tuple[int, int], float]]:
        """By recipe, the trials that have been tried in vain."""
        found: dict[str, dict[tuple[int, int], float]] = {}
        for row in connection.execute(select(leases).where(leases.c.strikes > 0)):
            found.setdefault(row.recipe, {})[row.n, row.seed] = row.strikes
        return found

    @writes
    def claim(self, connection: Connection, token: str, job: Job) -> bool:
        """Lease all the job's trials under a new token, or none if another job holds any."""
        self._fence(connection)
        rows = [
            {"recipe": job.recipe.key, "n": n, "seed": seed, "job": token}
            for n, seed in sorted(job.trials)  # one order for all, so that none deadlock
        ]
        put(connection, leases, rows, replacing="job", only_null=True)
        if connection.scalar(_HELD, {"token": token}) == len(rows):
            return True
        connection.rollback()
        return False

    @writes
    def commit(
        self,
        connection: Connection,
        token: str,
        job: Job,
        records: Sequence[TrialRecord],
        *,
        versions: dict[str, str],
        updates: Iterable[Update] = (),
    ) -> bool:
        """Store a job's results and end its lease. False, with nothing done, if it has none."""
        self._fence(connection)
        if not connection.execute(_END_LEASE, {"token": token}).rowcount:
            return False
        recipe = job.recipe
        ran_on = {"device": recipe.device, "engine": recipe.engine, "versions": versions}
        put(connection, recipes, [{"key": recipe.key, **ran_on}], replacing="versions")
        rows = [trial_row(recipe.key, record) for record in records]
        put(connection, trials, rows)
        for change in updates:
            apply(connection, change)
        return True

    @writes
    def release(self, connection: Connection, token: str, *, strike: float, limit: float) -> None:
        """End a lease that gave no results. Strikes are kept until they reach the limit."""
        self._fence(connection)
        total = leases.c.strikes + strike
        connection.execute(_END_LEASE.where((total == 0) | (total >= limit)), {"token": token})
        release = update(leases).where(_OF_JOB).values(job=None, strikes=total)
        connection.execute(release, {"token": token})

    @writes
    def forgive(self, connection: Connection, key: str) -> None:
        """Forget the strikes against a recipe's trials."""
        self._fence(connection)
        connection.execute(delete(leases).where(leases.c.recipe == key, leases.c.job.is_(None)))

    def save(self, updates: Sequence[Update]) -> None:
        """A vast update is written in parts, with pauses in which other writers get their turn."""
        for change in updates:
            while len(change.members) > _MOST_MEMBERS:
                self._save([replace(change, members=change.members[:_MOST_MEMBERS], events=[])])
                change.members, change.dropped = change.members[_MOST_MEMBERS:], []
                time.sleep(_WRITERS_TURN_SECONDS)
        self._save(updates)

    @writes
    def _save(self, connection: Connection, updates: Iterable[Update]) -> None:
        self._fence(connection)
        for change in updates:
            apply(connection, change)

    @writes
    def finish(
        self, connection: Connection, header: Header, results: str | None, fault: Fault | None
    ) -> SweepState | None:
        """End a sweep with its results, or with the fault that stopped it. None if overtaken."""
        self._fence(connection)
        this = (sweeps.c.number == header.number) & (sweeps.c.epoch == header.epoch)
        active = select(sweeps).where(this, sweeps.c.state.in_(ACTIVE))
        if (row := connection.execute(active.with_for_update()).first()) is None:
            return None
        stored = select(func.count()).select_from(members).where(members.c.sweep == row.number)
        if not fault and connection.scalar(stored) != row.done + row.failed:
            # The database has lost commits, as in a failover. Have the sweep loaded afresh.
            connection.execute(inbox.insert(), {"sweep_id": header.id})
            return None
        state: SweepState = "partial" if row.failed else "succeeded"
        state = "failed" if fault or not row.done else state
        connection.execute(
            update(sweeps)
            .where(this)
            .values(
                state=state,
                progress=row.progress if fault else 1.0,
                pending=0,
                waiting_for=None,
                faults=[*row.faults, fault.model_dump()] if fault else row.faults,
                revision=row.revision + 1,
                started_at=func.coalesce(sweeps.c.started_at, Now()),
                ended_at=Now(),
            )
        )
        final = update(documents).where(documents.c.sweep == row.number)
        versions = versions_of(connection, row.number)
        connection.execute(final.values(results=results, versions=versions))
        counts = f"{row.done} trials done, {row.cached} of them cached; {row.failed} failed."
        add_event(connection, row.number, state, fault.message if fault else counts)
        return state
