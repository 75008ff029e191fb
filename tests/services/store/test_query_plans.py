"""What a service does for each sweep and job must not read all that it has ever stored."""

import re

import pytest
from sqlalchemy import event

from nstar.settings import Settings
from tests.support.stored import fill, job_of, spec_of

SMALL = {"nstar_leases", "nstar_inbox", "nstar_locks", "nstar_heartbeats", "nstar_people"}
"""These hold only what is under way."""


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path)


def test_no_query_on_the_way_of_a_sweep_scans_a_table_that_grows(store, queue):
    statements = {}

    @event.listens_for(store.database.engine, "before_cursor_execute")
    def note(connection, cursor, statement, parameters, context, many):
        if statement.startswith(("SELECT", "UPDATE", "DELETE")):
            statements[statement] = parameters[0] if many else parameters

    sweep, job = fill(store, queue, spec_of()), job_of(spec_of())
    queue.news()
    queue.cached(job.recipe.key, [8, 64], 3)
    store.plugged_specs(["cnn"])
    store.unexported()
    for read in (store.status, store.study, store.trials, store.events, store.logs, store.delete):
        read(sweep)
    event.remove(store.database.engine, "before_cursor_execute", note)

    assert len(statements) > 20
    with store.database.begin(write=False) as connection:
        for statement, parameters in statements.items():
            for *_, step in connection.exec_driver_sql(
                f"EXPLAIN QUERY PLAN {statement}", parameters
            ):
                scan = re.match(r"SCAN (?:TABLE )?(nstar_\w+)", step)
                assert not scan or scan[1] in SMALL or "unexported_ix" in step, (step, statement)
