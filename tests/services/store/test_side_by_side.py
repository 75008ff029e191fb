"""Single runs on different processors lead at once, and never beside a service."""

from dataclasses import replace

import pytest

from nstar.settings import Settings
from nstar_services.store import new_holder
from nstar_services.store.leads import Scope
from nstar_services.store.queue import LeadLostError, Queue
from tests.support.service import until
from tests.support.stored import job_of, record, spec_of, update_of

JOB = job_of(spec_of())
RECORDS = [record(*trial) for trial in JOB.trials]


def leader(store, *scope):
    queue = Queue(store.database, new_holder(), Scope(*scope))
    return queue if queue.take_lead(600, strike=0.125) else None


@pytest.fixture
def ids(store):
    return [store.submit(spec_of()).id for _ in range(3)]


def test_a_sweep_and_a_set_of_processors_each_have_one_leader(store, ids):
    first, second = leader(store, ids[0], "a"), leader(store, ids[1], "b")
    assert not any([leader(store, ids[2], "a"), leader(store, ids[0], "c"), leader(store)])
    assert not first.leads_alone()
    second.resign()
    assert first.leads_alone()
    first.resign()
    assert leader(store)
    assert not leader(store, ids[2], "c")


def test_a_silent_run_is_fenced_by_a_service_or_by_its_successor(store, ids):
    for successor in [(ids[0], "b"), (ids[1], "a"), ()]:
        silent = leader(store, ids[0], "a")
        silent.renew(0.01)
        after = until(lambda successor=successor: leader(store, *successor))
        with pytest.raises(LeadLostError):
            silent.claim("late", JOB)
        silent.resign()
        assert after.claim("job", JOB)
        after.resign()


def test_a_run_leaves_anothers_news_and_leases_alone(store, ids):
    first = leader(store, ids[0], "a")
    assert first.claim("one", JOB)
    store.cancel(ids[0])
    second = leader(store, ids[1], "b")
    assert second.claim("two", JOB)
    assert list(second.news()) == [ids[1]]
    assert not second.has_news()
    second.resign()
    assert first.news()[ids[0]].state == "cancelled"


@pytest.mark.parametrize("rounding", [0, 1e-7])
def test_of_two_runs_of_one_trial_the_first_to_be_stored_counts(store, ids, rounding):
    first, second = leader(store, ids[0], "a"), leader(store, ids[1], "b")
    assert first.claim("one", JOB)
    assert second.claim("two", JOB)
    assert first.commit("one", JOB, RECORDS, versions={})
    stored = first.cached(JOB.recipe.key, [8, 64, 512], 3)
    other = [replace(own, test_error=own.test_error + rounding) for own in RECORDS]
    update = update_of(second.load(ids[1]).header, JOB)
    assert second.commit("two", JOB, other, versions={}, updates=[update]) == (not rounding)
    assert store.status(ids[1]).trials.done == (0 if rounding else 9)
    assert second.cached(JOB.recipe.key, [8, 64, 512], 3) == stored
    assert store.figures().jobs == 0


def test_array_tasks_on_one_node_have_processors_of_their_own(monkeypatch):
    def processors(job, **settings):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        return Scope.of(Settings(**settings), "sweep").processors

    assert processors("1") == processors("1") != processors("2")
    assert processors("1", ray_address="head:1") == processors("2", ray_address="head:1")
