"""The SQLite store in the home, for when no `MLFLOW_TRACKING_URI` is set.

It uses MLflow's own models and migrations, which are not public: hence the narrow pin on MLflow.
"""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nstar_services.sharing.locks import locked
from nstar_services.sharing.mounts import is_shared
from nstar_services.sharing.sqlite import HeldConnection, SharedFile
from nstar_services.tracking.location import Location, sqlite_uri

if TYPE_CHECKING:
    from sqlalchemy import Table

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
    stamp, installed = location.folder / "version", version("mlflow")
    with locked(location.folder / "schema.lock"):
        if location.database.exists() and stamp.exists() and stamp.read_text() == installed:
            return
        stamp.unlink(missing_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="nstar-mlflow-") as folder,
            closing(sqlite3.connect(path := Path(folder, "draft.db"))) as draft,
            closing(_open(location)) as database,
        ):
            _leave_out_generated_columns()
            if database.execute("PRAGMA user_version").fetchone()[0] == _FROM_MODELS:
                _rebuild(database, path, draft)
            elif _tables(database):
                database.backup(draft)
            elif installed in CHECKED_VERSIONS:
                _create_from_models(path, draft)
            else:
                _create_first_tables(path)
            _alembic(path, "upgrade", "heads")
            _generate_by_triggers(draft)
            draft.execute(_DEFAULT_EXPERIMENT)
            draft.commit()
            draft.backup(database)
            if not is_shared(location.folder):  # the UI reads while the exporter writes
                database.execute("PRAGMA journal_mode=WAL")
        stamp.write_text(installed)


def _open(location: Location) -> sqlite3.Connection:
    if is_shared(location.folder):
        return HeldConnection.to(SharedFile(location.database))
    return sqlite3.connect(location.database)


def _leave_out_generated_columns() -> None:
    """They are all that MLflow needs SQLite 3.31 for, and an older one cannot open such a file."""
    from sqlalchemy import Computed
    from sqlalchemy.ext.compiler import compiles

    compiles(Computed, "sqlite")(lambda *args, **options: "")


def _generate_by_triggers(draft: sqlite3.Connection) -> None:
    from sqlalchemy import Computed

    for table in _models():
        plain = {row[1] for row in draft.execute(f"PRAGMA table_info({table.name})")}
        for column in table.columns:
            if isinstance(column.computed, Computed) and column.name in plain:
                fill = f"UPDATE {table.name} SET {column.name} = {column.computed.sqltext}"
                draft.execute(fill)
                for change in ("INSERT", "UPDATE"):
                    draft.execute(
                        f"CREATE TRIGGER IF NOT EXISTS nstar_{column.name}_{change.lower()} "
                        f"AFTER {change} ON {table.name} BEGIN {fill} WHERE rowid = NEW.rowid; END"
                    )


def _models() -> "list[Table]":
    import mlflow.store.db.utils  # noqa: F401 - it registers every model
    from mlflow.store.db.base_sql_model import Base

    return list(Base.metadata.tables.values())


def _create_from_models(path: Path, draft: sqlite3.Connection) -> None:
    """In a tenth of the time of the migrations, but with other names for its constraints."""
    from sqlalchemy.dialects import sqlite
    from sqlalchemy.schema import CreateIndex, CreateTable

    script: list[Any] = []
    for table in _models():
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


def _create_first_tables(path: Path) -> None:
    """Those from which MLflow's migrations start."""
    from mlflow.store.tracking.dbmodels.initial_models import Base
    from sqlalchemy import NullPool, create_engine

    Base.metadata.create_all(create_engine(sqlite_uri(path), poolclass=NullPool))


def _rebuild(database: sqlite3.Connection, path: Path, draft: sqlite3.Connection) -> None:
    """Migrations find constraints by name, so the rows move to tables that migrations made."""
    with closing(sqlite3.connect(stored := path.with_name("stored.db"))) as copy:
        database.backup(copy)
    draft.execute("ATTACH ? AS stored", [str(stored)])
    [(revision,)] = draft.execute("SELECT version_num FROM stored.alembic_version")
    _create_first_tables(path)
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


def steer_connections(location: Location, *, durable: bool) -> None:
    """Call it before MLflow opens the store in this process.

    Unless ``durable``, commits reach a local disk at `sync`, and not ten times a run.
    """
    from sqlalchemy import Engine, event

    def take_turn(dialect: object, record: object, names: list[str], options: object) -> Any:
        return HeldConnection.to(file) if names == [str(file.path)] else None

    def defer(connection: Any, record: object) -> None:
        connection.execute("PRAGMA synchronous=NORMAL")

    if is_shared(location.folder):
        file = SharedFile(Path(os.path.abspath(location.database)))  # noqa: PTH100 - as SQLAlchemy
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"
        for size in ("POOL_SIZE", "MAX_OVERFLOW"):
            os.environ.pop(f"MLFLOW_SQLALCHEMYSTORE_{size}", None)
        event.listen(Engine, "do_connect", take_turn)
    elif not durable:
        event.listen(Engine, "connect", defer)


def sync(location: Location) -> None:
    # SQLite removes its log only after it has synced it.
    with suppress(FileNotFoundError), Path(f"{location.database}-wal").open("rb") as log:
        os.fsync(log.fileno())
