"""`kill -9` of each part of a real service, and an MLflow that is away, in the middle of sweeps."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

import nstar
from tests.support.crashes import MEASURED, Witness, outcome
from tests.support.service import Service, alive, until
from tests.support.sweeps import tiny_spec
from tests.support.tracking import Mlflow, Proxy, mlflow_server

pytestmark = pytest.mark.slow

STEPS = 10000


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    return Witness(tmp_path_factory.mktemp("witness"))


@pytest.fixture(scope="module")
def service(tmp_path_factory, witness):
    variables = {"NSTAR_WORKERS": "2", **witness.variables}
    with Service(tmp_path_factory.mktemp("crashes"), env=variables) as service:
        yield service


def kill_everything(service):
    family = service.command.family()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # frozen first, so that none tidies up
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    service.command.process.wait()
    service.start(ready=False)


@pytest.mark.timeout(900)
def test_a_sweep_survives_the_death_of_every_part(service, witness):
    spec = tiny_spec(steps=STEPS, seeds=32, samples={"min": 8, "max": 2000}, root_seed=1)
    sweep_id = service.submit(spec)
    done = 0
    for victim in ("worker", "dispatcher", "gcs_server", "api", "exporter", "mlflow", "all"):
        if victim in ("worker", "dispatcher", "gcs_server", "api"):  # wait for training to go on
            until(lambda done=done: service.status(sweep_id)["trials"]["done"] > done)
        until(lambda: witness.look(service, sweep_id, 1) or True)
        status = service.status(sweep_id)
        assert status["state"] == "running", f"The sweep ended before {victim} was killed."
        done = status["trials"]["done"]
        if victim == "all":
            kill_everything(service)
        else:
            psutil.Process(service.pid(victim)).kill()

    status = service.wait(sweep_id, exported=True)
    assert status["state"] == "succeeded"
    assert witness.repeated() == []
    results, table = outcome(service, sweep_id)
    undisturbed = nstar.run(spec)
    assert table == undisturbed.trials[list(MEASURED)].to_numpy().tolist()
    assert results == undisturbed.results.model_dump(mode="json")
    service.wait_ready()
    Mlflow(service.mlflow_url).assert_shows(sweep_id, results)


@pytest.mark.parametrize(("victim", "component"), [("gcs_server", "workers"), ("mlflow", "mlflow")])
def test_readyz_names_what_is_down_until_it_is_back(service, victim, component):
    service.wait_ready()
    process = psutil.Process(service.pid(victim))
    service.command.process.send_signal(signal.SIGSTOP)  # holds the restart back
    try:
        process.kill()
        until(lambda: not service.http.get("/readyz").json()["components"][component]["up"])
        assert service.http.get("/readyz").status_code == 503
        sweep_id = service.submit(tiny_spec(root_seed=2, name=victim))
    finally:
        service.command.process.send_signal(signal.SIGCONT)
    service.wait_ready()
    assert service.wait(sweep_id)["state"] == "succeeded"


def test_sweeps_accepted_while_ray_is_down_finish_after_a_restart_the_urgent_one_first(service):
    service.wait_ready()
    family = service.command.family()
    dispatcher = psutil.Process(service.pid("dispatcher"))
    service.command.process.send_signal(signal.SIGSTOP)
    try:
        ray = dispatcher.children(recursive=True)
        dispatcher.kill()
        until(lambda: not alive(ray))
        small = {"dims": [8], "samples": [16], "steps": 2000}
        ids = [
            service.submit(tiny_spec(**small, root_seed=100 + i, priority=int(i == 19)))
            for i in range(20)
        ]
        assert {service.status(each)["state"] for each in ids} == {"queued"}
    finally:
        service.command.process.kill()
        service.command.process.wait()
    until(lambda: not alive(family), what="the end of a killed service's processes")

    service.start(ready=False)
    statuses = [service.wait(each) for each in ids]
    assert {status["state"] for status in statuses} == {"succeeded"}
    assert min(statuses, key=lambda status: status["started_at"])["id"] == ids[-1]


def test_training_goes_on_while_mlflow_is_down_for_half_a_minute(tmp_path):
    (tmp_path / "theirs").mkdir()
    with mlflow_server(tmp_path / "theirs") as mlflow, Proxy(mlflow.url) as proxy:
        proxy.down = True
        with Service(tmp_path, env={"MLFLOW_TRACKING_URI": proxy.url}).start(
            ready=False
        ) as service:
            back_at = time.monotonic() + 30
            sweep_id = service.submit(tiny_spec())
            assert service.wait(sweep_id)["state"] == "succeeded"
            time.sleep(max(0, back_at - time.monotonic()))
            assert service.status(sweep_id)["mlflow_backlog"] == 27
            assert proxy.url in service.http.get("/readyz").text

            proxy.down = False
            status = service.wait(sweep_id, exported=True)
            assert status["links"]["mlflow"].startswith(proxy.url)
            mlflow.assert_shows(sweep_id, service.get(f"/v1/sweeps/{sweep_id}/results"))
