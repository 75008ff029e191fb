"""Where a sweep stands, as the API and the command line report it."""

import re
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from nstar.errors import InputError

SweepState = Literal["queued", "running", "paused", "succeeded", "partial", "failed", "cancelled"]
ENDED: frozenset[SweepState] = frozenset({"succeeded", "partial", "failed", "cancelled"})
OPERATOR = "operator"
"""Who holds the service's own token, or uses a service that needs none."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_NUMBERS = re.compile(r"-?\b\d[\w.+-]*(?:,? +-?\d[\w.+-]*)*")


def person_name(name: str) -> str:
    """In lower case, so that no two people differ by case alone."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name[:80]!r} cannot be a person's name: use up to 64 ASCII letters, digits and "
            "the signs . _ @ -, starting with a letter or a digit."
        )
    return name.lower()


class Reply(BaseModel):
    """A record that a service sends. Unknown fields are ignored, so old clients keep working."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class TrialCounts(Reply):
    done: int = 0
    """Finished trials, the cached and the diverged among them."""
    cached: int = 0
    """Finished trials that this sweep did not have to run."""
    failed: int = 0
    pending: int = 0
    """Trials asked for and not finished. A search asks for more as it goes."""


class Links(Reply):
    mlflow: str | None = None
    report: str | None = None


class Fault(Reply):
    """Why some trials failed."""

    arm: str | None = None
    axis: str = "d"
    x: int | float | None = None
    """The value of the axis, unless the fault was met at several."""
    d: int | None = None
    values: tuple[int | float, ...] = ()
    """Every value of the axis at which it was met. `message` is that of the smallest."""
    message: str
    traceback: str | None = None
    """For a fault in a user's code, their own lines alone."""

    @property
    def cause(self) -> tuple[str, ...]:
        """The message less its numbers, which follow d and n, and the line that raised."""
        places = re.findall(r'File ".*", line \d+', self.traceback or "")
        return _NUMBERS.sub("#", self.message), *places[-1:]

    def joined(self, other: "Fault") -> "Fault":
        """One fault for two of the same cause."""
        values = sorted({*self.values, *other.values})
        first = other if values[0] in other.values else self
        place = {} if len(values) == 1 else {"x": None, "d": None}
        return first.model_copy(update={"values": tuple(values), **place})


class ArmEngine(Reply):
    """What trains an arm at some values of the axis."""

    arm: str
    axis: str = "d"
    x: tuple[int | float, ...]
    engine: str
    """As in the trials table. For a module, `fused` is compiled code and `module` is torch."""
    device: str
    reason: str | None = None
    """What keeps a module from being compiled: the operation, and the line of the user's code."""
    alone: str | None = None
    """Why torch trains a module's nets one at a time, and not in stacks."""


class Status(Reply):
    id: str
    name: str
    state: SweepState
    owner: str = OPERATOR
    """Who submitted it."""
    waiting_for: str | None = None
    """Why nothing of it is running, and whose sweeps it waits behind, as a sentence."""
    seconds_left: float | None = None
    """About how long it has to go, at its measured pace and its share of the workers."""
    trials: TrialCounts = TrialCounts()
    progress: float = 0.0
    """The estimated share of the work that is done, from 0 to 1."""
    links: Links = Links()
    priority: int = 0
    notices: tuple[str, ...] = ()
    """What was changed at submission, such as a `max` lowered to fit in memory."""
    faults: tuple[Fault, ...] = ()
    engines: tuple[ArmEngine, ...] = ()
    """An arm with a user's code appears once a worker has examined it."""
    has_logs: bool = False
    """Whether its workers have printed anything."""
    mlflow_backlog: int = 0
    """Finished trials that MLflow does not show yet; at least 1 while anything is unexported."""
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED


class Event(Reply):
    """One line of a sweep's history."""

    at: datetime
    kind: str
    message: str


class Component(Reply):
    """Whether one part of the service is up."""

    up: bool
    detail: str | None = None


class Person(Reply):
    """Someone who has, or has had, a token."""

    name: str
    created_at: datetime
    revoked_at: datetime | None = None


class NewToken(Person):
    token: str
    """It is shown this once. The service keeps only its hash."""


class SweepPage(Reply):
    items: tuple[Status, ...]
    """Newest first."""
    total: int
    limit: int
    offset: int
