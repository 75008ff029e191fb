"""Making room on a disk that is full, where even a deletion must first be written."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from shutil import disk_usage
from typing import Any, TypeVar

from nstar.errors import DiskFullError, UnavailableError
from nstar_services import disk
from nstar_services.store.database import Database

R = TypeVar("R")

ROWS_AT_A_TIME = 2000
"""So many can be deleted within the reserve."""
_PAGES_AT_A_TIME = 128
_READERS_MILLISECONDS = 1000
_TRIES = 4
_INCREMENTAL = 2


def making_room(database: Database, step: Callable[[], R]) -> R:
    """Take a step that stops work or frees space, with the whole reserve if it needs that."""
    for attempt in range(_TRIES - 1):
        with suppress(DiskFullError):
            return step()
        if database.folder:
            disk.spend_reserve(database.folder, wholly=True)
            _sqlite(database, lambda c: _ask(c, "wal_checkpoint"))  # to reuse the log
        time.sleep(0.1 * attempt)  # another process may be trying how much room there is
    return step()


def give_back(database: Database) -> None:
    """Shrink SQLite's file by what was deleted. PostgreSQL reuses such space by itself."""
    if not (folder := database.folder):
        return

    def shrink(connection: sqlite3.Connection) -> bool:
        """Whether there is more to do."""
        if not (unused := _ask(connection, "freelist_count")):
            return False
        if _ask(connection, "auto_vacuum") == _INCREMENTAL:
            _ask(connection, "wal_checkpoint")
            connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})")
            return bool(unused > _PAGES_AT_A_TIME)
        used = (_ask(connection, "page_count") - unused) * _ask(connection, "page_size")
        # The file of an earlier release can shrink only once it has been written anew.
        if used < disk_usage(folder).free:
            connection.executescript(f"PRAGMA auto_vacuum = {_INCREMENTAL}; VACUUM")
        return False

    if disk.shortage(folder):
        disk.spend_reserve(folder, wholly=True)
    while _sqlite(database, shrink):  # between two steps, other hosts get their turn
        pass
    _sqlite(database, _empty_log)


def _empty_log(connection: sqlite3.Connection) -> None:
    """Nobody can write while this waits for readers, and a backup may read for minutes."""
    usual = _ask(connection, "busy_timeout")
    _ask(connection, f"busy_timeout = {_READERS_MILLISECONDS}")
    try:
        _ask(connection, "wal_checkpoint(TRUNCATE)")
    finally:
        _ask(connection, f"busy_timeout = {usual}")


def _ask(connection: sqlite3.Connection, pragma: str) -> Any:
    return connection.execute(f"PRAGMA {pragma}").fetchall()[0][0]


def _sqlite(database: Database, upkeep: Callable[[sqlite3.Connection], R]) -> R | None:
    """Outside any transaction. If it fails, the space is still reused."""
    with (
        suppress(sqlite3.Error, UnavailableError),
        database.turn(write=False),
        closing(database.engine.raw_connection()) as connection,
    ):
        if driver := connection.driver_connection:
            return upkeep(driver)
    return None
