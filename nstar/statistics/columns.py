"""The columns of a table of trials."""

MEASURED = (
    *("arm", "d", "n", "seed", "state", "train_error", "test_error", "param_norm", "seconds"),
    *("effort", "engine", "device"),
)

CONTEXT = ("arm_order", "metric", "noise", "gradient_trained", "theory_exponent", "priors")
"""What a sweep adds from its spec. ``priors`` stands on the first row of each arm at each d."""

TEXT = ("arm", "state", "engine", "device", "metric", "priors")
"""Every other column holds numbers."""

KNOWN = frozenset(MEASURED + CONTEXT)
"""In a sweep's own table, which has ``arm_order``, any other column is a further measurement."""

PRIOR_SEPARATOR = " | "
