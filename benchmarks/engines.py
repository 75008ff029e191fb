"""Time a training step in each engine and its peers, on one core: ``python -m benchmarks.engines``.

All start from the same parameters, and take the same batches and steps in float32. Times are CPU
time for a whole call, set-up included, after a first call that compiles.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from benchmarks import ordinary, peak, vmapped
from benchmarks.shapes import KINDS, ROOT_SEED, Workload, workload
from nstar_workers.engines import choice
from nstar_workers.engines.fused import FusedEngine
from nstar_workers.engines.fused.cpu import host
from nstar_workers.engines.interface import Engine
from nstar_workers.engines.steps import checkpoints
from nstar_workers.tasks.source import Floats

SHAPES = ("cnn:16", "cnn:64", "cnn:256", "lcn:16", "lcn:64", "lcn:256", "fcn:16", "fcn:32")
TOLERANCE = 0.01
"""How far the median net's error may lie from the fused engine's, as a share of it."""
SHORTEST_SECONDS = 0.5
"""A contender repeats until it has run this long, and its median time counts."""

Predictor = Callable[[Floats], Floats]
Contender = Callable[[Workload], Sequence[Predictor]]
"""Trains the first nets of a workload, or all of them."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """For one step of one net."""
    errors: list[float]


def _one_at_a_time(work: Workload) -> list[Predictor]:
    train = partial(ordinary.train, work.architecture, work.training, root_seed=ROOT_SEED)
    return [
        train(params, work.samples(net), lr=work.training.rates[0]).predict
        for net, params in enumerate(work.population.params[:5])
    ]


def _vmapped(work: Workload) -> list[Predictor]:
    params, lr = work.population.params, work.training.rates[0]
    data = [work.samples(net) for net in range(len(params))]
    nets = vmapped.train(work.architecture, work.training, params, data, lr=lr, root_seed=ROOT_SEED)
    return [net.predict for net in nets]


def _ours(engine: Engine, work: Workload) -> list[Predictor]:
    progress = engine.train(
        work.architecture,
        work.training,
        work.population,
        work.data,
        root_seed=ROOT_SEED,
        start=0,
        checkpoints=checkpoints(work.training.steps),
    )
    return [partial(_predict, work, params) for params in progress.population.params]


def _predict(work: Workload, params: Floats, x: Floats) -> Floats:
    return ordinary.Net(work.architecture, params).predict(x)


def measure(contender: Contender, work: Workload) -> Timing:
    contender(replace(work, training=work.training.model_copy(update={"steps": 3})))
    seconds: list[float] = []
    while sum(seconds) < SHORTEST_SECONDS:
        started = time.process_time()
        nets = contender(work)
        seconds.append(time.process_time() - started)
    errors = [work.error(i, predict(work.samples(i).x)) for i, predict in enumerate(nets)]
    return Timing(statistics.median(seconds) / len(nets) / work.training.steps, errors)


def disagreement(found: Timing, expected: Timing) -> float:
    """The median over nets, since training can amplify rounding in a few of them."""
    errors = np.array(found.errors)
    return float(np.median(np.abs(errors / expected.errors[: len(errors)] - 1)))


def _shape(text: str) -> tuple[str, int]:
    kind, _, d = text.partition(":")
    if kind not in KINDS or not d.isdecimal() or int(d) < 8 or int(d).bit_count() != 1:
        raise argparse.ArgumentTypeError(f"{text} is not like cnn:32, with a power of 2 from 8 up")
    return kind, int(d)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("shapes", nargs="*", type=_shape, default=[*map(_shape, SHAPES)])
    parser.add_argument("--n", type=int, default=512, help="training samples")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--restarts", type=int, default=4, help="nets that share each seed's data")
    parser.add_argument("--avx2", action="store_true", help="keep every contender off AVX-512")
    return parser.parse_args(argv)


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Print a Markdown table. Returns 1 if the contenders do not reach the same errors."""
    options = _parse(argv)
    cpu = host().without("avx512") if options.avx2 else host()
    if options.avx2:  # torch's libraries read these at their first use
        names = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
        os.environ.update(zip(names, ("avx2", "AVX2", "AVX2"), strict=True))
    torch.set_num_threads(1)
    contenders: dict[str, Contender] = {
        "ordinary": _one_at_a_time,
        "vmap": _vmapped,
        "batched": partial(_ours, choice.engine("batched", "cpu")),
        "fused": partial(_ours, FusedEngine(cpu=cpu)),
    }
    rate = peak.multiply_adds_per_second(cpu)
    print(
        f"Microseconds of CPU time for one net's step, and the speed-up. {options.seeds} seeds of "
        f"{options.restarts} restarts, n={options.n}, {options.steps} steps, batch 64. {cpu.name} "
        f"with {cpu.lanes} lanes (torch: {torch.backends.cpu.get_cpu_capability()}), whose peak "
        f"is {rate / 1e9:.0f} G multiply-adds a second.\n"
    )
    _row("Net", *contenders, "fused, of peak", "Median error", "Largest disagreement")
    _row("---", *["---:"] * (len(contenders) + 3))
    ratios, worst = [], 0.0
    sizes = {name: getattr(options, name) for name in ("n", "steps", "seeds", "restarts")}
    for kind, d in options.shapes:
        work = workload(kind, d, **sizes)
        timings = {name: measure(contender, work) for name, contender in contenders.items()}
        slow, fused = timings["ordinary"], timings["fused"]
        apart = np.max([disagreement(timing, fused) for timing in timings.values()])
        worst = float(np.maximum(worst, apart))
        if kind != "fcn":
            ratios.append([slow.seconds / timing.seconds for timing in timings.values()])
        _row(
            f"{kind.upper()} d={d}",
            *(f"{t.seconds * 1e6:.4g} ({slow.seconds / t.seconds:.0f}x)" for t in timings.values()),
            f"{work.multiply_adds / fused.seconds / rate:.0%}",
            f"{statistics.median(fused.errors):.3f}",
            f"{apart:.0e}",
        )
    if ratios:
        means = (
            f"{statistics.geometric_mean(column):.0f}x" for column in zip(*ratios, strict=True)
        )
        _row("CNN and LCN, geometric mean", *means, "", "", "")
    if not worst <= TOLERANCE:
        print(f"The contenders' errors differ by more than {TOLERANCE:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
