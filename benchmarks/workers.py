"""The service's rate against that of bare processes: ``python -m benchmarks.workers``."""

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

REPEATS = 3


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


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    with warm.service(2) as served:
        two = _against_bare(served, 2)
        print("| Workers | Service, seconds | Bare processes, seconds | Share of their rate |")
        print(f"|--:|--:|--:|--:|\n{two}", flush=True)
    with warm.service(1) as served:
        print(_against_bare(served, 1), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
