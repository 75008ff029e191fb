"""A PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from tests.support.service import free_port, until


def programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = installed[-1] if installed else shutil.which("initdb")
    if found is None:
        # CI must not pass by skipping.
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PostgreSQL's initdb")
    return Path(found).resolve().parent


class Postgres:
    """``with Postgres() as server:``, then ``server.new_database()`` for a URL."""

    def __init__(self):
        self._programs = programs()
        # PostgreSQL refuses to run as root, and its user cannot enter pytest's folders.
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}
        self.folder = Path(tempfile.mkdtemp(prefix="nstar-pg-", dir="/tmp"))
        if self._user:
            shutil.chown(self.folder, "nobody")
        self.port = free_port()
        self.process = None
        options = ["-U", "nstar", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        create = [self._programs / "initdb", "-D", self.folder / "data", *options]
        subprocess.run(create, check=True, capture_output=True, cwd=self.folder, **self._user)

    def start(self):
        """Start it, or start it again after a crash, and wait until it answers."""
        options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", self.folder, "-c", "fsync=off"]
        command = [self._programs / "postgres", "-D", self.folder / "data", *options]

        def answers():
            # It refuses to start until the last server's backends have noticed its death.
            if self.process is None or self.process.poll() is not None:
                with (self.folder / "log").open("a") as log:
                    self.process = subprocess.Popen(
                        command, stdout=log, stderr=log, cwd=self.folder, **self._user
                    )
            try:
                return self.execute("SELECT 1")
            except psycopg.OperationalError:
                return False

        until(answers, what="PostgreSQL")
        return self

    def stop(self, number=signal.SIGQUIT):
        self.process.send_signal(number)
        self.process.wait()

    def url(self, database="postgres"):
        return f"postgresql://nstar@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def new_schema(self):
        """Like ``new_database``, but far quicker to make and to remove."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def drop_connections(self):
        """Cut off every client, and say how many there were."""
        others = "pid <> pg_backend_pid() AND backend_type = 'client backend'"
        cut = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
        return len(self.execute(cut))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)
