"""Whole sweeps whose code changes its ways between two runs, during one, or while it is stopped."""

import json
from collections import deque
from dataclasses import replace

import pytest
from sqlalchemy import update

import nstar
from nstar.settings import load_settings
from nstar.trials import Job
from nstar_services import intake, plugins
from nstar_services.store import Store
from nstar_services.store.queue import Queue
from nstar_services.store.schema import sweeps
from nstar_services.supervisor.session import session_for
from nstar_services.supervisor.single import statuses
from tests.support.plugins import LINEAR_TASK, TORCH, spec_text, write
from tests.support.stored import record, update_of

SWITCHED = """
    import os, pathlib

    def drawn(n, d, rng, target_rng, curved):
        x = rng.standard_normal((n, d))
        return x, x[:, 0] * x[:, 1] if curved else x @ target_rng.standard_normal(d)

    @nstar.task("by_file")
    def by_file(n, d, rng, target_rng):
        text = pathlib.Path(__file__).with_name("k").read_text()
        return drawn(n, d, rng, target_rng, text == "1")

    @nstar.task("by_variable")
    def by_variable(n, d, rng, target_rng):
        return drawn(n, d, rng, target_rng, os.environ["CURVED"] == "1")

    @nstar.task("by_helper")
    def by_helper(n, d, rng, target_rng):
        import switches
        return drawn(n, d, rng, target_rng, switches.CURVED)
"""
LEVEL = """
    import functools, pathlib
    HERE = pathlib.Path(__file__).parent

    @functools.cache
    def level():
        return float((HERE / "level").read_text())

    @nstar.model("level")
    class Level:
        def fit(self, x, y):
            self.level = level()
            if x.shape == (8, 8):
                {}

        def predict(self, x):
            return np.full(len(x), self.level)
"""
SMALL = {"dims": [4, 8], "samples": [8, 16], "seeds": 2}


@pytest.fixture
def plug(tmp_path, monkeypatch):
    def written(*parts):
        monkeypatch.setenv("NSTAR_PLUGINS", str(path := write(tmp_path, *parts)))
        return path

    return written


def spec_of(model, **fields):
    return json.loads(spec_text({"kind": model}, **SMALL | fields))


def carried_on(sweep_id, step):
    settings = load_settings()
    with session_for(settings) as session, Store.open(settings) as store:
        step(store, sweep_id)
        deque(statuses(settings, session, store, sweep_id), maxlen=0)
    return nstar.Sweep(sweep_id)


def test_a_task_that_follows_a_file_a_variable_or_a_helper_is_never_stale(
    plug, tmp_path, monkeypatch
):
    path = plug(SWITCHED)
    monkeypatch.syspath_prepend(tmp_path / "library")
    arms = {
        kind: {"model": {"kind": "linear"}, "task": {"kind": kind, "noise": 0.5}}
        for kind in ("by_file", "by_variable", "by_helper")
    }
    spec = spec_of("linear", arms=arms, samples=[8, 16, 32, 64], seeds=5)

    def run(curved):
        (tmp_path / "k").write_text(str(int(curved)))
        monkeypatch.setenv("CURVED", str(int(curved)))
        write(tmp_path / "library", f"CURVED = {curved}", name="switches.py")
        sweep = nstar.run(spec)
        found = [at for arm in sweep.results.arms.values() for at in arm.thresholds]
        return sweep.status.trials.cached, {at.censored for at in found}

    assert run(curved=False) == (0, {None})
    assert run(curved=True) == (0, {"above"})
    path.write_text(f"# A remark.\n{path.read_text()}{LINEAR_TASK}")
    assert nstar.plan(spec).trials.cached == 120
    assert run(curved=False) == (120, {None})


def test_a_file_that_changes_in_mid_sweep_has_the_arm_start_again(plug, tmp_path):
    (tmp_path / "level").write_text("10")
    plug(LEVEL.format('(HERE / "level").write_text("1000")'))
    sweep = nstar.run(spec_of("level"))
    assert (sweep.status.state, sweep.status.trials.done) == ("succeeded", 8)
    assert sweep.trials.test_error.min() > 500**2
    assert "no longer does what it did" in sweep.status.notices[0]

    assert sweep.model(d=4, n=8).level == 1000

    (tmp_path / "level").write_text("10")
    assert nstar.plan(spec_of("level")).trials.cached < 8
    with pytest.warns(UserWarning, match="has changed since this sweep ran"):
        sweep.model(d=4, n=8)


