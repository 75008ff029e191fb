"""Each page's blocks, top to bottom, in a folder with the examples and beside a live service.

The README's are run from a wheel, in ``tests/acceptance/test_packaging.py``.
"""

import shutil
import subprocess
import sys

import pytest

from tests.support.manual import PAGES, blocks
from tests.support.service import Service
from tests.support.small import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with Service(folder, env={"NSTAR_DATA_DIR": str(folder / "work")}) as started:
        yield started


@pytest.fixture
def run(service):
    """Runs a command in the service's data folder, which starts with the examples alone."""
    folder = service.folder / "work"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "examples", folder / "examples")

    def run(*command):
        env = service.env | {"NSTAR_URL": service.url}
        ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, f"{command[-1]}\n{ended.stdout}\n{ended.stderr}"

    run.folder = folder
    return run


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if any(b.runs for b in blocks(p))], ids=lambda page: page.name
)
def test_a_page_runs_as_written(page, run):
    python = []
    for block in blocks(page):
        if block.file:
            (run.folder / block.file).write_text(block.text, encoding="utf-8")
        elif block.runs and block.language == "sh":
            run("bash", "-euo", "pipefail", "-c", block.text)
        elif block.runs:
            python.append(block.text)
    if python:
        run(sys.executable, "-c", "\n".join(python))


def test_the_client_example_draws_its_plot(run):
    run(sys.executable, "examples/client.py")
    assert (run.folder / "channels.pdf").read_bytes().startswith(b"%PDF")
