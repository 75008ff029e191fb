"""A real small disk is filled under real work. The cases are those of the benchmark."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.network import needs_namespaces
from tests.support.postgres import programs


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize("case", ["sqlite", "postgresql", "run", "quota"])
def test_a_full_disk_pauses_work_says_why_and_loses_nothing(case):
    if case == "postgresql":
        programs()
    command = [sys.executable, "-m", "benchmarks.full_disk", case]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
