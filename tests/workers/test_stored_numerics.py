"""Stored trials are reused by key, so a key must go on meaning the same result.

Every arm of every example runs one brief trial. If its result moves while its key does not, raise
`numerics` on the task or model that changed, and then rewrite the record with
`python -m tests.workers.test_stored_numerics`.
"""

import json
import os
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from nstar import SweepSpec
from nstar.settings import load_settings
from nstar.spec.admission import admit
from nstar.trials import Job
from nstar_workers.jobs import run_job
from tests.support.small import ROOT

RECORD = ROOT / "tests" / "data" / "stored_trials.json"
EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*.yaml"))
    if not path.stem.startswith("cifar-10") and "--plugin" not in path.read_text()
]


def write_data(folder):
    with patch.object(sys, "argv", ["write_data.py", str(folder)]):
        runpy.run_path(str(ROOT / "examples" / "write_data.py"), run_name="__main__")


def brief_trials(path):
    """For each arm: the key of its recipe at the smallest d, and a brief trial's test error."""
    spec, found = admit(SweepSpec.load(path), load_settings()).spec, {}
    for arm in spec.arms:
        whole = spec.recipe(arm, spec.dims_of(arm)[0])
        brief = {"steps": 8, "restarts": 2} if whole.training.gradient_trained else {}
        recipe = replace(whole, test_samples=32, training=whole.training.model_copy(update=brief))
        (record,) = run_job(Job(recipe=recipe, trials=((70, 1),)))
        found[arm] = [whole.key, record.test_error]
    return found


@pytest.fixture(scope="module", autouse=True)
def _data(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("data"))
    with patch.dict(os.environ, NSTAR_DATA_DIR=str(folder)):
        yield


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_key_and_its_result_stay_as_they_were(path):
    stored = json.loads(RECORD.read_text())[path.stem]
    # The tolerance is for other processors, which round differently.
    expected = {arm: [key, pytest.approx(error, rel=1e-3)] for arm, (key, error) in stored.items()}
    assert brief_trials(path) == expected


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, NSTAR_DATA_DIR=name):
        write_data(Path(name))
        lines = (f'"{path.stem}": {json.dumps(brief_trials(path))}' for path in EXAMPLES)
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
