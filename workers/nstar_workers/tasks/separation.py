"""The separation task of Wang and Wu, eq. (5)."""

import numpy as np

import nstar
from nstar.spec.tasks import Separation
from nstar_workers.streams import standard_normal
from nstar_workers.tasks.source import Floats, Samples, Source, Synthetic


def unscaled_target(x: Floats) -> Floats:
    """The paper's ``q1 q2 / k`` with ``k = d / 4``, unclipped. Its variance is 16."""
    count, d = x.shape
    pairs = x.reshape(count, 2, d // 4, 2)
    even, odd = (np.einsum("nhi,nhi->nh", pairs[..., i], pairs[..., i]) for i in (0, 1))
    q = even - odd
    return q[:, 0] * q[:, 1] / (d // 4)


@nstar.task("separation")
def separation(task: Separation, *, d: int, root_seed: int, seed: int) -> Source:
    def law(count: int, rng: np.random.Generator) -> Samples:
        x = standard_normal(rng, count, d)
        return Samples(x, np.clip(unscaled_target(x) / 4, -task.truncation, task.truncation))

    return Synthetic(law=law, noise=task.noise, d=d, root_seed=root_seed, seed=seed)
