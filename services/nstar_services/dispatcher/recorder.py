"""Takes what workers print to the database, on a thread of its own so that no job waits for it."""

import logging
import threading
import time
from collections import defaultdict

from nstar.errors import NotFoundError, UnavailableError
from nstar_services.executors.output import Piece
from nstar_services.store import Store
from nstar_services.store.logs import Batch, Printed

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25
"""Between writes, however many workers print."""


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unwritten: defaultdict[str, Batch] = defaultdict(Batch)
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._news, self._closed = threading.Event(), False
        threading.Thread(target=self._keep_writing, name="nstar recorder", daemon=True).start()

    def add(self, piece: Piece) -> None:
        """From any thread, without waiting."""
        sweep_id, arm, axis, x, host = piece.origin
        with self._adding:
            self._unwritten[sweep_id].add(Printed(piece.at, arm, axis, x, host, piece.text))
        self._news.set()

    def flush(self) -> None:
        with self._writing:
            with self._adding:
                unwritten, self._unwritten = self._unwritten, defaultdict(Batch)
            for sweep_id, batch in unwritten.items():
                try:
                    self._store.add_logs(sweep_id, batch)
                except NotFoundError:
                    pass  # cancelled and deleted while its job still ran
                except UnavailableError as error:
                    log.warning("sweep=%s has lost some of its logs: %s", sweep_id, error)

    def _keep_writing(self) -> None:
        while self._news.wait():
            self._news.clear()
            if self._closed:
                return
            self.flush()
            time.sleep(PAUSE_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._news.set()
        self.flush()
