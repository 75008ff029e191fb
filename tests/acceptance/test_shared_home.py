"""An array job on a home that hosts share, with the UI and the list on a login node meanwhile.

Each host mounts the home through a FUSE process of its own. So it has its own page cache and its
own locks, as on Lustre with `localflock` or NFS with `nolock`.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from tests.support.network import Machine, needs_namespaces
from tests.support.service import NSTAR, Command, environment, until

pytestmark = [
    pytest.mark.slow,
    needs_namespaces,
    pytest.mark.skipif(
        not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK)), reason="needs bindfs"
    ),
]


class Host:
    def __init__(self, name, folder, held):
        self._folder, self._held = folder, held
        self._machine = held.enter_context(Machine())
        self._machine.run("hostname", name)
        held.enter_context(self._mounted(folder / "server", folder / "home"))

    @contextmanager
    def _mounted(self, source, place):
        for folder in (source, place):
            folder.mkdir(exist_ok=True)
        mount = ["bindfs", "-f", "-o", "attr_timeout=0,entry_timeout=0", source, place]
        with subprocess.Popen(self._machine.command(*mount)) as fuse:
            try:
                table = Path(f"/proc/{self._machine.pid}/mounts")
                until(lambda: f" {place} " in table.read_text(), what="the mount")
                yield
            finally:
                fuse.terminate()

    def start(self, *arguments):
        command = self._machine.command(*arguments, folder=self._folder)
        env = environment(self._folder / "home", NSTAR_WORKERS="1")
        return self._held.enter_context(Command(command, env=env, folder=self._folder))

    def output(self, *arguments):
        command = self.start(*arguments)
        assert command.process.wait(300) == 0, command.log
        return command.log


def rows(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def assert_sound(path):
    assert rows(path, "PRAGMA journal_mode") == [("delete",)]
    assert rows(path, "PRAGMA integrity_check") == [("ok",)]


COUNTER = """
import os, sys
from nstar.settings import Settings
from nstar_services.sharing import leases
from nstar_services.store import Store
leases.LEASE_SECONDS = 8
def add(connection):
    read = "SELECT coalesce(max(content + 0), 0) FROM nstar_publications WHERE name = 'count'"
    count = connection.exec_driver_sql(read).scalar() + 1
    connection.exec_driver_sql(f"REPLACE INTO nstar_publications VALUES ('count', {count})")
    if sys.argv[1:]:  # so much that it reaches the file before the commit
        connection.exec_driver_sql("INSERT INTO nstar_publications VALUES ('', zeroblob(9000000))")
        os._exit(0)
store = Store.open(Settings())
for _ in range(40):
    store.database.run(add, write=True)
"""


def test_no_write_is_lost_and_none_of_a_dead_hosts_is_kept(tmp_path):
    with ExitStack() as held:
        hosts = [Host(f"node{i}", tmp_path, held) for i in range(3)]
        hosts[0].output(sys.executable, "-c", COUNTER, "die")
        assert (tmp_path / "server" / "nstar.db-journal").exists()
        for writer in [host.start(sys.executable, "-c", COUNTER) for host in hosts[1:] * 2]:
            assert writer.process.wait(300) == 0, writer.log
    assert_sound(database := tmp_path / "server" / "nstar.db")
    assert rows(database, "SELECT * FROM nstar_publications") == [("count", "160")]


TRIAL = """
import socket, time
from pathlib import Path
import nstar

@nstar.trial("meeting")
def meeting(n: int, d: int, folder: str, scale: float = 1.0):
    Path(folder, socket.gethostname()).mkdir(exist_ok=True)
    while not Path(folder, "go").exists():
        time.sleep(0.1)
    return scale * d / n
"""
EXPERIMENTS = """
import httpx
url = "http://127.0.0.1:5000/api/2.0/mlflow/experiments/search?max_results=9"
print(sorted(e["name"] for e in httpx.get(url, timeout=300, trust_env=False).json()["experiments"]))
"""


def test_array_tasks_train_at_once_while_the_login_node_looks_on(tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    (tmp_path / "own.py").write_text(TRIAL)
    for i in range(2):
        own = {"kind": "meeting", "folder": str(meeting)}
        arms = {"common": {"trial": own}, "own": {"trial": own | {"scale": 2 + i}}}
        spec = {"name": f"task{i}", "dims": [4, 8], "samples": [8, 512], "seeds": 2, "arms": arms}
        (tmp_path / f"{i}.json").write_text(json.dumps(spec))
    with ExitStack() as held:
        login, *nodes = (Host(name, tmp_path, held) for name in ("login", "node0", "node1"))
        ui = login.start(NSTAR, "ui", "--no-browser")
        tasks = [
            node.start(NSTAR, "run", f"{i}.json", "--plugin=own.py") for i, node in enumerate(nodes)
        ]

        def training():
            for task in tasks:
                assert task.process.poll() is None, task.log
            return len(list(meeting.iterdir())) == 2

        def listed():
            return json.loads(login.output(NSTAR, "list", "--json"))["items"]

        until(training, what="both nodes to train")
        assert [sweep["state"] for sweep in listed()] == ["running"] * 2
        (meeting / "go").mkdir()
        for task in tasks:
            assert task.process.wait(300) == 0, task.log
        assert {(s["trials"]["done"], s["mlflow_backlog"]) for s in listed()} == {(16, 0)}
        until(lambda: "http://" in ui.log, what="the UI")
        assert login.output(sys.executable, "-c", EXPERIMENTS) == "['Default', 'task0', 'task1']\n"
        ui.stop(signal.SIGTERM)
    assert_sound(tmp_path / "server" / "nstar.db")
    assert_sound(mlflow := tmp_path / "server" / "mlflow" / "mlflow.db")
    assert rows(mlflow, "SELECT status, count(*) FROM runs GROUP BY status") == [("FINISHED", 14)]
