"""Plug-in models that make bad neighbours. Each misbehaves in trials alone, at n of 100 or 200."""

import ctypes
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import nstar

HOARD = []


class Mean:
    def __init__(self, folder: str = "", manner: str = ""):
        self.folder, self.manner = Path(folder), manner

    def fit(self, x, y):
        if len(x) in (100, 200):
            self.misbehave()
        self.mean = y.mean()

    def predict(self, x):
        return np.full(len(x), self.mean)

    def sign(self, *pids):
        with (self.folder / type(self).__name__).open("a") as register:
            register.write(" ".join(map(str, [os.getpid(), *pids])) + "\n")


@nstar.model("sleeper")
class Sleeper(Mean):
    """Until its gate opens, or for good."""

    def misbehave(self):
        self.sign()
        if self.manner == "spins in C":
            sum(range(10**15))
        while not (self.folder / "gate").exists(): time.sleep(0.02)  # fmt: skip  # noqa: E701


@nstar.model("crasher")
class Crasher(Mean):
    def __init__(self, folder: str = "", manner: str = ""):
        super().__init__(folder, manner)
        if manner == "when examined":
            os.abort()

    def misbehave(self):
        if self.manner == "exits":
            os._exit(3)
        ctypes.string_at(0)


@nstar.model("leaker")
class Leaker(Mean):
    def misbehave(self):
        self.sign()
        if self.manner == "in C":
            malloc = ctypes.CDLL(None).malloc
            malloc.restype = ctypes.c_void_p
            ctypes.memset(ctypes.c_void_p(malloc(2**26)), 1, 2**26)
        else:
            HOARD.append(np.ones(2**23))
        time.sleep(0.3)  # so that a job has a few trials only


@nstar.model("vandal")
class Vandal(Mean):
    def misbehave(self):
        import torch

        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.manual_seed(1)
        np.seterr(all="raise")
        np.linalg.solve = np.linalg.lstsq = np.linalg.eigh = None
        os.environ["WIDTH"] = "1"
        os.chdir(tempfile.gettempdir())
        time.sleep(0.5)  # so that its sweep outlasts a small one, even on a busy machine


@nstar.model("litterer")
class Litterer(Mean):
    """It leaves a thread, a child, and an orphan in a session of its own, each burning a core."""

    def misbehave(self):
        if threading.active_count() == 1:
            spin = [sys.executable, "-Sc", "while True: pass"]
            self.child = subprocess.Popen(spin)
            shell = ["sh", "-c", '"$@" >/dev/null & echo $!', "sh", *spin]
            orphan = subprocess.check_output(shell, start_new_session=True)
            self.sign(self.child.pid, int(orphan))
            threading.Thread(target=_spin, daemon=True).start()
        while self.manner == "hangs":
            time.sleep(0.02)


def _spin():
    while True:
        pass


@nstar.model("net")
def net(d) -> "torch.nn.Module":  # noqa: F821
    """The honest one, which each of the vandal's deeds would change."""
    from torch import nn

    width = int(os.environ.get("WIDTH", 8))
    return nn.Sequential(nn.Linear(d, width), nn.Tanh(), nn.Linear(width, 1))
