"""A Ray cluster of separate node processes, all on loopback."""

import json
import secrets
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.service import Command, alive, environment, free_port, until

# `ray start` takes any loopback address to mean the machine's public one, so this goes under it.
_NODE = """
import json, signal, sys

from nstar.settings import Settings
from nstar_services.guards import guard_ray

guard_ray(Settings(), embedded=True)
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
parameters = RayParams(
    node_ip_address="127.0.0.1", object_store_memory=80 * 2**20, no_monitor=True,
    include_log_monitor=False, include_dashboard=False, **options,
)
node = Node(parameters, head="gcs_address" not in options, spawn_reaper=False)
print("node is up", flush=True)
signal.pause()
"""


class RayCluster:
    """``env`` is what a client needs to join. ``start`` brings up the head, ``add_node`` more."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="nstar-ray-", dir="/tmp"))
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.env = {"RAY_ADDRESS": self.address, **self._shared}
        self.nodes = []

    def start(self, *, cpus=0, gpus=0, env=None):
        return self._node(cpus, gpus, env, gcs_server_port=self._port)

    def add_node(self, *, cpus=1, gpus=0, memory=None, env=None):
        return self._node(cpus, gpus, env, memory=memory, gcs_address=self.address)

    def start_autoscaling(self, version, *, env=None):
        """A head with no CPUs, whose autoscaler has two kinds of node to start."""
        script = Path(__file__).with_name("autoscaling.py")
        return self._run(["-P", str(script), version, str(self._port)], env)

    def _node(self, cpus, gpus, env, **options):
        options |= {"num_cpus": cpus, "num_gpus": gpus, "temp_dir": str(self.folder)}
        return self._run(["-c", _NODE, json.dumps(options)], env)

    def _run(self, arguments, env):
        quick = {"RAY_enable_metrics_collection": "0", "RAY_event_log_reporter_enabled": "0"}
        quick["RAY_worker_niceness"] = "0"
        variables = environment(self.folder / "home", **self._shared | quick | (env or {}))
        arguments = [sys.executable, *arguments]
        self.nodes.append(node := Command(arguments, env=variables, folder=self.folder))

        def up():
            assert node.process.poll() is None, node.log
            return "node is up" in node.log

        until(up, what="a Ray node")
        return node

    def kill(self, node):
        """As if its machine lost power."""
        family = node.family()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        node.process.wait()
        until(lambda: not alive(family), what="a node's end")
        self.nodes.remove(node)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes[::-1]:
            self.kill(node)
        shutil.rmtree(self.folder, ignore_errors=True)
