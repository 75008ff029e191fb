"""One request to a worker, and how it can go wrong."""

import secrets
from dataclasses import dataclass, field

from nstar.spec.pieces import Making
from nstar.spec.recipe import Recipe
from nstar.trials import Job
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.sweep import ActiveSweep


@dataclass(eq=False)
class Assignment:
    """A recipe to examine or prepare, pieces to make, or a job, for the sweep whose turn it was."""

    sweep: ActiveSweep
    curve: ActiveCurve
    work: Recipe | Making | Job
    seconds: float = 0.0
    """How long it should take."""
    memory: float = 0.0
    """An estimate of its peak, in bytes."""
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    """Names a job's lease."""
    unwanted_since: float | None = None
    charged: float = 0.0
    """The worker seconds that it has cost its sweep and its owner so far."""
    on_gpu: bool = False
    ran: float = 0.0
    """Its seconds on a worker, as last reported."""
    held: int = 0
    """The bytes that it was last seen to hold."""
    lateness: str | None = None
    """Where it is, if it is taking longer than it should."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    details: str | None = None
