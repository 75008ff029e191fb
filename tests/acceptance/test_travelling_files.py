"""Files on a client reach a cluster of two nodes, and no two of the machines share a disk."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import nstar
from nstar.settings import Settings
from nstar_services.store import Store
from tests.support.data_files import rows, table_spec, write_pictures
from tests.support.network import Network, needs_namespaces
from tests.support.service import NSTAR, Command, environment, until
from tests.support.sweeps import write_spec

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), needs_namespaces]

MACHINES = ("head", "worker", "client")
PLUGIN = """
import socket
from pathlib import Path

import numpy as np

import nstar


@nstar.task("taught")
def taught(n, d, rng):
    assert socket.gethostname() != "head"
    teacher = np.loadtxt("teachers/w.txt") * float(Path(__file__).with_name("scale").read_text())
    x = rng.standard_normal((n, d))
    return x, x @ teacher[:d]
"""


def test_files_travel_by_nstar_submit_and_by_ray_job_submit(tmp_path, monkeypatch):
    docs = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    (job,) = re.findall(r"^ray job submit .*", docs.replace("127.0.0.1", "head"), re.MULTILINE)
    disks = {name: tmp_path / name for name in MACHINES}
    (project := disks["client"] / "project").joinpath("teachers").mkdir(parents=True)
    (project / "teachers" / "w.txt").write_text("1 -2")
    (project / "scale").write_text("3")
    (project / "mine.py").write_text(PLUGIN)
    write_pictures(project / "pets")
    monkeypatch.chdir(project)
    secrets = {"RAY_AUTH_TOKEN": "r" * 32, "RAY_AUTH_MODE": "token", "NSTAR_TOKEN": "n" * 32}
    # The head's data folder has a namesake, which is not the client's file.
    (disks["head"] / "data").mkdir(parents=True)
    (disks["head"] / "data" / "rows.csv").write_bytes(rows(0))
    disks["worker"].mkdir()
    env = {name: environment(disks[name] / "home", **secrets) for name in MACHINES}
    env["head"] |= {"NSTAR_DATA_DIR": str(disks["head"] / "data"), "NSTAR_FLUSH_SECONDS": "0.1"}

    with Network(tmp_path, MACHINES) as network, ExitStack() as stack:
        for name in MACHINES:
            for other in set(MACHINES) - {name}:
                network[name].run("mount", "-t", "tmpfs", "tmpfs", disks[other])

        def start(name, *words, ready, **variables):
            line = network[name].command(*words)
            command = stack.enter_context(Command(line, env=env[name] | variables, folder=tmp_path))
            until(lambda: ready in command.log or command.process.poll(), what=ready)

        def on_client(line, spec):
            """The errors of the sweep that the line runs."""
            write_spec(project, spec, "spec.yaml")
            words = network["client"].command("sh", "-c", line, folder=project)
            done = subprocess.run(words, env=env["client"], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            with Store.open(Settings(home=disks["head"] / "home")) as store:
                (status,) = store.sweeps(limit=1).items
                assert (status.state, status.trials.cached) == ("succeeded", 0)
                return list(store.table(status.id).test_error)

        def here(spec):
            return list(nstar.run(spec, progress=False).trials.test_error)

        up, table = "Ray runtime started", table_spec("rows.csv")
        head = ["--head", "--no-dispatcher", "--num-cpus=0", "--dashboard-host=0.0.0.0"]
        start("head", NSTAR, "node", *head, ready=up)
        start("worker", NSTAR, "node", "--address", "head:6379", "--num-cpus=1", ready=up)
        (project / "rows.csv").write_bytes(rows(1))
        assert on_client(job, table) == here(table)

        dispatcher = [sys.executable, "-m", "nstar_services.dispatcher"]
        start("head", NSTAR, "api", "--host", "0.0.0.0", ready="")
        start("head", *dispatcher, ready="Took the lead", RAY_ADDRESS="head:6379")
        health = network["client"].command("curl", "-sf", "http://head:8000/healthz")
        until(lambda: subprocess.run(health, capture_output=True).returncode == 0, what="the API")
        submit = "nstar submit spec.yaml --wait --url http://head:8000"
        (project / "rows.csv").write_bytes(rows(2))
        assert on_client(submit, table) == here(table)
        pictures = table | {"task": {"kind": "images", "file": "pets"}, "dims": [4, 16]}
        assert on_client(submit, pictures) == here(pictures)

        # The service's dispatcher runs this job's sweep, and its workers are not the job's.
        taught = table | {"task": {"kind": "taught", "noise": 0.5}}
        found = on_client(f"{job} --plugin mine.py", taught)
    monkeypatch.setenv("NSTAR_PLUGINS", str(project / "mine.py"))
    assert found == here(taught)
    entries = (disks["worker"] / "home" / "files").glob("*.held")
    assert len(list(entries)) == 4
