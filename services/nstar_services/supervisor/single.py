"""Takes one submitted sweep to its end, with a dispatcher of its own while no service has one."""

import threading
import time
from collections.abc import Generator, Sequence
from importlib import import_module

from nstar.errors import UnavailableError
from nstar.settings import Settings
from nstar.status import Status
from nstar_services.dispatcher.loop import dispatch
from nstar_services.executors.local import LocalExecutor
from nstar_services.executors.processes import WarmParent
from nstar_services.store import Store
from nstar_services.supervisor.children import MOST_FAILURES, STEADY_SECONDS, Child, module
from nstar_services.supervisor.claims import require_disk, service_on_same_database
from nstar_services.supervisor.session import Session

POLL_SECONDS = 0.05


class DispatcherThread:
    """The dispatcher of a local run, kept as a :class:`Child` is. A thread has no imports to pay
    for; the one for Ray is a process, because Ray changes the process that joins it."""

    def __init__(self, settings: Settings, parent: WarmParent, sweep_id: str) -> None:
        self.failures = 0
        self._settings, self._parent, self._id = settings, parent, sweep_id
        self._thread = threading.Thread()
        self._stopping = threading.Event()
        self._error = ""

    def ensure_running(self) -> None:
        if not self._thread.is_alive():
            self._stopping = threading.Event()
            self._thread = threading.Thread(target=self._run, name="nstar dispatcher", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        stopping, started = self._stopping, time.monotonic()
        try:
            dispatch(
                self._settings,
                LocalExecutor(self._settings, self._parent),
                only=self._id,
                stopping=stopping,
                on_lost=lambda reason: stopping.set(),
            )
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}"
            self.failures = 0 if time.monotonic() - started > STEADY_SECONDS else self.failures + 1
            stopping.wait(0.25 * 2**self.failures)

    def last_output(self) -> str:
        return self._error

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()


def statuses(
    settings: Settings, session: Session, store: Store, sweep_id: str, meanwhile: Sequence[str]
) -> Generator[Status]:
    """The sweep's status until it has ended. Meanwhile, this restarts whatever of it dies."""
    on_ray = module("nstar_services.dispatcher", "--only", sweep_id)
    dispatcher = (
        Child("dispatcher", on_ray, settings)
        if settings.ray_address
        else DispatcherThread(settings, session.parent, sweep_id)
    )
    try:
        while not (status := store.status(sweep_id)).ended:
            require_disk(settings)
            if service_on_same_database(settings):
                dispatcher.stop()
            else:
                dispatcher.ensure_running()
            if dispatcher.failures >= MOST_FAILURES:
                raise UnavailableError(f"The dispatcher keeps stopping: {dispatcher.last_output()}")
            session.ensure_exporting()
            if status.trials.pending and status.started_at:
                for name in meanwhile:
                    import_module(name)
            yield status
            time.sleep(POLL_SECONDS)
    finally:
        dispatcher.stop()
    yield status
