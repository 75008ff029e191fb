"""The exporter inside a command, which has loaded all that it needs and so need not load it twice.

It draws figures, and Matplotlib's settings are global. So it is not for a user's own program.
"""

import logging
import threading
from typing import IO

from nstar.settings import Settings
from nstar_services.tracking.location import Location
from nstar_services.tracking.process import BackendProcess


class ExporterThread:
    """Exports the sweeps that it is told of. It is supervised as a child process would be."""

    def __init__(self, settings: Settings, ui_url: str | None, log: IO[bytes]) -> None:
        self.failures = 0
        self._settings, self._ui_url, self._log = settings, ui_url, log
        self._named: set[str] = set()
        self._backend: BackendProcess | None = None
        self._thread: threading.Thread | None = None
        self._error = ""
        logging.raiseExceptions = False  # a full disk costs the line, and is reported elsewhere
        handler = logging.FileHandler(settings.home / "logs" / "exporter.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger = logging.getLogger(__package__)
        logger.handlers, logger.propagate = [handler], False

    def tell(self, sweep_id: str) -> None:
        self._named.add(sweep_id)

    def ensure_running(self) -> None:
        if self._backend is None:
            self._backend = BackendProcess(self._log)
            self._backend.open(Location.of(self._settings))
        if self._named and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, args=[self._backend], daemon=True)
            self._thread.start()

    def _run(self, backend: BackendProcess) -> None:
        from nstar_services.tracking.exporter import export_until_closed

        try:
            export_until_closed(self._settings, backend, only=self._named, ui_url=self._ui_url)
        except Exception as error:
            self.failures, self._error = self.failures + 1, str(error)

    def last_output(self) -> str:
        return self._error

    def stop(self) -> None:
        if self._backend is not None:
            self._backend.close()
        if self._thread is not None:
            self._thread.join(1)  # for it to give up its turn
        self._backend = self._thread = None