def test_a_model_is_not_passed_off_as_that_of_a_row_with_other_numerics(monkeypatch):
    task, arms = {"kind": "single_index"}, {"a": {"model": {"kind": "linear"}}}
    sweep = nstar.run({"name": "old", "task": task, "arms": arms} | SMALL)
    sweep.model(d=4, n=8)
    monkeypatch.setattr("nstar.spec.linear.Linear.numerics", 99)
    with pytest.warns(UserWarning, match="trained by an earlier release"):
        sweep.model(d=4, n=8)


def test_a_file_that_never_rests_fails_its_trials_and_is_named(plug, tmp_path):
    (tmp_path / "level").write_text("1")
    plug(LEVEL.format('(HERE / "level").write_text(str(level() + 1))'))
    with pytest.raises(nstar.SweepFailedError, match="level has changed again and again"):
        nstar.run(spec_of("level", dims=[8], samples=[8], seeds=1))


@pytest.mark.parametrize(("level", "kept"), [("10", True), ("1000", False)])
def test_a_sweep_goes_on_from_its_trials_only_if_its_code_does_the_same(
    plug, tmp_path, monkeypatch, level, kept
):
    (tmp_path / "level").write_text("10")
    (tmp_path / "broken").touch()
    plug(LEVEL.format('assert not (HERE / "broken").exists()'))
    before = nstar.run(spec_of("level"))
    assert before.status.state == "partial"

    (tmp_path / "broken").unlink()
    (tmp_path / "level").write_text(level)
    after = carried_on(before.id, Store.retry)
    assert (after.status.state, bool(after.status.notices)) == ("succeeded", not kept)
    assert after.trials.test_error.max() < 2 * after.trials.test_error.min()
    same = before.trials.merge(after.trials, on=["d", "n", "seed", "seconds"])
    assert len(same) == before.status.trials.done * kept


def test_a_sweep_that_stopped_just_before_its_end_is_examined_again(plug, tmp_path):
    def stopped(store, sweep_id):
        with store.database.begin(write=True) as connection:
            its = update(sweeps).where(sweeps.c.id == sweep_id)
            connection.execute(its.values(state="running", ended_at=None))

    (tmp_path / "level").write_text("10")
    plug(LEVEL.format("pass"))
    before = nstar.run(spec_of("level", dims=[4]))
    (tmp_path / "level").write_text("1000")
    assert carried_on(before.id, stopped).trials.test_error.min() > 500**2


@pytest.mark.parametrize("model", [{"kind": "line"}, {"kind": "cnn", "downsample": "max"}])
def test_a_paused_sweep_of_an_earlier_release_keeps_its_modules_trials_and_engine(plug, model):
    plug(TORCH, 'nstar.model("line")(lambda d: nn.Linear(d, 1))')
    arms = {"a": {"model": model, "training": {"steps": 5}}}
    settings, spec = load_settings(), spec_of("", dims=[4], arms=arms)
    with Store.open(settings) as store:
        stored = intake.admit_here(spec, store, settings).spec
        queue = Queue(store.database, "earlier")
        assert queue.take_lead(60, strike=0)
        header = queue.load(store.submit(stored).id).header
        # Such a release stored trials under the key of the unexamined recipe.
        job = Job(recipe=replace(stored.recipe("a", 4), engine="module"), trials=((8, 0), (16, 1)))
        records, updates = [record(*trial) for trial in job.trials], [update_of(header, job)]
        assert queue.claim("job", job)
        assert queue.commit("job", job, records, versions={}, updates=updates)
        store.pause(header.id)
        queue.resign()

    sweep = carried_on(header.id, Store.resume)
    assert (sweep.status.state, set(sweep.trials.engine)) == ("succeeded", {"module"})
    assert {each.test_error for each in records} < set(sweep.trials.test_error)
    assert "earlier release" in sweep.status.engines[0].reason
    assert len(sweep.status.notices) == (model["kind"] == "line")
    assert nstar.plan(spec).trials.cached == 0


def test_a_new_service_offers_nothing_until_its_own_dispatcher_has_read_its_plugins(
    plug, tmp_path, monkeypatch
):
    plug(LINEAR_TASK)
    earlier = load_settings().model_copy(update={"home": tmp_path / "home"})
    later = earlier.model_copy(update={"plugins": ""})

    def offered_by(settings):
        (watcher := plugins.Watcher(store, settings)).start()
        watcher.stop()
        return plugins.on_offer(store).kinds("task")

    monkeypatch.setattr(plugins, "RELOAD_SECONDS", 0)
    with Store.open(earlier) as store:
        assert offered_by(earlier) == ["plane"]
        plugins.withdraw_offer(store, later)
        assert plugins.on_offer(store).kinds("task") == []
        assert offered_by(later) == []
        assert plugins.on_offer(store).fault is None
