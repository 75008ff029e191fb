"""Small recipes, and random shapes of network."""

import json

from hypothesis import settings
from hypothesis import strategies as st

from nstar.spec.sweep import SweepSpec
from nstar.trials import Job
from nstar_papers.wang_wu.architectures import local_architecture
from nstar_workers.jobs import run_job

SEPARATION = {"kind": "separation", "noise": 0.1}
SQUARE_CNN = {
    "kind": "cnn",
    "channels": {"first": 2, "middle": 2, "last": 4},
    "activations": {"first": "square", "middle": "identity", "last": "square"},
    "init": "pooling",
}
seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31 - 1)


def one_arm(model=SQUARE_CNN, *, task=SEPARATION, d=16, test_samples=512, **training):
    arm = {"model": model, "training": training}
    spec = {"name": "test", "task": task, "dims": [d], "test_samples": test_samples}
    return SweepSpec.parse(json.dumps({**spec, "samples": [8], "arms": {"arm": arm}}))


def recipe(model=SQUARE_CNN, *, d=16, **settings):
    return one_arm(model, d=d, **settings).recipe("arm", d)


def trials(recipe, n, seeds=4):
    return run_job(Job(recipe=recipe, trials=tuple((n, seed) for seed in range(seeds))))


@st.composite
def architectures(draw, kinds=("cnn", "lcn"), downsamples=("stride", "none", "average", "max")):
    filter, depth = draw(st.integers(2, 3)), draw(st.integers(1, 3))
    activation = st.sampled_from(["relu", "relu2", "square", "identity"])
    return local_architecture(
        draw(st.sampled_from(kinds)),
        filter**depth * draw(st.integers(1, 3)),
        channels=[draw(st.integers(1, 4)) for _ in range(depth)],
        activations=[draw(activation) for _ in range(depth)],
        filter=filter,
        depth=depth,
        downsample=draw(st.sampled_from(downsamples)),
    )
