"""What to ask of a cluster's autoscaler: the workers that the work could use, and no node holds."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping

from nstar.settings import Settings
from nstar.trials import Job
from nstar_services.dispatcher.pool import WorkerPool
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.executors.base import Shortfall

WORTH_SECONDS = 10.0
"""A worker on a new node is asked for only if there is so much work for it."""


def shortfall(
    demand: Mapping[float, int],
    sweeps: Iterable[ActiveSweep],
    pool: WorkerPool,
    settings: Settings,
) -> Shortfall:
    """``demand`` is the scheduler's."""
    if not demand or pool.refusals():  # a new node would be refused like the last
        return Shortfall()
    seconds: defaultdict[float, float] = defaultdict(float)
    for sweep in sweeps:
        for curve in () if sweep.paused else sweep.curves.values():
            seconds[curve.gpus] += curve.seconds(curve.estimate_left)
    for task in pool.tasks():
        # A user's trial may take hours where its estimate says milliseconds.
        if isinstance(task.work, Job) and task.ran > WORTH_SECONDS:
            kind, each = task.curve.gpus, task.ran / len(task.work.trials)
            seconds[kind] = max(seconds[kind], each * task.sweep.pending[kind])
    useful = {
        kind: min(count, max(1, int(seconds[kind] / WORTH_SECONDS)))
        for kind, count in demand.items()
    }
    cpus = min(useful.pop(0.0, 0), settings.workers or sys.maxsize)
    gpus = sum(math.ceil(count / int(1 / share + 1e-9)) for share, count in useful.items())
    lacking = cpus - pool.capacity(0), gpus - pool.capacity(1)
    return Shortfall(*(min(max(count, 0), settings.autoscale_step) for count in lacking))
