"""`nstar.run` gives the same in a process whose global settings are odd, and leaves them so."""

import json
import subprocess
import sys

import pytest

from tests.support.neighbourhood import small_spec
from tests.support.service import environment

SCRIPT = """
import decimal, json, locale, os, random, signal, socket, sys, warnings
import numpy as np, pandas as pd, torch
import nstar

if sys.argv[1] == "odd":
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    torch.set_num_threads(3)
    np.seterr(all="raise")
    np.set_printoptions(precision=1, threshold=2, legacy="1.13")
    pd.set_option("display.precision", 1)
    warnings.simplefilter("error")
    locale.setlocale(locale.LC_ALL, "C")
    decimal.getcontext().prec = 2
    sys.setrecursionlimit(500)
    socket.setdefaulttimeout(0.001)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    os.environ.update(
        PYTHONWARNINGS="error", PYTHONOPTIMIZE="2", PYTHONINSPECT="1", PYTHONHASHSEED="7",
        PYTHONIOENCODING="ascii", LC_ALL="C", TZ="Pacific/Chatham", OMP_NUM_THREADS="64",
    )

@nstar.model("net")
def net(d) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(d, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

@nstar.model("careless")
class Careless:
    def fit(self, x, y):
        print("\\u03b5")
        self.weights = np.linalg.lstsq(x, y)[0] / (1 + 1 / np.exp(np.float64(1000)))
        try:
            assert False
        except AssertionError:
            self.weights /= 2
    def predict(self, x):
        return x @ self.weights

def state():
    generators = random.getstate(), np.random.get_state()[1].sum(), torch.get_rng_state().sum()
    settings = torch.get_default_dtype(), torch.is_grad_enabled(), np.geterr(), os.getcwd()
    return generators, settings, locale.setlocale(locale.LC_ALL), sys.getrecursionlimit()

before = state()
sweep = nstar.run(json.loads(sys.argv[2]))
assert state() == before
trials = sweep.trials.drop(columns="seconds").to_csv(float_format="%.17g")
print(json.dumps([sweep.status.state, trials, sweep.results.model_dump(mode="json")["arms"]]))
os.environ.pop("PYTHONINSPECT", None)
"""


@pytest.mark.slow
def test_the_callers_settings_change_nothing_and_are_not_changed(tmp_path):
    spec = small_spec() | {"dims": [4, 8, 16], "samples": [8, 32, 128], "seeds": 3}
    spec["task"] = {"kind": "sparse", "function": "sum", "coordinates": [0, 1], "noise": 0.3}
    del spec["arms"]["cnn"]
    spec["arms"] |= {"careless": {"model": {"kind": "careless"}}}
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(manner):
        env = environment(tmp_path / manner, NSTAR_FLUSH_SECONDS="0.1")
        command = [sys.executable, "script.py", manner, json.dumps(spec)]
        ended = subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, input=""
        )
        assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stderr
        return json.loads(ended.stdout)

    odd = run("odd")
    assert odd[0] == "succeeded"
    assert odd == run("plain")
