"""The exporter inside a command, which has loaded all that it needs and so need not load it twice.

It draws figures, and Matplotlib's settings are global. So it is not for a user's own program.
"""

import logging
import threading
from typing import IO

from nstar.settings import Settings
from nstar_services.restarts import RestartedThread
from nstar_services.tracking.location import Location
from nstar_services.tracking.process import BackendProcess


class ExporterThread(RestartedThread):
    """Exports the sweeps that it is told of. It is supervised as a child process would be."""

    def __init__(self, settings: Settings, ui_url: str | None, log: IO[bytes]) -> None:
        super().__init__("nstar exporter", self._export)
        self._settings, self._ui_url, self._log = settings, ui_url, log
        self._named: set[str] = set()
        self._backend: BackendProcess | None = None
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
        if self._named:
            super().ensure_running()

    def _export(self, stopping: threading.Event) -> None:
        from nstar_services.tracking.exporter import Exporter

        if backend := self._backend:
            Exporter(self._settings, backend, only=self._named, ui_url=self._ui_url).run()

    def stop(self, seconds: float | None = 1) -> None:
        """The wait is for it to give up its turn."""
        if backend := self._backend:
            self._backend = None
            backend.close()
            super().stop(seconds)
