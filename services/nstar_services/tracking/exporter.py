"""Copies sweeps from the database to MLflow: ended ones at once, running ones sparingly."""

import logging
import threading
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib import import_module
from itertools import count
from typing import cast
from urllib.parse import urlsplit

from nstar.errors import NotFoundError, UnavailableError
from nstar.report.files import files
from nstar.settings import Settings
from nstar.status import Status
from nstar_services.store import Store, new_holder
from nstar_services.tracking import names
from nstar_services.tracking.backend import Backend, MlflowError
from nstar_services.tracking.layout import Snapshot, sweep_run
from nstar_services.tracking.mirror import mirror
from nstar_services.tracking.process import BackendProcess

logger = logging.getLogger(__name__)

_LOCK = "exporter"
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 10
"""The least time between two exports of a running sweep."""
_REST = 20
"""After exporting progress, rest this many times the CPU time it took: training needs the cores."""
_LONGEST_PAUSE = 60


@dataclass
class _Progress:
    """What this process remembers of a sweep that MLflow is behind on."""

    revision: int
    status: Status
    not_before: float = 0
    failures: int = 0


def export_until_closed(
    settings: Settings,
    backend: BackendProcess,
    *,
    only: Container[str] | None = None,
    ui_url: str | None = None,
    watch_ui: bool = False,
) -> None:
    """``only`` limits it to those sweeps. ``ui_url`` is where nstar serves the UI, if it does.

    With ``watch_ui``, MLflow counts as up only while that UI answers.
    """
    with Store.open(settings, durable=False) as store:
        _Exporter(settings, store, backend, only, ui_url, watch_ui).run()


