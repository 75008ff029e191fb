"""Connections and transactions, with all that differs between SQLite and PostgreSQL.

Statements must run on SQLite 3.26, which RHEL 8 has. So they have no RETURNING, UPDATE FROM, FILTER
or NULLS LAST, and at most 999 parameters; a migration drops a column with `batch_alter_table`.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    Double,
    Executable,
    NullPool,
    Table,
    create_engine,
    event,
    exc,
    make_url,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from nstar.errors import DiskFullError, InputError, UnavailableError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.sharing.mounts import is_shared
from nstar_services.sharing.sqlite import SharedFile

if TYPE_CHECKING:
    from sqlalchemy.dialects.sqlite import Insert

P = ParamSpec("P")
R = TypeVar("R")

MOST_PARAMETERS = 900
"""The longest list for one `IN`."""
_SHARED_POLL_SECONDS = 1.0
_PAUSES = (0.0, 0.05, 0.2, 0.5)
_CONFLICTS = ("40001", "40P01")  # PostgreSQL undid a transaction to let another through
_DISK_FULL = "53100"


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*args: Any, **options: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*args: Any, **options: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


def database_url(settings: Settings) -> URL:
    if settings.database_url is None:
        return sqlite_url(settings.home / "nstar.db")
    try:
        url = make_url(settings.database_url)
    except (exc.ArgumentError, ValueError):
        url = URL.create("unreadable")  # the error's own text may hold the password
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return sqlite_url(Path(url.database).expanduser().absolute())
    raise InputError(
        "NSTAR_DATABASE_URL must look like postgresql://user:password@host/name or sqlite:///file"
    )


class Database:
    """A pool of connections. Its failures are raised as ``UnavailableError``.

    Without ``durable``, a commit to SQLite does not wait for the disk. It is then lost only with
    the machine, and so with its writer, whose successor repeats the work. PostgreSQL can crash
    while its clients live on, so there every commit waits. So it does in a file that hosts share.
    """

    def __init__(self, url: URL, *, durable: bool = True) -> None:
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database if self.is_sqlite else url.set("postgresql", query={}))
        self.folder = Path(self.name).parent if self.is_sqlite else None
        shared = self.is_sqlite and is_shared(Path(self.name).parent)
        self.shared = SharedFile(Path(self.name)) if shared else None
        self._durable = durable or shared
        # SQLite's writers poll for its lock with long sleeps, so threads queue here instead.
        self._writing = threading.Lock() if self.is_sqlite else nullcontext()
        pool: dict[str, Any] = {
            "connect_args": {"timeout": 30} if self.is_sqlite else _tcp_limits(url),
            "pool_size": 8,
            "max_overflow": 40 if self.is_sqlite else 12,
            "pool_use_lifo": True,
        }
        if self.shared:
            pool = {"creator": self.shared.connect, "poolclass": NullPool}
        self.engine = create_engine(url, hide_parameters=True, **pool)
        event.listen(self.engine, "connect", self._configure)

    def _configure(self, connection: Any, record: Any) -> None:
        if self.is_sqlite:
            connection.isolation_level = None  # `begin` opens transactions, not the driver
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
            connection.execute(f"PRAGMA journal_size_limit = {2**26}")
            return
        # A frozen client must not keep its locks for ever.
        connection.execute("SET idle_in_transaction_session_timeout = '120s'")
        connection.execute("SET extra_float_digits = 3")
        connection.commit()

    def poll_seconds(self, wanted: float) -> float:
        """The rest between two looks. A file that hosts share serves one of them at a time."""
        return max(wanted, _SHARED_POLL_SECONDS) if self.shared else wanted

    def turn(self, *, write: bool) -> AbstractContextManager[object]:
        """A connection is opened and closed within it."""
        if self.shared:
            return self.shared.turn()
        return self._writing if write else nullcontext()

    @contextmanager
    def begin(self, *, write: bool, cascade: bool = True) -> Iterator[Connection]:
        """One transaction. A reader sees the database as it was at one moment.

        Without ``cascade``, SQLite ignores foreign keys, so that a table can be made anew and the
        rows that refer to it stay.
        """
        with self.turn(write=write), self.engine.connect() as connection:
            if self.is_sqlite:
                if not cascade:
                    connection.detach()  # from the pool
                    connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif not write:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection
            if write and self.shared:
                self.shared.require_turn()
            connection.commit()

    def run(self, work: Callable[[Connection], R], *, write: bool) -> R:
        """Do the work in a transaction, and again if the connection drops under it.

        A commit whose reply is lost may have gone through, so the work must bear repeating.
        """
        pauses = iter(_PAUSES)
        while True:
            try:
                with self.begin(write=write) as connection:
                    return work(connection)
            except exc.TimeoutError as error:
                raise UnavailableError(f"The database {self.name} is too busy.") from error
            except exc.DBAPIError as error:
                if isinstance(error, exc.IntegrityError):
                    raise
                conflict = getattr(error.orig, "sqlstate", None) in _CONFLICTS
                pause = next(pauses, None) if error.connection_invalidated or conflict else None
                if pause is None:
                    fault = self.unavailable(error.orig)
                    if not (
                        self.folder and disk.is_full(fault) and disk.spend_reserve(self.folder)
                    ):
                        raise fault from error
                time.sleep(pause or 0)

    def any_rows(self, query: Executable) -> bool:
        """False if the query surely has none. It opens no transaction of its own, for speed."""
        try:
            with self.turn(write=False), self.engine.connect() as connection:
                return bool(connection.execute(query).all())
        except (exc.SQLAlchemyError, UnavailableError):
            return True  # the caller's next transaction reports the fault

    def unavailable(self, cause: BaseException | None) -> UnavailableError:
        reason = str(cause).strip().partition("\n")[0]
        # SQLite has other words for a quota, and for a log that it cannot open or map.
        vague = reason in ("disk I/O error", "unable to open database file")
        if self.folder and (disk.is_full(cause) or (vague and disk.refuses(self.folder))):
            return DiskFullError(disk.message(self.folder, "SQLite cannot write"))
        if disk.is_full(cause) or getattr(cause, "sqlstate", None) == _DISK_FULL:
            return DiskFullError(disk.message(f"the database {self.name}"))
        return UnavailableError(f"The database {self.name} cannot be used: {reason}")

    def close(self) -> None:
        self.engine.dispose()


def _tcp_limits(url: URL) -> dict[str, int]:
    """Without these, a server that vanishes blocks its clients for a quarter of an hour."""
    limits = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
    return {name: value for name, value in limits.items() if name not in url.query}


def upsert(dialect: str, table: Table) -> "Insert":
    """An INSERT that takes an ON CONFLICT clause. Only the dialect in use is loaded."""
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def changes(connection: Connection, statement: "Insert") -> bool:
    """Run an INSERT with an ON CONFLICT clause, and say whether it has written a row."""
    return connection.execute(statement.execution_options(preserve_rowcount=True)).rowcount > 0


def put(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    *,
    replacing: str | None = None,
    only_null: bool = False,
) -> None:
    """Insert rows. One that is there already stays as it is, but for the column ``replacing``."""
    connection.execute(_put(connection.dialect.name, table, replacing, only_null), rows)


@cache  # building the statement costs more than running it
def _put(dialect: str, table: Table, replacing: str | None, only_null: bool) -> "Insert":
    add = upsert(dialect, table)
    if replacing is None:
        return add.on_conflict_do_nothing()
    return add.on_conflict_do_update(
        index_elements=table.primary_key.columns,
        set_={replacing: add.excluded[replacing]},
        where=table.c[replacing].is_(None) if only_null else None,
    )


class Transactional:
    """A base for classes whose methods are each one transaction."""

    def __init__(self, database: Database) -> None:
        self.database = database


T = TypeVar("T", bound=Transactional)
_InTransaction = Callable[Concatenate[T, Connection, P], R]


def _transaction(method: _InTransaction[T, P, R], *, write: bool) -> Callable[Concatenate[T, P], R]:
    @wraps(method)
    def run(self: T, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.database.run(lambda c: method(self, c, *args, **kwargs), write=write)

    return run


def reads(method: _InTransaction[T, P, R]) -> Callable[Concatenate[T, P], R]:
    """Run a method in a transaction that only reads, and pass it the connection."""
    return _transaction(method, write=False)


def writes(method: _InTransaction[T, P, R]) -> Callable[Concatenate[T, P], R]:
    """Run a method in a transaction that writes, and pass it the connection."""
    return _transaction(method, write=True)
