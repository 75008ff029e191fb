"""Copies sweeps from the database to MLflow: ended ones at once, running ones sparingly."""

import logging
import math
import threading
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple, cast
from urllib.parse import urlsplit

from cachetools import TTLCache

from nstar.errors import NotFoundError, UnavailableError
from nstar.report.cache import load_for_drawing
from nstar.report.files import files
from nstar.settings import Settings
from nstar.status import ENDED, Status
from nstar_services import disk
from nstar_services.store import Store, new_holder
from nstar_services.tracking.backend import Backend, MlflowError
from nstar_services.tracking.experiments import Experiments
from nstar_services.tracking.layout import Layout
from nstar_services.tracking.mirror import mirror
from nstar_services.tracking.process import BackendProcess

logger = logging.getLogger(__name__)

_LOCK = "exporter"
_VIEW = "?workflowType=machine_learning"
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 10
"""The least time between two exports of a running sweep."""
_UNWATCHED_SECONDS = 60
"""While no UI shows the store, a sweep's cells wait until it has ended or run for so long."""
_REST = 20
"""After exporting progress, rest this many times the CPU time it took: training needs the cores."""
_LONGEST_PAUSE = 60


class _Attempt(NamedTuple):
    """What came of the last export of a sweep."""

    not_before: float = 0
    failures: int = 0


