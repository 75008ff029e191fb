"""`nstar.run` and the sweep that it returns, in this process."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import nstar
from nstar.errors import InputError, NotFoundError
from nstar_services.dispatcher.loop import Dispatcher
from tests.support.lab import PROBE, Probe
from tests.support.plugins import write
from tests.support.sweeps import tiny_spec, write_spec

LINEAR = {"linear": {"model": {"kind": "linear"}}}


def table_spec(file):
    task = {"kind": "table", "file": file}
    return tiny_spec(task=task, arms=LINEAR, dims=[2, 3], samples=[8, 16], test_samples=8)


def write_table(folder, seed=0):
    folder.mkdir(exist_ok=True)
    rows = np.random.default_rng(seed).normal(size=(60, 4))
    pd.DataFrame(rows, columns=list("abcy")).to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


def test_a_path_a_mapping_and_a_spec_are_one_sweep(tmp_path):
    spec = tiny_spec(arms=LINEAR, root_seed=61)
    first = nstar.run(spec | {"dims": np.array(spec["dims"])})
    assert (first.status.state, first.status.trials.cached, len(first.trials)) == (
        "succeeded",
        0,
        27,
    )
    for form in (write_spec(tmp_path, spec), nstar.SweepSpec.model_validate(spec)):
        again = nstar.run(form)
        assert (again.status.trials.cached, again.results) == (27, first.results)
    pd.testing.assert_frame_equal(nstar.Sweep(first.id).trials, first.trials)


def test_it_shows_itself_with_labels_as_text():
    sweep = nstar.run(tiny_spec(arms={"<b>[red]": LINEAR["linear"]}, name="<i>"))
    assert all(words in repr(sweep) for words in (sweep.id, "succeeded", "<b>[red]", "Exponent"))
    assert "&lt;b&gt;[red]" in sweep._repr_html_()
    assert "<i>" not in sweep._repr_html_()


def test_a_built_in_net_comes_back_with_the_error_of_its_row():
    sweep = nstar.run(tiny_spec(dims=[8, 16], samples=[64], root_seed=62))
    for row in sweep.trials.query("seed > 0").itertuples():
        net, data = sweep.model(x=row.x, seed=row.seed), sweep.data(d=row.d, seed=row.seed)
        with torch.no_grad():
            predicted = net(torch.from_numpy(data.x_test)).numpy().ravel()
        assert np.mean((predicted - data.y_test) ** 2) == pytest.approx(row.test_error, rel=1e-5)
    with pytest.raises(NotFoundError, match=r"Give d, one of \[8, 16\]"):
        sweep.model()
    with pytest.raises(NotFoundError, match=r"n=65; there are \[64\]"):
        sweep.model(d=8, n=65)


def test_data_files_are_found_where_their_user_would_look(tmp_path, monkeypatch):
    def labels(spec):
        return nstar.run(spec).data(d=2, n=8).y_train.tolist()

    here, there = write_table(tmp_path / "here", 1), write_table(tmp_path / "there", 2)
    monkeypatch.chdir(here.parent)
    beside_its_spec = labels(write_spec(there.parent, table_spec("rows.csv")))
    assert labels(table_spec("rows.csv")) == labels(table_spec(here)) != beside_its_spec
    assert labels(table_spec("../there/rows.csv")) == labels(table_spec(there)) == beside_its_spec
    with pytest.raises(nstar.SpecError, match="leads out of the data folder"):
        nstar.run(write_spec(here.parent, table_spec(str(there))))  # a file may be anyone's
    with pytest.raises(nstar.SpecError, match=f"no 'none.csv' in the data folder, {here.parent}"):
        nstar.run(table_spec("none.csv"))


def test_bad_input_is_refused_by_name():
    with pytest.raises(nstar.SpecError, match="seedz"):
        nstar.run(tiny_spec(seedz=3))
    with pytest.raises(InputError, match="not list"):
        nstar.run([])
    with pytest.raises(InputError, match=r"nowhere\.yaml"):
        nstar.run("nowhere.yaml")


def test_a_sweep_with_no_results_raises_and_one_with_some_returns(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_PLUGINS", PROBE)
    probe = Probe(tmp_path)
    probe.tell("raise-d16")
    partial = nstar.run(probe.spec())
    assert partial.status.state == "partial"
    with pytest.raises(NotFoundError, match="That trial failed"):
        partial.model(d=16, n=100)
    with pytest.raises(nstar.SweepFailedError, match="told to raise") as failure:
        nstar.run(probe.spec(dims=[16]))
    assert failure.value.sweep.status.trials.failed == 6


def test_a_dispatcher_that_dies_is_restarted_unless_it_keeps_dying(monkeypatch):
    turn, deaths = Dispatcher.turn, [1]

    def mortal(dispatcher):
        turn(dispatcher)
        if deaths[0] and (deaths[0] > 1 or any(dispatcher._pool.tasks())):
            deaths[0] -= 1
            raise RuntimeError("a bug")

    monkeypatch.setattr(Dispatcher, "turn", mortal)
    assert nstar.run(tiny_spec(arms=LINEAR, root_seed=63)).status.trials.done == 27
    assert deaths == [0]
    deaths[0] = 100
    with pytest.raises(nstar.NstarError, match="keeps stopping: RuntimeError: a bug"):
        nstar.run(tiny_spec(arms=LINEAR, root_seed=64))


def test_threads_may_run_sweeps_at_once():
    with ThreadPoolExecutor(3) as threads:
        sweeps = threads.map(nstar.run, [tiny_spec(arms=LINEAR, root_seed=s) for s in (65, 66, 67)])
    assert [sweep.status.trials.done for sweep in sweeps] == [27] * 3


def test_a_home_that_was_deleted_between_runs_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_HOME", str(tmp_path / "home"))
    nstar.run(tiny_spec(arms=LINEAR))
    (tmp_path / "home").rename(tmp_path / "old")
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    assert nstar.run(tiny_spec(arms=LINEAR)).status.trials.cached == 0


def test_a_module_beside_the_program_comes_before_an_installed_one(tmp_path, monkeypatch):
    plugin = """
        @nstar.model("beside")
        def beside(d) -> "BaseEstimator":
            return __import__("tabnanny").make()
    """
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "tabnanny.py").write_text("from sklearn.linear_model import Ridge as make")
    monkeypatch.syspath_prepend(tmp_path / "mine")
    monkeypatch.setenv("NSTAR_PLUGINS", str(write(tmp_path, plugin)))
    sweep = nstar.run(tiny_spec(arms={"beside": {"model": {"kind": "beside"}}}, dims=[8]))
    assert sweep.status.state == "succeeded"
