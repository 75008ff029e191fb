import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nstar_services.store import Store, new_holder
from nstar_services.store.queue import LeadLostError, Queue
from nstar_services.store.schema import inbox
from tests.support.service import environment, until
from tests.support.stored import job_of, record, spec_of, update_of

JOB = job_of(spec_of())
RECORDS = [record(*trial) for trial in JOB.trials]


def commit(queue, token, *updates):
    return queue.commit(token, JOB, RECORDS, versions={}, updates=updates)


@pytest.mark.slow
def test_claimers_released_together_claim_each_job_once(queue, settings):
    rounds, together = 100, threading.Barrier(8)

    def claimer(me):
        with Store.open(settings, durable=False) as own:
            mine, won = Queue(own.database, queue.holder), []
            for turn in range(rounds):
                together.wait(120)
                for n in range(8 * turn, 8 * turn + 8):
                    if mine.claim(f"{me}/{n}", replace(JOB, trials=((n, 0), (n, 1)))):
                        won.append(n)
            return won

    with ThreadPoolExecutor(8) as threads:
        claimed = [n for won in threads.map(claimer, range(8)) for n in won]
    assert sorted(claimed) == list(range(8 * rounds))


def test_a_job_that_overlaps_another_gets_none_of_its_trials(store, queue):
    assert queue.claim("a", replace(JOB, trials=JOB.trials[-1:]))
    assert not queue.claim("b", JOB)
    figures = store.figures()
    assert (figures.jobs, figures.trials["running"]) == (1, 1)


def test_results_are_committed_once(store, queue):
    header = queue.load(store.submit(spec_of()).id).header
    queue.claim("a", JOB)
    assert commit(queue, "a", update_of(header, JOB))
    assert not commit(queue, "a", update_of(header, JOB, done=18))
    assert store.status(header.id).trials.done == len(store.table(header.id)) == 9


def test_a_late_reply_from_a_lost_lease_changes_nothing(store, queue):
    queue.claim("first", JOB)
    queue.release("first", strike=1, limit=3)
    assert queue.claim("second", JOB)
    assert not commit(queue, "first")
    assert store.cached_counts(JOB.recipe, 3) == {}
    assert commit(queue, "second")
    assert queue.strikes() == {}


def test_a_reply_for_a_cancelled_or_retried_sweep_goes_to_the_cache_alone(store, queue):
    header = queue.load(store.submit(spec_of()).id).header
    queue.claim("a", JOB)
    store.cancel(header.id)
    store.retry(header.id)
    assert commit(queue, "a", update_of(header, JOB))
    assert queue.finish(header, None, None) is None
    status = store.status(header.id)
    assert (status.state, status.trials.done, len(store.table(header.id))) == ("queued", 0, 0)
    assert store.cached_counts(JOB.recipe, 3) == {8: 3, 64: 3, 512: 3}


def test_a_sweep_that_counts_more_trials_than_are_stored_is_loaded_again(store, queue):
    header = queue.load(store.submit(spec_of()).id).header
    queue.news()
    queue.claim("a", JOB)
    commit(queue, "a", update_of(header, JOB, done=18))
    assert queue.finish(header, None, None) is None
    assert queue.news()[header.id].state == "running"


def test_a_vast_update_is_written_whole_in_parts(store, queue, monkeypatch):
    monkeypatch.setattr("nstar_services.store.queue._MOST_MEMBERS", 4)
    header = queue.load(store.submit(spec_of()).id).header
    queue.claim("a", JOB)
    commit(queue, "a")
    update = update_of(header, JOB)
    queue.save([replace(update, dropped=[update.members[0].place], events=[("once", "")])])
    assert len(store.table(header.id)) == 9
    assert [event.kind for event in store.events(header.id)] == ["submitted", "once"]


def test_a_leader_that_stops_beating_is_replaced_and_fenced(store, queue):
    rival = Queue(store.database, new_holder())
    queue.claim("a", JOB)
    assert not rival.take_lead(600, strike=0.125)
    queue.renew(0.05)
    until(lambda: rival.take_lead(600, strike=0.125))
    for write in (
        lambda: commit(queue, "a"),
        lambda: queue.claim("b", JOB),
        lambda: queue.renew(9),
    ):
        with pytest.raises(LeadLostError):
            write()
    assert set(rival.strikes()[JOB.recipe.key].values()) == {0.125}
    assert rival.claim("c", JOB)


def test_resigning_frees_the_leases_without_blame(store, queue):
    queue.claim("a", JOB)
    queue.resign()
    successor = Queue(store.database, new_holder())
    assert successor.take_lead(600, strike=0.125)
    assert successor.strikes() == {}
    assert successor.claim("b", JOB)


def test_a_dead_process_on_this_machine_loses_its_lock_and_heartbeat_at_once(store, settings):
    program = """
from nstar.settings import Settings
from nstar_services.store import Store, new_holder
store = Store.open(Settings())
store.beat("mlflow", up=True, seconds=600)
print(store.hold("exporter", new_holder(), 600), flush=True)
input()
"""
    env = environment(settings.home, NSTAR_DATABASE_URL=settings.database_url or "")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=env, **pipes) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert not store.hold("exporter", new_holder(), 600)
        assert store.health()["mlflow"].up
        holder.kill()
    assert store.hold("exporter", new_holder(), 600)
    assert not store.health()["mlflow"].up


def test_a_process_on_another_machine_keeps_its_lock_until_it_expires(store):
    assert store.hold("exporter", "elsewhere:999999999:0", 600)
    assert not store.hold("exporter", new_holder(), 600)
    store.release("exporter", "elsewhere:999999999:0")
    assert store.hold("exporter", new_holder(), 600)


def test_news_is_delivered_once(store, queue):
    assert not queue.has_news()
    kept, gone = store.submit(spec_of()).id, store.submit(spec_of()).id
    store.cancel(gone)
    store.delete(gone)
    assert queue.has_news()
    assert queue.news() == {kept: queue.load(kept).header, gone: None}
    assert not queue.has_news()


def test_long_lists_fit_in_a_statement(store, queue):
    queue.claim("a", JOB)
    commit(queue, "a")
    assert len(queue.cached(JOB.recipe.key, range(2000, 0, -1), 3)) == 9
    with store.database.begin(write=True) as connection:
        connection.execute(inbox.insert(), [{"sweep_id": str(i)} for i in range(1200)])
    assert len(queue.news() | queue.news()) == 1200
