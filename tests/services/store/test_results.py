import math

import pandas as pd
import pytest

from nstar.trials import Cell
from nstar_services.store import results as stored_results
from tests.support.stored import fill, record, spec_of


def test_floats_come_back_as_they_went_in(store, queue):
    errors = [7.5e-05, 888.33, 1e-300, 0.1 + 0.2, 5e-324, math.inf]

    def make(n, seed, d):
        error = errors[seed]
        if error == math.inf:
            return record(n, seed, state="diverged", test_error=error, param_norm=None, extras={})
        return record(n, seed, test_error=error, train_error=error, extras={"norm_1": error})

    table = store.table(fill(store, queue, spec_of(dims=[8], samples=[8], seeds=6), make=make))
    assert list(table["test_error"]) == errors
    assert list(table["train_error"])[:5] == list(table["norm_1"])[:5] == errors[:5]
    assert math.isnan(table["param_norm"][5])


def test_pages_of_trials_make_up_the_table(store, queue):
    sweep = fill(store, queue, spec_of(), failing=[16])
    pages = [store.trials(sweep, limit=10, offset=offset) for offset in (0, 10, 20)]
    assert [(len(page), total) for page, total in pages] == [(10, 27), (10, 27), (7, 27)]
    columns = ["arm", "d", "n", "seed", "state", "test_error", "engine"]
    joined = pd.concat([page for page, _ in pages], ignore_index=True)
    pd.testing.assert_frame_equal(joined[columns], store.table(sweep)[columns])
    assert store.trials(sweep, offset=27)[0].empty


def test_a_sweep_with_no_trials_has_an_empty_study(store):
    study = store.study(store.submit(spec_of()).id)
    assert (len(study.table), study.results.arms, study.traces) == (0, {}, {})


def test_final_results_are_stored_with_the_versions_that_ran(store, queue, monkeypatch):
    spec = spec_of()
    sweep = fill(store, queue, spec)
    expected = stored_results.analysed(spec, store.table(sweep))
    monkeypatch.setattr(stored_results, "analysed", lambda *_: pytest.fail("analysed again"))
    study = store.study(sweep)
    assert study.results == store.results(sweep) == expected
    assert study.versions["numpy"] == "2.0"


def test_a_study_has_the_traces_nearest_to_n_star(store, queue):
    sweep = fill(store, queue, spec_of(dims=[8, 32]))  # errors cross the target at n = 2.2 d
    traces = store.study(sweep).traces
    assert list(traces) == [Cell("cnn", 8, 8), Cell("cnn", 32, 64)]
    assert traces[Cell("cnn", 32, 64)] == {seed: record(64, seed, 32).trace for seed in range(3)}


def test_the_cache_answers_for_the_seeds_that_are_asked(store, queue):
    spec = spec_of(dims=[8], samples=[8, 64])
    fill(store, queue, spec)
    recipe = spec.recipe("cnn", 8)
    assert store.cached_counts(recipe, 2) == {8: 2, 64: 2}
    assert store.cached_counts(recipe, 5) == {8: 3, 64: 3}
    assert list(store.cached_outcomes(recipe, 2)[8].test_errors) == [1.0, 1.1]
    assert store.cached_outcomes(recipe, 5) == store.cached_counts(spec.recipe("cnn", 16), 3) == {}
