"""The real exporter and a real MLflow server, with a proxy between them that can misbehave.

The trials are made up and committed through the queue, so that each test chooses its numbers.
"""

import csv
import io
import json
import math
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from nstar.settings import Settings
from nstar.spec.sweep import SweepSpec
from nstar.status import TrialCounts
from nstar.trials import Job, Trace, TrialRecord
from nstar_services.store import Store, new_holder
from nstar_services.store.queue import Queue
from nstar_services.store.updates import Member, Place, Update
from nstar_services.tracking import names
from tests.support.service import NSTAR, Command, environment, until
from tests.support.sweeps import tiny_spec
from tests.support.tracking import Proxy, flat_run, mlflow_server

EXPORTER = [sys.executable, "-m", "nstar_services.tracking"]
DIMS, SIZES, SEEDS = (8, 16), (8, 64, 512), 3


def falling(d, n, seed):
    return d / n * (1 + seed / 10)


class Lab:
    """A store with an exporter on it, in which a test plays the dispatcher."""

    def __init__(self, folder, held, **variables):
        self.folder = folder
        self.store = held.enter_context(Store.open(Settings(home=folder / "home")))
        self._queue = Queue(self.store.database, new_holder())
        assert self._queue.take_lead(3600, strike=0)
        env = environment(folder / "home", **variables)
        self.exporter = held.enter_context(Command(EXPORTER, env=env, folder=folder))

    def submit(self, name=None, labels=("cnn",), **fields):
        arms = dict.fromkeys(labels, tiny_spec()["arms"]["cnn"])
        spec = tiny_spec(name=name or uuid.uuid4().hex, dims=DIMS, samples=SIZES, arms=arms)
        spec |= fields
        spec["root_seed"] = uuid.uuid4().int % 10**9  # no trial is shared between tests
        return self.store.submit(SweepSpec.parse(json.dumps(spec))).id

    def _header(self, sweep_id):
        return next(header for header in self._queue.unended() if header.id == sweep_id)

    def train(self, sweep_id, error=falling, *, seeds=range(SEEDS), dims=DIMS, lost=False):
        spec, trials = self.store.spec(sweep_id), [(n, s) for n in SIZES for s in seeds]
        for d in dims:
            job = Job(recipe=spec.recipe(next(iter(spec.arms)), d), trials=tuple(trials))
            key = None if lost else job.recipe.key
            members = [
                Member(Place(arm, 1, d, n), seed, key)
                for arm in range(len(spec.arms))
                for n, seed in trials
            ]
            counts = self.store.status(sweep_id).trials.model_dump()
            counts["failed" if lost else "done"] += len(members)
            update = Update(
                header=self._header(sweep_id),
                counts=TrialCounts(**counts),
                started=True,
                members=members,
            )
            if lost:
                self._queue.save([update])
                continue
            records = [_record(n, seed, error(d, n, seed)) for n, seed in trials]
            assert self._queue.claim("job", job)
            assert self._queue.commit("job", job, records, versions={}, updates=[update])

    def finish(self, sweep_id):
        results = self.store.results(sweep_id).model_dump_json()
        assert self._queue.finish(self._header(sweep_id), results, None)

    def run(self, error=falling, **options):
        self.train(sweep_id := self.submit(**options), error, dims=options.get("dims", DIMS))
        self.finish(sweep_id)
        return sweep_id

    def exported(self, sweep_id):
        """Waits for the export, and gives the results as the API would."""
        try:
            until(lambda: not self.store.status(sweep_id).mlflow_backlog, seconds=120)
        except TimeoutError:
            pytest.fail(self.exporter.log[-4000:])
        return self.store.results(sweep_id).model_dump(mode="json")


def _record(n, seed, error):
    return TrialRecord(
        n=n,
        seed=seed,
        state="done" if math.isfinite(error) else "diverged",
        train_error=error,
        test_error=error,
        param_norm=1 + n / 3,
        seconds=0.1,
        extras={"norm_layer_1": n / 7},
        trace=Trace(steps=(1, 10), loss=(1.0 + seed, 0.5), norm=(2.0, 3.0)),
    )


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(mlflow):
    with Proxy(mlflow.url) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def bystander(mlflow):
    return mlflow.post("runs/create", experiment_id="0")["run"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, proxy, bystander):
    with ExitStack() as held:
        yield Lab(
            tmp_path_factory.mktemp("lab"),
            held,
            MLFLOW_TRACKING_URI=proxy.url,
            MLFLOW_TRACKING_USERNAME="ada",
            MLFLOW_RUN_ID=bystander["info"]["run_id"],
            NSTAR_MLFLOW_PUBLIC_URL="https://lab.example/mlflow/",
        )


