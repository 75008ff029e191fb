"""The home's MLflow store, beside one that MLflow's own migrations made."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from nstar_services.guards import MLFLOW_GUARDS
from tests.support.service import environment

PREPARE = """
import sqlite3
import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag
from nstar.settings import load_settings
from nstar_services.tracking import embedded, location

def prepared(folder):
    where = location.Location(folder=load_settings().home / folder, given_uri=None, public_url=None)
    embedded.prepare(where)
    return where

for folder in ("new", "upgraded"):
    client = mlflow.MlflowClient(prepared(folder).uri)
    run = client.create_run("0").info.run_id
    client.log_metric(run, "error", 0.25, timestamp=1, step=8)
    data = DatasetInput(Dataset("table", "digest", "local", "{}"), [InputTag("use", "training")])
    client.log_inputs(run, [data])
    with sqlite3.connect(prepared(folder).database) as database:
        database.execute(
            "INSERT INTO spans (trace_id, experiment_id, span_id, status, content,"
            " start_time_unix_nano, end_time_unix_nano) VALUES ('t', 0, 's', 'OK', '{}', 3, 10)"
        )

(prepared("upgraded").folder / "version").write_text("an earlier MLflow")
prepared("upgraded")
embedded.CHECKED_VERSIONS.clear()
mlflow.MlflowClient(prepared("unchecked").uri)
"""
OWN = "import mlflow; mlflow.MlflowClient('sqlite:///own.db')"
GENERATED = "GENERATED ALWAYS AS (end_time_unix_nano - start_time_unix_nano) STORED"
"""The one clause that triggers stand in for, as SQLite 3.26 lacks it."""


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    home = tmp_path_factory.mktemp("stores")
    env = environment(home) | MLFLOW_GUARDS
    subprocess.run([sys.executable, "-c", PREPARE], env=env, cwd=home, check=True)

    def rows(store, sql):
        path = home / "own.db" if store == "own" else home / store / "mlflow.db"
        if store == "own" and not path.exists():
            if sqlite3.sqlite_version_info < (3, 31):
                pytest.skip("left to itself, MLflow refuses this SQLite")
            subprocess.run([sys.executable, "-c", OWN], env=env, cwd=home, check=True)
        with closing(sqlite3.connect(path)) as database:
            return set(database.execute(sql))

    return rows


EACH_TABLE = "FROM sqlite_master t, pragma_{}(t.name) c WHERE t.type = 'table'"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT version_num FROM alembic_version",
        "SELECT name FROM workspaces",
        # SQLite ignores the length of a VARCHAR.
        "SELECT t.name, c.name, rtrim(c.type, '(0123456789)'), c.`notnull`, c.pk > 0 "
        + EACH_TABLE.format("table_xinfo"),
        "SELECT t.name, c.`table`, c.`from`, c.`to`, c.on_update, c.on_delete "
        + EACH_TABLE.format("foreign_key_list"),
        "SELECT t.name, (SELECT group_concat(name) FROM "
        "(SELECT name FROM pragma_index_info(c.name) ORDER BY name)) "
        + EACH_TABLE.format("index_list")
        + " AND c.`unique`",
    ],
    ids=["revision", "workspaces", "columns", "foreign keys", "unique keys"],
)
def test_a_new_store_has_the_tables_that_the_migrations_give(query, sql):
    assert query("new", "PRAGMA user_version") == {(1,)}, "Is this MLflow in CHECKED_VERSIONS?"
    assert query("new", sql) == query("own", sql) != set()


@pytest.mark.parametrize("store", ["upgraded", "unchecked"])
def test_under_another_mlflow_the_schema_is_exactly_that_of_the_migrations(query, store):
    def schema(of):
        # Alembic writes a table's constraints in any order.
        parts = query(
            of, "SELECT sql FROM sqlite_master WHERE sql != '' AND name NOT LIKE 'nstar%'"
        )
        lines = (sql.replace(GENERATED, "").split("\n") for (sql,) in parts)
        return sorted(sorted(line.strip(", \t") for line in part) for part in lines)

    assert schema(store) == schema("own")
    assert query(store, "PRAGMA user_version") == {(0,)}
    assert query(store, "SELECT artifact_location FROM experiments") == {("mlflow-artifacts:/0",)}


def test_an_upgrade_keeps_the_runs(query):
    metrics = "SELECT key, step, value FROM metrics JOIN runs USING (run_uuid)"
    assert query("upgraded", metrics) == {("error", 8, 0.25)}
    assert query("upgraded", "SELECT name, value FROM input_tags") == {("use", "training")}


@pytest.mark.parametrize("store", ["new", "upgraded", "unchecked"])
def test_no_store_has_a_column_that_an_old_sqlite_cannot_read(query, store):
    assert query(store, "SELECT name FROM sqlite_master WHERE sql LIKE '%GENERATED%'") == set()
    spans = set() if store == "unchecked" else {(7,)}
    assert query(store, "SELECT duration_ns FROM spans") == spans
