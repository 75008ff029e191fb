"""One suite for every engine, against plain float64 autograd. Select one with ``-k``."""

from copy import deepcopy
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from nstar_workers.engines import choice
from tests.support import reference
from tests.support.populations import ARCHITECTURES, ROOT_SEED, STRIDED, case

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ENGINES = [
    pytest.param(("fused", "cpu"), id="fused"),
    pytest.param(("batched", "cpu"), id="batched"),
    pytest.param(("batched", "cuda"), id="batched-cuda", marks=needs_gpu),
]
SHAPES = [
    pytest.param(engine.values[0], net, id=f"{engine.id}-{name}", marks=engine.marks)
    for engine in ENGINES
    for name, net in (ARCHITECTURES if engine.id.startswith("batched") else STRIDED).items()
]
every_engine = pytest.mark.parametrize("engine", ENGINES, indirect=True)
every_shape = pytest.mark.parametrize(("engine", "net"), SHAPES, indirect=["engine"])
every_kind = pytest.mark.parametrize("kind", ["cnn", "lcn", "fcn"])
SMALL = STRIDED["cnn-filter-3-shallow"]


@pytest.fixture
def engine(request):
    return choice.engine(*request.param)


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


@every_shape
@pytest.mark.parametrize("m", [1, 77])
def test_outputs(engine, net, m):
    given = case(net, n=(m, m, m), dataset=(1, 1, 0))
    params, dataset = given.population.params, given.population.dataset
    found = engine.predict(net, params, [x for x, _ in given.data], dataset)
    pairs = zip(params, dataset, strict=True)
    assert_close(found, np.array([reference.outputs(net, p, given.data[i].x) for p, i in pairs]))


@every_shape
def test_gradients(engine, net):
    # After one step the momentum buffer is the gradient.
    given = case(net, n=(6,), optimizer="sgd", momentum=0.9, steps=1)
    params = reference.double(given.population.params[0]).requires_grad_()
    x, y = map(reference.double, given.data[0])
    reference.batch_loss(given.training, reference.forward(net, params, x), y).backward()
    found = given.train(engine).population.first_moment[0]
    for block in (*(block for pair in net.slices for block in pair), net.readout):
        assert_close(found[block], params.grad.numpy()[block])


@every_shape
def test_adam_steps(engine, net):
    assert_trains_as_autograd(engine, case(net), (1, 4))


@every_engine
@every_kind
def test_every_option_at_once(engine, kind):
    options = {"output_bound": 1.0, "loss_bound": 1.5, "penalty": 0.02, "weight_decay": 0.05}
    given = case(STRIDED[kind], optimizer="sgd", momentum=0.9, clip_norm=0.2, lr=0.1, **options)
    assert_trains_as_autograd(engine, given, (2, 4))


@every_engine
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize(
    "option",
    [
        {"schedule": "constant"},
        {"schedule": "linear"},
        {"clip_norm": 0.1},
        {"weight_decay": 0.3},
        {"penalty": 0.1},
        {"output_bound": 0.3},
        {"loss_bound": 0.7},
    ],
    ids=lambda option: "-".join(map(str, *option.items())),
)
def test_each_option(engine, optimizer, option):
    plain = case(SMALL, n=(21,), optimizer=optimizer, lr=0.03, steps=3)
    found = assert_trains_as_autograd(engine, plain.with_training(**option)).population.params
    without = plain.train(choice.engine("batched", "cpu")).population.params
    assert np.abs(found - without).max() > 1e-4, "the option must matter in this case"


@every_engine
def test_a_short_gradient_is_not_clipped(engine):
    assert_trains_as_autograd(engine, case(SMALL, n=(21,), optimizer="sgd", clip_norm=1e3, lr=0.1))


@every_engine
def test_penalty_has_no_gradient_at_a_block_of_zeros(engine):
    given = case(SMALL, n=(21,), optimizer="sgd", momentum=0.5, penalty=0.1, lr=0.1)
    for _, biases in SMALL.slices:
        given.population.params[:, biases] = 0
    assert_trains_as_autograd(engine, given)