def test_a_sweep_becomes_three_levels_of_runs(lab, mlflow):
    sweep_id = lab.run(name="three levels")
    results = lab.exported(sweep_id)
    runs = mlflow.assert_shows(sweep_id, results)
    sweep, arm, at_16 = runs[None, None], runs["cnn", None], runs["cnn", 16]

    assert sweep["metrics"] == {"exponent/cnn": results["arms"]["cnn"]["exponent"]["value"]}
    assert json.loads(mlflow.artifact(sweep, "results.json")) == results
    assert mlflow.artifact(sweep, "n_star.png").startswith(b"\x89PNG")
    assert SweepSpec.parse(mlflow.artifact(sweep, "spec.yaml")) == lab.store.spec(sweep_id)
    assert arm["params"]["model.init"] == "pooling"
    assert arm["tags"]["nstar.priors"] == " ".join(results["arms"]["cnn"]["priors"]) != ""
    assert results["arms"]["cnn"]["warnings"]
    for warning in results["arms"]["cnn"]["warnings"]:
        assert arm["tags"][f"nstar.warning.{warning['code']}"] == warning["message"]
        assert warning["code"] in sweep["tags"]["mlflow.note.content"]
    assert mlflow.history(at_16, "norm_layer_1") == [(n, n / 7) for n in SIZES]
    assert at_16["tags"]["nstar.trace_n"] == "64"
    assert {run["tags"]["nstar.owner"] for run in (sweep, arm, at_16)} == {"operator"}
    assert mlflow.history(at_16, "trace/loss") == [(1, 2.0), (10, 0.5)]
    assert mlflow.artifact(at_16, "trace.csv").splitlines()[-1] == b"64,2,10,0.5,3.0"

    experiment = mlflow.get("experiments/get-by-name", experiment_name="three levels")["experiment"]
    route = f"#/experiments/{experiment['experiment_id']}/runs/{sweep['run_id']}"
    route += "?workflowType=machine_learning"
    exponent = results["arms"]["cnn"]["exponent"]["value"]
    assert (
        sweep["tags"]["mlflow.note.content"]
        .splitlines()[2]
        .startswith(f"| cnn&emsp; | {exponent:.2f}")
    )
    assert lab.store.status(sweep_id).links.mlflow == f"https://lab.example/mlflow/{route}"


@pytest.mark.parametrize(
    ("field", "values", "steps"),
    [("training.steps", [300, 20], [20, 300]), ("task.noise", [0.5, 2.0], [1, 2])],
)
def test_another_axis_has_a_run_and_a_step_for_each_value(lab, mlflow, field, values, steps):
    sweep_id = lab.submit(dims=[8], axis={"field": field, "values": values})
    xs = lab.store.spec(sweep_id).values_of("cnn")
    lab.train(sweep_id, lambda x, n, seed: falling(8 * (1 + xs.index(x)), n, seed), dims=xs)
    lab.finish(sweep_id)
    thresholds = lab.exported(sweep_id)["arms"]["cnn"]["thresholds"]
    runs = mlflow.runs(sweep_id)
    assert set(runs) == {(None, None), ("cnn", None), *(("cnn", x) for x in values)}
    n_star = [(step, at["n"]) for step, at in zip(steps, thresholds, strict=True)]
    assert mlflow.history(runs["cnn", None], "n_star") == n_star
    assert mlflow.history(runs["cnn", None], "x") == list(zip(steps, xs, strict=True))
    for x in xs:
        run = runs["cnn", x]
        assert (run["run_name"], run["tags"]["nstar.d"]) == (f"cnn {field}={x}", "8")
        assert float(run["params"][field]) == x
        assert run["tags"]["nstar.trace_n"]


def test_the_client_process_is_started_again_and_ends_with_its_exporter(tmp_path, mlflow):
    with ExitStack() as held:
        lab = Lab(tmp_path, held, MLFLOW_TRACKING_URI=mlflow.url)
        exporter = psutil.Process(lab.exporter.process.pid)
        until(exporter.children)[0].kill()
        sweep_id = lab.run()
        mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
        (client,) = exporter.children()
        exporter.kill()
        until(lambda: not client.is_running() or client.status() == psutil.STATUS_ZOMBIE)


