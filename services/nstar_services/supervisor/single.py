"""Takes one submitted sweep to its end, with a dispatcher of its own while no service has one."""

import sys
import threading
from collections.abc import Generator
from contextlib import suppress

from nstar.errors import UnavailableError
from nstar.report.cache import load_for_drawing
from nstar.settings import Settings
from nstar.status import Status
from nstar_services import disk
from nstar_services.dispatcher.loop import dispatch
from nstar_services.executors.local import LocalExecutor
from nstar_services.restarts import MOST_FAILURES, RestartedThread
from nstar_services.store import Store
from nstar_services.supervisor.children import Child, module
from nstar_services.supervisor.claims import service_on_same_database
from nstar_services.supervisor.session import Session

POLL_SECONDS = 0.2
"""A dispatcher in this process ends with its sweep, which is then noticed at once."""


def _say(message: str) -> None:
    with suppress(OSError):  # it may go to the same disk
        print(message, file=sys.stderr, flush=True)


def statuses(
    settings: Settings, session: Session, store: Store, sweep_id: str
) -> Generator[Status]:
    """The sweep's status until it has ended. Meanwhile, this restarts whatever of it dies."""

    def locally(stopping: threading.Event) -> None:
        executor = LocalExecutor(settings, session.parent)
        dispatch(settings, executor, sweep_id, stopping, on_lost=lambda reason: stopping.set())

    # A thread has no imports to pay for, but Ray changes the process that joins it.
    dispatcher = (
        Child("dispatcher", module("nstar_services.dispatcher", "--only", sweep_id), settings)
        if settings.ray_address
        else RestartedThread("nstar dispatcher", locally)
    )
    told = False
    try:
        while not (status := disk.patiently(lambda: store.status(sweep_id), _say)).ended:
            # Also with progress off, or the run would seem to hang.
            if (full := disk.is_full(status.waiting_for)) and not told:
                _say(f"Paused. {status.waiting_for}")
            told = full
            if service_on_same_database(settings):
                dispatcher.stop()
            else:
                dispatcher.ensure_running()
            if dispatcher.failures >= MOST_FAILURES:
                raise UnavailableError(f"The dispatcher keeps stopping: {dispatcher.last_output()}")
            session.ensure_exporting()
            if session.command and status.trials.pending and status.started_at:
                load_for_drawing()  # while it trains, and not after
            yield status
            dispatcher.wait(store.database.poll_seconds(POLL_SECONDS))
    finally:
        dispatcher.stop()
    yield status
