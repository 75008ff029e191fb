"""Writes plug-ins and specs that use them."""

import json
from textwrap import dedent

from nstar.plugins.bundles import gather
from nstar.plugins.loading import describe_here
from nstar.spec.sweep import SweepSpec

HEADER = "import numpy as np\nimport nstar\n"
TORCH = "import torch\nfrom torch import nn\n"
LINEAR_TASK = """
@nstar.task("plane")
def plane(n, d, rng, target_rng):
    x = rng.standard_normal((n, d))
    return x, x @ target_rng.standard_normal(d)
"""


def write(folder, *parts, name="mine.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + "".join(map(dedent, parts)), encoding="utf-8")
    return path


def line_of(path, text):
    """Where a traceback would place the first line that holds ``text``."""
    number = next(i for i, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f'File "{path}", line {number}'


def spec_text(model, *, task=None, training=None, **fields):
    arm = {"model": model} | ({"training": training} if training else {})
    task = task or {"kind": "sparse", "function": "sum", "coordinates": [0, 1]}
    base = {"name": "plugged", "task": task, "dims": [4], "test_samples": 256, "arms": {"a": arm}}
    return json.dumps(base | fields)


def load(names):
    """Imports the plug-ins into this process, which is quicker than starting another."""
    return describe_here(map(gather, names))


def spec_with(path, model, **fields):
    return SweepSpec.parse(spec_text(model, **fields), plugins=load([str(path)]))
