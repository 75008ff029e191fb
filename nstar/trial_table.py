"""The table of trials. It carries all that the statistics need to know of a sweep."""

from typing import Any

import pandas as pd

from nstar.spec.sweep import SweepSpec
from nstar.statistics.columns import CONTEXT, KNOWN, MEASURED, PRIOR_SEPARATOR

_TYPES = {"d": "int64", "n": "int64", "seed": "int64", "effort": "int64"} | dict.fromkeys(
    ("train_error", "test_error", "param_norm", "seconds"), "float64"
)


def sweep_table(spec: SweepSpec, rows: pd.DataFrame) -> pd.DataFrame:
    """A sweep's trials in their fixed order, with the context columns added.

    ``rows`` has the columns of ``MEASURED``, and any further measurements. A failed trial has NaN
    errors and a diverged one infinite errors.
    """
    extras = sorted(name for name in rows.columns if name not in KNOWN)
    table = rows.reindex(columns=[*MEASURED, *extras])
    table["effort"] = table["effort"].fillna(1)
    table = table.astype(_TYPES | dict.fromkeys(extras, "float64") | {"arm": "str"})

    places = table[["arm", "d"]].drop_duplicates().itertuples(index=False)
    context = pd.DataFrame(
        [_context(spec, arm, int(d)) for arm, d in places], columns=["arm", "d", *CONTEXT]
    ).astype({"arm": "str", "d": "int64", "noise": "float64", "theory_exponent": "float64"})
    table = table.merge(context, on=["arm", "d"])
    table = table.sort_values(["arm_order", "effort", "d", "n", "seed"], ignore_index=True)
    # Whole sentences on every row would be most of the file.
    table["priors"] = table["priors"].mask(table.duplicated(["arm", "d"]))
    return table[[*MEASURED, *extras, *CONTEXT]]


def _context(spec: SweepSpec, label: str, d: int) -> dict[str, Any]:
    arm = spec.arms[label]
    task, model, training = spec.task_of(label).at(d), arm.model.at(d), arm.training.at(d)
    return {
        "arm": label,
        "d": d,
        "arm_order": list(spec.arms).index(label),
        "metric": task.metric(),
        "noise": task.noise,
        "gradient_trained": int(training.gradient_trained),
        "theory_exponent": model.theory_exponent(task),
        "priors": PRIOR_SEPARATOR.join((*model.disclosures(), *training.disclosures())) or None,
    }
