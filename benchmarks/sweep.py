"""One grid through nstar, an ordinary loop and Ray Tune: ``python -m benchmarks.sweep``.

nstar runs all of it, timed from submission to results on a warm service. The peers would take
most of an hour, so they run one trial of each arm and d at the middle n, and that is scaled up.
Their time does not depend on n, as long as n fills a batch.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence

from benchmarks import sweep_peers, warm
from nstar import Client

CORES = 2
ERROR_FACTOR = 1.5
"""How far a peer's typical test error may lie from nstar's, since training amplifies rounding."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--samples", type=int, nargs="+", default=[111, 333, 1000])
    parser.add_argument("--seeds", type=int, default=16)
    given = parser.parse_args(argv)
    if min(given.samples) < 64:
        parser.error("every n must fill a batch of 64, or the peers' times cannot be scaled")
    specs = [warm.grid(**vars(given), root_seed=root) for root in range(4)]
    spec, n = specs[-1], sorted(given.samples)[len(given.samples) // 2]
    curves = [(arm, d) for arm in spec.arms for d in given.dims]
    count = len(curves) * len(given.samples) * given.seeds
    part = [(spec.recipe(arm, d), n, 0) for arm, d in curves]

    with warm.service(CORES) as served, Client(served.url) as client:
        runs = [warm.timed(served, each) for each in specs][1:]  # the first compiles
        table = client.trials(runs[-1][1]).set_index(["arm", "d", "n", "seed"])
        peers = {
            "Ordinary loop, a process per core": sweep_peers.in_a_pool(part, CORES),
            "Ray Tune with its MLflow callback": sweep_peers.under_tune(
                part, CORES, served.mlflow_url
            ),
        }

    ours = statistics.median(seconds for seconds, _ in runs)
    expected = [table.test_error[arm, d, n, 0] for arm, d in curves]
    print(f"{count} trials: d = {given.dims}, n = {given.samples}, {given.seeds} seeds.\n")
    print("| Contender | Trials run | Seconds for the grid | Ratio | Test error over nstar's |")
    print("|---|--:|--:|--:|--:|")
    each = ", ".join(f"{seconds:.2f}" for seconds, _ in runs)
    print(f"| nstar (median of {each}) | {count} | {ours:.2f} | 1 | 1 |")
    agree = True
    for name, measured in peers.items():
        errors, held = zip(*measured, strict=True)
        seconds = statistics.mean(held) * count / CORES
        factor = statistics.median(a / b for a, b in zip(errors, expected, strict=True))
        agree &= 1 / ERROR_FACTOR < factor < ERROR_FACTOR
        print(f"| {name} | {len(part)} | {seconds:,.0f} | {seconds / ours:,.0f} | {factor:.3f} |")
    if not agree:
        print("\nThe contenders do not reach the same errors.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
