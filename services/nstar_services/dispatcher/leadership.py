"""Staying the one dispatcher, through a database that may come and go."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from sqlalchemy import URL, Connection

from nstar.errors import UnavailableError
from nstar_services.dispatcher.retries import Cause
from nstar_services.store import Store, Worker, new_holder
from nstar_services.store.database import Database
from nstar_services.store.queue import LeadLostError, Queue

log = logging.getLogger(__name__)
R = TypeVar("R")

OUTAGE_SECONDS = 60.0
"""How long the dispatcher holds on to finished work for a database that is down."""
STUCK_SECONDS = 300.0
"""A dispatcher whose loop has not turned for this long makes way for another."""


class RetryingDatabase(Database):
    """Waits out an outage, so that the jobs that ran during it are not lost."""

    def __init__(self, url: URL, stopping: threading.Event) -> None:
        super().__init__(url, durable=False)
        self._stopping = stopping

    def run(self, work: Callable[[Connection], R], *, write: bool) -> R:
        deadline = None
        while True:
            try:
                return super().run(work, write=write)
            except UnavailableError as error:
                if deadline is None:
                    log.warning("%s", error)
                    deadline = time.monotonic() + OUTAGE_SECONDS
                if time.monotonic() > deadline or self._stopping.wait(0.25):
                    raise


@dataclass(frozen=True)
class PoolHealth:
    """The state of the workers, for ``/readyz`` and ``/metrics``."""

    up: bool
    detail: str | None = None
    workers: tuple[Worker, ...] = ()
    cpus: float = 0
    gpus: float = 0


class Leadership:
    """Heartbeats come from a thread, since starting Ray keeps the loop busy for seconds."""

    def __init__(self, store: Store, seconds: float, on_lost: Callable[[str], None]) -> None:
        self.holder = new_holder()
        self._store, self._seconds, self._on_lost = store, seconds, on_lost
        self._queue = Queue(store.database, self.holder)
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
                self._store.beat("workers", up=False, seconds=0)
                self._queue.resign()
