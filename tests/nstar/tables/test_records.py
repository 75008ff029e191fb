"""Trials come back whole from the pages of JSON that the API sends."""

import math

import pandas as pd

from nstar.tables.records import from_records, to_records


def test_trials_that_share_a_d_on_another_axis_all_come_back_once():
    trials = pd.DataFrame(
        {"arm": "a", "effort": 1, "x": [4, 8], "d": 16, "n": 32, "seed": 0}
        | {"state": ["done", "diverged"], "train_error": [0.1, math.inf]}
        | {"test_error": [0.2, math.inf]}
    )
    rows = to_records(trials)
    pd.testing.assert_frame_equal(from_records(rows + rows[1:]), trials)
