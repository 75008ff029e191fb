"""Tables of trials made from a formula."""

from itertools import product

import numpy as np
import pandas as pd

from nstar.analysis import analyse
from nstar.ladder import ladder

DIMS = (8, 16, 32, 64, 128)


def law_table(n_star=lambda d: 20 * d, *, arm="a", dims=DIMS, sizes=None, seeds=8, noise=0.0):
    """Errors of 0.1 (n* / n)^0.8, with log-normal noise that is the same for every arm."""
    rows = product([arm], dims, sizes or ladder(8, 2**14), range(seeds))
    table = pd.DataFrame(rows, columns=["arm", "d", "n", "seed"])
    luck = np.random.default_rng(0).lognormal(0, noise, len(table))
    return table.assign(test_error=0.1 * (table.d.map(n_star) / table.n) ** 0.8 * luck)


def curve_table(errors, *, seeds=5, **columns):
    """One curve, from ``{n: error}``. An error may be a list, by seed."""
    rows = [
        ("a", 8, n, seed, value)
        for n, error in errors.items()
        for seed, value in enumerate(error if isinstance(error, list) else [error] * seeds)
    ]
    return pd.DataFrame(rows, columns=["arm", "d", "n", "seed", "test_error"]).assign(**columns)


def results_of(*tables, target_error=0.1, statistic="median"):
    return analyse(pd.concat(tables), target_error=target_error, statistic=statistic)


def arm_of(*tables, **options):
    return results_of(*tables, **options).arms["a"]


def warnings_of(*tables, **options):
    return {warning.code: warning for warning in arm_of(*tables, **options).warnings}
