"""A plug-in model that records each fit, and misbehaves when files in its folder tell it to."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

import nstar
from nstar_workers.learner.rehearsals import MORE_ROWS, ROWS


@nstar.model("probe")
class Probe:
    def __init__(self, folder: str, tag: str = "", seconds: float = 0.0):
        self.folder, self.tag, self.seconds = Path(folder), tag, seconds
        if (self.folder / "refuse").exists():
            raise ValueError("told to refuse")

    def fit(self, x, y):
        n, d = x.shape
        if n not in (ROWS, MORE_ROWS):  # of the rehearsals, which are no trials
            self._record(n, d, hashlib.sha256(x.tobytes()).hexdigest()[:12])
            self._obey(n, d)
        self.weights = np.linalg.lstsq(x, y, rcond=None)[0]
        return self

    def predict(self, x):
        return x @ self.weights

    def _record(self, n, d, data):
        fit = {
            "tag": self.tag,
            "trial": f"{self.tag}/{d}/{n}/{data}",
            "d": d,
            "n": n,
            "pid": os.getpid(),
            "node": os.environ.get("probe_node".upper()),  # spelled out, it would enter the key
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "threads": max(pool["num_threads"] for pool in threadpool_info()),
            "omp": os.environ.get("OMP_NUM_THREADS"),
        }
        with (self.folder / "fits").open("a") as log:
            log.write(json.dumps(fit) + "\n")

    def _obey(self, n, d):
        def told(order):
            names = (order, f"{order}-d{d}", f"{order}-n{n}", f"{order}-{self.tag}")
            return any((self.folder / name).exists() for name in names)

        time.sleep(self.seconds)
        if told("fork") and not os.fork():
            while True:
                signal.pause()
        while told("hang"):
            time.sleep(0.02)
        if told("stall"):
            (self.folder / "hang").touch()  # for every fit after this one
        if told("raise"):
            raise TypeError("told to raise")  # which no lack of samples explains
        if told("die"):
            os.kill(os.getpid(), signal.SIGKILL)


@nstar.task("probe")
def probed_task(n, d, rng, folder: str, tag: str = ""):
    """The same for a built-in model, which unlike an estimator can ask for a GPU."""
    x = rng.standard_normal((n, d))
    Probe(folder, tag).fit(x[:8], x[:8, 0])
    return x, x[:, 0]
