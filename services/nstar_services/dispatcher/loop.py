"""The dispatcher's loop. One thread makes every decision, and the database keeps them."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count

from nstar.errors import UnavailableError
from nstar.settings import Settings
from nstar.status import ENDED, SweepState
from nstar_services.dispatcher.active import ActiveSweeps
from nstar_services.dispatcher.finisher import Finisher
from nstar_services.dispatcher.growth import shortfall
from nstar_services.dispatcher.leadership import (
    OUTAGE_SECONDS,
    Leadership,
    PoolHealth,
    RetryingDatabase,
)
from nstar_services.dispatcher.pool import WorkerPool
from nstar_services.dispatcher.recorder import Recorder
from nstar_services.dispatcher.room import Room
from nstar_services.dispatcher.scheduler import Scheduler
from nstar_services.dispatcher.workshop import Workshop
from nstar_services.executors.base import Executor
from nstar_services.pieces import PieceFolder
from nstar_services.plugins import Watcher
from nstar_services.store import Store
from nstar_services.store.database import database_url
from nstar_services.store.leads import Scope
from nstar_services.store.queue import Queue

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
"""How soon a new sweep, or a cancellation, is noticed."""
REVIEW_SECONDS = STANDBY_SECONDS = 0.2
RECONNECT_SECONDS = 1.0
WARM_WORKERS = 4
"""A service starts up to so many at once, so that its first sweep need not wait for them."""


def dispatch(
    settings: Settings,
    executor: Executor,
    only: str | None,
    stopping: threading.Event,
    on_lost: Callable[[str], None],
) -> None:
    """Wait for the lead, and run sweeps until ``stopping`` is set or the ``only`` one has ended.

    It also returns if that one is paused while it leads, to make way for other runs.
    ``on_lost`` is called from another thread if the lead is lost, and must stop this one.
    """

    def state() -> SweepState:
        return "running" if only is None else store.status(only).state

    with ExitStack() as stack:
        stack.callback(executor.close)
        heartbeats = stack.enter_context(Store.open(settings, durable=False))
        patience = OUTAGE_SECONDS if only else math.inf
        database = RetryingDatabase(database_url(settings), stopping, patience)
        store = stack.enter_context(Store(database))
        scope = Scope.of(settings, only)
        lead = Leadership(heartbeats, database, settings.lease_seconds, on_lost, scope)
        for attempt in count():
            if (now := state()) in ENDED or stopping.is_set():
                return
            if now != "paused" and lead.take():
                break
            if not attempt:
                log.info("The sweep is paused, or another dispatcher has the lead; standing by.")
            stopping.wait(database.poll_seconds(STANDBY_SECONDS))
        stack.callback(lead.resign)
        log.info("Took the lead.")
        if only is None:
            (watcher := Watcher(store, settings)).start()
            stack.callback(watcher.stop)
        dispatcher = Dispatcher(settings, store, lead, executor, only)
        stack.callback(dispatcher.recorder.close)
        stack.callback(dispatcher.finisher.shutdown)
        while not stopping.is_set():
            dispatcher.turn()
            if dispatcher.idle and state() in (*ENDED, "paused"):
                return


class Dispatcher:
    """With ``only``, it runs that sweep alone, and starts workers only if there is work."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        lead: Leadership,
        executor: Executor,
        only: str | None,
    ) -> None:
        self._lead, self._executor, self._only = lead, executor, only
        self._settings = settings
        self._queue = Queue(store.database, lead.holder, lead.scope)
        self.recorder = Recorder(store)
        executor.on_output = self.recorder.add
        self.finisher = Finisher(store, self._queue, self.recorder)
        self._room = Room(settings.home, store.database.folder)
        workshop = Workshop(PieceFolder(settings))
        self._active = ActiveSweeps(
            self._queue, self.finisher, self._room, workshop, max_attempts=settings.max_attempts
        )
        self._pool = WorkerPool(executor, store, settings)
        self._scheduler = Scheduler(
            self._active, self._pool, settings, shared=bool(store.database.shared)
        )
        self._reviewed = self._tried_connecting = -math.inf
        for header in self._queue.unended():
            if only in (None, header.id):
                self._active.on_change(header.id, header)

    @property
    def idle(self) -> bool:
        active = self._active
        return not (active.arrivals or active.unplaced) and all(
            s.paused for s in active.sweeps.values()
        )

    def turn(self) -> None:
        """Take in what has happened, act on it, and wait a moment for more."""
        active, pool = self._active, self._pool
        endings = pool.collect(0 if active.arrivals else POLL_SECONDS)
        for task, outcome in endings or ():
            self._scheduler.account(task)
            active.end(task, outcome)
        if news := self._queue.has_news():
            for sweep_id, header in self._queue.news().items():
                active.on_change(sweep_id, header)
        due = time.monotonic() - self._reviewed > REVIEW_SECONDS
        if endings is None and not (news or due or active.arrivals):
            return
        active.settle()
        active.admit(self._executor.cores_per_gpu())
        self._scheduler.assign()
        if due or news:
            self._review()
        active.settle()

    def _review(self) -> None:
        self.finisher.check()
        full = self._room.review()
        self._scheduler.review()
        self._pool.release_all_but(self._active.sweeps.values())
        for task, failure in self._pool.enforce():
            self._active.end(task, failure)
        for gpus in self._scheduler.demand():
            if gpu_fault := self._pool.gpu_fault(gpus):
                self._active.leave_gpus(gpus, gpu_fault)
        demand = self._scheduler.demand()
        needed = demand or self._active.unplaced or not self._only or self._executor.connected
        if needed and not (self._executor.connected or full):
            self._connect()
        if self._executor.connected:
            self._pool.resize(demand)
            if self._executor.can_grow:
                sweeps = self._active.sweeps.values()
                self._executor.ask_for_nodes(shortfall(demand, sweeps, self._pool, self._settings))
            elif self._only:
                self._refuse_the_impossible()
        fault, nodes = self._pool.fault() if needed else None, self._executor.nodes
        self._lead.report(
            PoolHealth(
                up=not (full or fault),
                full_disk=full,
                detail=full or fault or "; ".join(self._pool.refusals()) or None,
                workers=tuple(self._pool.workers()),
                cpus=sum(node.cpus for node in nodes),
                gpus=sum(node.gpus for node in nodes),
            )
        )
        self._reviewed = time.monotonic()

    def _refuse_the_impossible(self) -> None:
        """No node can join the workers of a single run, so waiting would be for ever."""
        for sweep in self._active.sweeps.values():
            for curve in sweep.curves.values():
                if curve.missing and not self._pool.capacity(curve.gpus):
                    sweep.blame(curve, f"It {self._pool.shortage(curve.gpus)}.", None)
                    sweep.abandon(curve.subject)
                    self._active.touch(sweep)

    def _connect(self) -> None:
        if time.monotonic() - self._tried_connecting < RECONNECT_SECONDS:
            return
        self._active.settle()
        self._lead.report(PoolHealth(False, self._executor.outage))
        try:
            self._executor.connect()
        except UnavailableError as error:
            if self._executor.outage != str(error):
                log.warning("%s", error)
            self._executor.outage = str(error)
        else:
            if not self._only and not self._executor.can_grow:
                self._pool.resize({0.0: WARM_WORKERS})
            self.finisher.warm_up()
        self._tried_connecting = time.monotonic()