class _Exporter:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        backend: BackendProcess,
        only: Container[str] | None,
        ui_url: str | None,
        watch_ui: bool,
    ) -> None:
        self._store, self._only, self._server = store, only, ui_url if watch_ui else None
        self._location = backend.location
        self._ui_url = self._location.ui_url(ui_url)
        self._lease_seconds = settings.lease_seconds
        self._home, self._drawing = settings.home, ThreadPoolExecutor(1)
        self._process, self._backend = backend, cast(Backend, backend)
        self._holder = new_holder()
        self._behind: dict[str, _Progress] = {}
        self._rested_at = 0.0
        self._problem: str | None = None
        self._client_ready = False

    def run(self) -> None:
        relinked = self._only is not None
        with _repeating(self._report_health, seconds=2):
            while not self._process.closed.is_set():
                try:
                    if not relinked:
                        self._relink()
                        relinked = True
                    if not self.step():
                        self._process.closed.wait(_POLL_SECONDS)
                except UnavailableError as error:
                    logger.warning("%s", error)
                    time.sleep(2)

    def step(self) -> bool:
        """Export the sweep that is most due, if any is. Returns whether one was tried."""
        if (sweep_id := self._most_due()) is None:
            return False
        progress = self._behind[sweep_id]
        with self._turn() as ours:
            if not ours:
                return False
            started = self._cpu_seconds()
            try:
                self.export(sweep_id)
            except NotFoundError:
                pass  # deleted meanwhile
            except UnavailableError:
                raise
            except Exception as error:  # one sweep's trouble must not hold up the others
                self._note_failure(sweep_id, progress, error)
                return True
        progress.failures = 0
        progress.not_before = time.monotonic() + _PROGRESS_SECONDS
        if not progress.status.ended:
            self._rested_at = time.monotonic() + _REST * (self._cpu_seconds() - started)
        return True

    def _cpu_seconds(self) -> float:
        return time.thread_time() + self._process.cpu_seconds

    def export(self, sweep_id: str) -> None:
        """Bring MLflow up to the sweep's present state."""
        # Read before the content, so that a change in between is exported again.
        revision = dict(self._store.unexported()).get(sweep_id)
        if revision is None:
            return
        if self._problem:
            self._backend.ping()  # while it is down, nothing is worth preparing
        snapshot = self._snapshot(self._store.status(sweep_id))
        status, runs = snapshot.status, sweep_run(snapshot)
        if status.trials.pending:  # there will be new figures to draw
            self._drawing.submit(import_module, "nstar.report.figures")
        experiment = self._backend.experiment(names.name(status.name))
        link = self._link(experiment)
        if link != status.links.mlflow:
            self._store.set_mlflow_link(sweep_id, link)
        mirror(self._backend, experiment, runs)
        self._store.mark_exported(sweep_id, revision=revision, trials=status.trials.done, link=link)
        if snapshot.study is not None:
            logger.info("sweep=%s exported to MLflow", sweep_id)

    def _snapshot(self, status: Status) -> Snapshot:
        store = self._store
        if status.ended:
            study = store.study(status.id)
            status = study.status or status
            if status.ended and study.spec:  # unless it was retried this instant
                made = self._drawing.submit(files, study, self._home).result  # beside the runs
                return Snapshot(
                    status=status, spec=study.spec, results=study.results, study=study, files=made
                )
        results = store.results(status.id) if status.trials.done or status.trials.failed else None
        return Snapshot(status=status, spec=store.spec(status.id), results=results)

    def _most_due(self) -> str | None:
        now = time.monotonic()
        unexported = {
            i: r for i, r in self._store.unexported() if self._only is None or i in self._only
        }
        for sweep_id, progress in list(self._behind.items()):
            if sweep_id not in unexported and now > progress.not_before + _LONGEST_PAUSE:
                del self._behind[sweep_id]
        due = []
        for sweep_id, revision in unexported.items():
            known = self._behind.get(sweep_id)
            if known is None or known.revision != revision:
                try:
                    status = self._store.status(sweep_id)
                except NotFoundError:
                    continue
                known = self._behind.setdefault(sweep_id, _Progress(revision, status))
                known.revision, known.status = revision, status
            if known.failures and now < known.not_before:
                continue
            if known.status.ended:
                due.append((0, 0.0, sweep_id))
            elif not self._client_ready:
                continue  # a short sweep may end before then, and is exported once
            elif not known.not_before or known.status.state == "paused":  # its link is awaited
                due.append((1, 0.0, sweep_id))
            elif now >= max(known.not_before, self._rested_at):
                due.append((2, known.not_before, sweep_id))
        return min(due, key=lambda entry: entry[:2])[2] if due else None

    def _note_failure(self, sweep_id: str, progress: _Progress, error: Exception) -> None:
        if self._check_store() is None:  # MLflow is up, so the cause lies with this sweep
            logger.error(
                "sweep=%s the export failed, and will be retried", sweep_id, exc_info=error
            )
            progress.failures += 1
            progress.not_before = time.monotonic() + min(_LONGEST_PAUSE, 2**progress.failures / 4)
        else:
            self._process.closed.wait(1)

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """One exporter writes at a time, or two could both find a run missing and create it."""

        def hold() -> bool:
            return self._store.hold(_LOCK, self._holder, self._lease_seconds)

        if not hold():
            yield False
            return
        try:
            with _repeating(hold, seconds=self._lease_seconds / 4, at_once=False):
                yield True
        finally:
            self._store.release(_LOCK, self._holder)

    def _link(self, experiment: str) -> str:
        route = f"/#/experiments/{experiment}/runs?workflowType=machine_learning"
        return f"{self._ui_url}{route}" if self._ui_url else ""

    def _relink(self) -> None:
        """The UI may be at another address than when the links were written."""
        if not self._ui_url or (self._location.remote and not self._location.public_url):
            return  # another server's experiments have other ids
        for offset in count(step=1000):
            page, _ = self._store.sweeps(limit=1000, offset=offset)
            if not page:
                return
            for status in page:
                base, mark, route = (status.links.mlflow or "").partition("/#/")
                if mark and base != self._ui_url:
                    self._store.set_mlflow_link(status.id, f"{self._ui_url}{mark}{route}")

    def _report_health(self) -> None:
        problem = self._check_store() or self._check_server()
        if self._process.closed.is_set():
            return
        if problem != self._problem:
            logger.log(logging.WARNING if problem else logging.INFO, problem or "MLflow is up.")
        self._problem, self._client_ready = problem, True
        self._store.beat("mlflow", up=problem is None, detail=problem)

    def _check_store(self) -> str | None:
        try:
            self._backend.ping()
        except MlflowError as error:
            return f"MLflow at {self._location.shown_uri} cannot be used: {error}"
        return None

    def _check_server(self) -> str | None:
        if self._server is None:
            return None
        connection = HTTPConnection(urlsplit(self._server).netloc, timeout=5)
        try:
            connection.request("GET", "/api/2.0/mlflow/experiments/search?max_results=1")
            code = connection.getresponse().status
        except (OSError, HTTPException):
            return f"MLflow's UI at {self._server} is not up yet."
        finally:
            connection.close()
        return None if code == 200 else f"MLflow's UI at {self._server} answers with status {code}."


@contextmanager
def _repeating(
    work: Callable[[], object], *, seconds: float, at_once: bool = True
) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        pause = 0 if at_once else seconds
        while not done.wait(pause):
            with suppress(UnavailableError):  # the main loop reports that the database is down
                work()
            pause = seconds

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)
