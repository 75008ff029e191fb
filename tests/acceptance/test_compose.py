"""The compose file's own commands, environment and health checks, without Docker.

Each container is a process with its own network, host name and folders. The image is stood in for
by this Python environment with the Dockerfile's ENV, and PostgreSQL's image by the local server.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.network import Network, needs_namespaces
from tests.support.postgres import programs
from tests.support.service import Command, alive, environment, until
from tests.support.sweeps import tiny_spec, write_spec

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "p@ss/w:rd", "NSTAR_TOKEN": "t" * 32, "RAY_AUTH_TOKEN": "r" * 32}
LOGIN = f"Authorization: Bearer {SECRETS['NSTAR_TOKEN']}"
OLDER_TABLES = """
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

command.downgrade(_get_alembic_config("postgresql+psycopg://nstar@postgres:5432/mlflow"), "-1")
"""

pytestmark = pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")


def compose_config(variables):
    command = ["docker-compose", "--env-file", os.devnull, "--profile", "gpu", "config"]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(
        [*command, "--format", "json"], cwd=ROOT, env=env, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def config():
    resolved = compose_config(SECRETS)
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    resolved = compose_config({name: text for name, text in SECRETS.items() if name != secret})
    assert resolved.returncode != 0
    assert secret in resolved.stderr


def test_every_service_is_checked_unprivileged_and_kept_off_the_network(config):
    assert re.search(r"^USER nstar$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in config["services"].values():
        assert service["healthcheck"]["test"]
        assert "build" in service or service["user"] == "postgres"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    assert config["services"]["gpu-worker"]["profiles"] == ["gpu"]


def test_nothing_is_left_to_dockers_defaults_for_owners_and_sizes(config):
    (script,) = config["services"]["postgres"]["configs"]
    assert script["mode"] in (0o444, "0444")  # PostgreSQL's user reads it
    for service in config["services"].values():
        for mount in (each for each in service.get("volumes", []) if each["type"] == "bind"):
            assert Path(mount["source"]).is_dir()
            assert mount["read_only"]
        if "node" in (command := service.get("command") or []):
            (size,) = re.findall(r"--object-store-memory=(\d+)", " ".join(command))
            assert 75 * 2**20 <= int(size) < 0.9 * int(service["shm_size"])


def test_the_build_context_holds_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [*wheel["packages"], *wheel.get("force-include", {}), project["project"]["readme"]]
    rules = (ROOT / ".dockerignore").read_text().split()
    assert {f"!{Path(path).parts[0]}" for path in needed} <= set(rules)


class Stack:
    def __init__(self, config, folder, closing):
        self._config, self.folder, self._closing = config, folder, closing
        replicas = config["services"]["worker"]["deploy"]["replicas"]
        self.workers = [f"worker-{i}" for i in range(replicas)]
        names = ["postgres", "mlflow", "api", "head", *self.workers]
        self._network = closing.enter_context(Network(folder, names))
        self.commands = {}

    def _service(self, name):
        return self._config["services"][name.partition("-")[0]]

    def _local(self, name, text):
        """The text, with the container's own folders moved into the test's."""
        return re.sub(r"/var/lib/|/srv/", f"{self.folder / name}/", text)

    def _environment(self, name):
        block = re.search(r"^ENV ((?:.*\\\n)*.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
        image = dict(pair.split("=") for pair in shlex.split(block[1].replace("\\\n", " ")))
        given = image | self._service(name)["environment"]
        kept = {k: v for k, v in environment("").items() if k in ("PATH", "NSTAR_CACHE_DIR")}
        own = {"HOME": str(self.folder / name), "LANG": "C.UTF-8"}
        return kept | own | {key: self._local(name, text) for key, text in given.items()}

    def start(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        service = self._service(name)
        words = self._postgres() if name == "postgres" else service["command"]
        command = self._network[name].command(
            *(self._local(name, word) for word in words), folder=self.folder / name
        )
        self.commands[name] = self._closing.enter_context(
            Command(["setsid", *command], env=self._environment(name), folder=self.folder / name)
        )

    def _postgres(self):
        """What the image's entry point does with the service's environment and its script."""
        service, folder = self._service("postgres"), self.folder / "postgres"
        given = service["environment"]
        shutil.chown(folder, "postgres")
        (folder / "password").write_text(given["POSTGRES_PASSWORD"])
        user = ["setpriv", "--reuid", service["user"], "--regid", "postgres", "--clear-groups"]
        data = ["-D", str(folder / "data")]
        login = ["-U", given["POSTGRES_USER"], "--pwfile", str(folder / "password")]
        subprocess.run([*user, programs() / "initdb", *data, *login, "-N"], check=True, cwd=folder)
        scripts = [
            self._config["configs"][each["source"]]["content"] for each in service["configs"]
        ]
        script = "\n".join([f"CREATE DATABASE {given['POSTGRES_DB']};", *scripts, ""])
        server = [*user, str(programs() / "postgres")]
        single = [*server, "--single", *data, "postgres"]
        subprocess.run(single, input=script, text=True, check=True, cwd=folder)
        with (folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")
        return [*server, *data, "-h", "*", "-k", ""]

    def run(self, name, *words, **variables):
        command = self._network[name].command(*words, folder=self.folder / name)
        env = self._environment(name) | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)

    def wait_healthy(self, name):
        def healthy():
            assert self.commands[name].process.poll() is None, self.commands[name].log
            _, first, *rest = self._service(name)["healthcheck"]["test"]
            first = programs() / first if name == "postgres" else first
            time.sleep(1)  # each check is a process, which competes with the start-up
            return self.run(name, first, *rest).returncode == 0

        until(healthy, seconds=400, what=f"the health check of {name}")

    def get(self, url, *options):
        """The reply's body, from inside the network."""
        reply = self.run("api", "curl", "-sS", "--fail-with-body", "-H", LOGIN, url, *options)
        assert reply.returncode == 0, reply.stdout + reply.stderr
        return reply.stdout

    def api(self, route, *options):
        return json.loads(self.get(f"http://localhost:8000/v1{route}", *options))

    def wait(self, sweep_id):
        def exported():
            status = self.api(f"/sweeps/{sweep_id}")
            return status["ended_at"] and not status["mlflow_backlog"] and status

        return until(exported, seconds=240, what="the sweep's end")

    def assert_in_mlflow(self, status):
        link = re.fullmatch(
            r"http://localhost:5000/#/experiments/(\d+)/.*", status["links"]["mlflow"]
        )
        query = {"experiment_ids": [link[1]], "filter": f"tags.`nstar.sweep_id` = '{status['id']}'"}
        search = "http://mlflow:5000/api/2.0/mlflow/runs/search"
        runs = json.loads(self.get(search, "--json", json.dumps(query)))["runs"]
        assert [run["info"]["status"] for run in runs] == ["FINISHED"] * 5
        (sweep,) = (run for run in runs if run["info"]["run_name"] == status["name"])
        artifact = f"http://mlflow:5000/get-artifact?run_id={sweep['info']['run_id']}&path="
        results = json.loads(self.get(artifact + "results.json"))
        assert results == self.api(f"/sweeps/{status['id']}/results")


