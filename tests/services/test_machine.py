"""The cores, memory and GPUs that a process may use, and local workers on those GPUs."""

import os
import subprocess
import sys

import pytest

from nstar_services.executors import machine
from tests.support.lab import Lab, Probe
from tests.support.service import until

GIB = 2**30
V1 = "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/slurm/job_7/step_0\n"
V2 = "0::/slurm/job_7/step_0\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "gibs", "workers"),
    [
        (V2, {"slurm/job_7/cpu.max": "max 100000", "slurm/job_7/memory.max": "max"}, 16, 64, 16),
        (V2, {"slurm/job_7/cpu.max": "250000 100000", "cpu.max": "800000 100000"}, 3, 64, 3),
        (V2, {"slurm/job_7/memory.max": 4 * GIB, "slurm/memory.max": 8 * GIB}, 16, 4, 6),
        (V2, {"slurm/job_8/memory.max": GIB, "memory.max": GIB // 2}, 16, 0.5, 1),
        (V1, {"memory/slurm/job_7/memory.limit_in_bytes": 2 * GIB}, 16, 2, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 10}, 16, 64, 16),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": 40, "cpu,cpuacct/cpu.cfs_period_us": 10}, 4, 64, 4),
    ],
)
def test_the_tightest_limit_of_a_cgroup_and_its_ancestors_counts(
    tmp_path, monkeypatch, membership, files, cores, gibs, workers
):
    large = machine.psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: large)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    limits = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in {"proc/self/cgroup": membership.strip(), **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    found = machine.cores(tmp_path), machine.memory(tmp_path), machine.workers(tmp_path)
    assert found == (cores, gibs * GIB, workers)


def test_a_process_held_to_one_core_gets_one_worker():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from nstar_services.executors import machine; print(machine.workers())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.fixture
def three_gpus(tmp_path, monkeypatch):
    """A machine whose driver lists three GPUs. torch sees through that, and uses the CPU."""
    lines = "".join(f"echo 'GPU {i}: A card (UUID: GPU-{i}abc)'\n" for i in range(3))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "0 1 2"), ("", ""), ("2, 0", "2 0"), ("1,-1,0", "1"), ("7", ""), ("GPU-1a", "GPU-1a")],
)
def test_gpus_are_those_that_cuda_would_see(three_gpus, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpus() == expected.split()


def test_local_workers_get_whole_gpus_and_shares_of_those_in_sight(three_gpus, tmp_path):
    probe = Probe(tmp_path)
    with Lab(tmp_path, "local", CUDA_VISIBLE_DEVICES="2,1") as lab:
        lab.dispatcher()
        for tag, share, expected in [("whole", 1, "12"), ("half", 0.5, "1122")]:
            probe.tell("hang")
            sweep = lab.submit(probe.gpu_spec(tag, share))
            until(lambda: len(probe.fits(tag=tag)) == len(expected))  # noqa: B023
            assert sorted(fit["gpus"] for fit in probe.fits(tag=tag)) == list(expected)
            probe.withdraw("hang")
            assert lab.wait(sweep).state == "succeeded"
