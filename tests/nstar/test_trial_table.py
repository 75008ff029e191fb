import io
import math

import pandas as pd

from nstar import SweepSpec
from nstar.analysis import analyse
from nstar.trial_table import sweep_table
from tests.support.curves import law_table

SPEC = SweepSpec.model_validate(
    {
        "name": "s",
        "task": {"kind": "separation", "noise": {"scale": 0.8, "power": -1}},
        "dims": [8, 16],
        "arms": {
            "z": {"model": {"kind": "lcn", "init": "pooling"}},
            "a": {"model": {"kind": "linear"}},
        },
    }
)


def rows():
    parts = [law_table(arm=arm, dims=[8, 16], sizes=[100, 400], noise=0.2) for arm in "az"]
    parts[1]["norm_layer_1"] = 3.0
    table = pd.concat(parts, ignore_index=True).assign(state="done", param_norm=None)
    table = table.rename(columns={"d": "x"})
    table.loc[0, ["state", "test_error"]] = "failed", math.nan
    table.loc[1, ["state", "test_error"]] = "diverged", math.inf
    return table


def results_of(table):
    return analyse(table, target_error=0.1, statistic="median")


def test_rows_come_in_the_specs_order_whatever_order_they_finished_in():
    table = sweep_table(SPEC, rows())
    pd.testing.assert_frame_equal(table, sweep_table(SPEC, rows()[::-1]))
    assert list(table.arm.unique()) == list(results_of(table).arms) == ["z", "a"]


def test_the_table_carries_what_the_analysis_needs_of_the_spec():
    table = sweep_table(SPEC, rows())
    assert dict(zip(table.d, table.noise, strict=True)) == {8: 0.1, 16: 0.05}
    assert dict(zip(table.arm, table.gradient_trained, strict=True)) == {"z": 1, "a": 0}
    assert table.priors.count() == 2
    results = results_of(table)
    net, linear = results.arms.values()
    assert (results.metric, net.theory_exponent) == ("relative_mse", 1)
    assert (net.priors, linear.priors) == (SPEC.arms["z"].model.disclosures(), ())
    assert (net.curves[0].extras, linear.curves[0].extras) == ({"norm_layer_1": (3, 3)}, {})


def test_results_survive_a_csv_file_exactly():
    table = sweep_table(SPEC, rows())
    text = io.StringIO(table.to_csv(index=False))
    assert results_of(pd.read_csv(text)) == results_of(table)


def test_a_sweep_with_no_trials_has_an_empty_table_with_every_column():
    table = sweep_table(SPEC, pd.DataFrame())
    assert {"arm", "test_error", "metric"} <= set(table.columns)
    assert results_of(table).arms == {}
