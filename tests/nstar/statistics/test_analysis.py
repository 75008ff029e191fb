import json
import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nstar.errors import InputError
from nstar.results import Results
from tests.support.curves import arm_of, curve_table, law_table, results_of

ERRORS = st.sampled_from([0, 5e-324, 1e-300, 0.03, 0.1, 0.11, 1, 888.33, 1e308, math.inf, math.nan])
TRIALS = st.dictionaries(
    st.tuples(
        st.sampled_from(["a", "模型"]),
        st.sampled_from([1, 1, 1, 2]),
        st.sampled_from([1, 8, 9, 64, 2**30]),
        st.sampled_from([1, 20, 21, 10**9]),
        st.sampled_from([0, 1, 42]),
    ),
    st.tuples(ERRORS, ERRORS, ERRORS),
    min_size=1,
    max_size=150,
)
COLUMNS = ["arm", "effort", "d", "n", "seed", "test_error", "train_error", "param_norm"]


@settings(max_examples=60)
@given(TRIALS, st.sampled_from(["median", "mean"]), st.sampled_from([0.1, 0.1, 1e-300, 1e308]))
def test_any_table_gives_strict_json_and_ordered_intervals(trials, statistic, target):
    table = pd.DataFrame([key + value for key, value in trials.items()], columns=COLUMNS)
    table["gradient_trained"] = 1
    results = results_of(table, statistic=statistic, target_error=target)
    assert Results.model_validate_json(json.dumps(results.model_dump(), allow_nan=False)) == results
    assert set(results.arms) == set(table.arm)
    for arm in results.arms.values():
        assert all((t.low or 0) <= t.n <= (t.high or math.inf) for t in arm.thresholds)
        assert arm.exponent is None or arm.exponent.low <= arm.exponent.value <= arm.exponent.high


@pytest.mark.parametrize("statistic", ["median", "mean"])
def test_the_order_of_rows_changes_nothing(statistic):
    table = pd.concat([law_table(noise=0.3, arm="b"), law_table(lambda d: d * d, noise=0.2)])
    table = table.assign(train_error=table.test_error / 3, param_norm=table.test_error.round(1))
    table = table.sample(frac=0.8, random_state=0)
    first, second = (results_of(rows, statistic=statistic) for rows in (table, table[::-1]))
    assert first.model_dump_json() == second.model_dump_json()


def test_adding_an_arm_changes_no_other():
    table = law_table(noise=0.3, sizes=[10, 200, 5000])
    assert arm_of(table) == arm_of(table, law_table(arm="0", noise=0.1, sizes=[10, 200, 1000]))


def test_an_empty_table_has_no_arms_and_one_of_lost_trials_has_no_numbers():
    assert results_of(law_table()[:0]).arms == {}
    arm = arm_of(curve_table({10: math.nan}))
    assert (arm.thresholds, [warning.code for warning in arm.warnings]) == ((), ["lost_trials"])


def test_curves_summarise_each_cell_with_the_floats_of_the_table():
    errors = {10: [math.inf] * 3 + [1, 2], 20: [888.33, 4, 3, 2, 1], 30: 7.5e-05, 40: 1e-300}
    (curve,) = arm_of(curve_table(errors, param_norm=2.0)).curves
    assert curve.test_error == (None, 3, 7.5e-05, 1e-300)
    assert (curve.test_error_q25[1], curve.test_error_q75[1]) == (2, 4)
    assert (curve.seeds, curve.diverged) == ((5,) * 4, (3, 0, 0, 0))
    assert (curve.train_error, curve.param_norm) == ((None,) * 4, (2,) * 4)


def test_results_name_their_metric():
    noisy = law_table().assign(metric="noisy_mse")
    assert "noisy" in results_of(noisy).metric_description
    mixed = results_of(noisy, law_table(arm="b").assign(metric="error_rate"))
    assert (mixed.metric, mixed.arms["b"].metric) == ("mixed", "error_rate")


@pytest.mark.parametrize("target", [0, -1, math.nan, math.inf, True, "0.1"])
def test_a_senseless_target_is_refused(target):
    with pytest.raises(InputError, match="target_error"):
        results_of(law_table(), target_error=target)


def test_an_unknown_statistic_is_refused():
    with pytest.raises(InputError, match="median or mean"):
        results_of(law_table(), statistic="mode")


def test_results_come_as_frames_and_as_a_figure():
    results = results_of(law_table(), law_table(arm="b", dims=[8]))
    exponents = results.exponents_frame().set_index("arm")
    assert exponents.exponent["a"] == results.arms["a"].exponent.value
    assert math.isnan(exponents.exponent["b"])
    assert exponents.warnings["b"] == "few_dims"
    assert list(results.thresholds_frame().n) == pytest.approx([160, 320, 640, 1280, 2560, 160])
    assert results.plot().axes[0].get_xscale() == "log"
