"""What a supervisor needs of the machine: ports, disk space, and its place in `NSTAR_HOME`."""

import errno
import hashlib
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.sharing import locks
from nstar_services.sharing.mounts import host, is_shared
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


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the file's lock. Without ``wait``, a live holder gives ``TimeoutError``."""
    with ExitStack() as held:
        try:
            with disk.writing(path.parent):
                held.enter_context(locks.locked(path, wait=wait))
        except TimeoutError:
            raise
        except OSError as error:
            raise UnavailableError(f"Cannot write to {path}: {error.strerror}.") from None
        yield


class _Holder(NamedTuple):
    url: str
    database: str
    elsewhere: str | None
    """Its host, unless that is this one. Its URL may mean nothing here."""

    def __str__(self) -> str:
        return f"{self.url} on {self.elsewhere}" if self.elsewhere else self.url


def _claim_file(settings: Settings, role: Role) -> Path:
    """Hosts that share a home have one service between them, but each may show its own UI."""
    own = role == "ui" and is_shared(settings.home)
    return settings.home / (f"{role}.{host()}.lock" if own else f"{role}.lock")


def _holder(settings: Settings, role: Role) -> _Holder | None:
    with suppress(OSError, ValueError):  # it may have yet to write
        if locks.is_locked(path := _claim_file(settings, role)):
            url, database, where = path.read_text().split()
            elsewhere = where != host() and is_shared(settings.home)
            return _Holder(url, database, where if elsewhere else None)
    return None


@contextmanager
def claim(settings: Settings, role: Role, url: str) -> Iterator[None]:
    """Be the one process in this role, and say where it listens. The claim ends with its holder."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(path := _claim_file(settings, role), wait=False))
        except TimeoutError:
            raise UnavailableError(
                f"`nstar {role}` is already running on NSTAR_HOME ({settings.home}), at"
                f" {_holder(settings, role)}. Use it, stop it, or set another NSTAR_HOME."
            ) from None
        with disk.writing(settings.home):
            path.write_text(f"{url} {_database_mark(settings)} {host()}\n")
        yield


def claimed_url(settings: Settings, role: Role) -> str | None:
    """Where the live holder of the role listens, if there is one on this host."""
    holder = _holder(settings, role)
    return holder.url if holder and not holder.elsewhere else None


def live_service(settings: Settings) -> str | None:
    """The URL of the API of the `nstar serve` on this `NSTAR_HOME` and host, if one runs."""
    return claimed_url(settings, "serve")


def service_anywhere(settings: Settings) -> str | None:
    """For messages: where the `nstar serve` on this `NSTAR_HOME` is, if one runs on any host."""
    return str(holder) if (holder := _holder(settings, "serve")) else None


def service_on_same_database(settings: Settings) -> str | None:
    """The same, if it would see a sweep that these settings submit."""
    holder = _holder(settings, "serve")
    return str(holder) if holder and holder.database == _database_mark(settings) else None


def _database_mark(settings: Settings) -> str:
    return hashlib.sha256(without_logins(settings.database_url or "").encode()).hexdigest()[:16]
