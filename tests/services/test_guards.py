"""nstar applies every guard itself, before Ray or MLflow is even imported.

The real entry points run with no guard in their environment. Ray and MLflow are replaced by
modules that write down what they found and exit, so nothing could be contacted.
"""

import json
import sys

import pytest

from tests.support.service import NSTAR, Command, environment, free_port, until
from tests.support.sweeps import tiny_spec, write_spec

WITNESS = """
import json, os, pathlib
seen = dict(os.environ)
draft = pathlib.Path(__file__).with_name(str(os.getpid()))
draft.write_text(json.dumps(seen))
draft.replace(draft.with_name("seen.json"))
os._exit(1)
"""


@pytest.fixture
def witness(tmp_path):
    """Runs a command until each of the packages has been imported; returns what they found."""
    for package in ("ray", "mlflow"):
        (tmp_path / "fakes" / package).mkdir(parents=True)
        (tmp_path / "fakes" / package / "__init__.py").write_text(WITNESS)
    (tmp_path / "user" / ".ray").mkdir(parents=True)
    (tmp_path / "user" / ".ray" / "auth_token").write_text("a-token")

    def run(command, packages, **variables):
        env = environment(tmp_path / "home")
        env = {k: v for k, v in env.items() if not k.startswith(("RAY_", "MLFLOW_"))}
        env |= {"HOME": str(tmp_path / "user"), "PYTHONPATH": str(tmp_path / "fakes"), **variables}
        notes = [tmp_path / "fakes" / package / "seen.json" for package in packages]
        with Command(command, env=env, folder=tmp_path):
            until(lambda: all(note.exists() for note in notes), what=f"an import of {packages}")
        return [json.loads(note.read_text()) for note in notes]

    return run


def assert_ray_is_guarded(seen, tmp_path, *, embedded):
    assert seen["HOME"] == str(tmp_path / "user")
    assert seen["RAY_USAGE_STATS_REPORT_URL"] == ""
    assert seen["RAY_USAGE_STATS_ENABLED"] == "0"
    assert seen["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
    assert seen.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == ("0" if embedded else None)


def assert_mlflow_is_guarded(seen):
    assert seen["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert seen["MLFLOW_MODEL_CATALOG_URI"] == ""


def test_run_guards_ray_and_mlflow(witness, tmp_path):
    spec = write_spec(tmp_path, tiny_spec())
    ray, mlflow = witness([NSTAR, "run", spec], ["ray", "mlflow"], RAY_ADDRESS="local")
    assert_ray_is_guarded(ray, tmp_path, embedded=True)
    assert_mlflow_is_guarded(mlflow)


def test_serve_guards_both_though_the_environment_asks_for_telemetry(witness, tmp_path):
    command = [NSTAR, "serve", "--port", str(free_port()), "--mlflow-port", str(free_port())]
    asked = {"RAY_USAGE_STATS_ENABLED": "1", "MLFLOW_DISABLE_TELEMETRY": "false"}
    ray, mlflow = witness(command, ["ray", "mlflow"], **asked)
    assert_ray_is_guarded(ray, tmp_path, embedded=True)
    assert_mlflow_is_guarded(mlflow)


def test_the_mlflow_server_is_guarded_and_lean(witness):
    (seen,) = witness([sys.executable, "-m", "nstar_services.tracking.server"], ["mlflow"])
    assert_mlflow_is_guarded(seen)
    assert seen["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] == "false"


def test_a_cluster_node_is_guarded_and_free_to_join(witness, tmp_path):
    command = [NSTAR, "node", "--address", "127.0.0.2:6379", "--node-ip-address", "127.0.0.3"]
    (seen,) = witness(command, ["ray"], RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    assert_ray_is_guarded(seen, tmp_path, embedded=False)
    assert_mlflow_is_guarded(seen)  # for the jobs that it runs
