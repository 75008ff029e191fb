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
from nstar_services.store import leads
from nstar_services.store.database import (
    MOST_PARAMETERS,
    Database,
    Now,
    Transactional,
    put,
    reads,
    writes,
)
from nstar_services.store.leads import Scope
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

_SERVICE = Scope()
_MOST_MEMBERS = 50_000
_WRITERS_TURN_SECONDS = 0.11  # SQLite's waiting writers look every 0.1 s


class LeadLostError(NstarError):
    """Another dispatcher has taken over."""


_HEADERS = select(*(sweeps.c[name] for name in Header._fields))
_OF_JOB = leases.c.job == bindparam("token")
_HELD = select(func.count()).select_from(leases).where(_OF_JOB)
_END_LEASE = delete(leases).where(_OF_JOB)


def _cached(
    connection: Connection, key: str, sizes: Collection[int], seeds: int
) -> dict[tuple[int, int], Errors]:
    query = select(trials.c.n, trials.c.seed, trials.c.test_error, trials.c.train_error)
    query, listed = query.where(trials.c.recipe == key, trials.c.seed < seeds), list(sizes)
    return {
        (n, seed): Errors(test, train)
        for start in range(0, len(listed), MOST_PARAMETERS)
        for n, seed, test, train in connection.execute(
            query.where(trials.c.n.in_(listed[start : start + MOST_PARAMETERS]))
        )
    }


class Queue(Transactional):
    """One dispatcher's view. Its writes raise ``LeadLostError`` unless it has the lead."""

    def __init__(self, database: Database, holder: str, scope: Scope = _SERVICE) -> None:
        super().__init__(database)
        self.holder, self._scope = holder, scope
        self._my_locks = (locks.c.holder == holder) & locks.c.name.in_(scope.locks)
        self._lead = select(locks.c.name).where(self._my_locks).with_for_update(read=True)
        self._my_leases = leases.c.scope == scope.sweep_id
        only = [inbox.c.sweep_id == scope.sweep_id] if scope.sweep_id else []
        self._news = select(inbox).where(*only).limit(MOST_PARAMETERS)
        self._next_look = 0.0

    def _require_all(self, held: int) -> None:
        if held != len(self._scope.locks):
            raise LeadLostError("Another dispatcher has taken the lead.")

    def _fence(self, connection: Connection) -> None:
        self._require_all(len(connection.execute(self._lead).all()))

    @writes
    def take_lead(self, connection: Connection, seconds: float, *, strike: float) -> bool:
        """Take the lead if it is free. The last leader's leases end, with a strike for each."""
        if not leads.take(connection, self._scope, self.holder, seconds):
            connection.rollback()
            return False
        ousted = leases.c.scope.in_(["", self._scope.sweep_id])
        held = update(leases).where(leases.c.job.is_not(None), ousted)
        connection.execute(held.values(job=None, strikes=leases.c.strikes + strike))
        # What other runs may still need stays, unless this is a service and so there are none.
        unended = select(sweeps.c.id).where(sweeps.c.ended_at.is_(None))
        spent = [leases.c.scope.not_in(unended)] if self._scope.sweep_id else []
        connection.execute(delete(leases).where(~ousted, *spent))
        if self._scope.sweep_id:
            unheard = inbox.c.sweep_id.not_in(unended), ~leads.is_led(inbox.c.sweep_id)
            connection.execute(delete(inbox).where(*unheard))
        return True

    @writes
    def renew(self, connection: Connection, seconds: float) -> None:
        """The heartbeat that keeps the lead, and with it the lease of every job."""
        renewal = update(locks).where(self._my_locks).values(expires_at=Now() + seconds)
        self._require_all(connection.execute(renewal).rowcount)

    @writes
    def resign(self, connection: Connection) -> None:
        """Give up the lead and every lease, with no blame for the trials."""
        given_up = connection.execute(delete(locks).where(self._my_locks)).rowcount
        if given_up == len(self._scope.locks):
            connection.execute(delete(leases).where(self._my_leases, leases.c.strikes == 0))
            connection.execute(update(leases).where(self._my_leases).values(job=None))

    @reads
    def leads_alone(self, connection: Connection) -> bool:
        return not leads.others(connection, self.holder)

    @reads
    def unended(self, connection: Connection) -> list[Header]:
        rows = connection.execute(_HEADERS.where(sweeps.c.state.not_in(ENDED)))
        return [Header(*row) for row in rows]

    def has_news(self) -> bool:
        """Whether a user has changed a sweep. Cheap enough to ask fifty times a second."""
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + self.database.poll_seconds(0)
        return self.database.any_rows(self._news)

    def news(self) -> dict[str, Header | None]:
        """The sweeps that users have changed since the last call. None stands for deleted."""
        numbers, changed = self._unread()
        self._mark_read(numbers)
        return changed

    @reads
    def _unread(self, connection: Connection) -> tuple[list[int], dict[str, Header | None]]:
        rows = connection.execute(self._news).all()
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
        return _cached(connection, key, sizes, seeds)

    @reads
    def strikes(self, connection: Connection) -> dict[str, dict[tuple[int, int], float]]:
        """By recipe, the trials that have been tried in vain."""
        found: dict[str, dict[tuple[int, int], float]] = {}
        for row in connection.execute(select(leases).where(self._my_leases, leases.c.strikes > 0)):
            found.setdefault(row.recipe, {})[row.n, row.seed] = row.strikes
        return found

    @writes
    def claim(self, connection: Connection, token: str, job: Job) -> bool:
        """Lease all the job's trials under a new token, or none if another job holds any."""
        self._fence(connection)
        lease = {"recipe": job.recipe.key, "job": token, "scope": self._scope.sweep_id}
        rows = [
            {**lease, "n": n, "seed": seed}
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
        """Store a job's results and end its lease. False, with nothing done, if it has none.

        Also False, with no updates made, if a run beside this one has stored other values for its
        trials first, as another processor's rounding can give. The stored ones count.
        """
        self._fence(connection)
        if not connection.execute(_END_LEASE, {"token": token}).rowcount:
            return False
        recipe = job.recipe
        ran_on = {"device": recipe.device, "engine": recipe.engine, "versions": versions}
        put(connection, recipes, [{"key": recipe.key, **ran_on}], replacing="versions")
        rows = [trial_row(recipe.key, record) for record in records]
        put(connection, trials, rows)
        if self._scope.sweep_id:
            sizes, seeds = {r.n for r in records}, max((r.seed + 1 for r in records), default=0)
            stored = _cached(connection, recipe.key, sizes, seeds)
            if any(stored[r["n"], r["seed"]] != (r["test_error"], r["train_error"]) for r in rows):
                return False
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
        idle = leases.c.recipe == key, leases.c.job.is_(None)
        connection.execute(delete(leases).where(self._my_leases, *idle))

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
