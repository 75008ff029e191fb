"""Holds an engine's results to the float64 reference."""

import numpy as np

from tests.support import reference
from tests.support.populations import ROOT_SEED


def assert_close(found, expected, tolerance=1e-4):
    """To within float32 rounding of the largest entry."""
    scale = np.abs(expected).max()
    assert 0 < scale < np.inf
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_trains_as_autograd(engine, given, checkpoints=None):
    checkpoints = checkpoints or (given.training.steps,)
    after = given.train(engine, checkpoints)
    for i, params in enumerate(given.params):
        expected = reference.train(
            given.architecture,
            given.training,
            params,
            given.data[given.dataset[i]],
            n=int(given.n[i]),
            lr=given.lr[i],
            root_seed=ROOT_SEED,
            checkpoints=checkpoints,
        )
        # The change is compared, since a wrong step would hide in the parameters' own size.
        assert_close(after.params[i] - params, expected.params - params, tolerance=1e-3)
        read = len(expected.loss)
        np.testing.assert_allclose(after.loss[i, :read], expected.loss, rtol=1e-4)
        np.testing.assert_allclose(after.norm[i, :read], expected.norm, rtol=1e-5)
    return after
