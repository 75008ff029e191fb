"""Random targets on the sphere, averaged over a group or a set of permutations.

Each is a mean over members p of a function of ``<x, w[p]>``, and is scaled to variance 1 exactly.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

import nstar
from nstar.maths.sphere import gegenbauer, multiplicity
from nstar.spec.kernel_tasks import Invariant
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats, Samples, Source, Synthetic

CHUNK = 2**15
Profile = Callable[[Floats], Floats]


def on_sphere(rng: np.random.Generator, *shape: int) -> Floats:
    """Uniform unit vectors along the last axis."""
    x = rng.standard_normal(shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@nstar.task("invariant")
def invariant(task: Invariant, *, d: int, root_seed: int, seed: int) -> Source:
    members = task.group.members(d)
    target_rng = stream(root_seed, Purpose.TARGET, d, seed)
    shapes = _cap(d, task.threshold) if task.target == "rough" else _degrees(d, task.degree)
    parts = []
    for profile, covariance in shapes:
        orbit = on_sphere(target_rng, d)[members]
        # Every member of a group sees the same cosines to the others.
        variance = _mean(covariance, orbit[:1] if task.group.closed else orbit, orbit).mean()
        parts.append((profile, orbit, 1 / math.sqrt(len(shapes) * variance)))

    def law(n: int, rng: np.random.Generator) -> Samples:
        x = on_sphere(rng, n, d)
        terms = [scale * _mean(profile, x, orbit) for profile, orbit, scale in parts]
        return Samples(x, np.sum(terms, axis=0))

    return Synthetic(law=law, noise=task.noise, d=d, root_seed=root_seed, seed=seed)


def _mean(profile: Profile, x: Floats, orbit: Floats) -> Floats:
    rows = max(1, CHUNK // len(orbit))
    chunks = (x[start : start + rows] for start in range(0, len(x), rows))
    return np.concatenate([profile(chunk @ orbit.T).mean(axis=1) for chunk in chunks])


def _degrees(d: int, degree: int) -> list[tuple[Profile, Profile]]:
    """For each degree: P_k, and the covariance of P_k(<x, v>) and P_k(<x, w>) by their cosine."""

    def harmonic(k: int, scale: float, t: Floats) -> Floats:
        return scale * next(islice(gegenbauer(d, t), k, None))

    return [
        (partial(harmonic, k, math.sqrt(multiplicity(d, k))), partial(harmonic, k, 1.0))
        for k in range(1, degree + 1)
    ]


def _cap(d: int, threshold: float) -> list[tuple[Profile, Profile]]:
    """The centred indicator of a cap, and the covariance of two caps by their cosine."""
    nodes, weights = np.polynomial.legendre.leggauss(48)
    edge = math.acos(threshold)

    def overlap(t: Floats) -> Floats:
        # In the plane of the two centres, x has a uniform angle, and a radius beyond r with
        # probability (1 - r²)^(d/2 - 1). The angle runs as a square, to smooth the end at the edge.
        span = np.maximum(edge - np.arccos(np.clip(t, -1, 1)) / 2, 0)[..., None]
        u = (nodes + 1) / 2
        beyond = np.maximum(1 - (threshold / np.cos(edge - span * u**2)) ** 2, 0) ** (d / 2 - 1)
        return (beyond * span * u) @ weights / math.pi

    share = overlap(np.ones(1))
    return [(lambda t: (t >= threshold) - share, lambda t: overlap(t) - share**2)]
