"""Linear regression."""

from collections.abc import Callable

import nstar
from nstar.spec.linear import Linear
from nstar.trials import Job, TrialRecord


@nstar.model("linear")
def linear(spec: Linear) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.linear import run

    return run
