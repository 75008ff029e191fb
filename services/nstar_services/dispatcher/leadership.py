"""Staying the one dispatcher, through a database that may come and go."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from sqlalchemy import URL, Connection

from nstar.errors import DiskFullError, UnavailableError
from nstar_services.dispatcher.retries import Cause
from nstar_services.store import Store, Worker, new_holder
from nstar_services.store.database import Database
from nstar_services.store.leads import Scope
from nstar_services.store.queue import LeadLostError, Queue

log = logging.getLogger(__name__)
R = TypeVar("R")

OUTAGE_SECONDS = 60.0
"""How long a single run waits for a database that is down. A service never gives up."""
STUCK_SECONDS = 300.0
"""A dispatcher whose loop has not turned for this long makes way for another."""


class RetryingDatabase(Database):
    """Waits out an outage, so that the jobs that ran during it are not lost.

    It gives up after ``patience`` seconds, but never on a full disk.
    """

    def __init__(self, url: URL, stopping: threading.Event, patience: float) -> None:
        super().__init__(url, durable=False)
        self._stopping, self._patience = stopping, patience
        self.awaited: dict[int, UnavailableError] = {}
        """By thread, the fault that it is waiting out."""

    def run(self, work: Callable[[Connection], R], *, write: bool) -> R:
        deadline, thread = None, threading.get_ident()
        try:
            while True:
                try:
                    return super().run(work, write=write)
                except UnavailableError as error:
                    if deadline is None:
                        log.warning("%s", error)
                    if deadline is None or isinstance(error, DiskFullError):
                        deadline = time.monotonic() + self._patience
                    self.awaited[thread] = error
                    if time.monotonic() > deadline or self._stopping.wait(0.25):
                        raise
        finally:
            self.awaited.pop(thread, None)


@dataclass(frozen=True)
class PoolHealth:
    """The state of the workers, for ``/readyz`` and ``/metrics``."""

    up: bool
    detail: str | None = None
    workers: tuple[Worker, ...] = ()
    cpus: float = 0
    gpus: float = 0
    full_disk: str | None = None


class Leadership:
    """Heartbeats come from a thread, since starting Ray keeps the loop busy for seconds."""

    def __init__(
        self,
        store: Store,
        loops: RetryingDatabase,
        seconds: float,
        on_lost: Callable[[str], None],
        scope: Scope,
    ) -> None:
        """``loops`` is the loop's own way to the database, in which it may have to wait."""
        self.holder, self._loops = new_holder(), loops
        self._store, self._seconds, self._on_lost = store, seconds, on_lost
        self.scope, self._queue = scope, Queue(store.database, self.holder, scope)
        self._report = PoolHealth(False, "the dispatcher is starting")
        self._turned = time.monotonic()
        self._wake = threading.Event()
        self._beating = threading.Lock()
        self._held = False

    def take(self) -> bool:
        self._held = self._queue.take_lead(self._seconds, strike=Cause.RESTART.strike)
        if self._held:
            self._turned = time.monotonic()
            threading.Thread(target=self._keep, name="nstar heartbeat", daemon=True).start()
        return self._held

    def report(self, report: PoolHealth) -> None:
        """Called at every turn of the loop. Only a change of health goes out at once."""
        urgent = (report.up, report.detail) != (self._report.up, self._report.detail)
        self._report, self._turned = report, time.monotonic()
        if urgent:
            self._wake.set()

    def _keep(self) -> None:
        sent, renewed = None, 0.0
        while True:
            self._wake.clear()
            now, report = time.monotonic(), self._report
            for fault in self._loops.awaited.copy().values():
                full = str(fault) if isinstance(fault, DiskFullError) else None
                report = replace(report, up=False, detail=str(fault), full_disk=full)
                self._turned = now
            if now - self._turned > STUCK_SECONDS:
                return self._on_lost("The dispatcher is stuck.")
            with self._beating, suppress(UnavailableError):
                if not self._held:
                    return None
                if report != sent or now - renewed > self._seconds / 5:
                    try:
                        self._queue.renew(self._seconds)
                    except LeadLostError as error:
                        return self._on_lost(str(error))
                    self._store.beat("workers", seconds=self._seconds, **vars(report))
                    sent, renewed = report, now
            self._wake.wait(min(0.5, self._seconds / 5))

    def resign(self) -> None:
        with self._beating, suppress(UnavailableError, LeadLostError):
            if self._held:
                self._held = False
                self._queue.renew(self._seconds)  # or the last word would be a successor's
                if self._queue.leads_alone():
                    self._store.beat("workers", up=False, seconds=0)
                self._queue.resign()
