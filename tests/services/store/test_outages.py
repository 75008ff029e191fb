"""PostgreSQL drops its connections, or goes down."""

import psycopg
import pytest

from nstar.errors import UnavailableError
from nstar.settings import Settings
from tests.support.stored import job_of, record, spec_of, update_of


@pytest.fixture
def settings(postgres, tmp_path):
    url = postgres.new_schema().replace("nstar@", "nstar:secret@")
    return Settings(home=tmp_path, database_url=url)


def test_idle_connections_that_were_dropped_go_unnoticed(store, queue, postgres):
    sweep = store.submit(spec_of()).id
    for ask in (
        lambda: store.status(sweep),
        queue.has_news,
        queue.news,
        lambda: store.pause(sweep),
    ):
        store.health()
        assert postgres.drop_connections()
        assert ask()


@pytest.mark.parametrize("stored", [False, True], ids=["before it lands", "after it lands"])
def test_a_commit_that_is_cut_off_counts_once(store, queue, postgres, monkeypatch, stored):
    commit = psycopg.Connection.commit

    def cut_next_commit():
        def cut(connection):
            monkeypatch.setattr(psycopg.Connection, "commit", commit)
            if stored:
                commit(connection)
            postgres.execute(f"SELECT pg_terminate_backend({connection.info.backend_pid}, 60000)")
            connection.execute("SELECT 1")

        monkeypatch.setattr(psycopg.Connection, "commit", cut)

    cut_next_commit()
    sweep = store.submit(spec_of()).id
    assert [status.id for status in store.sweeps().items] == [sweep]

    job, header = job_of(spec_of()), queue.load(sweep).header
    cut_next_commit()
    assert queue.claim("a", job)
    cut_next_commit()
    records = [record(*trial) for trial in job.trials]
    assert queue.commit("a", job, records, versions={}, updates=[update_of(header, job)]) != stored
    assert store.status(sweep).trials.done == len(store.table(sweep)) == 9


def test_a_server_that_is_down_is_named_and_then_rejoined(store, postgres):
    sweep = store.submit(spec_of()).id
    postgres.stop()
    try:
        with pytest.raises(UnavailableError, match=str(postgres.port)) as outage:
            store.status(sweep)
        assert "secret" not in str(outage.value)
        assert not any(component.up for component in store.health().values())
    finally:
        postgres.start()
    assert store.status(sweep).state == "queued"
