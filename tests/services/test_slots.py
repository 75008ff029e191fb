"""A slot's processes: what a job that does not return does to those beside it."""

import json
import pickle
from contextlib import closing

import psutil
import pytest

from nstar.plugins.bundles import gather
from nstar.spec.sweep import SweepSpec
from nstar_services.executors import machine
from nstar_services.executors.messages import JobOrder, request
from nstar_services.executors.processes import WarmParent
from nstar_services.executors.slots import SlotProcesses
from tests.support.neighbourhood import PLUGIN, bad_spec
from tests.support.plugins import load
from tests.support.service import environment, until


@pytest.fixture(scope="module")
def parent():
    with closing(WarmParent()) as parent:
        yield parent


def sleeper(folder):
    folder.mkdir()
    spec = SweepSpec.parse(json.dumps(bad_spec("sleeper", folder)), plugins=load([str(PLUGIN)]))
    code = [gather(str(PLUGIN)).model_dump_json()]
    asked = request("run", spec.recipe("sleeper", 8), ((100, 0),), code=code, arm="a")
    return asked._replace(preload=asked.preload[:2])


def start(slot, token, folder):
    """Its process, and its latest report."""
    reports = [slot.advance(JobOrder(token, sleeper(folder), 0.1))]

    def has_signed():
        reports.append(slot.advance(JobOrder(token, None, 0.1)))
        assert reports[-1].unfinished, reports[-1]
        return (folder / "Sleeper").exists() and (folder / "Sleeper").read_text()

    return psutil.Process(int(until(has_signed))), reports[-1]


def test_a_suspended_job_is_stopped_and_its_clock_with_it(parent, tmp_path):
    with closing(SlotProcesses(parent, environment(tmp_path), gpus="")) as slot:
        first, before = start(slot, "first", tmp_path / "first")
        ahead = JobOrder("ahead", sleeper(tmp_path / "ahead"), 0.1, behind=True)
        assert slot.advance(ahead).unfinished
        assert first.status() != psutil.STATUS_STOPPED

        second, other = start(slot, "second", tmp_path / "second")
        until(lambda: first.status() == psutil.STATUS_STOPPED)
        (tmp_path / "first" / "gate").touch()
        after = slot.advance(JobOrder("first", None, 600))
        assert pickle.loads(after.reply).error is None
        assert (before.rested, before.memory > 0, before.crowded) == (0, True, False)
        assert after.rested >= other.ran

        slot.release(["second"])
        assert (second.is_running(), first.is_running()) == (False, True)
        assert not (tmp_path / "ahead" / "Sleeper").exists()


@pytest.mark.parametrize(("answer", "used"), [("20, 80", 0.25), ("[N/A], [N/A]", 1)])
def test_a_gpu_counts_as_full_unless_it_says_otherwise(tmp_path, monkeypatch, answer, used):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.gpu_memory_used("0") == used
