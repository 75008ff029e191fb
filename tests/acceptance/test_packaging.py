"""An installed nstar works away from the checkout."""

import json
import os
import site
import subprocess
import sys
import venv

import pytest

from tests.support.manual import blocks
from tests.support.service import environment
from tests.support.small import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_an_example_from_an_empty_folder(source, tmp_path):
    def run(*command):
        ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    env, python = environment(tmp_path / "home"), tmp_path / "venv" / "bin" / "python"
    if source == "wheel":  # by way of the source distribution
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(tmp_path.glob("dist/*.whl"), f"git+{ROOT.as_uri()}")
    venv.create(tmp_path / "venv", symlinks=True)
    # The dependencies are borrowed. A folder named this way has its own .pth files ignored, and
    # one of those is what leads to the checkout.
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package)
    where = "import nstar, nstar_api.app, nstar_workers; print(nstar.__file__, nstar_api.__file__)"
    assert run(python, "-c", where).count(str(packages)) == 2
    assert (packages / "nstar_api" / "static" / "overview.js").exists()

    command = python.with_name("nstar")
    env["PATH"] = f"{python.parent}{os.pathsep}{env['PATH']}"
    assert json.loads(run(command, "theory", "parameters", "--json"))["cnn"] == 64
    if source == "git":
        run(command, "examples", "quick")
        arms = json.loads(run(command, "run", "quick.yaml", "--json"))["arms"]
        assert arms["lcn"]["exponent"]["value"] > arms["cnn"]["exponent"]["value"]
        return
    # What a new user does with the README: their own model on real data.
    (script,) = (block.text for block in blocks(ROOT / "README.md") if block.runs)
    (tmp_path / "mine.py").write_text(f"{script}\nprint(sweep.results.arms['mlp'].exponent.value)")
    assert 0.7 < float(run(python, "mine.py")) < 1.3
    run(command, "examples", "own_model")
    assert (tmp_path / "own_model.py").exists()
