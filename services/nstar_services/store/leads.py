"""Who may dispatch: one service for all sweeps, or else single runs, each for its own sweep.

Runs go side by side only if they have different processors, as the tasks of an array job do.
"""

import hashlib
import os
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, exists, literal, select

from nstar.settings import Settings
from nstar_services.sharing.holders import machine
from nstar_services.store.database import Now
from nstar_services.store.health import take_lock
from nstar_services.store.schema import locks

_SERVICE = "dispatcher"
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "JOB_ID", "SGE_TASK_ID")


@dataclass(frozen=True)
class Scope:
    """What a dispatcher leads. The default is a service's."""

    sweep_id: str = ""
    processors: str = ""

    @classmethod
    def of(cls, settings: Settings, only: str | None) -> "Scope":
        if only is None:
            return cls()
        return cls(only, "ray" if settings.ray_address else _own_processors())

    @property
    def locks(self) -> list[str]:
        if not self.sweep_id:
            return [_SERVICE]
        return [f"{_SERVICE} of {self.sweep_id}", f"{_SERVICE} on {self.processors}"]


def _own_processors() -> str:
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ()
    allotted = machine(), cpus, [os.environ.get(name) for name in _JOB_IDS]
    return hashlib.sha256(repr(allotted).encode()).hexdigest()[:16]


def take(connection: Connection, scope: Scope, holder: str, seconds: float) -> bool:
    """Whoever is in the way and has fallen silent loses its locks. After False, roll back."""
    if not take_lock(connection, _SERVICE, holder, seconds):  # it also lets in one taker at a time
        return False
    runs = select(locks.c.name).where(locks.c.name.startswith(f"{_SERVICE} "))
    wanted = scope.locks if scope.sweep_id else connection.scalars(runs).all()
    if not all(take_lock(connection, name, holder, seconds) for name in wanted):
        return False
    connection.execute(
        delete(locks).where(locks.c.holder == holder, locks.c.name.not_in(scope.locks))
    )
    return True


def is_led(sweep_id: ColumnElement[str]) -> ColumnElement[bool]:
    """By a single run."""
    return exists().where(locks.c.name == literal(f"{_SERVICE} of ") + sweep_id)


def others(connection: Connection, holder: str) -> bool:
    """Whether another dispatcher leads."""
    live = locks.c.name.startswith(_SERVICE), locks.c.expires_at >= Now(), locks.c.holder != holder
    return bool(connection.scalar(select(exists().where(*live))))
