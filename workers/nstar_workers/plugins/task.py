"""A plug-in's task as a source: checked, shuffled, and scaled to variance 1."""

from functools import lru_cache, partial

import numpy as np

from nstar.spec.plugins import PluginTask
from nstar_workers.plugins.calls import Definition
from nstar_workers.plugins.teacher import check_teacher
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Samples, Source, Synthetic

MOMENT_SAMPLES = 2**14
"""They give a Gaussian target's variance to 1%."""
BLOCK_VALUES = 2**21


def source(task: PluginTask, *, d: int, root_seed: int, seed: int) -> Source:
    definition = Definition(task, d)
    _check(task, d)
    # Without a random teacher all seeds have one target, and so one scale.
    mean, spread = _moments(task, d, root_seed, seed if definition.takes("target_rng") else 0)

    def law(count: int, rng: np.random.Generator) -> Samples:
        x, y = _draw(definition, (root_seed, seed), count, rng)
        # A training set is the start of a draw, which must not come sorted, say by class.
        order = rng.permutation(count)
        return Samples(x[order], ((y[order] - mean) / spread).astype(x.dtype))

    return Synthetic(law=law, noise=task.noise, d=d, root_seed=root_seed, seed=seed)


@lru_cache(maxsize=256)
def _check(task: PluginTask, d: int) -> None:
    definition = Definition(task, d)
    check_teacher(definition, partial(_draw, definition, (0, 0)), most=_block(d))


@lru_cache(maxsize=4096)
def _moments(task: PluginTask, d: int, root_seed: int, seed: int) -> tuple[float, float]:
    definition, rng = Definition(task, d), stream(root_seed, Purpose.TARGET, d, seed, 1)
    blocks = range(MOMENT_SAMPLES // _block(d))
    y = np.concatenate([_draw(definition, (root_seed, seed), _block(d), rng).y for _ in blocks])
    if not y.std() > 1e-12 * abs(y.mean()):
        raise definition.fault("returns a constant target, so there is nothing to learn")
    return float(y.mean()), float(y.std())


def _block(d: int) -> int:
    """How many samples to ask for at once: a power of two."""
    return int(np.clip(2 ** int(np.log2(BLOCK_VALUES / d)), 64, 4096))


def _draw(
    definition: Definition, seeds: tuple[int, int], n: int, rng: np.random.Generator
) -> Samples:
    """Copies of what the plug-in returns, with the targets in float64."""
    d, (root_seed, seed) = definition.d, seeds
    drawn = definition(n=n, rng=rng, target_rng=stream(root_seed, Purpose.TARGET, d, seed))
    if not isinstance(drawn, tuple | list) or len(drawn) != 2:
        raise definition.fault(f"must return a pair (x, y), not {type(drawn).__name__}")
    try:
        x, y = (np.asarray(part.detach() if hasattr(part, "detach") else part) for part in drawn)
        x = x.astype(np.float32 if x.dtype == np.float32 else np.float64, casting="same_kind")
        y = y.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise definition.fault(f"must return arrays of real numbers: {error}") from None
    if x.shape != (n, d) or y.shape not in ((n,), (n, 1)):
        raise definition.fault(
            f"returned x of shape {x.shape} and y of shape {y.shape} for n={n}; "
            f"they must be {(n, d)} and {(n,)}"
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise definition.fault("returned values that are NaN or infinite")
    return Samples(x, y.reshape(n))