def test_an_arm_shows_its_base_its_expectation_and_the_usual_laws(lab, mlflow):
    arms = {"ols": {"model": {"kind": "linear"}, "expect": {"base": 1.2}}}
    fields = {"arms": arms, "dims": [8, 12, 16, 20, 24], "target_error": 0.1}
    sweep_id = lab.run(lambda d, n, seed: 0.3 * 1.2**d / n, **fields)
    arm = mlflow.assert_shows(sweep_id, lab.exported(sweep_id))["ols", None]
    assert arm["metrics"]["base"] == pytest.approx(1.2)
    assert arm["metrics"]["expectation_constant"] == pytest.approx(3)
    assert arm["tags"]["nstar.expectation"] == "consistent"
    assert "x log x" in arm["tags"]["nstar.laws_rejected"]


def test_floats_arrive_exactly_and_neither_a_bound_nor_infinity_is_a_value(lab, mlflow):
    errors = {8: 888.33, 64: 7.5e-05, 512: 1e-300}
    sweep_id = lab.run(lambda d, n, seed: errors[n] if d == 8 else math.inf if n == 8 else 0.9)
    runs = mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
    assert mlflow.history(runs["cnn", 8], "test_error") == list(errors.items())
    table = csv.DictReader(io.StringIO(mlflow.artifact(runs[None, None], "trials.csv").decode()))
    assert {float(row["test_error"]) for row in table if row["d"] == "8"} == set(errors.values())
    assert mlflow.history(runs["cnn", 16], "test_error") == [(64, 0.9), (512, 0.9)]
    assert [d for d, _ in mlflow.history(runs["cnn", None], "n_star")] == [8]
    assert runs["cnn", 16]["tags"]["nstar.censored"] == "n* is above 512"


def test_any_label_and_name_is_logged_as_text(lab, mlflow):
    labels = ["cnn (k=3)*", "cnn (k=3)+", "<script>", "=1+1", "模型", "../it's"]
    name = 'it\'s `50%` "new" / 模型'
    sweep_id = lab.run(name=name, labels=labels)
    runs = mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
    assert [runs[label, None]["run_name"] for label in labels] == labels
    assert len(runs[None, None]["metrics"]) == len(labels)
    assert "<script>" not in runs[None, None]["tags"]["mlflow.note.content"]
    assert mlflow.get("experiments/get-by-name", experiment_name=name)


def test_long_and_odd_names_fit_mlflow_and_stay_distinct():
    texts = [
        "x" * 7000,
        "x" * 7001,
        "模" * 300,
        " ",
        "  ",
        "a\0b",
        "a\ufffdb",
        ".",
        "..",
        "a/",
        "a_",
    ]
    for convert, limit in [(names.name, 250), (names.key, 200), (names.value, 5000)]:
        converted = list(map(convert, texts))
        assert len(set(converted)) == len(texts)
        assert all(len(text) <= limit and "\0" not in text for text in converted)


def test_two_sweeps_of_one_name_get_runs_of_their_own_and_touch_no_other(lab, mlflow, bystander):
    ids = [lab.submit("twins"), lab.submit("twins")]
    for sweep_id, scale in zip(ids, (1, 2), strict=True):
        lab.train(sweep_id, lambda *trial, scale=scale: scale * falling(*trial))
    for sweep_id in ids:
        lab.finish(sweep_id)
    for sweep_id in ids:
        mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
    now = mlflow.get("runs/get", run_id=bystander["info"]["run_id"])["run"]
    assert flat_run(now) == flat_run(bystander)
    assert not list(lab.folder.rglob("mlruns"))


def test_a_running_sweep_shows_final_values_only(lab, mlflow, proxy):
    proxy.down = True
    sweep_id = lab.submit()
    lab.train(sweep_id, dims=[8])
    lab.train(sweep_id, lambda *trial: 99.0, dims=[16], seeds=[0])
    proxy.down = False
    lab.exported(sweep_id)
    runs = mlflow.runs(sweep_id)
    assert {run["status"] for run in runs.values()} == {"RUNNING"}
    assert [place for place, run in runs.items() if run["metrics"]] == [("cnn", 8)]

    lab.train(sweep_id, dims=[16], seeds=[1, 2])
    lab.finish(sweep_id)
    mlflow.assert_shows(sweep_id, lab.exported(sweep_id))


