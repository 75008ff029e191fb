"""A sweep that takes about a second, and a way to call the `nstar` command."""

import subprocess
from pathlib import Path

from tests.support.service import NSTAR, environment

ROOT = Path(__file__).parents[2]

SMALL = """\
name: small
task: {kind: separation, noise: 0.1}
dims: [8, 16]
samples: {min: 8, max: 2e3}
seeds: 4
test_samples: 512
arms:
  cnn:
    model: &net
      kind: cnn
      channels: {first: 2, middle: 2, last: 4}
      activations: {first: square, middle: identity, last: square}
      init: pooling
    training: {lr: 1e-2, steps: 1500, restarts: 4}
  lcn:
    model: {<<: *net, kind: lcn}
    training: {lr: 1e-2, steps: 3000, restarts: 4}
"""


def nstar(*arguments, home, cwd=None, **variables):
    return subprocess.run(
        [NSTAR, *map(str, arguments)],
        env=environment(home, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )
