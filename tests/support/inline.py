"""A whole sweep in this process, with no queue and no Ray."""

from itertools import groupby

import numpy as np
import pandas as pd

from nstar.search import Outcome, asked_cells
from nstar.statistics.analysis import analyse
from nstar.trial_table import sweep_table
from nstar.trials import Job
from nstar_workers.jobs import prepare, run_job


def run_inline(spec, *, device="cpu"):
    """The sweep's table of trials."""
    rows = []
    for arm in spec.arms:
        finished = {}
        while cells := [cell for cell in asked_cells(spec, arm, finished) if cell not in finished]:
            for (x, effort), group in groupby(cells, lambda cell: (cell.x, cell.effort)):
                recipe = prepare(spec.recipe(arm, x, effort=effort, device=device))
                batch = list(group)
                trials = tuple((cell.n, seed) for cell in batch for seed in range(spec.seeds))
                records = run_job(Job(recipe=recipe, trials=trials))
                for cell in batch:
                    own = [record for record in records if record.n == cell.n]
                    finished[cell] = Outcome(
                        np.array([record.test_error for record in own]),
                        np.array([record.train_error for record in own]),
                    )
                    rows += [_row(cell, recipe, record) for record in own]
    return sweep_table(spec, pd.DataFrame(rows))


def results_inline(spec, *, device="cpu"):
    table = run_inline(spec, device=device)
    return analyse(table, target_error=spec.target_error, statistic=spec.statistic)


def _row(cell, recipe, record):
    measured = ("seed", "state", "train_error", "test_error", "param_norm", "seconds")
    return {
        **cell._asdict(),
        **{name: getattr(record, name) for name in measured},
        "engine": recipe.engine,
        "device": recipe.device,
        **record.extras,
    }
