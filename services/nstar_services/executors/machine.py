"""What this process may really use of its machine, under a scheduler or in a container.

joblib and Ray read only the root of the cgroup tree. That is right in a container, but SLURM and
systemd set their limits further down.
"""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

WORKER_BYTES = 512 * 2**20
"""The memory to allow for a worker that has no large job. The other processes count as two more."""


def cores(root: Path = Path("/")) -> int:
    """The CPUs of this process's affinity, or fewer under a quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(ValueError):  # there is no such file, or no limit in it
                quota, period = _numbers(group, files)
                counts.append(math.ceil(quota / period))
    return min(filter(None, counts), default=1)


def memory(root: Path = Path("/")) -> int:
    """Bytes: the machine's, or fewer under a limit."""
    files = ["memory.max", "memory.high", "memory.limit_in_bytes"]
    limits = [limit for group in _cgroups("memory", root) for limit in _numbers(group, files)]
    return min([psutil.virtual_memory().total, *limits])


def workers(root: Path = Path("/")) -> int:
    """How many CPU workers fit."""
    return max(1, min(cores(root), memory(root) // WORKER_BYTES - 2))


def gpus() -> list[str]:
    """The GPUs in sight, as `CUDA_VISIBLE_DEVICES` names them. CUDA is not initialised."""
    if not shutil.which("nvidia-smi"):  # a failed start warns, in a process that ignores SIGCHLD
        return []
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    numbers = [number.decode() for number in re.findall(rb"^GPU (\d+):", listing, re.MULTILINE)]
    named = map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(numbers)).split(","))
    # As in CUDA, the list ends at the first name that is no device's.
    return list(takewhile(lambda x: x in numbers or (x and f": {x}".encode() in listing), named))


def gpu_memory_used(device: str) -> float:
    """The share of a GPU's memory that is taken. All of it, if that cannot be found out."""
    query = ["--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits"]
    try:
        said = subprocess.run(["nvidia-smi", "-i", device, *query], capture_output=True, timeout=10)
        used, total = map(float, said.stdout.split(b","))
        return used / total
    except (OSError, ValueError, ZeroDivisionError, subprocess.TimeoutExpired):
        return 1.0


def may_have_cuda() -> bool:
    """Not so a Mac, whose own GPU Ray would count like any other."""
    return sys.platform != "darwin"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, in versions 1 and 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for folder in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(group: Path, files: list[str]) -> list[int]:
    words = []
    for name in files:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]
