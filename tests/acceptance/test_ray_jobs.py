"""`ray job submit -- nstar run` on a cluster where nothing else of nstar runs."""

import re
import subprocess
from pathlib import Path

import pytest

from nstar.settings import Settings
from nstar_services.store import Store
from tests.support import plugins
from tests.support.network import Network, needs_namespaces
from tests.support.service import NSTAR, Command, environment, until
from tests.support.sweeps import tiny_spec, write_spec
from tests.support.tracking import mlflow_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), needs_namespaces]


def test_the_line_in_the_docs_runs_and_its_results_outlive_the_cluster(tmp_path):
    docs = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    (line,) = re.findall(r"^ray job submit .*", docs, re.MULTILINE)
    project, home = tmp_path / "project", tmp_path / "home"
    plugins.write(project, plugins.LINEAR_TASK)
    env = environment(home, RAY_AUTH_TOKEN="r" * 32)
    linear = {"linear": {"model": {"kind": "linear"}}}
    jobs = [
        (tiny_spec(), ""),
        (tiny_spec(task={"kind": "plane", "noise": 0.1}, arms=linear), " --plugin mine.py"),
    ]
    with Network(tmp_path, ["head"]) as network:
        head = network["head"]
        node = head.command(NSTAR, "node", "--head", "--no-dispatcher", "--num-cpus=1")
        with Command(node, env=env, folder=tmp_path) as cluster:
            until(lambda: "Ray runtime started" in cluster.log, what="Ray")
            for spec, options in jobs:
                write_spec(project, spec, "spec.yaml")
                submit = head.command("sh", "-c", line + options, folder=project)
                job = subprocess.run(submit, env=env, capture_output=True, text=True)
                assert job.returncode == 0, job.stdout + job.stderr

    with Store.open(Settings(home=home)) as store, mlflow_server(tmp_path) as mlflow:
        statuses = store.sweeps().items
        assert len(statuses) == len(jobs)
        for status in statuses:
            mlflow.assert_shows(status.id, store.results(status.id).model_dump(mode="json"))
