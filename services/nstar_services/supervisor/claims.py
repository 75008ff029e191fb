"""What a supervisor needs of the machine: ports, disk space, and its place in `NSTAR_HOME`."""

import errno
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.tracking.location import without_logins

Role = Literal["serve", "ui"]


def local_url(host: str, port: int) -> str:
    """The URL at which this machine reaches a server that listens on ``host``."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def require_port(host: str, port: int, *, option: str) -> None:
    """Raise unless a server could listen there now."""
    if not 0 < port < 2**16:
        raise InputError(f"{option} must be from 1 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use on {host}. Choose another with {option}."
            raise UnavailableError(message) from None
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def require_disk(settings: Settings) -> None:
    """Raise unless `NSTAR_HOME` exists or can be made. On a full disk, its reserve is the room."""
    try:
        with disk.writing(settings.home):
            settings.home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"NSTAR_HOME ({settings.home}) cannot be used: {error.strerror}."
        raise UnavailableError(message) from None
    if disk.refuses(settings.home):
        disk.spend_reserve(settings.home)


def appending(path: Path) -> IO[bytes]:
    try:
        with disk.writing(path.parent):
            path.parent.mkdir(exist_ok=True)
            return path.open("ab")
    except OSError as error:
        raise UnavailableError(f"Cannot write to {path}: {error.strerror}.") from None


def locked(path: Path) -> IO[bytes]:
    """Wait for the file's lock, which is held until the file is closed."""
    fcntl.flock(file := appending(path), fcntl.LOCK_EX)
    return file


def holder_of(path: Path) -> list[str] | None:
    """The words in a file that is locked, and None if it is not."""
    with suppress(OSError), path.open("rb") as file:
        return None if _lock(file, fcntl.LOCK_SH) else file.read().decode().split()
    return None


@contextmanager
def claim(settings: Settings, role: Role, url: str) -> Iterator[None]:
    """Be the one process in this role, and say where it listens.

    The claim is a lock, which the system drops with its holder, so none is ever stale.
    """
    with appending(settings.home / f"{role}.lock") as file:
        deadline = time.monotonic() + 0.5  # a reader holds the lock for an instant
        while not _lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"`nstar {role}` is already running on NSTAR_HOME ({settings.home}), at"
                    f" {claimed_url(settings, role)}. Use it, stop it, or set another NSTAR_HOME."
                )
            time.sleep(0.02)
        file.truncate(0)
        with disk.writing(settings.home):
            os.write(file.fileno(), f"{url} {_database_mark(settings)} {os.getpid()}\n".encode())
        yield


def claimed_url(settings: Settings, role: Role) -> str | None:
    """Where the live holder of the role listens, if there is one."""
    return next(iter(holder_of(settings.home / f"{role}.lock") or ()), None)


def live_service(settings: Settings) -> str | None:
    """The URL of the API of the `nstar serve` that runs on this `NSTAR_HOME`, if one does."""
    return claimed_url(settings, "serve")


def service_on_same_database(settings: Settings) -> str | None:
    """The URL of the live service, if it would see a sweep that these settings submit."""
    words = holder_of(settings.home / "serve.lock") or []
    return words[0] if _database_mark(settings) in words else None


def _database_mark(settings: Settings) -> str:
    return hashlib.sha256(without_logins(settings.database_url or "").encode()).hexdigest()[:16]


def _lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
