from concurrent.futures import ThreadPoolExecutor

import pytest

from nstar.errors import ConflictError, NotFoundError
from nstar_services.store import Store
from tests.support.stored import fill, spec_of


def test_a_submitted_sweep_outlives_its_connection(store, settings):
    spec = spec_of(priority=3)
    status = store.submit(spec, notices=["max was lowered"])
    store.close()
    with Store.open(settings) as again:
        assert again.status(status.id) == status
        assert again.spec(status.id) == spec
    assert (status.state, status.priority, status.notices) == ("queued", 3, ("max was lowered",))
    assert status.waiting_for == "no dispatcher is running"


def test_one_idempotency_key_gives_one_sweep_even_at_once(store):
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: store.submit(spec_of(), idempotency_key="k").id, range(8)))
    assert len(ids) == store.sweeps().total == 1
    with pytest.raises(ConflictError, match="another spec"):
        store.submit(spec_of(seeds=4), idempotency_key="k")
    assert store.submit(spec_of(), idempotency_key="other").id not in ids


def test_sweeps_are_paged_newest_first(store):
    ids = [store.submit(spec_of()).id for _ in range(5)]
    store.pause(ids[1])
    page = store.sweeps(limit=2, offset=1)
    assert ([status.id for status in page.items], page.total) == ([ids[3], ids[2]], 5)
    assert [status.id for status in store.sweeps(state="paused").items] == [ids[1]]
    beyond = store.sweeps(limit=10**30, offset=10**30)
    assert (beyond.items, beyond.total) == ((), 5)


@pytest.mark.parametrize("sweep_id", ["nothing", "", "a\0b", "\ud800"], ids=ascii)
def test_an_unknown_id_is_not_found(store, sweep_id):
    for ask in (store.status, store.results, store.events, store.cancel, store.delete):
        with pytest.raises(NotFoundError):
            ask(sweep_id)


def test_any_text_is_a_name(store):
    name = "模型 '; <script> =1+1 %s :name"
    assert store.status(store.submit(spec_of(name=name)).id).name == name


def test_the_history_tells_each_change_once(store):
    sweep = store.submit(spec_of()).id
    steps = [store.pause, store.pause, store.resume, store.resume, store.cancel, store.cancel]
    states = [step(sweep).state for step in [*steps, store.retry]]
    assert states == ["paused"] * 2 + ["queued"] * 2 + ["cancelled"] * 2 + ["queued"]
    kinds = [event.kind for event in store.events(sweep)]
    assert kinds == ["submitted", "paused", "resumed", "cancelled", "retried"]
    assert [event.kind for event in store.events(sweep, offset=4)] == ["retried"]


def test_a_request_that_does_not_fit_the_state_is_refused(store, queue):
    ended, waiting = fill(store, queue, spec_of()), store.submit(spec_of()).id
    for step in (store.cancel, store.pause, store.resume, store.retry):
        with pytest.raises(ConflictError, match="succeeded"):
            step(ended)
    for step in (store.retry, store.delete):
        with pytest.raises(ConflictError, match="queued"):
            step(waiting)


def test_retry_keeps_the_finished_trials_and_queues_the_failed(store, queue):
    sweep = fill(store, queue, spec_of(), failing=[16])
    assert store.status(sweep).state == "partial"
    assert set(store.table(sweep).query("state == 'failed'")["d"]) == {16}
    status = store.retry(sweep)
    assert status.trials.model_dump() == {"done": 18, "cached": 0, "failed": 0, "pending": 9}
    assert status.ended_at is None
    assert set(store.table(sweep)["d"]) == {8, 32}


def test_a_sweep_is_not_deleted_while_mlflow_shows_it_running(store):
    sweep = store.submit(spec_of()).id
    store.set_mlflow_link(sweep, "http://mlflow/run")
    store.cancel(sweep)
    with pytest.raises(ConflictError, match="MLflow"):
        store.delete(sweep, wait_seconds=0)
    store.mark_exported(sweep, revision=store.unexported()[sweep].revision, trials=0)
    store.delete(sweep)
    assert store.sweeps().total == 0


def test_the_backlog_lasts_until_the_latest_revision_is_exported(store, queue):
    sweep = fill(store, queue, spec_of(), finish=False)
    revision = store.unexported()[sweep].revision
    store.set_mlflow_link(sweep, "http://mlflow/run")
    assert store.status(sweep).mlflow_backlog == 27
    store.mark_exported(sweep, revision=revision, trials=27)
    assert (store.unexported(), store.status(sweep).mlflow_backlog) == ({}, 0)
    assert store.cancel(sweep).mlflow_backlog == 1
    assert store.status(sweep).links.mlflow == "http://mlflow/run"
