"""Sweeps with made-up trials, written as the dispatcher writes them."""

import secrets

from nstar import SweepSpec
from nstar.status import TrialCounts
from nstar.trials import Job, Trace, TrialRecord
from nstar_services.store.results import analysed
from nstar_services.store.updates import Member, Place, Update
from tests.support.sweeps import tiny_spec


def spec_of(**changes):
    return SweepSpec.model_validate(tiny_spec(**changes))


def record(n, seed, d=8, **changes):
    error = d / n * (1 + seed / 10)
    measured = {
        "state": "done",
        "train_error": error / 2,
        "test_error": error,
        "param_norm": 3.5,
        "seconds": 0.01,
        "extras": {"norm_1": 1.25},
        "trace": Trace(steps=(1, 50), loss=(1.0, error), norm=(2.0, 3.5)),
    }
    return TrialRecord(n=n, seed=seed, **measured | changes)


def job_of(spec, d=8):
    trials = tuple((n, seed) for n in spec.samples for seed in range(spec.seeds))
    return Job(recipe=spec.recipe("cnn", d), trials=trials)


def update_of(header, job, **counts):
    recipe = job.recipe
    members = [Member(Place(0, 1, recipe.d, n), seed, recipe.key) for n, seed in job.trials]
    counts = TrialCounts(**{"done": len(members)} | counts)
    return Update(header=header, counts=counts, members=members, started=True)


def fill(store, queue, spec, *, make=record, failing=(), finish=True):
    """Submit a sweep and give it all its trials. Those at the ``failing`` d fail."""
    header = queue.load(store.submit(spec).id).header
    done = failed = 0
    for d in spec.dims:
        job, token = job_of(spec, d), secrets.token_hex(8)
        failed += len(job.trials) * (d in failing)
        done += len(job.trials) * (d not in failing)
        update = update_of(header, job, done=done, failed=failed)
        if d in failing:
            update.members = [member._replace(recipe=None) for member in update.members]
            queue.save([update])
            continue
        assert queue.claim(token, job)
        records = [make(n, seed, d) for n, seed in job.trials]
        assert queue.commit(token, job, records, versions={"numpy": "2.0"}, updates=[update])
    if finish:
        queue.finish(header, analysed(spec, store.table(header.id)).model_dump_json(), None)
    return header.id
