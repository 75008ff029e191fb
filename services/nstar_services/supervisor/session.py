"""What a process keeps warm from one `nstar.run` to the next: the warm parent and the exporter.

This module is light, so that the exporter can start while its caller still imports the rest.
"""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from nstar.errors import NotFoundError, NstarError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.executors.processes import WarmParent
from nstar_services.restarts import MOST_FAILURES
from nstar_services.supervisor import claims
from nstar_services.supervisor.children import Child, module
from nstar_services.tracking.thread import ExporterThread

if TYPE_CHECKING:
    from nstar_services.store import Store

_LOG_BYTES = 10 * 2**20
_SILENT_SECONDS = 3
"""A longer wait for MLflow is announced."""
_STORAGE = attrgetter("home", "database_url", "mlflow_tracking_uri", "mlflow_public_url")

_LOCK = threading.Lock()
_SESSIONS: "set[Session]" = set()
os.register_at_fork(after_in_child=_SESSIONS.clear)


class Session:
    """It closes after `NSTAR_IDLE_SECONDS` without a user, or as the process exits.

    A ``command`` is nstar's own process. It runs the exporter itself, and must close its session.
    """

    def __init__(self, settings: Settings, *, command: bool = False) -> None:
        claims.require_disk(settings)
        self.command, self.users = command, 0
        self.flush_seconds = settings.flush_seconds
        self._settings = settings
        self._unflushed: list[str] = []
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._log = claims.appending(settings.home / "logs" / "workers.log")
        if self._log.tell() > _LOG_BYTES:
            self._log.truncate(0)
        self.parent = WarmParent(self._log)
        ui = claims.claimed_url(settings, "ui")
        exporter = module("nstar_services.tracking", "--named", f"--ui={ui or ''}")
        self._exporter = (
            ExporterThread(settings, ui, self._log)
            if command
            else Child("exporter", exporter, settings)
        )
        # Unlike `atexit`, this also runs at the end of a process of multiprocessing's.
        self._at_exit = Finalize(None, self.close, exitpriority=-1)

    @property
    def open(self) -> bool:
        """False too once its files have been deleted, with the home that its exporter reads."""
        return not self._log.closed and os.fstat(self._log.fileno()).st_nlink > 0

    def serves(self, settings: Settings) -> bool:
        return self.open and _STORAGE(settings) == _STORAGE(self._settings)

    def expect(self, spec: Path) -> None:
        """A file that has not run here will hardly be cached, so torch can start loading now."""
        settings = self._settings
        if settings.ray_address or claims.service_on_same_database(settings) or not spec.is_file():
            return
        with suppress(OSError), spec.open("rb") as file:
            digest = hashlib.sha256(file.read(settings.max_spec_bytes)).hexdigest()
            (seen := settings.home / "seen").mkdir(exist_ok=True)
            (seen / digest).touch(exist_ok=False)
            self.parent.preload("torch", "nstar_services.executors.worker")

    def expect_users_code(self) -> None:
        """Even a cached sweep waits for a worker to examine it, so the warm parent starts now."""
        settings, registry = self._settings, sys.modules.get("nstar.plugins.registry")
        defined = registry is not None and registry.REGISTERED
        elsewhere = settings.ray_address or claims.service_on_same_database(settings)
        if (defined or settings.plugins) and not elsewhere:
            torch = "torch" in sys.modules or any(map(_names_torch, settings.plugins.split(",")))
            self.parent.preload(*["torch"] * torch, "nstar_services.executors.worker")

    def export(self, sweep_id: str) -> None:
        with self._lock:
            self._unflushed.append(sweep_id)
            self._exporter.tell(sweep_id)

    def ensure_exporting(self) -> None:
        """Keep the exporter running, for as long as no service does its work."""
        with self._lock:
            if claims.service_on_same_database(self._settings):
                self._exporter.stop()
            else:
                self._exporter.ensure_running()

    def flush(self) -> bool:
        """Wait, within the time limit, until MLflow shows this session's sweeps as they stand."""
        from nstar_services.store import Store

        waited, self._unflushed = self._unflushed, []
        started, announced = time.monotonic(), False
        with Store.open(self._settings) as store:
            while waited := [sweep_id for sweep_id in waited if _behind(store, sweep_id)]:
                seconds = time.monotonic() - started
                if seconds > self.flush_seconds or self._exporter.failures >= MOST_FAILURES:
                    slow = f"It took longer than {self.flush_seconds:g} s (NSTAR_FLUSH_SECONDS)."
                    why = self._trouble(store) or slow
                    _say(f"MLflow is behind, and `nstar ui` will catch it up. {why}")
                    return False
                if seconds > _SILENT_SECONDS and not announced:
                    announced = True
                    why = self._trouble(store) or ""
                    _say(f"Waiting up to {self.flush_seconds:g} s for MLflow. {why}".strip())
                self.ensure_exporting()
                time.sleep(store.database.poll_seconds(0.02))
        return True

    def _trouble(self, store: "Store") -> str | None:
        from nstar_services.store.health import NO_EXPORTER

        if full := disk.shortage(self._settings.home):
            return full
        if self._exporter.failures:
            return f"The exporter keeps stopping: {self._exporter.last_output()}"
        detail = store.health()["mlflow"].detail
        return None if detail == NO_EXPORTER else detail  # which it says of one that is starting

    def close_after(self, seconds: float) -> None:
        """Unless it is in use by then."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def _expire(self) -> None:
        with _LOCK:
            if self.users:
                return
            _SESSIONS.discard(self)
        self.close()

    def close(self) -> None:
        with self._lock:
            self.parent.close()
            if self._unflushed and self.open:
                with suppress(KeyboardInterrupt, NstarError):
                    self.flush()
            self._exporter.stop()
            self._log.close()
            self._at_exit.cancel()


@contextmanager
def session_for(settings: Settings) -> Iterator[Session]:
    """This process's session on that home, database and MLflow. Any other that is idle closes."""
    claims.require_disk(settings)
    with _LOCK:
        session = next((s for s in _SESSIONS if s.serves(settings)), None) or Session(settings)
        for other in _SESSIONS - {session}:
            other.close_after(0)
        _SESSIONS.add(session)
        session.users += 1
        session.flush_seconds = settings.flush_seconds
    try:
        yield session
    finally:
        with _LOCK:
            session.users -= 1
            session.close_after(settings.idle_seconds)


def _names_torch(plugin: str) -> bool:
    with suppress(OSError, ValueError):
        return b"torch" in Path(plugin).read_bytes()
    return False


def _behind(store: "Store", sweep_id: str) -> bool:
    with suppress(NotFoundError):
        return store.status(sweep_id).mlflow_backlog > 0
    return False


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
