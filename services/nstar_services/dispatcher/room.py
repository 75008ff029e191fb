"""Which work waits for room on a disk. Waiting costs no trial an attempt."""

import logging
import time
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from nstar_services import disk
from nstar_services.dispatcher.assignments import Failure
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.sweep import ActiveSweep

log = logging.getLogger(__name__)

LONGEST_HOLD_SECONDS = 30.0


class _Hold(NamedTuple):
    reason: str
    done: int
    """The sweep's finished trials when it began. One more shows that there is room."""
    seconds: float
    until: float


class Room:
    """The service's own disks stop all sweeps. A worker's, which only its jobs can try, one."""

    def __init__(self, *folders: Path | None) -> None:
        self._folders = [folder for folder in dict.fromkeys(folders) if folder]
        self._shortage: str | None = None
        self._holds: WeakKeyDictionary[ActiveSweep, _Hold] = WeakKeyDictionary()
        for folder in self._folders:
            disk.keep_reserve(folder)
        self.review()

    def review(self) -> str | None:
        """Why no job may start."""
        found = next(filter(None, map(disk.shortage, self._folders)), None)
        if bool(found) != bool(self._shortage):
            log.log(logging.WARNING if found else logging.INFO, found or "There is room again.")
        self._shortage = found
        return found

    def awaited_by(self, sweep: ActiveSweep) -> bool:
        hold = self._holds.get(sweep)
        return bool(self._shortage or (hold and time.monotonic() < hold.until))

    def reason_of(self, sweep: ActiveSweep) -> str | None:
        """It stands while the sweep tries again, until a trial has finished."""
        hold = self._holds.get(sweep)
        return hold.reason if hold and hold.done == sweep.done else None

    def excused(self, sweep: ActiveSweep, failure: Failure) -> Failure:
        """A failure for lack of room blames no trial.

        Such a failure can look like anything, so none counts while the service's disk is full.
        """
        if failure.cause is Cause.WITHDRAWN:
            return failure
        if not self.review():
            if not disk.is_full(failure.message):
                return failure
            self._hold(sweep, disk.message("a worker's files", failure.message.rstrip(".")))
        return Failure(Cause.WITHDRAWN, "")

    def _hold(self, sweep: ActiveSweep, reason: str) -> None:
        seconds = disk.LOOK_SECONDS
        if self.reason_of(sweep):
            seconds = min(LONGEST_HOLD_SECONDS, 2 * self._holds[sweep].seconds)
        else:
            sweep.note("disk_full", reason)
        self._holds[sweep] = _Hold(reason, sweep.done, seconds, time.monotonic() + seconds)
