"""How long each sweep has to go: its work at the measured pace, and its share of the workers.

The shares are those of `turns`, as if turns had no length. So a forecast allows for the other
sweeps that will end first, and not for any that are yet to be submitted.
"""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from nstar.trials import Job
from nstar_services.dispatcher.assignments import Assignment
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.pace import Pace, pooled
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.store.updates import Header


class Work(NamedTuple):
    """What a sweep has left for one kind of worker."""

    header: Header
    seconds: float
    width: int
    """How many workers it can keep busy."""


class _Equals:
    """Rivals who get equal shares, each until its work is done."""

    def __init__(self, works: Iterable[float]) -> None:
        self._works = sorted(works)
        self._sums = [0.0, *accumulate(self._works)]

    def total_when(self, each_had: float) -> float:
        finished = bisect(self._works, each_had)
        return self._sums[finished] + each_had * (len(self._works) - finished)


def _by_priority(works: Iterable[Work]) -> dict[str, float]:
    """For each sweep, the work that all these will have had by its end."""
    levels: defaultdict[int, list[Work]] = defaultdict(list)
    for work in works:
        levels[work.header.priority].append(work)
    totals, before = dict[str, float](), 0.0
    for _, level in sorted(levels.items(), reverse=True):
        equals = _Equals(work.seconds for work in level)
        totals |= {work.header.id: before + equals.total_when(work.seconds) for work in level}
        before += sum(work.seconds for work in level)
    return totals


def ends(works: Sequence[Work], workers: int) -> dict[str, float]:
    """By id, the seconds until each sweep has had its work done."""
    totals = _by_priority(work for work in works if work.header.urgent)
    urgent = max(totals.values(), default=0.0)
    owned: defaultdict[str, list[Work]] = defaultdict(list)
    for work in works:
        if not work.header.urgent:
            owned[work.header.owner].append(work)
    owners = _Equals(sum(work.seconds for work in own) for own in owned.values())
    for own in owned.values():
        totals |= {id: urgent + owners.total_when(had) for id, had in _by_priority(own).items()}
    return {w.header.id: max(totals[w.header.id] / workers, w.seconds / w.width) for w in works}


def _paces(curves: Sequence[ActiveCurve]) -> dict[ActiveCurve, float]:
    """Until its second job, a curve is taken to be like the rest of its arm, or of its sweep."""
    arms: defaultdict[str, list[Pace]] = defaultdict(list)
    for curve in curves:
        arms[curve.arm].append(curve.mean_pace)
    every = [curve.mean_pace for curve in curves]
    anywhere = pooled(every, jobs=2) or pooled(every, jobs=1)
    warm = {arm: pooled(paces, jobs=2) for arm, paces in arms.items()}
    cold = {arm: pooled(paces, jobs=1) or anywhere for arm, paces in arms.items()}
    return {
        curve: pooled([curve.mean_pace], jobs=2)
        or warm[curve.arm]
        or pooled([curve.mean_pace], jobs=1)
        or cold[curve.arm]
        or curve.seconds(1.0)
        for curve in curves
    }


def _work(sweep: ActiveSweep, on_gpu: bool, under_way: Mapping[Assignment, float]) -> Work | None:
    width = sum(count for gpus, count in sweep.pending.items() if bool(gpus) == on_gpu)
    if width <= 0:
        return None
    paces = _paces([curve for curve in sweep.curves.values() if bool(curve.gpus) == on_gpu])
    searching = {curve.arm for curve in sweep.curves.values() if curve.missing}
    seconds = sum(
        pace * (curve.estimate_left + curve.estimate_unasked)
        for curve, pace in paces.items()
        if curve.arm in searching
    )
    for task, ran in under_way.items():
        if isinstance(task.work, Job) and task.curve in paces:
            whole = paces[task.curve] * sum(task.curve.estimate(n) for n, _ in task.work.trials)
            # One that is overdue is expected to take as long again as it is late.
            seconds += abs(whole - ran) - whole
    return Work(sweep.header, max(seconds, 0.0), width)


def seconds_left(
    sweeps: Sequence[ActiveSweep], ran: Mapping[Assignment, float], workers: Counter[bool]
) -> dict[str, float]:
    """By id, for the sweeps that have had a job timed, and have workers for all their work.

    ``ran`` has each task's seconds so far, and ``workers`` counts them by whether they have a GPU.
    """
    under_way: defaultdict[ActiveSweep, dict[Assignment, float]] = defaultdict(dict)
    for task, seconds in ran.items():
        under_way[task.sweep][task] = seconds
    unknown = {s.id for s in sweeps if not any(c.mean_pace.jobs for c in s.curves.values())}
    left: dict[str, float] = {}
    for on_gpu in (False, True):
        works = [work for sweep in sweeps if (work := _work(sweep, on_gpu, under_way[sweep]))]
        if not workers[on_gpu]:
            unknown.update(work.header.id for work in works)
            continue
        for id, seconds in ends(works, workers[on_gpu]).items():
            left[id] = max(left.get(id, 0.0), seconds)
    return {id: s for id, s in left.items() if id not in unknown and math.isfinite(s)}
