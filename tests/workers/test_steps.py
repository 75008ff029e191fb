"""The batches and checkpoints that all engines share."""

import numpy as np
import pytest

from nstar_workers.engines.steps import batch_order, checkpoints


@pytest.mark.parametrize(("n", "steps"), [(65, 3), (333, 2000), (70_000, 2500)])
def test_batches_are_full_and_run_through_distinct_shuffled_epochs(n, steps):
    order = batch_order(0, n, 64, steps)
    assert order.shape == (steps, 64)
    epochs = order.ravel()[: order.size // n * n].reshape(-1, n)
    assert (np.sort(epochs, axis=1) == np.arange(n)).all()
    assert len({epoch.tobytes() for epoch in epochs}) == len(epochs)


def test_a_small_n_is_one_batch():
    assert batch_order(0, 3, 64, 2).tolist() == [[0, 1, 2]] * 2


def test_the_order_depends_on_the_root_seed_and_not_on_the_length_of_training():
    order = batch_order(0, 333, 64, 100)
    np.testing.assert_array_equal(batch_order(0, 333, 64, 5000)[:100], order)
    assert (batch_order(1, 333, 64, 100) != order).any()


@pytest.mark.parametrize("steps", [1, 31, 33, 2000])
def test_checkpoints_rise_to_the_last_step(steps):
    marks = checkpoints(steps)
    assert (len(marks), marks[-1]) == (min(steps, 32), steps)
    assert (np.diff([0, *marks]) > 0).all()
