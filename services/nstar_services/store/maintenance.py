"""Pruning the cache, and backups that move between SQLite and PostgreSQL."""

import shutil
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, delete, exists, func, insert, select, text, tuple_
from sqlalchemy.exc import IntegrityError

from nstar.errors import ConflictError, InputError, UnavailableError
from nstar_services import disk
from nstar_services.store import schema
from nstar_services.store.database import Database, Transactional, put, sqlite_url, writes
from nstar_services.store.migrations import migrate, stored_revision
from nstar_services.store.records import ITS_TRIAL
from nstar_services.store.room import ROWS_AT_A_TIME, give_back, making_room

# Leases, locks and heartbeats describe processes, which a backup does not bring back.
_KEPT = (
    schema.sweeps,
    schema.documents,
    schema.events,
    schema.logs,
    schema.recipes,
    schema.trials,
    schema.members,
    schema.publications,
    schema.people,
    schema.contents,
    schema.senders,
    schema.file_names,
    schema.sweep_files,
)
_UNUSED = ~exists().where(ITS_TRIAL)
_CHUNK = 5000


def _copy(source: Connection, target: Connection) -> None:
    for table in _KEPT:
        rows = source.execute(select(table).execution_options(yield_per=_CHUNK))
        for chunk in rows.mappings().partitions():
            put(target, table, [dict(row) for row in chunk])
    # One at a time, as they are large. The target may have had a content already, by another id.
    whole = set(target.scalars(select(schema.contents.c.id).where(schema.contents.c.size > 0)))
    for piece in source.execute(select(schema.pieces).execution_options(yield_per=1)).mappings():
        if piece["content"] in whole:
            put(target, schema.pieces, [dict(piece)])


def _count(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(schema.sweeps)).scalar_one()


class Maintenance(Transactional):
    def prune(self) -> int:
        """Delete the cached trials that no sweep uses, and say how many there were."""
        stale = select(schema.trials.c.recipe).where(_UNUSED).distinct()
        pruned = 0
        # A little at a time, so that a service is never locked out, and a full disk will do.
        for recipe in self.database.run(lambda c: c.scalars(stale).all(), write=False):
            with suppress(IntegrityError):  # a sweep has just taken these trials up
                while count := making_room(self.database, partial(self._prune, recipe)):
                    pruned += count
        give_back(self.database)
        return pruned

    @writes
    def _prune(self, connection: Connection, recipe: str) -> int:
        key = schema.trials.primary_key.columns
        some = select(*key).where(schema.trials.c.recipe == recipe, _UNUSED).limit(ROWS_AT_A_TIME)
        drop = delete(schema.trials).where(tuple_(*key).in_(some.correlate(None)))
        return connection.execute(drop).rowcount

    def backup(self, path: Path) -> int:
        """Write a snapshot to a new SQLite file, and count its sweeps. The service may be busy."""
        if path.exists():
            raise InputError(f"{path} exists; a backup never overwrites a file.")
        try:
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".nstar-") as folder:
                draft = Path(folder) / "backup.db"
                with closing(Database(sqlite_url(draft))) as copy:
                    migrate(copy)
                    self.database.run(
                        lambda source: copy.run(lambda c: _copy(source, c), write=True), write=False
                    )
                    count = copy.run(_count, write=False)
                draft.replace(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        return count

    def restore(self, path: Path) -> int:
        """Fill a database that has no sweeps from a backup, and count the sweeps restored."""
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder) / "backup.db"  # an older backup is upgraded, so work on a copy
            try:
                shutil.copyfile(path, draft)
                for suffix in ("-wal", "-journal"):
                    if (log := Path(f"{path}{suffix}")).exists():
                        shutil.copyfile(log, f"{draft}{suffix}")
            except OSError as error:
                if disk.is_full(error):
                    raise UnavailableError(
                        f"{Path(folder).parent} has no room for a copy of {path}. "
                        "Set TMPDIR to a folder that has."
                    ) from error
                raise InputError(f"Cannot read {path}: {error.strerror}.") from error
            with closing(Database(sqlite_url(draft))) as copy:
                try:
                    if copy.run(stored_revision, write=False) is None:
                        raise InputError(f"{path} is not a backup of nstar.")
                    migrate(copy)
                except UnavailableError as error:
                    raise InputError(str(error).replace(str(draft), str(path))) from error
                return self.database.run(lambda target: self._fill(copy, target), write=True)

    def _fill(self, backup: Database, target: Connection) -> int:
        if _count(target):
            raise ConflictError(
                f"The database {self.database.name} has sweeps; restore into an empty one."
            )
        backup.run(lambda source: _copy(source, target), write=False)
        if not self.database.is_sqlite:
            for table in (schema.sweeps, schema.events):
                sequence = f"pg_get_serial_sequence('{table.name}', 'number')"
                target.execute(text(f"SELECT setval({sequence}, max(number)) FROM {table.name}"))
        unended = select(schema.sweeps.c.id).where(schema.sweeps.c.ended_at.is_(None))
        target.execute(insert(schema.inbox).from_select(["sweep_id"], unended))
        return _count(target)
