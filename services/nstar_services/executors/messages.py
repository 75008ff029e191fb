"""What passes between the dispatcher and a worker. Neither side needs the other's imports."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nstar.spec.recipe import Recipe
from nstar.trials import TrialRecord

WORKER_MODULES = ("nstar_services.executors.worker",)
NETWORK_MODULES = (*WORKER_MODULES, "nstar_workers.learner.modules")


class WorkerRequest(NamedTuple):
    owner: str
    """Requests with different owners never share a process."""
    preload: tuple[str, ...]
    """Modules for the warm parent to import, so that each of its workers need not."""
    call: bytes


@dataclass(frozen=True, kw_only=True)
class WorkerReply:
    """With ``error`` set, the request failed."""

    recipe: Recipe | None = None
    """As prepared; None where it asks for a GPU that torch cannot use."""
    records: list[TrialRecord] = field(default_factory=list)
    pickled: bytes = b""
    """A trained model, or a trial's data."""
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    traceback: str | None = None


def request(
    action: Literal["prepare", "run", "fit", "data"],
    recipe: Recipe,
    trials: Sequence[tuple[int, int]],
    *,
    code: Sequence[str],
    arm: str,
) -> WorkerRequest:
    """An arm that runs a user's code owns its processes, since that code may change any global."""
    call = pickle.dumps((action, recipe, tuple(trials), code))
    return WorkerRequest(arm if recipe.user_code else "", _modules(recipe), call)


def _modules(recipe: Recipe) -> tuple[str, ...]:
    if recipe.engine == "module":
        # torch.optim imports this on first use, and it takes as long as the rest of torch.
        return (*NETWORK_MODULES, "torch._dynamo")
    if recipe.engine == "estimator":
        return (*WORKER_MODULES, "sklearn.base")
    return NETWORK_MODULES if recipe.training.gradient_trained else WORKER_MODULES
