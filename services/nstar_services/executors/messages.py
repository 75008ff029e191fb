"""What passes between the dispatcher and a worker. Neither side needs the other's imports."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nstar.spec.recipe import Recipe
from nstar.trials import TrialRecord

WORKER_MODULES = ("nstar_services.executors.worker",)
NETWORK_MODULES = (*WORKER_MODULES, "nstar_workers.learner.modules")
_OF_ENGINE = {
    "module": ["torch._dynamo"],  # torch.optim imports it on first use
    "estimator": ["sklearn.base"],
}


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
    """What is slow to import, and only if the recipe needs it."""
    learner = f"nstar_workers.learner.{recipe.model.builds}s"
    tables = ["pandas"] if recipe.task.kind == "table" else []
    return (*WORKER_MODULES, learner, *_OF_ENGINE.get(recipe.engine, ()), *tables)
