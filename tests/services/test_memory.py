"""A long-lived process gives back what a burst of work took."""

import subprocess
import sys

import pytest

BURST = """
import gc, time
import psutil
from nstar_services.memory import keep_lean

gc.disable()
keep_lean()
held = lambda: psutil.Process().memory_info().rss / 2**20
before, kept = held(), []

def burst():
    cycle = [b"x" * 10_000 for _ in range(20_000)]
    cycle.append(cycle)
    kept.append(b"y" * 10_000 + bytes(1))  # above them in the heap
    assert held() > before + 150

burst()
while held() > before + 20:
    time.sleep(0.1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_freed_memory_and_cycles_go_back_to_the_system():
    subprocess.run([sys.executable, "-c", BURST], check=True, timeout=120)
