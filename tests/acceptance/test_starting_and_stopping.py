"""`nstar serve`, `run` and `ui` when ports are taken and people press Ctrl-C."""

import json
import signal
import socket
import subprocess

import pytest

from nstar.settings import Settings
from nstar_services.store import Store
from nstar_services.supervisor.claims import live_service, service_on_same_database
from tests.support.service import NSTAR, Command, Service, alive, environment, free_port, until
from tests.support.sweeps import tiny_spec, write_spec
from tests.support.tracking import Mlflow


def refusal(command, home):
    ended = subprocess.run(command, env=environment(home), capture_output=True, text=True)
    assert ended.returncode == 1, ended.stderr
    assert "Traceback" not in ended.stderr
    return " ".join(ended.stderr.split())


def statuses(home):
    with Store.open(Settings(home=home)) as store:
        return list(store.sweeps(limit=10, offset=0).items)


@pytest.mark.parametrize(
    ("command", "option", "other"),
    [
        ("serve", "--port", "--mlflow-port"),
        ("serve", "--mlflow-port", "--port"),
        ("ui", "--port", None),
    ],
)
def test_a_taken_port_is_named_with_the_option_that_changes_it(tmp_path, command, option, other):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ports = [option, str(port), *([other, str(free_port())] if other else [])]
        message = refusal([NSTAR, command, *ports], tmp_path)
    assert f"Port {port} is already in use on 127.0.0.1. Choose another with {option}." in message


def test_a_home_has_one_service_and_ctrl_c_ends_all_of_it(tmp_path):
    with Service(tmp_path) as service:
        settings = Settings(home=service.home)
        assert live_service(settings) == service_on_same_database(settings) == service.url
        elsewhere = Settings(home=service.home, database_url=f"sqlite:///{tmp_path}/other.db")
        assert service_on_same_database(elsewhere) is None
        ports = ["--port", str(free_port()), "--mlflow-port", str(free_port())]
        assert service.url in refusal([NSTAR, "serve", *ports], service.home)

        sweep_id = service.submit(tiny_spec(steps=10**6))
        service.pid("worker")
        family = service.command.family()
        assert service.stop(signal.SIGINT) == 0
        assert not alive(family)
        assert live_service(settings) is None
        assert [(each.id, each.ended) for each in statuses(service.home)] == [(sweep_id, False)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_the_next_carries_on(tmp_path, number):
    home = tmp_path / "home"
    command = [NSTAR, "run", write_spec(tmp_path, tiny_spec(steps=8000, seeds=16))]
    with Command(command, env=environment(home, NSTAR_WORKERS="1"), folder=tmp_path) as run:
        run.pid("worker")
        until(lambda: statuses(home)[0].trials.done)
        family = run.family()
        assert run.stop(number) != 0
        until(lambda: not alive(family), seconds=30 if number == signal.SIGKILL else 0.1)
        assert "Traceback" not in run.log
    kept = statuses(home)[0].trials.done
    subprocess.run(command, env=environment(home), check=True, capture_output=True)
    latest = statuses(home)[0]
    assert (latest.state, latest.trials.done) == ("succeeded", 9 * 16)
    if number == signal.SIGKILL:  # it had no chance to cancel its sweep, which is taken up
        assert len(statuses(home)) == 1
    else:
        assert latest.trials.cached >= kept


@pytest.mark.slow
def test_two_runs_at_once_on_a_new_home_both_finish_and_the_ui_shows_them(tmp_path):
    home, port = tmp_path / "home", free_port()
    env = environment(home, BROWSER="true")
    runs = [
        subprocess.Popen(
            [NSTAR, "run", write_spec(tmp_path, tiny_spec(root_seed=i), f"{i}.json"), "--json"],
            env=env,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        for i in range(2)
    ]
    with Command([NSTAR, "ui", "--port", str(port)], env=env, folder=tmp_path) as ui:
        printed = [json.loads(run.communicate()[0]) for run in runs]
        assert [run.returncode for run in runs] == [0, 0]
        mlflow = Mlflow(f"http://127.0.0.1:{port}")
        until(lambda: mlflow.url in ui.log)
        with Store.open(Settings(home=home)) as store:
            for status in statuses(home):
                mlflow.assert_shows(status.id, printed[store.spec(status.id).root_seed])
                assert status.links.mlflow.startswith(mlflow.url)
    assert not (tmp_path / "mlruns").exists()
