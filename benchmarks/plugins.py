"""Time whole trials of a plug-in MLP on one core: ``python -m benchmarks.plugins``.

The same instances take the same batches through ``vmap``, through nstar's loop for one net,
which large modules take, and through an ordinary loop. Times are CPU time, after a first call.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import nstar
from benchmarks import ordinary
from benchmarks.contenders import disagreement, exit_code, row
from nstar.spec.recipe import Recipe
from nstar.trials import Job
from nstar_workers.datasets import Dataset
from nstar_workers.engines.module.engine import STACK_BYTES
from nstar_workers.engines.steps import rate_factors
from nstar_workers.jobs import prepare, run_job
from nstar_workers.learner.modules import model_batch

SHAPES = ((16, 16), (64, 32), (64, 128))
"""d, and the width of the two hidden layers."""
N = 512


@nstar.model("benchmark-mlp")
def mlp(d: int, width: int) -> nn.Module:
    layers = nn.Linear(d, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, 1))


def _recipe(d: int, width: int, steps: int) -> Recipe:
    arm = {"model": {"kind": "benchmark-mlp", "width": width}, "training": {"steps": steps}}
    task = {"kind": "sparse", "function": "sum", "coordinates": [0, 1], "noise": 0.1}
    spec = {"name": "plug-ins", "task": task, "dims": [d], "arms": {"mlp": arm}}
    return nstar.SweepSpec.model_validate(spec).recipe("mlp", d)


def _ours(recipe: Recipe, seeds: int, *, stacked: bool) -> list[float]:
    job = Job(recipe=recipe, trials=tuple((N, seed) for seed in range(seeds)))
    with patch.dict(STACK_BYTES, {} if stacked else {"cpu": 0}):
        return [record.test_error for record in run_job(job)]


def _ordinary(recipe: Recipe, seeds: int) -> list[float]:
    training, errors = recipe.training, []
    for seed in range(seeds):
        dataset, lr = Dataset(recipe, seed), training.rates[0]
        module = model_batch(recipe, [(N, seed)], {seed: dataset}).new_module(0)
        x, y = (torch.tensor(part, dtype=torch.float32) for part in dataset.train(N))
        optimiser = ordinary.optimiser(training, module.parameters(), lr)
        order = ordinary.batches(training, N, recipe.root_seed, "cpu")
        for batch, factor in zip(order, rate_factors(training).tolist(), strict=True):
            optimiser.param_groups[0]["lr"] = lr * factor
            optimiser.zero_grad()
            (nn.functional.mse_loss(module(x[batch])[:, 0], y[batch]) / 2).backward()
            optimiser.step()
        test = dataset.test()
        with torch.no_grad():
            predicted = module(torch.tensor(test.x, dtype=torch.float32))[:, 0].numpy()
        errors.append(dataset.error(predicted, test.y))
    return errors


def main(argv: Sequence[str] | None = None) -> int:
    """Print a Markdown table. Returns 1 if the contenders do not reach the same errors."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plugins", description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=24)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    few = min(4, options.seeds)  # one at a time, a trial costs the same however many there are
    contenders: list[tuple[Callable[[Recipe, int], list[float]], int]] = [
        (_ordinary, few),
        (partial(_ours, stacked=False), few),
        (partial(_ours, stacked=True), options.seeds),
    ]
    print(
        f"Milliseconds of CPU time for one trial of {options.steps} steps, n={N}, batch 64, "
        f"with {options.seeds} seeds in a job.\n\n"
        "| MLP | Ordinary loop | One at a time | vmap | vmap's gain on each | Disagreement |\n"
        "| --- | ---: | ---: | ---: | ---: | ---: |"
    )
    disagreements = []
    for d, width in SHAPES:
        recipe, times, errors = _recipe(d, width, options.steps), [], []
        for contender, seeds in contenders:
            contender(_recipe(d, width, 2), seeds)
            prepare(recipe)
            started = time.process_time()
            errors.append(contender(recipe, seeds)[:few])
            times.append(1e3 * (time.process_time() - started) / seeds)
        apart = np.max([disagreement(found, errors[0]) for found in errors])
        disagreements.append(apart)
        gains = " and ".join(f"{slow / times[-1]:.1f}x" for slow in times[:-1])
        row(f"d={d}, width {width}", *(f"{t:.3g}" for t in times), gains, f"{apart:.0e}")
    return exit_code(disagreements)


if __name__ == "__main__":
    sys.exit(main())
