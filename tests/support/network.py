"""Machines made of Linux namespaces, on a network that leads nowhere else."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.service import until


@cache
def _possible():
    if os.geteuid() != 0 or not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    return subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode == 0


needs_namespaces = pytest.mark.skipif(not _possible(), reason="needs root and iproute2 on Linux")


class Machine:
    """Its own network, host name and mounts. It sees the host's files and processes."""

    def __init__(self):
        holder = ["unshare", "--net", "--uts", "--mount", "cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n", what="a namespace")
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *arguments, folder="/"):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, f"--wd={folder}", *map(str, arguments)]

    def run(self, *arguments):
        subprocess.run(self.command(*arguments), check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


class Network:
    """Named machines on one switch, which find each other by name."""

    def __init__(self, folder, names):
        self.machines = {}
        self._switch = switch = Machine()
        switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        addresses = {name: f"10.77.0.{i}" for i, name in enumerate(names, 2)}
        hosts = folder / "hosts"
        lines = ["127.0.0.1 localhost", *(f"{ip} {name}" for name, ip in addresses.items())]
        hosts.write_text("\n".join(lines) + "\n")
        for i, (name, ip) in enumerate(addresses.items()):
            self.machines[name] = machine = Machine()
            port = ["name", f"port{i}", "up", "master", "switch"]
            peer = ["peer", "name", "eth0", "netns", machine.pid]
            switch.run("ip", "link", "add", *port, "type", "veth", *peer)
            machine.run("ip", "address", "add", f"{ip}/24", "dev", "eth0")
            machine.run("ip", "link", "set", "eth0", "up")
            machine.run("hostname", name)
            machine.run("mount", "--bind", hosts, "/etc/hosts")
            # Ray's sessions, and its note of the latest cluster, stay off the host.
            machine.run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", "/tmp/ray")

    def __getitem__(self, name):
        return self.machines[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in [*self.machines.values(), self._switch]:
            machine.__exit__()
