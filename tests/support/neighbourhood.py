"""Sweeps of the bad neighbours, and a small one to run beside them."""

from pathlib import Path

from tests.support.plugins import line_of
from tests.support.sweeps import tiny_spec

PLUGIN = Path(__file__).with_name("neighbours.py")
CULPRITS = {
    "sleeper": ("has run for", 'while not (self.folder / "gate")'),
    "crasher": ("SIGSEGV", "ctypes.string_at(0)"),
    "leaker": ("memory from job to job, in `HOARD`", "HOARD.append"),
    "vandal": ("torch's default dtype", "torch.set_default_dtype"),
}
"""For each, the cause that its status must name, and the start of the line."""


def bad_spec(kind, folder, manner="", **changes):
    model = {"kind": kind, "folder": str(folder), "manner": manner}
    sizes = {"dims": [8], "samples": [100], "seeds": 1, "test_samples": 64}
    return tiny_spec(name=kind, arms={kind: {"model": model}}, **sizes | changes)


def lasting_spec(kind, folder):
    """It has work for minutes. A crash ends a curve soon, so that one has several."""
    if kind == "crasher":
        return bad_spec(kind, folder, dims=[8, 16, 32], seeds=3)
    return bad_spec(kind, folder, samples=[100, 200], seeds=1000)


def small_spec(**changes):
    """A built-in net, a user's net on torch's engine, and NumPy's linear algebra."""
    training = {"steps": 20, "restarts": 1, "engine": "module"}
    arms = tiny_spec()["arms"] | {
        "net": {"model": {"kind": "net"}, "training": training},
        "linear": {"model": {"kind": "linear"}},
    }
    return tiny_spec(arms=arms, dims=[8], samples=[32, 64], seeds=2, **changes)


def remarks(status):
    """All that a status has to say."""
    faults = [f"{fault.message} {fault.traceback}" for fault in status.faults]
    return [status.waiting_for or "", *status.notices, *faults]


def names(status, cause, line):
    return any(cause in said and line_of(PLUGIN, line) in said for said in remarks(status))
