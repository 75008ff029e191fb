"""The statistics at a sweep's end, on a thread of their own so that no worker waits for them."""

import logging
import traceback
from concurrent.futures import Future
from functools import partial
from importlib import import_module

from nstar.errors import NotFoundError, UnavailableError
from nstar.status import Fault
from nstar_services.dispatcher.recorder import Recorder
from nstar_services.store import Store
from nstar_services.store.queue import Queue
from nstar_services.store.results import analysed
from nstar_services.store.updates import Header
from nstar_services.threads import SerialThread

log = logging.getLogger(__name__)


class Finisher(SerialThread):
    def __init__(self, store: Store, queue: Queue, recorder: Recorder) -> None:
        super().__init__("nstar finisher")
        self._store, self._queue, self._recorder = store, queue, recorder
        self._unchecked: list[Future[None]] = []

    def warm_up(self) -> None:
        """Load the statistics now, and not while a user waits for the first results."""
        for module in ("nstar.trial_table", "nstar.analysis"):
            self.submit(partial(import_module, module))

    def finish(self, header: Header) -> None:
        self._unchecked.append(self.submit(partial(self._finish, header)))

    def check(self) -> None:
        """Raise what stopped the thread from ending a sweep."""
        while self._unchecked and self._unchecked[0].done():
            self._unchecked.pop(0).result()

    def _finish(self, header: Header) -> None:
        self._recorder.flush()  # a sweep that has ended has all its logs
        results = fault = None
        try:
            results = analysed(*self._store.spec_and_table(header.id)).model_dump_json()
        except NotFoundError:
            return  # cancelled and deleted at the last moment
        except UnavailableError:
            raise
        except Exception as error:
            log.exception("sweep=%s has trials that cannot be analysed", header.id)
            message = f"The trials cannot be analysed: {error}"
            fault = Fault(message=message, traceback=traceback.format_exc())
        if state := self._queue.finish(header, results, fault):
            log.info("sweep=%s %s", header.id, state)
