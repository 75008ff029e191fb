"""What passes between the dispatcher and a worker. Neither side needs the other's imports."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from nstar.errors import UnavailableError
from nstar.plugins.traces import Trace
from nstar.spec.pieces import Making
from nstar.spec.recipe import Recipe
from nstar.trials import TrialRecord
from nstar_services.executors.output import Origin
from nstar_workers import preloads

Action = Literal["examine", "prepare", "make", "run", "fit", "data", "check_gpu"]
WORKER_MODULES = ("nstar_services.executors.worker", "nstar_services.executors.aftermath")
NETWORK_MODULES = (*WORKER_MODULES, *preloads.FOR_NETWORKS)


WORKING_FOLDER = "the working folder "
"""With the path that it had, this names a content in a copy of which users' code runs."""


class Need(NamedTuple):
    """A file or folder that a request needs. Its worker finds it by `nstar.data.files.given`."""

    name: str
    source: Callable[[], AbstractContextManager[Path | None]]
    """Where it lies on the dispatcher's machine, if anywhere. This is entered outside the loop, so
    it may be slow, and left once the request is answered. Until then the file must not change."""
    sha256: str | None = None
    """Its digest. Unset: it is worked out once, if a node has to be sent the content."""
    label: str = ""
    """What messages call it, in place of its name."""


class WorkerRequest(NamedTuple):
    owner: str
    """Requests with different owners never share a process."""
    preload: tuple[str, ...]
    """Modules for the warm parent to import, so that each of its workers need not."""
    call: bytes
    origin: Origin | None = None
    """Labels what it prints."""
    needs: tuple[Need, ...] = ()
    """An executor meets them, and sends the request as `given` returns it."""

    def given(self, paths: Mapping[str, Path]) -> "WorkerRequest":
        """With a second pickle after its call: where its needs lie on its worker's node."""
        return self._replace(call=self.call + pickle.dumps(dict(paths)), needs=())


@dataclass(frozen=True, kw_only=True)
class WorkerReply:
    """With ``error`` set, the request failed."""

    recipe: Recipe | None = None
    """As examined or prepared."""
    gpu_obstacle: str | None = None
    """Why a recipe that was prepared for a GPU must run on a CPU."""
    records: list[TrialRecord] = field(default_factory=list)
    pieces: dict[str, bytes] = field(default_factory=dict)
    pickled: bytes = b""
    """A trained model, or a trial's data."""
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    edited: list[str] = field(default_factory=list)
    """Files that have changed since the recipe was examined. Nothing else is given then."""
    error: str | None = None
    traceback: str | None = None


class Aftermath(NamedTuple):
    """What a job has done to its process."""

    traces: tuple[Trace, ...] = ()
    """Those that the process has not told before."""
    worn: bool = False
    """It has grown so much that it must be replaced."""
    children: bool = False


class JobOrder(NamedTuple):
    """Start a job, or with no request carry on with it, and report within so many seconds."""

    token: str
    request: WorkerRequest | None
    seconds: float
    behind: bool = False
    """It was sent ahead of time, and is void if the job before it is unfinished."""


@dataclass(frozen=True, kw_only=True)
class JobReport:
    reply: bytes | None = None
    """A pickled `WorkerReply`."""
    lost: UnavailableError | None = None
    """Why its process is gone. The worker lives on."""
    ran: float = 0.0
    rested: float = 0.0
    """The seconds for which it has been suspended."""
    stacks: str = ""
    """Where it was last seen, for `nstar.plugins.stacks`."""
    traces: tuple[Trace, ...] = ()
    memory: int = 0
    """The bytes that an unfinished job holds."""
    crowded: bool = False
    """Its GPU has no room for another job beside it."""

    @property
    def unfinished(self) -> bool:
        return self.reply is None and self.lost is None


GPU_CHECK = WorkerRequest(
    "GPU check", (*WORKER_MODULES, "torch"), pickle.dumps(("check_gpu", None, (), ()))
)


def next_action(recipe: Recipe) -> Action:
    """What a worker must do next with a recipe, before it can run its trials."""
    new = recipe.user_code and not (recipe.fingerprint or recipe.settled)
    return "examine" if new else "prepare"


def request(
    action: Action,
    recipe: Recipe,
    work: tuple[tuple[int, int], ...] | Making,
    *,
    code: Sequence[str],
    arm: str,
    needs: tuple[Need, ...] = (),
) -> WorkerRequest:
    """An arm that runs a user's code owns its processes, since that code may change any global."""
    call = pickle.dumps((action, recipe, work, code))
    if action == "examine":
        modules = (*WORKER_MODULES, *preloads.for_examining(recipe))
        return WorkerRequest(f"{arm}\nexamined", modules, call, needs=needs)  # a label is one line
    modules = (*WORKER_MODULES, *preloads.for_trials(recipe))
    return WorkerRequest(arm if recipe.user_code else "", modules, call, needs=needs)
