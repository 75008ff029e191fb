"""Time a training step in each engine and its peers, on one core: ``python -m benchmarks.engines``.

All start from the same parameters, and take the same batches and steps in float32. Times are CPU
time for a whole call, set-up included, after a first call that compiles.
On a GPU they are wall time.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks import peak
from benchmarks.contenders import (
    SHAPES,
    Contender,
    disagreement,
    exit_code,
    in_engine,
    one_at_a_time,
    row,
    shape,
    through_vmap,
)
from benchmarks.shapes import Workload, workload
from nstar_workers.engines.fused.cpu import host
from nstar_workers.engines.fused.engine import FusedEngine
from nstar_workers.engines.module.engine import ModuleEngine

SHORTEST_SECONDS = 0.5
"""A contender repeats until it has run this long, and its median time counts."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """For one step of one net."""
    errors: list[float]


def measure(contender: Contender, work: Workload) -> Timing:
    contender(work.with_steps(3))
    ModuleEngine.most_nets(work.batch.spec)  # a worker examines a module once, before any job
    on_gpu = work.batch.spec.device == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    seconds: list[float] = []
    while sum(seconds) < SHORTEST_SECONDS:
        started = clock()
        nets = contender(work)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(clock() - started)
    errors = [work.error(i, predict(work.samples(i).x)) for i, predict in enumerate(nets)]
    return Timing(statistics.median(seconds) / len(nets) / work.training.steps, errors)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("shapes", nargs="*", type=shape, default=SHAPES)
    parser.add_argument("--n", type=int, default=512, help="training samples")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--restarts", type=int, default=4, help="nets that share each seed's data")
    parser.add_argument("--avx2", action="store_true", help="keep every contender off AVX-512")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="not for fused")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Print a Markdown table. Returns 1 if the contenders do not reach the same errors."""
    options = _parse(argv)
    cpu = host().without("avx512") if options.avx2 else host()
    if options.avx2:  # torch's libraries read these at their first use
        names = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
        os.environ.update(zip(names, ("avx2", "AVX2", "AVX2"), strict=True))
    torch.set_num_threads(1)
    contenders: dict[str, Contender] = {
        "ordinary": partial(one_at_a_time, options.device),
        "vmap": partial(through_vmap, options.device),
        "module": partial(in_engine, ModuleEngine),
        "fused": partial(in_engine, partial(FusedEngine, cpu=cpu)),
    }
    rate = peak.multiply_adds_per_second(cpu)
    print(
        f"Microseconds of CPU time for one net's step, and the speed-up. {options.seeds} seeds of "
        f"{options.restarts} restarts, n={options.n}, {options.steps} steps, batch 64. {cpu.name} "
        f"with {cpu.lanes} lanes (torch: {torch.backends.cpu.get_cpu_capability()}), whose peak "
        f"is {rate / 1e9:.0f} G multiply-adds a second.\n"
    )
    row("Net", *contenders, "fused, of peak", "Median error", "Largest disagreement")
    row("---", *["---:"] * (len(contenders) + 3))
    ratios, disagreements = [], []
    sizes = {name: getattr(options, name) for name in ("n", "steps", "seeds", "restarts", "device")}
    for kind, d in options.shapes:
        work = workload(kind, d, **sizes)
        timings = {name: measure(contender, work) for name, contender in contenders.items()}
        slow, fused = timings["ordinary"], timings["fused"]
        apart = np.max([disagreement(timing.errors, fused.errors) for timing in timings.values()])
        disagreements.append(apart)
        if kind != "fcn":
            ratios.append([slow.seconds / timing.seconds for timing in timings.values()])
        row(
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
        row("CNN and LCN, geometric mean", *means, "", "", "")
    return exit_code(disagreements)


if __name__ == "__main__":
    sys.exit(main())
