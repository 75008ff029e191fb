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

_EMPTY_STORE = Path(__file__).with_name("empty_store.sql")
"""MLflow would build this through all its migrations, which takes seconds."""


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
            database.backup(draft)
            if not draft.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                draft.executescript(_EMPTY_STORE.read_text())
            upgrade.main([sqlite_uri(path)], standalone_mode=False)  # `mlflow db upgrade`
            draft.backup(database)
            database.execute("PRAGMA journal_mode=WAL")  # the UI reads while the exporter writes
        stamp.write_text(installed)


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