class Exporter:
    """``only`` limits it to those sweeps. ``ui_url`` is where nstar serves the UI, if it does.

    For the exporter of all sweeps, MLflow counts as up only while that UI answers.
    """

    def __init__(
        self,
        settings: Settings,
        backend: BackendProcess,
        *,
        only: Container[str] | None,
        ui_url: str | None,
    ) -> None:
        self._store = Store.open(settings, durable=False)
        self._only, self._server = only, ui_url if only is None else None
        self._location = backend.location
        self._ui_url = self._location.ui_url(ui_url)
        self._watched = bool(only is None or ui_url or not self._location.embedded)
        self._lease_seconds = settings.lease_seconds
        self._home, self._drawing = settings.home, ThreadPoolExecutor(1)
        self._process, self._backend = backend, cast(Backend, backend)
        self._experiments = Experiments(self._backend, self._location)
        self._holder = new_holder()
        self._attempts: TTLCache[str, _Attempt] = TTLCache(math.inf, ttl=2 * _LONGEST_PAUSE)
        self._rested_at = self._full_until = 0.0
        self._problem: str | None = None
        self._client_ready = False

    def run(self) -> None:
        """Until the backend is closed."""
        relinked = self._only is not None
        beat_seconds = 10 if self._store.database.shared else 2
        with self._store, _repeating(self._report_health, seconds=beat_seconds):
            while not self._process.closed.is_set():
                try:
                    if not relinked:
                        self._relink()
                        relinked = True
                    if not self._step():
                        self._process.closed.wait(self._store.database.poll_seconds(_POLL_SECONDS))
                except UnavailableError as error:
                    logger.warning("%s", error)
                    time.sleep(2)

    def _step(self) -> bool:
        """Export the sweep that is most due, if any is. Returns whether one was tried."""
        if (sweep_id := self._most_due()) is None:
            return False
        with self._turn() as ours:
            try:
                if ours:
                    self._export(sweep_id)
            except NotFoundError:
                pass  # deleted meanwhile
            except UnavailableError:
                raise
            except Exception as error:  # one sweep's trouble must not hold up the others
                if self._location.embedded and disk.refuses(self._home):
                    disk.spend_reserve(self._home)
                elif disk.is_full(error):
                    self._full_until = time.monotonic() + 2 * _LONGEST_PAUSE
                self._note_failure(sweep_id)
        return ours

    def _cpu_seconds(self) -> float:
        return time.thread_time() + self._process.cpu_seconds

    def _export(self, sweep_id: str) -> None:
        """Bring MLflow up to the sweep's present state."""
        # Read before the content, so that a change in between is exported again.
        if (behind := self._store.unexported().get(sweep_id)) is None:
            return
        started = self._cpu_seconds()
        if self._problem:
            self._backend.ping()  # while it is down, nothing is worth preparing
        layout = self._layout(self._store.status(sweep_id))
        status, runs = layout.status, layout.sweep()
        if status.trials.pending:  # there will be new figures to draw
            self._drawing.submit(load_for_drawing)

        def write(experiment: str) -> str:
            page = f"{self._ui_url}/#/experiments/{experiment}/runs" if self._ui_url else ""
            if status.links.mlflow is None:  # from now on, deleting the sweep waits for its export
                self._store.set_mlflow_link(sweep_id, page and page + _VIEW)
            run = mirror(self._backend, experiment, runs)
            return page and f"{page}/{run}{_VIEW}"

        if (link := self._experiments.write(status.name, sweep_id, write)) != status.links.mlflow:
            self._store.set_mlflow_link(sweep_id, link)
        shown = status.trials.done if layout.results else 0
        self._store.mark_exported(sweep_id, revision=behind.revision, trials=shown)
        self._attempts[sweep_id] = _Attempt(time.monotonic() + _PROGRESS_SECONDS)
        self._full_until = 0.0
        if status.ended:
            logger.info("sweep=%s exported to MLflow", sweep_id)
        else:
            self._rested_at = time.monotonic() + _REST * (self._cpu_seconds() - started)

    def _layout(self, status: Status) -> Layout:
        store = self._store
        if status.ended:
            study = store.study(status.id)
            status = study.status or status
            if status.ended and study.spec:  # unless it was retried this instant
                made = self._drawing.submit(files, study, self._home).result  # beside the runs
                return Layout(status, study.spec, study.results, study, made)
        age = time.time() - status.created_at.timestamp()
        due = self._watched or age > _UNWATCHED_SECONDS or status.state == "paused"
        results = (
            store.results(status.id) if due and status.trials.done + status.trials.failed else None
        )
        return Layout(status, store.spec(status.id), results)

    def _most_due(self) -> str | None:
        now, full = time.monotonic(), self._shortage()
        due: dict[str, tuple[int, float]] = {}
        for sweep_id, behind in self._store.unexported().items():
            not_before, failures = self._attempts.get(sweep_id, _Attempt())
            if not (self._only is None or sweep_id in self._only) or (
                failures and now < not_before
            ):
                continue
            if full and behind.state != "cancelled":  # which may be deleted next, to make room
                continue
            if behind.state in ENDED:
                due[sweep_id] = 0, 0
            elif not self._client_ready:
                continue  # a short sweep may end before then, and is exported once
            elif behind.mlflow_link is None or behind.state == "paused":  # its link is awaited
                due[sweep_id] = 1, 0
            elif now >= max(not_before, self._rested_at):
                due[sweep_id] = 2, not_before
        return min(due, key=due.__getitem__, default=None)

    def _shortage(self) -> str | None:
        return disk.shortage(self._home) if self._location.embedded else None

    def _note_failure(self, sweep_id: str) -> None:
        if self._check_store() is None:  # MLflow is up, so the cause lies with this sweep
            logger.exception("sweep=%s the export failed, and will be retried", sweep_id)
            failures = self._attempts.get(sweep_id, _Attempt()).failures + 1
            pause = min(_LONGEST_PAUSE, 2 ** min(failures, 10) / 4)
            self._attempts[sweep_id] = _Attempt(time.monotonic() + pause, failures)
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

    def _relink(self) -> None:
        """The UI may be at another address than when the links were written."""
        if not self._ui_url or (self._location.remote and not self._location.public_url):
            return  # another server's experiments have other ids
        for sweep_id, link in self._store.mlflow_links():
            base, mark, route = link.partition("/#/")
            if mark and base != self._ui_url:
                self._store.set_mlflow_link(sweep_id, f"{self._ui_url}{mark}{route}")

    def _report_health(self) -> None:
        problem = self._shortage() or self._check_store() or self._check_server()
        if not problem and time.monotonic() < self._full_until:
            problem = disk.message(f"MLflow's store at {self._location.shown_uri}")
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
