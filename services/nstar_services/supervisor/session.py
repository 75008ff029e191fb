"""What `nstar run` needs around it to take one sweep to its end."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nstar.errors import UnavailableError
from nstar.settings import Settings
from nstar_services.supervisor.children import Child, module, stop
from nstar_services.supervisor.claims import require_disk, service_on_same_database

if TYPE_CHECKING:
    from nstar_services.store import Store

_MOST_FAILURES = 4


class Session:
    """A dispatcher and an exporter for one sweep, started only while no service does their work."""

    def __init__(self, settings: Settings, store: "Store", sweep_id: str) -> None:
        self.mlflow_problem: str | None = None
        """Why the last `flush` fell short."""
        self._settings, self._store, self._id = settings, store, sweep_id
        self._dispatcher = Child(
            "dispatcher", module("nstar_services.dispatcher", "--only", sweep_id), settings
        )
        self._exporter = Child(
            "exporter", module("nstar_services.tracking", "--only", sweep_id), settings
        )

    @property
    def service(self) -> str | None:
        """The URL of the service that runs the sweep at present, if one does."""
        return service_on_same_database(self._settings)

    def check(self) -> None:
        """Restart what has died. Call it a few times a second; it raises if waiting is futile."""
        require_disk(self._settings)
        if self.service is not None:
            self.close()
            return
        if not self._store.status(self._id).ended:
            self._dispatcher.ensure_running()
        self._exporter.ensure_running()
        if self._dispatcher.failures >= _MOST_FAILURES:
            raise UnavailableError(
                f"The dispatcher keeps stopping: {self._dispatcher.last_output()}\n"
                f"Its log is {self._dispatcher.log_path}."
            )

    def flush(self, *, seconds: float | None = None) -> bool:
        """Wait until MLflow shows the sweep as it stands, for `NSTAR_FLUSH_SECONDS` by default."""
        seconds = self._settings.flush_seconds if seconds is None else seconds
        deadline = time.monotonic() + seconds
        self._dispatcher.ask_to_stop()  # its workers wind down meanwhile
        while self._store.status(self._id).mlflow_backlog:
            if time.monotonic() > deadline or self._exporter.failures >= _MOST_FAILURES:
                self.mlflow_problem = self._why_behind(seconds)
                return False
            if self.service is None:
                self._exporter.ensure_running()
            time.sleep(0.1)
        return True

    def close(self) -> None:
        stop([self._dispatcher, self._exporter])

    def _why_behind(self, seconds: float) -> str:
        if self._exporter.failures:
            return f"The exporter keeps stopping: {self._exporter.last_output()}"
        mlflow = self._store.health().get("mlflow")
        if mlflow is not None and not mlflow.up and mlflow.detail:
            return mlflow.detail
        return f"The export took longer than {seconds:g} s (NSTAR_FLUSH_SECONDS)."


@contextmanager
def running(settings: Settings, sweep_id: str) -> Iterator[Session]:
    """Keep a submitted sweep going. Inside, SIGTERM raises `KeyboardInterrupt` as Ctrl-C does."""
    from nstar_services.store import Store

    store = Store.open(settings)
    session = Session(settings, store, sweep_id)
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        session.check()
        yield session
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut this short
        session.close()
        store.close()
        for number, handler in before.items():
            signal.signal(number, handler)