def test_a_cancelled_sweep_reads_killed_and_its_retry_replaces_what_changed(lab, mlflow):
    sweep_id = lab.submit()
    lab.train(sweep_id, dims=[8])
    lab.train(sweep_id, lambda *trial: 4 * falling(*trial), dims=[16], seeds=[0])
    lab.store.cancel(sweep_id)
    first = lab.exported(sweep_id)
    before = mlflow.assert_shows(sweep_id, first, status="KILLED")

    lab.store.retry(sweep_id)
    lab.train(sweep_id, dims=[16], seeds=[1, 2])
    lab.finish(sweep_id)
    second = lab.exported(sweep_id)
    exponent = second["arms"]["cnn"]["exponent"]["value"]
    assert exponent < first["arms"]["cnn"]["exponent"]["value"]  # the old one must not outrank it
    after = mlflow.assert_shows(sweep_id, second, view="ACTIVE_ONLY")
    assert after[None, None]["metrics"]["exponent/cnn"] == exponent
    kept = {place for place, run in after.items() if run["run_id"] == before[place]["run_id"]}
    assert kept == {(None, None), ("cnn", 8)}


def test_a_partial_sweep_fails_only_the_runs_that_lost_trials(lab, mlflow):
    sweep_id = lab.submit()
    lab.train(sweep_id, dims=[8])
    lab.train(sweep_id, dims=[16], lost=True)
    lab.finish(sweep_id)
    lab.exported(sweep_id)
    assert {place: run["status"] for place, run in mlflow.runs(sweep_id).items()} == {
        (None, None): "FAILED",
        ("cnn", None): "FAILED",
        ("cnn", 8): "FINISHED",
        ("cnn", 16): "FAILED",
    }


def test_a_sweep_that_ends_with_no_trial_is_closed(lab, mlflow):
    lab.store.cancel(sweep_id := lab.submit())
    lab.exported(sweep_id)
    assert {run["status"] for run in mlflow.runs(sweep_id).values()} == {"KILLED"}


def test_the_backlog_and_the_cause_show_while_mlflow_is_down(lab, mlflow, proxy):
    proxy.down = True
    sweep_id = lab.run()
    until(lambda: proxy.url in (lab.store.health()["mlflow"].detail or ""))
    assert lab.store.status(sweep_id).mlflow_backlog == len(DIMS) * len(SIZES) * SEEDS
    proxy.down = False
    mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
    until(lambda: lab.store.health()["mlflow"].up)


def test_ui_catches_up_a_server_that_was_down_and_shows_no_password(tmp_path, mlflow):
    uri = mlflow.url.replace("://", "://ada:hunter2@")
    with Store.open(Settings(home=tmp_path)) as store:
        sweep_id = store.submit(SweepSpec.parse(json.dumps(tiny_spec(name="left behind")))).id
        env = environment(tmp_path, MLFLOW_TRACKING_URI=uri, BROWSER="true")
        ui = subprocess.run([NSTAR, "ui"], env=env, capture_output=True, text=True, check=True)
        assert "hunter2" not in ui.stdout + ui.stderr
        assert store.status(sweep_id).links.mlflow.startswith(f"{mlflow.url}/#/")
    assert mlflow.runs(sweep_id)[None, None]["status"] == "SCHEDULED"


def test_a_lost_reply_doubles_nothing(lab, mlflow, proxy):
    calls = Counter()
    lost = {
        ("experiments/create", 1),
        ("runs/create", 3),
        ("runs/log-batch", 4),
        ("runs/update", 1),
    }

    def lose_reply(path):
        calls[route := path.removeprefix("/api/2.0/mlflow/")] += 1
        return (route, calls[route]) in lost

    proxy.lose_reply = lose_reply
    sweep_id = lab.run()
    mlflow.assert_shows(sweep_id, lab.exported(sweep_id))
    proxy.lose_reply = lambda path: False
    assert all(calls[route] >= count for route, count in lost)


def test_a_deleted_experiment_returns_with_the_live_sweep_alone(lab, mlflow):
    lab.exported(old := lab.run(name="deleted"))
    lab.train(live := lab.submit("deleted"), dims=[8])
    lab.exported(live)
    mlflow.post("experiments/delete", experiment_id=mlflow.runs(live)[None, None]["experiment_id"])
    lab.train(live, dims=[16])
    lab.finish(live)
    mlflow.assert_shows(live, lab.exported(live))
    assert mlflow.runs(old, view="ACTIVE_ONLY") == {}


def _experiment_of(mlflow, sweep_id):
    its = mlflow.runs(sweep_id, view="ACTIVE_ONLY")[None, None]["experiment_id"]
    return mlflow.get("experiments/get", experiment_id=its)["experiment"]["name"]


