"""A few steps of a recipe's own net on two engines, to see that they agree on this device."""

import numpy as np

from nstar.spec.networks import Network
from nstar.spec.training import GradientTraining
from nstar.trials import Recipe
from nstar_workers.engines.interface import Engine, Population
from nstar_workers.models._initialisation import initialise
from nstar_workers.tasks.source import Floats, Samples

STEPS = 3
RATE = 1e-3
TOLERANCE = 1e-2
"""Rounding differs by about 1e-6, unless it takes some sample to the other side of a kink."""
MOST_SAMPLES = 150


def check_against(candidate: Engine, trusted: Engine, recipe: Recipe) -> None:
    """Raises ``ArithmeticError`` if the candidate disagrees with the trusted, or with itself."""
    assert isinstance(recipe.model, Network)
    assert isinstance(recipe.training, GradientTraining)
    net, rng = recipe.model.architecture(recipe.d), np.random.default_rng(0)
    training = recipe.training.model_copy(update={"steps": STEPS, "stop_loss": None})
    n = min(training.batch_size + 5, MOST_SAMPLES)
    x = rng.standard_normal((n, recipe.d), dtype=np.float32)
    before = Population.start(
        initialise(recipe.model, net, x, 2, rng),
        lr=np.full(2, RATE),
        dataset=np.zeros(2, dtype=np.intp),
        n=np.array([n, n // 2], dtype=np.intp),
    )
    data = [Samples(x, x[:, 0] * x[:, -1])]
    found, again, expected = (
        engine.train(net, training, before, data, root_seed=0, start=0, checkpoints=(STEPS,))
        for engine in (candidate, candidate, trusted)
    )
    if not np.array_equal(found.population.params, again.population.params):
        raise ArithmeticError("two runs from one start differ, or are not finite")

    moments = found.population.first_moment, expected.population.first_moment
    # Adam takes a full step on a gradient that is only rounding, in whichever direction that has.
    clear = np.abs(moments[1]) > 1e-3 * np.abs(moments[1]).max(axis=1, keepdims=True)
    moves = [(run.population.params - before.params)[clear] for run in (found, expected)]
    _compare("losses", found.loss, expected.loss)
    _compare("gradients", *moments)
    _compare("steps", *moves)


def _compare(what: str, found: Floats, expected: Floats) -> None:
    gap, size = (np.linalg.norm(a.astype(np.float64)) for a in (found - expected, expected))
    if not gap < TOLERANCE * size:
        raise ArithmeticError(f"the {what} differ by {gap:.3g} in {size:.3g}")
