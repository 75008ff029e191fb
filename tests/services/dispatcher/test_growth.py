"""How many nodes' worth of workers the waiting work is found to need."""

from collections import Counter
from types import SimpleNamespace as Stub

import pytest

from nstar.settings import Settings
from nstar.trials import Job
from nstar_services.dispatcher.growth import shortfall


def lacking(demand, seconds, *, cpus=0, gpus=0, ran=0, refusals=(), **settings):
    curves = {kind: Stub(gpus=kind, estimate_left=seconds, seconds=float) for kind in demand}
    sweep = Stub(paused=False, curves=curves, pending=Counter(demand))
    job = Job(recipe=None, trials=((100, 0),))
    pool = Stub(
        capacity=lambda kind: gpus if kind else cpus,
        refusals=lambda: refusals,
        tasks=lambda: [Stub(work=job, ran=ran, sweep=sweep, curve=c) for c in curves.values()],
    )
    return shortfall(demand, [sweep], pool, Settings(**settings))


@pytest.mark.parametrize(
    ("demand", "seconds", "more", "expected"),
    [
        ({}, 0, {}, (0, 0)),
        ({0.0: 1000}, 1, {}, (1, 0)),
        ({0.0: 1000}, 1, {"cpus": 2, "ran": 3}, (0, 0)),
        ({0.0: 1000}, 100, {"cpus": 2}, (8, 0)),
        ({0.0: 5}, 1e4, {"cpus": 2}, (3, 0)),
        ({0.0: 5}, 0.01, {"cpus": 2, "ran": 11}, (3, 0)),
        ({0.0: 1000, 1.0: 1000}, 1e6, {"cpus": 100}, (32, 32)),
        ({0.0: 1000}, 1e6, {"cpus": 2, "workers": 6}, (4, 0)),
        ({0.0: 1000}, 1e6, {"autoscale_step": 0}, (0, 0)),
        ({0.0: 1000}, 1e6, {"refusals": ["another nstar"]}, (0, 0)),
        ({0.25: 5, 1.0: 2}, 1e6, {"gpus": 1}, (0, 3)),
    ],
)
def test_it_asks_for_what_the_work_could_use(demand, seconds, more, expected):
    assert lacking(demand, seconds, **more) == expected
