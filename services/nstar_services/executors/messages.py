"""What passes between the dispatcher and a worker. Neither side needs the other's imports."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nstar.spec.recipe import Recipe
from nstar.trials import TrialRecord
from nstar_services.executors.output import Origin
from nstar_workers import preloads

Action = Literal["examine", "prepare", "run", "fit", "data", "check_gpu"]
WORKER_MODULES = ("nstar_services.executors.worker",)
NETWORK_MODULES = (*WORKER_MODULES, *preloads.FOR_NETWORKS)


class WorkerRequest(NamedTuple):
    owner: str
    """Requests with different owners never share a process."""
    preload: tuple[str, ...]
    """Modules for the warm parent to import, so that each of its workers need not."""
    call: bytes
    origin: Origin | None = None
    """Labels what it prints."""


@dataclass(frozen=True, kw_only=True)
class WorkerReply:
    """With ``error`` set, the request failed."""

    recipe: Recipe | None = None
    """As examined or prepared."""
    gpu_obstacle: str | None = None
    """Why a recipe that was prepared for a GPU must run on a CPU."""
    records: list[TrialRecord] = field(default_factory=list)
    pickled: bytes = b""
    """A trained model, or a trial's data."""
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    edited: list[str] = field(default_factory=list)
    """Files that have changed since the recipe was examined. Nothing else is given then."""
    error: str | None = None
    traceback: str | None = None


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
    trials: Sequence[tuple[int, int]],
    *,
    code: Sequence[str],
    arm: str,
) -> WorkerRequest:
    """An arm that runs a user's code owns its processes, since that code may change any global."""
    call = pickle.dumps((action, recipe, tuple(trials), code))
    if action == "examine":
        modules = (*WORKER_MODULES, *preloads.for_examining(recipe))
        return WorkerRequest(f"{arm}\nexamined", modules, call)  # a label is one line
    modules = (*WORKER_MODULES, *preloads.for_trials(recipe))
    return WorkerRequest(arm if recipe.user_code else "", modules, call)
