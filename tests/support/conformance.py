"""Holds an engine's results to the float64 reference."""

import numpy as np

from tests.support import reference
from tests.support.populations import ROOT_SEED


def assert_close(found, expected, tolerance=1e-4):
    """To within float32 rounding of the largest entry."""
    scale = np.abs(expected).max()
    assert 0 < scale < np.inf
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_same(engine, found, expected):
    """Bit for bit on a CPU. A GPU's libraries choose their kernels by the size of the batch."""
    if str(getattr(engine, "device", "cpu")) == "cpu":
        np.testing.assert_array_equal(found, expected)
    else:
        assert_close(found, expected)


def assert_trains_as_autograd(engine, given, checkpoints=None):
    checkpoints = checkpoints or (given.training.steps,)
    progress = given.train(engine, checkpoints)
    before, after = given.population, progress.population
    for i, params in enumerate(before.params):
        expected = reference.train(
            given.architecture,
            given.training,
            params,
            given.data[before.dataset[i]],
            n=int(before.n[i]),
            lr=before.lr[i],
            root_seed=ROOT_SEED,
            checkpoints=checkpoints,
        )
        # The change is compared, since a wrong step would hide in the parameters' own size.
        assert_close(after.params[i] - params, expected.params - params, tolerance=1e-3)
        for moment in ("first_moment", "second_moment"):
            if (value := getattr(expected, moment)) is not None:
                assert_close(getattr(after, moment)[i], value)
        read = len(expected.loss)
        np.testing.assert_allclose(progress.loss[i, :read], expected.loss, rtol=1e-4)
        np.testing.assert_allclose(progress.norm[i, :read], expected.norm, rtol=1e-5)
        assert after.stopped[i] == expected.stopped
    return progress
