"""Bringing a database to this release's schema, all at once or not at all."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, exc, inspect, select, text

from nstar import __version__
from nstar.errors import UnavailableError
from nstar_services.sharing.locks import locked
from nstar_services.store.database import Database
from nstar_services.store.schema import metadata

FOLDER = Path(__file__).parent
VERSION = Table("nstar_schema", MetaData(), Column("version_num", String(32), primary_key=True))
_ADVISORY_LOCK = int.from_bytes(b"nstar")
_SHRINKS = "PRAGMA auto_vacuum = INCREMENTAL"  # only a new file takes it
_ALEMBIC = threading.Lock()  # it keeps its state in globals


def revisions() -> list[str]:
    """Oldest first. They are read from file names, so that only an upgrade imports Alembic."""
    return sorted(path.name[:4] for path in (FOLDER / "versions").glob("[0-9][0-9][0-9][0-9]_*.py"))


def stored_revision(connection: Connection) -> str | None:
    if connection.dialect.name == "sqlite":
        # In an old SQLite, only a query notices that another connection has changed the schema.
        connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").all()
    if not inspect(connection).has_table(VERSION.name):
        return None
    return connection.scalar(select(VERSION))


def migrate(database: Database) -> None:
    """Create or upgrade the schema. A database from a newer release is refused, untouched."""
    try:
        if database.is_sqlite:
            Path(database.name).parent.mkdir(parents=True, exist_ok=True)
        current = database.run(lambda c: _is_current(database, c), write=False)
        if database.is_sqlite and not database.shared:
            _use_write_ahead_log(database.name)
        if database.shared and not current:
            with database.turn(write=True), closing(database.shared.connect()) as file:
                file.execute(_SHRINKS)
        if not current:
            with database.begin(write=True, cascade=False) as connection:
                _upgrade(database, connection)
    except exc.DBAPIError as error:
        raise database.unavailable(error.orig) from error
    except (OSError, sqlite3.Error) as error:
        raise database.unavailable(error) from error


def _is_current(database: Database, connection: Connection) -> bool:
    stored, known = stored_revision(connection), revisions()
    if stored is not None and stored not in known:
        raise UnavailableError(
            f"The database {database.name} was written by a newer nstar (schema {stored}; "
            f"nstar {__version__} reads up to {known[-1]}). Upgrade nstar. Nothing was changed."
        )
    return stored == known[-1]


def _use_write_ahead_log(path: str) -> None:
    with closing(sqlite3.connect(path, timeout=30)) as connection:
        if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
            # Two processes that switch at once get an error, where others would wait.
            with locked(Path(f"{path}.lock")):
                connection.execute(_SHRINKS)
                connection.execute("PRAGMA journal_mode = WAL")


def _upgrade(database: Database, connection: Connection) -> None:
    if not database.is_sqlite:
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"))
    if _is_current(database, connection):
        return  # another process got there first
    if stored_revision(connection) is None:
        metadata.create_all(connection)
        VERSION.create(connection, checkfirst=True)
        connection.execute(VERSION.insert().values(version_num=revisions()[-1]))
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(config, "head")
