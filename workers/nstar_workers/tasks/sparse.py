"""Functions of a few coordinates of a uniform input."""

import math
from collections.abc import Callable

import numpy as np

import nstar
from nstar.spec.tasks import Sparse, SparseFunction
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats, Samples, Source, Synthetic

SPREAD = math.sqrt(12)
"""One over the standard deviation of a uniform on [0, 1]."""

FUNCTIONS: dict[SparseFunction, Callable[[Floats, int], tuple[Floats, float, float]]] = {
    "product": lambda u, k: (u.prod(axis=1), 2.0**-k, 3.0**-k - 4.0**-k),
    "sum": lambda u, k: (u.sum(axis=1), k / 2, k / 12),
    "sum_of_squares": lambda u, k: (np.square(u).sum(axis=1), k / 3, 4 * k / 45),
    "max": lambda u, k: (u.max(axis=1), k / (k + 1), k / ((k + 1) ** 2 * (k + 2))),
    "centred_product": lambda u, k: ((u - 0.5).prod(axis=1), 0.0, 12.0**-k),
}
"""Each gives its values on ``[n, k]`` uniforms, and its exact mean and variance."""


def coordinates(task: Sparse, *, d: int, root_seed: int, seed: int) -> list[int]:
    """The inputs that the target reads. Random ones differ from each other and from the rest."""
    fixed = task.fixed_coordinates(d)
    free = np.setdiff1d(np.arange(d), fixed)
    rng = stream(root_seed, Purpose.TARGET, d, seed)
    return [*fixed, *rng.choice(free, len(task.coordinates) - len(fixed), replace=False).tolist()]


@nstar.task("sparse")
def sparse(task: Sparse, *, d: int, root_seed: int, seed: int) -> Source:
    chosen = coordinates(task, d=d, root_seed=root_seed, seed=seed)

    def law(count: int, rng: np.random.Generator) -> Samples:
        u = rng.random((count, d), dtype=np.float32)
        y, mean, variance = FUNCTIONS[task.function](u[:, chosen].astype(np.float64), len(chosen))
        u -= 0.5
        u *= SPREAD
        return Samples(u, ((y - mean) / math.sqrt(variance)).astype(np.float32))

    return Synthetic(law=law, noise=task.noise, d=d, root_seed=root_seed, seed=seed)
