"""The implementation behind each kind of task and model.

Modules load on first use: a worker that only runs the fused engine never pays for torch.
"""

from collections.abc import Callable
from pkgutil import resolve_name

from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.tasks.source import Source

TASKS = {
    "separation": "nstar_workers.tasks.separation:source",
    "sparse": "nstar_workers.tasks.sparse:source",
    "invariant": "nstar_workers.tasks.invariant:source",
    "local": "nstar_workers.tasks.local:source",
    "interaction": "nstar_workers.tasks.interaction:source",
    "images": "nstar_workers.tasks.images:source",
    "table": "nstar_workers.tasks.table:source",
}
"""Each is called as ``source(task, d=..., root_seed=..., seed=...)``."""

LEARNERS = {
    "cnn": "nstar_workers.networks.learner:run",
    "lcn": "nstar_workers.networks.learner:run",
    "fcn": "nstar_workers.networks.learner:run",
    "linear": "nstar_workers.linear:run",
    "kernel": "nstar_workers.kernels.learner:run",
    "conv_kernel": "nstar_workers.kernels.learner:run",
    "image_kernel": "nstar_workers.kernels.learner:run",
}


def source(recipe: Recipe, seed: int) -> Source:
    """The data of one seed."""
    build = resolve_name(TASKS.get(recipe.task.kind, "nstar_workers.plugins.task:source"))
    return build(recipe.task, d=recipe.d, root_seed=recipe.root_seed, seed=seed)


def learner(recipe: Recipe) -> Callable[[Job], list[TrialRecord]]:
    """The function that runs jobs of this recipe."""
    return resolve_name(LEARNERS.get(recipe.model.kind, "nstar_workers.plugins.learner:run"))