@every_engine
@pytest.mark.parametrize(
    ("n", "batch_size"), [(1, 8), (5, 64), (8, 8), (9, 8), (21, 1), (100, 64), (333, 150)]
)
def test_any_n_and_batch_size(engine, n, batch_size):
    assert_trains_as_autograd(engine, case(SMALL, n=(n,), batch_size=batch_size, steps=3))


@every_engine
def test_mixed_n_rates_and_data_sets_in_one_population(engine):
    given = case(
        SMALL,
        n=(3, 3, 50, 50, 20, 27, 50),
        lr=(0.01, 0.03, 0.01, 0.03, 0.02, 0.02, 0.005),
        dataset=(1, 1, 1, 1, 0, 0, 2),
        batch_size=20,
        steps=3,
    )
    assert_trains_as_autograd(engine, given)


@every_engine
def test_a_net_stops_at_the_checkpoint_where_it_meets_stop_loss(engine):
    given = case(SMALL, n=(2, 8, 4), lr=(0.03, 1e-3, 0.03), steps=6, schedule="constant")
    checkpoints = (2, 4, 6)
    losses = given.train(choice.engine("batched", "cpu"), checkpoints).loss
    given = given.with_training(stop_loss=float(losses[:, :2].min()) * 1.01)
    after = assert_trains_as_autograd(engine, given, checkpoints).population
    assert 0 < after.stopped.sum() < 3

    again = replace(given, population=after).with_training(steps=8).train(engine, start=6)
    for name in ("params", "first_moment", "second_moment", "stopped"):
        found, expected = getattr(again.population, name), getattr(after, name)
        np.testing.assert_array_equal(found[after.stopped], expected[after.stopped])


@every_engine
def test_several_calls_give_what_one_does_and_leave_their_input_alone(engine):
    given = case(SMALL, steps=5)
    untouched = deepcopy(given)
    whole = given.train(engine, (2, 3, 5))
    first = given.train(engine, (2,))
    rest = replace(given, population=first.population).train(engine, (3, 5), start=2)
    np.testing.assert_equal(asdict(rest.population), asdict(whole.population))
    np.testing.assert_array_equal(np.hstack([first.loss, rest.loss]), whole.loss)
    np.testing.assert_array_equal(np.hstack([first.norm, rest.norm]), whole.norm)
    np.testing.assert_equal(asdict(given), asdict(untouched))


@every_engine
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 1.0, "penalty": 0.01}], ids=["plain", "clip"]
)
def test_a_diverging_neighbour_changes_nothing(engine, options):
    given = case(STRIDED["cnn"], lr=(1e30, 0.01), dataset=(0, 0), optimizer="sgd", **options)
    together, alone = given.train(engine), given.take([1]).train(engine)
    assert not np.isfinite(together.loss[0]).all()
    assert np.isfinite(alone.population.params).all()
    assert_same(engine, together.population.params[1:], alone.population.params)


@every_shape
def test_results_do_not_depend_on_grouping(engine, net):
    n = [5] * 3 + [70] * 18 + [40] * 2
    given = case(net, n=n, dataset=np.arange(len(n)) // 2, batch_size=64, steps=2, clip_norm=1.0)
    whole = given.train(engine)
    inputs = [given.data[2].x]
    first = np.zeros(len(n), dtype=np.intp)
    predicted = engine.predict(net, whole.population.params, inputs, first)
    for rows in ([20], [1, 7, 22]):
        part = given.take(rows).train(engine)
        assert_same(engine, part.population.params, whole.population.params[rows])
        assert_same(engine, part.loss, whole.loss[rows])
        assert_same(engine, part.norm, whole.norm[rows])
        found = engine.predict(net, part.population.params, inputs, first[rows])
        assert_same(engine, found, predicted[rows])
