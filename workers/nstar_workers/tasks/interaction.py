"""A target in which every patch interacts with every other."""

import math

import numpy as np

import nstar
from nstar.spec.kernel_tasks import Interaction
from nstar_workers.tasks.invariant import on_sphere
from nstar_workers.tasks.source import Samples, Source, Synthetic


@nstar.task("interaction")
def interaction(task: Interaction, *, d: int, root_seed: int, seed: int) -> Source:
    p, positions = task.patch, d // task.patch
    # Two coordinates have E[a²b²] = 1 / p² in different patches, and 1 / (p (p + 2)) in one.
    deviation = math.sqrt(positions * (positions - 1) / p**2 + positions / (p * (p + 2)))

    def law(n: int, rng: np.random.Generator) -> Samples:
        patches = on_sphere(rng, n, positions, p)
        sums = patches.sum(axis=1)
        return Samples(patches.reshape(n, d), sums[:, 0] * sums[:, 1] / deviation)

    return Synthetic(law=law, noise=task.noise, d=d, root_seed=root_seed, seed=seed)