@pytest.mark.parametrize("obstacle", ["hidden", "read-only", "deleted", "elsewhere", "unwritable"])
def test_a_colleagues_experiment_of_the_same_name_is_left_alone(
    lab, mlflow, proxy, tmp_path, monkeypatch, obstacle
):
    name = f"theirs-{obstacle}"
    (file := tmp_path / "file").touch()
    places = {"elsewhere": tmp_path / "on their machine", "unwritable": file}
    place = {"artifact_location": places[obstacle].as_uri()} if obstacle in places else {}
    theirs = mlflow.post("experiments/create", name=name, **place)["experiment_id"]
    if obstacle == "deleted":
        mlflow.post("experiments/delete", experiment_id=theirs)
    before = mlflow.get("experiments/get", experiment_id=theirs)

    def answer(path, body):
        hidden = path.endswith("experiment_name=theirs-hidden")
        creates = path.endswith("runs/create") and json.loads(body)["experiment_id"] == theirs
        if hidden or (creates and obstacle == "read-only"):
            return 403, {"error_code": "PERMISSION_DENIED", "message": "Permission denied"}
        return None

    monkeypatch.setattr(proxy, "answer", answer)
    for _ in range(1 + (obstacle == "unwritable")):
        results = lab.exported(sweep_id := lab.run(name=name, dims=[8]))
        runs = mlflow.assert_shows(sweep_id, results, view="ACTIVE_ONLY")
        assert json.loads(mlflow.artifact(runs[None, None], "results.json")) == results
        assert _experiment_of(mlflow, sweep_id) == f"{name} (ada)"
        assert runs[None, None]["run_id"] in lab.store.status(sweep_id).links.mlflow
    assert mlflow.runs(sweep_id).keys() == runs.keys()  # the last made none in the other
    assert mlflow.get("experiments/get", experiment_id=theirs) == before
    assert not places["elsewhere"].exists()


def test_an_experiment_that_others_made_is_shared_where_that_works(lab, mlflow):
    mlflow.post("experiments/create", name="ours together")
    lab.exported(sweep_id := lab.run(name="ours together", dims=[8]))
    assert _experiment_of(mlflow, sweep_id) == "ours together"


@pytest.mark.slow
def test_on_databricks_an_experiment_is_a_path_in_the_users_folder(tmp_path, mlflow):
    """The stand-in knows its user, and takes only paths whose folder exists."""

    def answer(path, body):
        if path.startswith("/api/2.0/preview/scim/v2/Me"):
            return 200, {"userName": "ada@lab.example"}
        if not path.endswith("experiments/create"):
            return None
        folder = (asked := json.loads(body))["name"].rpartition("/")[0]
        if folder not in ("/Shared", "/Users/ada@lab.example"):
            code = "RESOURCE_DOES_NOT_EXIST" if folder else "INVALID_PARAMETER_VALUE"
            return 400, {"error_code": code, "message": "No such folder"}
        return 200, mlflow.post("experiments/create", **asked, artifact_location=tmp_path.as_uri())

    with Proxy(mlflow.url) as databricks, ExitStack() as held:
        databricks.answer = answer
        login = {"DATABRICKS_HOST": databricks.url, "DATABRICKS_TOKEN": "made-up"}
        lab = Lab(tmp_path, held, MLFLOW_TRACKING_URI="databricks", **login)
        for name, experiment in {
            "parity": "/Users/ada@lab.example/parity",
            "/Shared/parity": "/Shared/parity",
            "/no/folder": f"/Users/ada@lab.example/{names.file('/no/folder')}",
        }.items():
            mlflow.assert_shows(sweep_id := lab.run(name=name, dims=[8]), lab.exported(sweep_id))
            assert _experiment_of(mlflow, sweep_id) == experiment


@pytest.mark.parametrize(
    "uri",
    [
        None,
        pytest.param("sqlite:///runs.db", marks=pytest.mark.slow),
        pytest.param("file:{}/runs", marks=pytest.mark.slow),
    ],
)
def test_a_store_that_is_written_directly_is_served_with_its_artifacts(tmp_path, uri):
    folder = tmp_path / "a 100% odd folder?" if uri is None else tmp_path
    folder.mkdir(exist_ok=True)
    variables = {"MLFLOW_TRACKING_URI": uri.format(folder)} if uri else {}
    with ExitStack() as held:
        lab = Lab(folder, held, **variables)
        results = lab.exported(sweep_id := lab.run())
        mlflow = held.enter_context(mlflow_server(folder, **variables))
        runs = mlflow.assert_shows(sweep_id, results)
        assert json.loads(mlflow.artifact(runs[None, None], "results.json")) == results
    assert not list(folder.rglob("mlruns"))
