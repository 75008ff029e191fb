"""One suite for every engine, against plain float64 autograd. Select one with ``-k``."""

from copy import deepcopy
from dataclasses import asdict, replace

import numpy as np
import pytest

from nstar_workers.engines import choice
from nstar_workers.tasks.source import Samples
from tests.support import reference
from tests.support.conformance import assert_close, assert_same, assert_trains_as_autograd
from tests.support.gpus import needs_gpu, needs_interpreter, needs_triton
from tests.support.populations import ARCHITECTURES, STRIDED, case

ENGINES = [
    pytest.param(("fused", "cpu"), id="fused"),
    pytest.param(("batched", "cpu"), id="batched"),
    pytest.param(("batched", "cuda"), id="batched-cuda", marks=needs_gpu),
    pytest.param(
        ("triton", "cpu"), id="triton-interpreted", marks=[needs_triton, needs_interpreter]
    ),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=[needs_triton, needs_gpu]),
]
SHAPES = [
    pytest.param(engine.values[0], net, id=f"{engine.id}-{name}", marks=engine.marks)
    for engine in ENGINES
    for name, net in (ARCHITECTURES if engine.id.startswith("batched") else STRIDED).items()
]
every_engine = pytest.mark.parametrize("engine", ENGINES, indirect=True)
every_shape = pytest.mark.parametrize(("engine", "net"), SHAPES, indirect=["engine"])
every_compiled_shape = pytest.mark.parametrize(
    ("engine", "net"), [s for s in SHAPES if "interpreted" not in s.id], indirect=["engine"]
)
every_kind = pytest.mark.parametrize("kind", ["cnn", "lcn", "fcn"])
SMALL = STRIDED["cnn-filter-3-shallow"]


@pytest.fixture
def engine(request):
    if request.param != ("triton", "cpu"):
        return choice.engine(*request.param)
    from nstar_workers.engines.triton import TritonEngine

    # The interpreter pays by the tile. test_gpu_path.py also runs it with small ones.
    return TritonEngine(device="cpu", tile=2**16)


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
    assert_trains_as_autograd(engine, case(net, n=(21,), steps=3), (1, 3))


@every_engine
@every_kind
def test_every_option_at_once(engine, kind):
    options = {"output_bound": 1.0, "loss_bound": 1.5, "penalty": 0.02, "weight_decay": 0.05}
    given = case(
        STRIDED[kind], n=(21,), optimizer="sgd", momentum=0.9, clip_norm=0.2, lr=0.1, **options
    )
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
def test_arrays_may_have_any_layout_and_precision(engine):
    given = case(SMALL, n=(9, 9), dataset=(0, 0), steps=1)
    x, y = given.data[0]
    params = np.asfortranarray(given.population.params)
    other = replace(
        given,
        population=replace(given.population, params=params, lr=np.full(2, 0.01)),
        data=[Samples(np.asfortranarray(x), y)],
    )
    expected = given.train(engine).population.params
    np.testing.assert_allclose(other.train(engine).population.params, expected, atol=1e-6)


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
    with np.errstate(all="ignore"):  # Triton's interpreter computes in NumPy
        together, alone = given.train(engine), given.take([1]).train(engine)
    assert not np.isfinite(together.loss[0]).all()
    assert np.isfinite(alone.population.params).all()
    assert_same(engine, together.population.params[1:], alone.population.params)


@every_compiled_shape
def test_results_do_not_depend_on_grouping(engine, net):
    n = [5] * 3 + [70] * 18 + [40] * 2  # more than one pack of vector lanes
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
