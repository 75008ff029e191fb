"""Whole runs under strace, with no guard inherited, on a machine that has loopback only."""

import ipaddress
import json
import re
import shutil
import subprocess

import pytest

from tests.support.network import Machine, needs_namespaces
from tests.support.service import NSTAR, Command, environment, until
from tests.support.sweeps import tiny_spec, write_spec

pytestmark = [
    pytest.mark.slow,
    needs_namespaces,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]

ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')


def traced(tmp_path, *command):
    calls = "trace=connect,sendto,sendmsg,sendmmsg,bind"
    return ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", tmp_path / "calls", *command]


def unguarded(tmp_path):
    (tmp_path / "user").mkdir()
    env = environment(tmp_path / "home", HOME=str(tmp_path / "user"))
    return {k: v for k, v in env.items() if not k.startswith(("RAY_", "MLFLOW_"))}


def assert_loopback_only(tmp_path):
    """Nothing is contacted or listened on but loopback, and no name is looked up.

    Returns how many addresses the trace holds."""
    found = 0
    for line in (tmp_path / "calls").read_text(errors="replace").splitlines():
        for port, text in ADDRESS.findall(line):
            address = ipaddress.ip_address(text)
            address = getattr(address, "ipv4_mapped", None) or address
            probes_a_port = "bind(" in line and address.is_unspecified and port == "0"
            assert address.is_loopback or probes_a_port, line
            assert port != "53", line
            found += 1
    return found


@pytest.mark.parametrize("ray", [{}, {"RAY_ADDRESS": "local"}], ids=["local", "ray"])
def test_a_whole_run_stays_on_loopback(tmp_path, ray):
    command = traced(tmp_path, NSTAR, "run", write_spec(tmp_path, tiny_spec()), "--json")
    with Machine() as machine:
        run = subprocess.run(
            machine.command(*command, folder=tmp_path),
            env=unguarded(tmp_path) | ray,
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0, run.stderr
    assert len(json.loads(run.stdout)["arms"]["cnn"]["thresholds"]) == 3
    assert (assert_loopback_only(tmp_path) > 10) == bool(ray)  # Ray's own connections
    assert "SCM_RIGHTS" in (tmp_path / "calls").read_text(errors="replace")  # a worker's fork
    assert not list((tmp_path / "user").glob(".ray*"))


def test_a_service_stays_on_loopback(tmp_path):
    env, spec = unguarded(tmp_path), write_spec(tmp_path, tiny_spec())
    with Machine() as machine:
        command = machine.command(*traced(tmp_path, NSTAR, "serve"), folder=tmp_path)
        with Command(command, env=env, folder=tmp_path) as service:
            try:
                until(lambda: "MLflow: http" in service.log, what="MLflow's UI")
                client = machine.command(NSTAR, "run", spec, folder=tmp_path)
                subprocess.run(client, env=env, check=True, capture_output=True)
            finally:
                service.family()[1].terminate()  # strace does not pass signals on
                service.process.wait(60)
    assert assert_loopback_only(tmp_path) > 10