@pytest.fixture(scope="module")
def stack(config):
    # PostgreSQL's user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="nstar-compose-") as folder, ExitStack() as closing:
        Path(folder).chmod(0o755)
        stack = Stack(config, Path(folder), closing)
        for stage in (["postgres"], ["mlflow", "api", "head"], stack.workers):
            for name in stage:
                stack.start(name)
            for name in stage:
                stack.wait_healthy(name)
        ready = ["curl", "--fail", "-H", LOGIN, "http://localhost:8000/readyz"]
        until(lambda: stack.run("api", *ready).returncode == 0, what="/readyz")
        yield stack
        for name, command in stack.commands.items():
            print(f"--- {name}\n{command.log[-3000:]}")


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_namespaces
def test_the_line_in_the_docs_runs_a_sweep_as_a_ray_job(stack):
    (line,) = re.findall(
        r"^ray job submit .*", (ROOT / "docs/cluster.md").read_text(), re.MULTILINE
    )
    project = stack.folder / "head" / "project"
    project.mkdir()
    write_spec(project, tiny_spec(name="as a job"), "spec.yaml")
    job = stack.run("head", "sh", "-c", f"cd project && {line}")
    assert job.returncode == 0, job.stdout + job.stderr
    (status,) = (each for each in stack.api("/sweeps")["items"] if each["name"] == "as a job")
    assert (status["state"], status["mlflow_backlog"]) == ("succeeded", 0)
    stack.assert_in_mlflow(status)


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_namespaces
def test_only_rays_dashboard_has_another_home(stack):
    head, real = stack.commands["head"], str(stack.folder / "head")
    for name in ("exporter", "dispatcher", "raylet"):  # the last starts workers and jobs
        assert {process.environ()["HOME"] for process in head.find(name)} == {real}
    (dashboard,) = (p for p in alive(head.family()) if "/dashboard.py" in " ".join(p.cmdline()))
    assert (Path(dashboard.environ()["HOME"]) / "ray_bootstrap_config.yaml").is_file()
    assert not (Path(real) / "ray_bootstrap_config.yaml").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_namespaces
def test_mlflow_starts_on_the_tables_of_an_older_mlflow(stack):
    stack.commands["mlflow"].stop()
    older = stack.run("mlflow", "python", "-c", OLDER_TABLES)
    assert older.returncode == 0, older.stderr
    stack.start("mlflow")
    stack.wait_healthy("mlflow")


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_namespaces
def test_a_sweep_finishes_though_a_worker_node_is_killed(stack):
    spec = tiny_spec(name="on two nodes", steps=20000, seeds=32)
    sweep_id = stack.api("/sweeps", "--data-binary", json.dumps(spec))["id"]
    victim = stack.commands[stack.workers[0]]
    until(lambda: victim.find("worker") and stack.api(f"/sweeps/{sweep_id}")["trials"]["done"])
    family = victim.family()
    for process in alive(family):
        process.send_signal(signal.SIGKILL)
    assert stack.api(f"/sweeps/{sweep_id}")["trials"]["pending"]
    status = stack.wait(sweep_id)
    assert (status["state"], status["trials"]["done"]) == ("succeeded", 9 * 32)
    stack.assert_in_mlflow(status)
