"""The networks of Wang and Wu."""

from collections.abc import Callable

import nstar
from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar.trials import Job, TrialRecord


@nstar.model("cnn")
def cnn(spec: Cnn) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.networks.learner import run

    return run


@nstar.model("lcn")
def lcn(spec: Lcn) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.networks.learner import run

    return run


@nstar.model("fcn")
def fcn(spec: Fcn) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.networks.learner import run

    return run
