"""Ways to train a workload, and the table that compares them, on a CPU or a GPU."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from benchmarks import ordinary, vmapped
from benchmarks.shapes import KINDS, ROOT_SEED, Workload
from nstar.spec.base import Device
from nstar_workers.engines.interface import Engine, ModelBatch
from nstar_workers.engines.steps import checkpoints
from nstar_workers.tasks.source import Floats

SHAPES = [(kind, d) for kind in ("cnn", "lcn") for d in (16, 64, 256)] + [("fcn", 16), ("fcn", 32)]
ORDINARY_NETS = 5
"""All that the ordinary loop trains. One at a time, a net costs the same however many there are."""
TOLERANCE = 0.01
"""How far the median net's error may lie from another contender's, as a share of it."""

Predictor = Callable[[Floats], Floats]
Contender = Callable[[Workload], Sequence[Predictor]]
"""Trains the first nets of a workload, or all of them."""


def one_at_a_time(device: Device, work: Workload) -> list[Predictor]:
    train = partial(ordinary.train, work.architecture, work.training, root_seed=ROOT_SEED)
    return [
        train(params, work.samples(net), lr=work.training.rates[0], device=device).predict
        for net, params in enumerate(work.batch.params[:ORDINARY_NETS])
    ]


def through_vmap(device: Device, work: Workload) -> list[Predictor]:
    params, lr = work.batch.params, work.training.rates[0]
    data = [work.samples(net) for net in range(len(params))]
    nets = vmapped.train(
        work.architecture, work.training, params, data, lr=lr, root_seed=ROOT_SEED, device=device
    )
    return [net.predict for net in nets]


def in_engine(start: Callable[[ModelBatch], Engine], work: Workload) -> list[Predictor]:
    engine, nets = start(work.batch), np.arange(len(work.batch.n))
    engine.advance(nets, 0, checkpoints(work.training.steps))

    def predict(params: Floats, x: Floats) -> Floats:
        return ordinary.Net(work.architecture, params).predict(x)

    return [partial(predict, params) for params in engine.parameters(nets)]


def disagreement(found: Sequence[float], expected: Sequence[float]) -> float:
    """The median over nets' errors, since training can amplify rounding in a few of them."""
    return float(np.median(np.abs(np.divide(found, expected[: len(found)]) - 1)))


def exit_code(disagreements: Sequence[float]) -> int:
    if all(apart <= TOLERANCE for apart in disagreements):
        return 0
    print(f"The contenders' errors differ by more than {TOLERANCE:.0%}.", file=sys.stderr)
    return 1


def shape(text: str) -> tuple[str, int]:
    kind, _, d = text.partition(":")
    if kind not in KINDS or not d.isdecimal() or int(d) < 8 or int(d).bit_count() != 1:
        raise argparse.ArgumentTypeError(f"{text} is not like cnn:32, with a power of 2 from 8 up")
    return kind, int(d)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
