"""A service, its database and its MLflow, and the ways in which the soak harms them.

Only descendants of the commands that are started here get a signal.
"""

import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from tests.support.postgres import Postgres
from tests.support.service import Command, Service, alive, environment, free_port, until
from tests.support.tracking import Proxy

PATIENCE = 1800
"""Seconds for any one recovery. It only tells a hang from a slow machine."""
_PARENT = "nstar_services.executors.parent"


def _kind(process):
    """For the processes that `Command.find` has no name for."""
    words = process.cmdline()
    if _PARENT in words:
        return "keeper" if _PARENT in process.parent().cmdline() else "warm parent"
    if "nstar_services.tracking.process" in words:
        return "MLflow's client"
    if any(word.endswith("reaper.py") for word in words):
        return "reaper"
    return "Ray's other" if "/ray/" in " ".join(words) and "raylet" not in words[0] else None


class Rig:
    """``embedded`` is the default set-up. The other has PostgreSQL and an MLflow server."""

    def __init__(self, folder, chance, variables, *, embedded):
        self._stack, self._folder, self._chance = ExitStack(), Path(folder), chance
        self._variables = variables
        self.embedded = embedded
        self._seen = set()

    def __enter__(self):
        variables = dict(self._variables)
        with self._stack:
            if not self.embedded:
                self._postgres = self._stack.enter_context(Postgres())
                self._port = free_port()
                self._start_mlflow()
                self._stack.callback(lambda: self._mlflow.stop())
                self._proxy = self._stack.enter_context(Proxy(f"http://127.0.0.1:{self._port}"))
                self._proxy.handle_error = lambda *_: None  # its server is killed on purpose
                variables["NSTAR_DATABASE_URL"] = self._postgres.new_database()
                variables["MLFLOW_TRACKING_URI"] = self._proxy.url
            self.service = Service(self._folder, env=variables).start(ready=False)
            self._stack.enter_context(self.service)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)
        if error[0] is None:
            self._await_orphans()

    def _await_orphans(self):
        try:
            until(lambda: not alive(self._seen), what="every process to end")
        except TimeoutError:
            left = alive(self._seen)
            names = [process.cmdline() for process in left]
            for process in left:
                process.kill()
            raise AssertionError(f"Processes were left behind: {names}") from None

    def _start_mlflow(self):
        server = [sys.executable, "-m", "nstar_services.tracking.server", f"--port={self._port}"]
        self._mlflow = Command(
            server, env=environment(self._folder / "mlflow"), folder=self._folder
        )

    def _candidates(self, kind):
        command = self.service.command
        assert command.process.poll() is None, "The service has stopped."
        self._seen = {*alive(self._seen), *(family := alive(command.family()))}
        if kind in ("supervisor", "any"):
            return family[:1] if kind == "supervisor" else family[1:]
        if kind == "mlflow" and not self.embedded:
            return self._mlflow.family()[:1]
        if found := command.find(kind):
            return found
        workers = command.find("worker")
        for process in family:
            with suppress(psutil.Error, AttributeError):
                found += [process] * (process not in workers and _kind(process) == kind)
        return found

    def kill(self, kind):
        """As soon as there is one. What the service does not start again is started here."""

        def killed():
            with suppress(psutil.NoSuchProcess, IndexError):
                self._chance.choice(self._candidates(kind)).kill()
                return True
            return False

        until(killed, seconds=PATIENCE, what=f"a {kind} to kill")
        if kind == "supervisor":
            self._await_orphans()
            self.service.command.process.wait()
            self.service.start(ready=False)
        elif kind == "mlflow" and not self.embedded:
            self._mlflow.process.wait()
            self._start_mlflow()

    def cut_database(self):
        """Say how it was cut."""
        if self.embedded:
            return self._lock(self.service.home / "nstar.db")
        if self._chance.random() < 0.5:
            self._postgres.drop_connections()
            return "connections dropped"
        self._postgres.stop(signal.SIGKILL)
        time.sleep(self._chance.uniform(0, 3))
        self._postgres.start()
        return "PostgreSQL killed"

    def cut_mlflow(self):
        if self.embedded:
            return self._lock(self.service.home / "mlflow" / "mlflow.db")
        if self._chance.random() < 0.5:
            self._proxy.down = True
            time.sleep(self._chance.uniform(0, 3))
            self._proxy.down = False
            return "unreachable"
        losses = [True]  # the run is made, and the exporter cannot know
        self._proxy.lose_reply = lambda path: (
            path.endswith("runs/create") and losses and losses.pop()
        )
        return "a reply lost"

    def _lock(self, path):
        with closing(sqlite3.connect(path, timeout=PATIENCE, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(self._chance.uniform(0, 3))
        return "locked"
