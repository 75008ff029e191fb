"""Status requests during training, with a long queue: ``python -m benchmarks.load``."""

import argparse
import http.client
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import warm
from nstar import Client

SWEEPS = 1000
CLIENTS = 20
SECONDS = 15


def _poll(port: int, ids: Sequence[str], pause: float, client: int) -> list[tuple[float, int]]:
    """The time and code of each reply. The client is a light one, as it shares the cores."""
    rng, replies = random.Random(client), []
    connection = http.client.HTTPConnection("127.0.0.1", port)
    deadline = time.perf_counter() + SECONDS
    while (started := time.perf_counter()) < deadline:
        connection.request("GET", f"/v1/sweeps/{rng.choice(ids)}")
        reply = connection.getresponse()
        reply.read()
        replies.append((time.perf_counter() - started, reply.status))
        time.sleep(rng.uniform(0, 2 * pause))
    connection.close()
    return replies


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    refused = 0
    with warm.service(2) as served, Client(served.url) as client:
        specs = (
            warm.grid(dims=[32, 64], samples=[200, 400], seeds=16, root_seed=root)
            for root in range(SWEEPS)
        )
        ids = [client.submit(spec).id for spec in specs]

        def done() -> int:
            return sum(sweep.trials.done for sweep in client.sweeps(limit=SWEEPS).items)

        print(
            "| Pause between polls | Requests | Not 200 | Median, ms | 95th percentile, ms", end=""
        )
        print(" | Trials finished meanwhile | Sweeps still unfinished |\n|---" + "|--:" * 6 + "|")
        for pause in (0.1, 0.0):
            before = done()
            with ThreadPoolExecutor(CLIENTS) as pool:
                polls = [pool.submit(_poll, served.port, ids, pause, i) for i in range(CLIENTS)]
            seconds, codes = np.array([reply for poll in polls for reply in poll.result()]).T
            median, tail = 1e3 * np.quantile(seconds, [0.5, 0.95])
            refused += (bad := int(np.sum(codes != 200)))
            left = sum(not sweep.ended for sweep in client.sweeps(limit=SWEEPS).items)
            print(f"| {pause:g} s | {len(codes):,} | {bad} | {median:.0f} | {tail:.0f}", end="")
            print(f" | {done() - before:,} | {left} |", flush=True)
    return 1 if refused else 0


if __name__ == "__main__":
    sys.exit(main())
