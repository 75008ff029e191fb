"""A SQLite file that several hosts use.

SQLite's write-ahead log needs memory that all its users share, so such a file has a rollback
journal. One thread of one host has it open at a time. That host writes its changes back as it
closes the file, and the next reads afresh as it opens it: NFS promises no more than that.
"""

import errno
import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from nstar.errors import UnavailableError
from nstar_services import disk
from nstar_services.sharing.leases import Lease, renew
from nstar_services.sharing.mounts import MARK

WAIT_SECONDS = 300
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class SharedFile:
    """Open a connection only within ``turn``, and close it there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # In the file's own folder, so that taking it also shows a journal that a crash has left.
        self._lease, self._thread = Lease(path), threading.local()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A thread that has the turn may enter again."""
        own = vars(self._thread)
        with ExitStack() as held:
            try:
                if not own:
                    held.callback(own.clear)
                    with disk.writing(self.path.parent):
                        own["entry"] = held.enter_context(self._lease.held(WAIT_SECONDS))
                    self._leave_write_ahead_log()
            except TimeoutError:
                raise UnavailableError(f"The database {self.path} is too busy.") from None
            except (OSError, sqlite3.Error) as error:
                raise UnavailableError(
                    f"The database {self.path} cannot be used: {error}"
                ) from error
            yield

    def require_turn(self) -> None:
        """Before a commit: a process that was suspended may have lost its turn meanwhile."""
        if not renew(self._thread.entry):
            raise UnavailableError(
                f"Another host took over the database {self.path} while this process was stopped."
            )

    def connect(self, **options: Any) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?vfs={self._vfs}"
        return sqlite3.connect(uri, uri=True, timeout=30, **options)

    @cached_property
    def _vfs(self) -> str:
        """SQLite's own locks stay on where there are any, as a second fence."""
        with self.path.with_name(MARK).open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    return "unix-none"
        return "unix"

    def _leave_write_ahead_log(self) -> None:
        """Take in the log that a local disk or an earlier release has left, whole."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(18)  # the header's version for writers
            if file.read(1) != b"\2":
                return
        if self.path.exists():
            with closing(self.connect()) as connection:
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # needs no shared memory
                connection.execute("PRAGMA journal_mode = DELETE")
            Path(f"{self.path}-shm").unlink(missing_ok=True)


class HeldConnection(sqlite3.Connection):
    """It has its file's turn until it is closed, for a library that opens connections itself."""

    _file: SharedFile
    _turn: ExitStack

    @staticmethod
    def to(file: SharedFile) -> sqlite3.Connection:
        with ExitStack() as turn:
            turn.enter_context(file.turn())
            connection = file.connect(factory=HeldConnection)
            assert isinstance(connection, HeldConnection)
            connection._file, connection._turn = file, turn.pop_all()
        return connection

    def commit(self) -> None:
        if self.in_transaction:
            self._file.require_turn()
        super().commit()

    def close(self) -> None:
        with self._turn:
            super().close()
