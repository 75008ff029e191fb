"""A real `nstar serve` to measure, and the grid of trials that it is measured on."""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from nstar import Client, SweepSpec
from tests.support.service import Service


def grid(
    *, dims: Sequence[int], samples: Sequence[int], seeds: int, root_seed: int = 0, **fields: Any
) -> SweepSpec:
    """The CNN and LCN of Theorem 5.2, with 2,000 steps of Adam and 4 restarts."""
    net = {
        "channels": {"first": 4, "middle": 2, "last": 4},
        "activations": {"first": "relu2", "middle": "relu", "last": "relu2"},
        "init": "pooling",
    }
    training = {"lr": {"scale": 0.06, "power": -0.5, "max": 0.01}, "steps": 2000, "restarts": 4}
    spec = {
        "name": "benchmark",
        "task": {"kind": "separation", "noise": 0.1},
        "dims": dims,
        "samples": samples,
        "seeds": seeds,
        "root_seed": root_seed,
        "arms": {k: {"model": {"kind": k, **net}, "training": training} for k in ("cnn", "lcn")},
    }
    return SweepSpec.model_validate(spec | fields)


@contextmanager
def service(workers: int) -> Iterator[Service]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(folder, env={"NSTAR_WORKERS": str(workers)}) as started,
    ):
        yield started


def timed(served: Service, spec: SweepSpec) -> tuple[float, str]:
    """Seconds from submission to results, and the sweep's id. It returns once MLflow is idle."""
    with Client(served.url) as client:
        started = time.perf_counter()
        status = client.wait(client.submit(spec).id)
        client.results(status.id)
        seconds = time.perf_counter() - started
    if status.state != "succeeded" or status.trials.cached:
        raise RuntimeError(f"The sweep did not run all its trials: {status}")
    served.wait(status.id, exported=True, seconds=900)
    return seconds, status.id


def memory(root: int) -> float:
    """Gigabytes held by a process and its descendants. A shared page counts once (PSS)."""
    total = 0
    with suppress(psutil.Error):
        for process in [psutil.Process(root), *psutil.Process(root).children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e9


@contextmanager
def memory_samples(root: int) -> Iterator[list[float]]:
    """:func:`memory`, once a second."""
    samples, done = [memory(root)], threading.Event()

    def sample() -> None:
        while not done.wait(1):
            samples.append(memory(root))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
