"""Single operations in compiled code: the less usual ones, their accuracy, and random draws."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from nstar_workers.engines.fused.engine import FusedEngine
from nstar_workers.tasks.source import Samples
from tests.support.compiled import (
    CPUS,
    assert_trains_as_torch,
    batch_of,
    gaussian,
    shaken,
    spec_of,
    way,
)
from tests.support.module_blocks import Step


def whole(h):
    return (h * 8).long()


def image(h):
    return h.view(-1, 1, 2, 3)


ORDER = torch.tensor([2, 0, 2, 5, 1, 1])
RARER = {
    "products": [
        lambda h: h.prod(1),
        lambda h: image(h).prod(2, keepdim=True),
        lambda h: h.cumprod(1),
    ],
    "angles": [
        torch.atan,
        lambda h: (0.9 * h.tanh()).asin() + (0.9 * h.sin()).acos() + (0.9 * h.cos()).atanh(),
        lambda h: torch.atan2(h, h.flip(1)),
        lambda h: (h / 4).tan() + h.sinh() + h.cosh() + h.asinh(),
    ],
    "integers": [
        lambda h: (whole(h) ^ 5) + (whole(h) & 6) + (whole(h) | whole(h).flip(1)) + ~whole(h),
        lambda h: (whole(h) >> torch.arange(6)) + (whole(h) << 1),
        lambda h: whole(h) % 3 + whole(h) // -3 + whole(h).fmod(3) + whole(h) ** 2 / 8,
        lambda h: ((h > 0) ^ (h > 0.5)) | ~(h > -1),
        lambda h: (h > 0).any(1).long() + (h > -1).all(1) + (h > 0).sum(1),
        lambda h: h % 0.7 + h.ceil() + h.trunc(),
    ],
    "order": [
        lambda h: h.sort(1).values + h.argsort(1, descending=True),
        lambda h: h.topk(2).values * h.topk(2, largest=False).indices,
        lambda h: torch.bucketize(h, torch.tensor([-0.5, 0, 0.5])),
    ],
    "scattering": [
        lambda h: torch.zeros_like(h).index_add(1, ORDER, h),
        lambda h: torch.zeros_like(h).scatter(1, h.topk(2).indices, h[:, :2]),
        lambda h: torch.zeros_like(h).scatter_add(1, whole(h) % 6, h),
        lambda h: h[:, torch.tensor([[0, 2], [1, 3]])] * h[:, torch.tensor([1, 1]), None],
        lambda h: h[:, ORDER > 1],
        lambda h: h.repeat_interleave(2, 1),
    ],
    "matrices": [
        lambda h: (h[:, :, None] * h[:, None]).tril(-1),
        lambda h: h.diag_embed().softmax(-1).diagonal(1, 1, 2),
        lambda h: torch.cdist(h.view(-1, 2, 3), h.view(-1, 2, 3) + 1),
        lambda h: torch.cdist(h.view(-1, 2, 3), h.view(-1, 2, 3).flip(2) + 1, p=1),
        lambda h: functional.cosine_similarity(h, h.flip(1) + 1),
        lambda h: torch.linalg.cross(h[:, :3], h[:, 3:]),
        lambda h: functional.bilinear(h, h, torch.arange(72.0).view(2, 6, 6).to(h) / 72),
    ],
    "images": [
        lambda h: functional.conv_transpose2d(image(h), ORDER.view(1, 1, 2, 3).to(h), stride=2),
        lambda h: functional.interpolate(image(h), scale_factor=2),
        lambda h: functional.interpolate(image(h), scale_factor=2, mode="bilinear"),
        lambda h: functional.instance_norm(h.view(-1, 2, 3)),
        lambda h: functional.avg_pool2d(image(h), 2, 2, 1, True, False),
        lambda h: functional.max_pool2d(image(h), 2, ceil_mode=True),
        lambda h: functional.fold(h.view(-1, 2, 3), (1, 4), (1, 2)),
    ],
    "activations": [
        lambda h: functional.hardswish(3 * h) + functional.hardsigmoid(3 * h),
        lambda h: functional.softsign(h) + functional.celu(h, 0.5) + functional.relu6(5 * h),
        lambda h: functional.softshrink(h) + functional.tanhshrink(h),
        lambda h: torch.logaddexp(h, -2 * h) + h.expm1(),
        lambda h: (h.abs() + 0.1) ** h + 2**h,
    ],
    "losses": [
        lambda h: functional.smooth_l1_loss(h, h.flip(1), reduction="none"),
        lambda h: functional.binary_cross_entropy(h.sigmoid(), (h > 0).to(h), reduction="none"),
        lambda h: functional.kl_div(h.log_softmax(1), (2 * h).softmax(1), reduction="none"),
        lambda h: functional.cross_entropy(h, h.argmin(1), reduction="none", label_smoothing=0.1),
        lambda h: functional.multi_margin_loss(h, h.argmin(1), reduction="none"),
        lambda h: nn.MultiMarginLoss(2, 0.5, 1 + ORDER.to(h), reduction="none")(h, h.argmin(1)),
        lambda h: functional.soft_margin_loss(h, h.detach().sign(), reduction="none"),
    ],
}


def side_by_side(functions):
    def forward(m, h):
        return torch.cat([function(h).reshape(len(h), -1).to(h) for function in functions], 1)

    width = forward(None, torch.ones(1, 6)).shape[1]
    return lambda: nn.Sequential(nn.Linear(3, 6), Step(forward), nn.Linear(width, 1))


@pytest.mark.parametrize("name", RARER)
def test_rarer_operations_train_as_in_torch(name):
    large, samples = [*RARER].index(name) % 2, gaussian(3)
    build = shaken(side_by_side(RARER[name]), large=large)
    spec = spec_of(build, samples, optimizer="sgd", momentum=0.5, clip_norm=1.0)
    assert way(spec, 11) == ("samples" if large else "nets")
    assert_trains_as_torch(batch_of(spec, samples, [25]))


def predictor(forward, inputs, outputs, cpu=None, nets=1):
    """Gives ``forward(x)`` from compiled code in evaluation, as ``[nets, samples, outputs]``."""

    def run(m, x):
        return m.gain * (x[:, :1].expand(-1, outputs) if m.training else forward(x))

    def samples(n, seed=0):
        x = np.random.default_rng(seed).uniform(0.1, 0.9, (n, inputs)).astype(np.float32)
        return x, np.zeros((n, outputs), np.float32)

    spec = spec_of(lambda: Step(run, gain=nn.Parameter(torch.ones(()))), samples)
    engine = FusedEngine(batch_of(spec, samples, [11] * nets), cpu)

    def predict(x):
        found = engine.evaluate(np.arange(nets), Samples(x, samples(len(x))[1]))
        return np.array([each.predicted for each in found])

    return predict


ELEMENTARY = [
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal),
    *(torch.tanh, torch.erf, torch.sigmoid, torch.sin, torch.cos, torch.atan, torch.asin),
    torch.asinh,
    *(torch.relu, torch.floor, torch.round, functional.softplus, functional.logsigmoid),
]


@pytest.mark.parametrize("lanes", CPUS)
def test_elementary_functions_over_their_whole_range(lanes):
    def every(x):
        return torch.cat([function(x) for function in ELEMENTARY], 1)

    sizes = np.concatenate([np.geomspace(1e-37, 1e37, 5000), np.linspace(0, 100, 20001)])
    x = np.concatenate([sizes, -sizes[sizes > 0], [np.inf, -np.inf, np.nan]]).astype(np.float32)
    (found,) = predictor(every, 1, len(ELEMENTARY), CPUS[lanes])(x[:, None])
    exact = every(torch.tensor(x[:, None]).double()).float().numpy()
    for function, own, right in zip(ELEMENTARY, found.T, exact.T, strict=True):
        # Denormals are flushed, and exp overflows from 88.4 in place of 88.7.
        judged, floor = ~((abs(x) > 88.3) & (abs(x) < 88.8)), 2e-38
        if function in (torch.sin, torch.cos):
            judged, floor = ~((abs(x) > 1e5) & np.isfinite(x)), 1e-7
            assert (abs(own[~judged]) <= 1 + 1e-6).all()
        np.testing.assert_allclose(
            own[judged], right[judged], rtol=1e-6, atol=floor, err_msg=function.__name__
        )


def test_what_is_rounded_or_compared_is_exact():
    def forward(x):
        return torch.stack([x.mean(1) >= 1, x[:, 0] // 0.1, (x[:, 0] * 41 / 41).floor()], 1)

    x = np.ones((1, 41), np.float32)
    np.testing.assert_array_equal(predictor(forward, 41, 3)(x)[0], forward(torch.tensor(x)))


DRAWS = [
    (torch.rand_like, stats.uniform()),
    (torch.randn_like, stats.norm()),
    (lambda x: torch.normal(0 * x + 1, 2), stats.norm(1, 2)),
    (lambda x: torch.empty_like(x).uniform_(-1, 3), stats.uniform(-1, 4)),
    (lambda x: torch.empty_like(x).exponential_(4), stats.expon(scale=1 / 4)),
    (lambda x: torch.bernoulli(0 * x + 0.2), stats.bernoulli(0.2)),
    (lambda x: torch.randint(2, 7, x.shape), stats.randint(2, 7)),
]


def test_draws_have_their_distributions_and_are_independent():
    def forward(x):
        return torch.cat([draw(x) for draw, _ in DRAWS], 1)

    count = 100_000
    found = predictor(forward, 2, 2 * len(DRAWS), nets=2)(np.ones((count, 2), np.float32))
    columns = np.hstack(found).astype(float)
    for k, column in enumerate(columns.T):
        law = DRAWS[k // 2 % len(DRAWS)][1]
        for power in (1, 2, 3, 4):
            error = (column**power).std() / math.sqrt(count)
            assert abs((column**power).mean() - law.moment(power)) < 4.5 * error, (k, power)
    # Between draws, elements and nets, and between one sample and the next.
    correlations = np.corrcoef(np.hstack([columns[1:], columns[:-1]]).T)
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / math.sqrt(count)


@pytest.mark.parametrize("large", [False, True])
def test_dropout_masks_have_their_rate_and_differ_between_steps_nets_and_samples(large):
    """A weight's gradient is its mask, and each sample has weights of its own."""
    size, width, steps = 8, 100, 8  # small enough for the cache on 16 lanes too

    def samples(n, seed=0):
        return np.eye(size, dtype=np.float32)[np.arange(n) % size], np.zeros(n, np.float32)

    def build():
        layers = nn.Linear(size, width, bias=False), nn.Dropout(0.3), Step(lambda m, h: h.sum(1))
        return nn.Sequential(*layers)

    training = {"optimizer": "sgd", "schedule": "constant", "steps": steps, "batch_size": size}
    spec = spec_of(shaken(build, large=large), samples, lambda p, y: -p, **training)
    assert way(spec, size) == ("samples" if large else "nets")
    engine, nets, masks = FusedEngine(batch_of(spec, samples, [size] * 3, lr=1)), np.arange(3), []
    for step in range(steps):
        before = [engine.module(net)[0].weight.detach() for net in nets]
        engine.advance(nets, step, (step + 1,))
        masks += [(engine.module(k)[0].weight.detach() - before[k]).T * size * 0.7 for k in nets]
    masks = torch.cat(masks).numpy()
    np.testing.assert_allclose(masks, masks > 0.5, atol=1e-4)
    assert masks.mean() == pytest.approx(0.7, abs=4 * math.sqrt(0.21 / masks.size))
    assert abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 5 / math.sqrt(width)
