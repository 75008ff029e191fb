"""Made-up sweeps with known exponents, for tests of tables and reports."""

import json
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pandas as pd

from nstar.analysis import analyse
from nstar.report import Study
from nstar.spec.sweep import SweepSpec
from nstar.status import Status, TrialCounts
from nstar.trial_table import sweep_table
from nstar.trials import Cell, Trace

SIZES = tuple(2**k for k in range(3, 14))


def made_up_trials(exponents, *, dims=(8, 16, 32, 64), sizes=SIZES, seeds=6):
    """Errors that cross 0.1 at n = 20 d**exponent, with some scatter."""
    rows = product(exponents, dims, sizes, range(seeds))
    trials = pd.DataFrame(rows, columns=["arm", "d", "n", "seed"])
    threshold = 20 * trials["d"] ** trials["arm"].map(exponents).astype(float)
    scatter = np.random.default_rng(0).lognormal(0, 0.15, len(trials))
    return trials.assign(test_error=0.1 * (threshold / trials["n"]) ** 0.8 * scatter)


def made_up_study(exponents, *, name="made up", change=None, status=None, **shape):
    """A whole sweep of CNNs with a prior. ``change`` edits its rows first."""
    trials = made_up_trials(exponents, **shape)
    dims = sorted(set(trials["d"]))
    arm = {"model": {"kind": "cnn", "init": "pooling"}}
    arms = dict.fromkeys(exponents, arm)
    spec = {"name": name, "task": {"kind": "separation"}, "dims": dims, "arms": arms}
    spec = SweepSpec.parse(json.dumps(spec))
    rows = trials.assign(
        x=trials["d"],
        state="done",
        train_error=trials["test_error"] / 100,
        param_norm=np.sqrt(trials["d"]) + np.log(trials["n"]),
        seconds=1 / 3,
        effort=1,
        engine="fused",
        device="cpu",
        norm_layer_1=np.log(trials["n"]),
    )
    table = sweep_table(spec, change(rows) if change else rows)
    trace = Trace(steps=(10, 100, 1000), loss=(0.5, 0.2, 0.01), norm=(1.0, 2.0, 3.0))
    failed = int((table["state"] == "failed").sum())
    standing = {
        "id": "abc123",
        "name": name,
        "state": "succeeded",
        "trials": TrialCounts(done=len(table) - failed, failed=failed),
        "created_at": datetime(2026, 1, 1, tzinfo=UTC),
    }
    return Study(
        results=analyse(table, target_error=0.1, statistic="median"),
        table=table,
        spec=spec,
        status=Status(**(standing | (status or {}))),
        versions={"numpy": np.__version__},
        traces={
            Cell(arm, d, 64): {0: trace}
            for arm, d in set(zip(table["arm"], table["d"], strict=True))
            if not failed
        },
    )


def all_failed(rows):
    return rows.assign(state="failed", test_error=np.nan, train_error=np.nan, param_norm=np.nan)
