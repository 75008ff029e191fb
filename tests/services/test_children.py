"""Supervised children, with small scripts in place of the service's parts."""

import os
import signal
import sys
import time
from unittest.mock import Mock

import psutil
import pytest

from nstar.errors import InputError
from nstar.settings import Settings
from nstar_services.supervisor.children import Child, stop
from nstar_services.tracking.thread import ExporterThread
from tests.support.service import Command, alive, until

# It ignores SIGTERM if asked to, and leaves an orphan in another session, as Ray's jobs do.
UNRULY = """
import os, signal, sys, time
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
def note():
    with open(sys.argv[1], "a") as file:
        print(os.getpid(), file=file)
note()
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    note()
time.sleep(600)
"""

SUPERVISOR = """
import sys, time
from nstar.settings import Settings
from nstar_services.supervisor.children import Child
child = Child("unruly", sys.argv[2:], Settings(home=sys.argv[1]))
child.ensure_running()
time.sleep(600)
"""


def unruly(tmp_path, *arguments):
    (tmp_path / "pids").touch()
    return [sys.executable, "-c", UNRULY, str(tmp_path / "pids"), *arguments]


def started(tmp_path, count, child=None):
    """The last script and its orphan, once ``count`` processes have started in all."""

    def pids():
        if child:
            child.ensure_running()
        return len(lines := (tmp_path / "pids").read_text().split()) >= count and lines

    return [psutil.Process(int(pid)) for pid in until(pids)[-2:]]


def test_a_killed_child_is_restarted_and_its_orphans_are_ended(tmp_path):
    said = []
    child = Child("unruly", unruly(tmp_path), Settings(home=tmp_path), announce=said.append)
    first = started(tmp_path, 2, child)
    first[0].kill()
    second = started(tmp_path, 4, child)
    assert not alive(first)
    assert said == ["The unruly process was killed, and is being restarted."]
    stop([child])
    assert not alive(second)


def test_a_child_that_ignores_sigterm_is_killed(tmp_path):
    child = Child("unruly", unruly(tmp_path, "stubborn"), Settings(home=tmp_path))
    processes = started(tmp_path, 2, child)
    stop([child])
    assert not alive(processes)


def test_nothing_outlives_a_supervisor_that_is_killed(tmp_path):
    command = [sys.executable, "-c", SUPERVISOR, str(tmp_path), *unruly(tmp_path)]
    with Command(command, env=os.environ, folder=tmp_path) as supervisor:
        processes = started(tmp_path, 2) + supervisor.family()
        supervisor.stop(signal.SIGKILL)
    until(lambda: not alive(processes), seconds=30)


def test_a_child_dies_with_its_reaper(tmp_path):
    command = [sys.executable, "-c", UNRULY.replace("os.setsid()", "pass"), str(tmp_path / "pids")]
    (tmp_path / "pids").touch()
    child = Child("unruly", command, Settings(home=tmp_path))
    first = started(tmp_path, 2, child)
    first[0].parent().kill()
    started(tmp_path, 4, child)
    stop([child])
    assert not alive(first)


def test_a_child_that_refuses_its_settings_is_quoted_and_not_restarted(tmp_path):
    script = "print('2026-01-01 INFO starting'); print('No such plug-in.'); raise SystemExit(2)"
    child = Child("fussy", [sys.executable, "-c", script], Settings(home=tmp_path))
    with pytest.raises(InputError, match=r"^No such plug-in\.$"):
        until(child.ensure_running, seconds=60)
    assert "starting" in child.log_path.read_text()


def test_a_child_that_keeps_crashing_is_restarted_ever_later(tmp_path):
    child = Child("broken", [sys.executable, "-c", "1 / 0"], Settings(home=tmp_path))
    begun = time.monotonic()
    until(lambda: child.ensure_running() or child.failures == 3)
    assert time.monotonic() - begun > 0.5 + 1
    assert child.last_output() == "ZeroDivisionError: division by zero"


def test_children_read_the_settings_of_their_supervisor(tmp_path, monkeypatch):
    settings = Settings(home=tmp_path, token="secret", max_table_bytes="3 MiB").model_copy(
        update={"plugins": "mine.py", "ray_address": "head:6379"}
    )
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert Settings().model_dump() == settings.model_dump()


def test_an_exporter_that_cannot_be_imported_is_restarted_ever_later(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nstar_services.tracking.exporter", None)
    monkeypatch.setattr("nstar_services.tracking.thread.logging", Mock())  # it is for a command
    exporter = ExporterThread(Settings(home=tmp_path), None, None)
    exporter.tell("a sweep")
    begun = time.monotonic()
    try:
        until(lambda: exporter.ensure_running() or exporter.failures == 3, seconds=60)
    finally:
        exporter.stop()
    assert time.monotonic() - begun > 0.5 + 1
    assert exporter.last_output().startswith("ModuleNotFoundError")
