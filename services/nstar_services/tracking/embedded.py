"""The SQLite store in the home, for when no `MLFLOW_TRACKING_URI` is set."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from nstar_services.tracking.location import Location, sqlite_uri

CHECKED_VERSIONS = {"3.18.2"}
"""Versions of MLflow for which tests show that its models give the tables of its migrations."""
_FROM_MODELS = 1
"""SQLite's `user_version` of a store that was made from those models."""
_DEFAULT_EXPERIMENT = """
    INSERT OR IGNORE INTO experiments (experiment_id, name, artifact_location, lifecycle_stage)
    VALUES (0, 'Default', 'mlflow-artifacts:/0', 'active')
"""  # left to MLflow's client, its artifacts would lie in the working directory


def prepare(location: Location) -> None:
    """Create the database, or bring it up to the installed MLflow's schema.

    MLflow's migrations neither exclude one another nor survive a kill on SQLite. So they run
    under a lock, on a draft that replaces the database in one transaction.
    """
    location.folder.mkdir(parents=True, exist_ok=True)
    stamp, installed = location.folder / "version", version("mlflow")
    with FileLock(location.folder / "schema.lock"):
        if location.database.exists() and stamp.exists() and stamp.read_text() == installed:
            return
        from mlflow.db import upgrade

        stamp.unlink(missing_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="nstar-mlflow-") as folder,
            closing(sqlite3.connect(path := Path(folder, "draft.db"))) as draft,
            closing(sqlite3.connect(location.database)) as database,
        ):
            if database.execute("PRAGMA user_version").fetchone()[0] == _FROM_MODELS:
                _rebuild(location.database, path, draft)
            elif installed in CHECKED_VERSIONS and not _tables(database):
                _create_from_models(path, draft)
            else:
                database.backup(draft)
            upgrade.main([sqlite_uri(path)], standalone_mode=False)  # `mlflow db upgrade`
            draft.execute(_DEFAULT_EXPERIMENT)
            draft.commit()
            draft.backup(database)
            database.execute("PRAGMA journal_mode=WAL")  # the UI reads while the exporter writes
        stamp.write_text(installed)


def _create_from_models(path: Path, draft: sqlite3.Connection) -> None:
    """In a tenth of the time of the migrations, but with other names for its constraints."""
    import mlflow.store.db.utils  # noqa: F401 - it registers every model
    from mlflow.store.db.base_sql_model import Base
    from sqlalchemy.dialects import sqlite
    from sqlalchemy.schema import CreateIndex, CreateTable

    script: list[Any] = []
    for table in Base.metadata.tables.values():
        # The models have a foreign key and indexes that SQLite refuses, and no migration makes.
        keys = () if table.name == "input_tags" else None
        script.append(CreateTable(table, include_foreign_key_constraints=keys))
        script += [CreateIndex(index) for index in table.indexes if index.expressions]
    tables = ";".join(str(part.compile(dialect=sqlite.dialect())) for part in script)
    draft.executescript(
        f"BEGIN; {tables}; INSERT INTO workspaces (name) VALUES ('default');"
        f"PRAGMA user_version = {_FROM_MODELS}; COMMIT"
    )
    _alembic(path, "stamp", "head")


def _rebuild(stored: Path, path: Path, draft: sqlite3.Connection) -> None:
    """Migrations find constraints by name, so the rows move to tables that migrations made."""
    from mlflow.store.tracking.dbmodels.initial_models import Base
    from sqlalchemy import NullPool, create_engine

    draft.execute("ATTACH ? AS stored", [str(stored)])
    [(revision,)] = draft.execute("SELECT version_num FROM stored.alembic_version")
    Base.metadata.create_all(create_engine(sqlite_uri(path), poolclass=NullPool))
    _alembic(path, "upgrade", revision)
    for table in _tables(draft):
        columns = ", ".join(f'"{row[1]}"' for row in draft.execute(f"PRAGMA table_info({table})"))
        draft.execute(f"REPLACE INTO main.{table} ({columns}) SELECT {columns} FROM stored.{table}")
    draft.commit()


def _tables(database: sqlite3.Connection) -> list[str]:
    rows = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return [name for (name,) in rows]


def _alembic(path: Path, action: str, revision: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", "mlflow.store:db_migrations")
    config.set_main_option("sqlalchemy.url", sqlite_uri(path).replace("%", "%%"))
    getattr(command, action)(config, revision)


def defer_syncs() -> None:
    """From now on, this process's commits reach the disk at `sync`, and not ten times a run."""
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "connect")
    def defer(connection: Any, record: object) -> None:
        connection.execute("PRAGMA synchronous=NORMAL")


def sync(location: Location) -> None:
    # SQLite removes its log only after it has synced it.
    with suppress(FileNotFoundError), Path(f"{location.database}-wal").open("rb") as log:
        os.fsync(log.fileno())
