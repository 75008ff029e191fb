"""How the service grows with trials and with workers: ``python -m benchmarks.growth``."""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import warm
from nstar import SweepSpec
from nstar.trials import Job
from nstar_workers.jobs import run_job
from tests.support.service import Service

SIZES = (1_000, 10_000, 100_000)
SEEDS = 100
REPEATS = 3


def _slight(trials: int, root_seed: int) -> SweepSpec:
    """Trials of 32 steps, so that the service's own cost is most of what is timed."""
    arm = {"model": {"kind": "cnn", "channels": 2}, "training": {"steps": 32, "batch_size": 16}}
    return warm.grid(
        dims=[8, 16],
        samples=list(range(64, 64 + trials // (2 * SEEDS))),
        seeds=SEEDS,
        root_seed=root_seed,
        test_samples=64,
        arms={"cnn": arm},
    )


def _real(root_seed: int) -> SweepSpec:
    samples = [100, 141, 200, 283, 400, 566]
    return warm.grid(dims=[16, 32, 64], samples=samples, seeds=32, root_seed=root_seed)


def _bare(spec: SweepSpec, seeds: range) -> float:
    """Seconds that a process with no service round it takes for these seeds of every cell."""
    started = time.perf_counter()
    for arm in spec.arms:
        for d in spec.dims_of(arm):
            trials = tuple((n, seed) for n in spec.samples_of(arm, d) for seed in seeds)
            run_job(Job(recipe=spec.recipe(arm, d), trials=trials))
    return time.perf_counter() - started


def _against_bare(served: Service, workers: int) -> str:
    """A row of the table. The two take turns on the same sweeps, and the medians count."""
    times = []
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for spec in map(_real, range(1 + REPEATS)):
            shares = [range(i, spec.seeds, workers) for i in range(workers)]
            times.append(
                (warm.timed(served, spec)[0], max(pool.map(_bare, [spec] * workers, shares)))
            )
    service, bare = np.median(times[1:], axis=0)  # the first compiles
    return f"| {workers} | {service:.2f} | {bare:.2f} | {bare / service:.0%} |"


def _by_size(served: Service) -> None:
    print("| Trials | Seconds | Milliseconds a trial | Over the first | Peak memory, GB |")
    print("|--:|--:|--:|--:|--:|")
    warm.timed(served, _slight(SIZES[0], 0))
    costs = []
    for root, size in enumerate(SIZES, 1):
        with warm.memory_samples(served.command.process.pid) as memory:
            seconds, _ = warm.timed(served, _slight(size, root))
        costs.append(seconds / size)
        cost = f"{1e3 * costs[-1]:.2f} | {costs[-1] / costs[0]:.2f}"
        print(f"| {size:,} | {seconds:.1f} | {cost} | {max(memory):.2f} |", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    with warm.service(2) as served:
        two = _against_bare(served, 2)
        print("| Workers | Service, seconds | Bare processes, seconds | Share of their rate |")
        print(f"|--:|--:|--:|--:|\n{two}", flush=True)
    with warm.service(1) as served:
        print(_against_bare(served, 1), end="\n\n", flush=True)
    with warm.service(2) as served:
        _by_size(served)
    return 0


if __name__ == "__main__":
    sys.exit(main())
