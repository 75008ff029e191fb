import gzip
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import MetaData, TextClause, inspect, text

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar_services.store import Store, migrations, schema
from nstar_services.store.database import Database, database_url, sqlite_url
from nstar_services.store.queue import Queue
from tests.services.store.releases import schema_0001
from tests.services.store.releases.make import facts
from tests.support.service import environment
from tests.support.stored import spec_of

RELEASES = sorted((Path(__file__).parent / "releases").glob("*.db.gz"))


def spelled(part):
    """The condition of a partial index is an object, whose text is what counts."""
    return json.dumps(part, default=lambda x: x.text if isinstance(x, TextClause) else repr(x))


def described(connection):
    inspector = inspect(connection)
    parts = ("columns", "pk_constraint", "foreign_keys", "indexes", "check_constraints")
    return {
        (table, part): sorted(map(spelled, found)) if isinstance(found, list) else found
        for table in inspector.get_table_names()
        for part in (*parts, "unique_constraints")
        for found in [getattr(inspector, f"get_{part}")(table)]
    }


@pytest.fixture
def first_release(settings, tmp_path):
    """The first release's schema on this database, with the rows that it stored."""
    (path := tmp_path / "old.db").write_bytes(gzip.decompress(RELEASES[0].read_bytes()))
    settings.home.mkdir()
    with (
        closing(Database(sqlite_url(path))) as old,
        closing(Database(database_url(settings))) as new,
    ):
        with old.begin(write=False) as source, new.begin(write=True) as target:
            with Operations.context(MigrationContext.configure(target)):
                schema_0001.upgrade()
            migrations.VERSION.create(target)
            (tables := MetaData()).reflect(target)
            for table in tables.sorted_tables:
                if rows := source.execute(table.select()).mappings().all():
                    target.execute(table.insert(), rows)
        yield new


def assert_reads_as(release, store):
    expected = json.loads(release.with_suffix("").with_suffix(".json").read_text())
    assert {s.id: facts(store.study(s.id)) for s in store.sweeps().items} == expected


def test_migrations_keep_the_rows_and_give_the_schema_of_a_new_database(first_release, settings):
    with Store.open(settings) as store:
        assert_reads_as(RELEASES[0], store)
    with first_release.begin(write=True) as connection:
        options = {"version_table": migrations.VERSION.name}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        migrated = described(connection)
        schema.metadata.drop_all(connection)
        schema.metadata.create_all(connection)
        assert described(connection) == migrated


def test_many_can_open_a_new_database_at_once(settings):
    def submit(_):
        with Store.open(settings) as store:
            return store.submit(spec_of()).id

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(submit, range(8)))) == 8


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_earlier_release_database_opens(store, release, tmp_path):
    (tmp_path / "nstar.db").write_bytes(gzip.decompress(release.read_bytes()))
    store.restore(tmp_path / "nstar.db")
    with Store.open(Settings(home=tmp_path, database_url=None)) as in_place:
        for opened in (store, in_place):
            assert_reads_as(release, opened)


@pytest.mark.parametrize(("priority", "urgent"), [(100, False), (2**31 - 1, True)])
def test_stored_sweeps_are_the_operators_and_keep_their_place(
    first_release, settings, priority, urgent
):
    with first_release.begin(write=True) as connection:
        connection.execute(text("UPDATE nstar_sweeps SET priority = :p"), {"p": priority})
    with Store.open(settings) as store:
        headers = Queue(store.database, "reader").unended()
    assert {(h.owner, h.priority, h.urgent) for h in headers} == {("operator", priority, urgent)}


def test_stored_engines_that_are_gone_become_module(first_release, settings):
    """Only a GPU settles on `triton`, so the stored rows are edited to look so."""
    placement = {"gpus": [1.0] * 3, "engines": {"0/8/1": ["cuda", "triton"]}}
    with first_release.begin(write=True) as connection:
        edit = """UPDATE nstar_documents SET placement = :placement,
            spec = replace(spec, '"engine":"auto"', '"engine":"triton"')"""
        connection.execute(text(edit), {"placement": json.dumps(placement)})
    with Store.open(settings) as store:
        (queued,) = store.sweeps(state="queued").items
        stored = Queue(store.database, "reader").load(queued.id)
    assert {arm.training.engine for arm in stored.spec.arms.values()} == {"module"}
    assert stored.placement["engines"] == {"0/8/1": ["cuda", "module"]}


def test_stored_tasks_keep_their_scaling_and_their_random_split(first_release, settings):
    plugin = {"sha256": "0" * 64, "builds": "task"}
    tasks = {
        "table": {"kind": "table", "file": "rows.csv", "standardize": False},
        "own": {"kind": "mine", "noise": 0.0, "plugin": plugin},
    }
    model = {"kind": "linear", "method": "least_squares", "penalty": None, "intercept": False}
    arms = {label: {"model": model, "training": {}, "task": task} for label, task in tasks.items()}
    spec = {"name": "old", "task": tasks["table"] | {"standardize": True}, "dims": [8]}
    with first_release.begin(write=True) as connection:
        edit = text("UPDATE nstar_documents SET spec = :spec")
        connection.execute(edit, {"spec": json.dumps(spec | {"arms": arms})})
    with Store.open(settings) as store:
        stored = store.spec(store.sweeps().items[0].id)
    assert (stored.task.standardize, stored.task.group, stored.task.time) == (True, None, None)
    assert (stored.task.copies, stored.task.header, stored.task.missing_values) == (
        "split",
        True,
        (),
    )
    assert [stored.task_of(label).standardize for label in tasks] == ["target", "target"]
    assert not stored.arms["own"].model.intercept


def test_stored_nets_on_classes_keep_the_squared_error(first_release, settings):
    shape = {"rows": 100, "features": 8, "classes": 2}
    table = {"kind": "table", "file": "rows.csv", "standardize": True, "shape": shape}
    net = {"model": {"kind": "fcn", "widths": [4]}, "training": {"optimizer": "adam", "steps": 9}}
    arms = {"table": net, "images": net | {"task": {"kind": "images", "file": "a.npz"}}}
    arms["kernel"] = {"model": {"kind": "kernel"}, "training": {"ridge": "loo"}}
    spec = {"name": "old", "task": table, "dims": [8], "arms": arms}
    with first_release.begin(write=True) as connection:
        edit = text("UPDATE nstar_documents SET spec = :spec")
        connection.execute(edit, {"spec": json.dumps(spec)})
    with Store.open(settings) as store:
        stored = store.spec(store.sweeps().items[0].id)
    for arm in ("table", "images"):
        assert stored.recipe(arm, 8).training.loss.kind == "mse"
        assert type(stored).model_validate(spec).recipe(arm, 8).training.loss.kind != "mse"


@pytest.mark.parametrize("noise", [0.0, 2.0])
def test_sweeps_that_may_go_on_are_told_what_noise_on_images_now_is(first_release, settings, noise):
    task = {"kind": "images", "file": "a.npz", "noise": noise}
    spec = {
        "name": "old",
        "task": task,
        "dims": [8],
        "arms": {"a": {"model": {"kind": "kernel"}, "training": {}}},
    }
    with first_release.begin(write=True) as connection:
        edit = text("UPDATE nstar_documents SET spec = :spec")
        connection.execute(edit, {"spec": json.dumps(spec)})
    with Store.open(settings) as store:
        statuses = [store.status(each.id) for each in store.sweeps().items]
        assert store.spec(statuses[0].id).task.noise == noise
    told = {each.state for each in statuses if "drawn again" in " ".join(each.notices)}
    assert told == ({"queued", "partial"} if noise else set())


def test_only_an_upgrade_loads_alembic(settings):
    code = f"{OPEN}Store.open(Settings()); sys.exit('alembic' in sys.modules)"
    env = environment(settings.home, NSTAR_DATABASE_URL=settings.database_url or "")
    assert subprocess.run([sys.executable, "-c", code, migrations.FOLDER], env=env).returncode == 0


def test_a_database_from_a_newer_release_is_refused_untouched(store, settings):
    store.submit(spec_of())
    with store.database.begin(write=True) as connection:
        connection.execute(text("UPDATE nstar_schema SET version_num = '9999'"))
    store.close()
    files = {path: path.read_bytes() for path in settings.home.glob("*")}
    with pytest.raises(UnavailableError, match=r"newer nstar.*9999"):
        Store.open(settings)
    assert {path: path.read_bytes() for path in settings.home.glob("*")} == files
    assert store.database.run(migrations.stored_revision, write=False) == "9999"


NEXT_RELEASE = """
import os, signal
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{head}"

def upgrade():
    op.add_column("nstar_sweeps", sa.Column("later", sa.Integer()))
    op.execute("UPDATE nstar_sweeps SET name = name || '+'")
    if "DIE_HALFWAY" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    op.create_table("nstar_later", sa.Column("number", sa.Integer()))
"""
OPEN = """
import pathlib, sys
from nstar.settings import Settings
from nstar_services.store import Store, migrations
migrations.FOLDER = pathlib.Path(sys.argv[1])
Store.open(Settings())
"""


def test_migrations_that_are_killed_are_undone_and_finished_by_the_next_start(
    first_release, settings, tmp_path, monkeypatch
):
    before, head = first_release.run(described, write=False), migrations.revisions()[-1]
    folder = shutil.copytree(migrations.FOLDER, tmp_path / "migrations")
    (folder / "versions" / "9000_later.py").write_text(NEXT_RELEASE.format(head=head))
    url = settings.database_url or ""
    env = environment(settings.home, NSTAR_DATABASE_URL=url, DIE_HALFWAY="1")
    assert subprocess.run([sys.executable, "-c", OPEN, folder], env=env).returncode == -9
    assert first_release.run(migrations.stored_revision, write=False) == "0001"
    assert first_release.run(described, write=False) == before

    monkeypatch.setattr(migrations, "FOLDER", folder)
    with Store.open(settings) as upgraded:
        assert upgraded.database.run(migrations.stored_revision, write=False) == "9000"
        assert {s.name for s in upgraded.sweeps().items} == {
            "succeeded+",
            "partial+",
            "separation+",
        }
        assert_reads_as(RELEASES[0], upgraded)


@pytest.mark.parametrize("url", ["mysql://me:secret@host/db", "secret", "sqlite://"])
def test_a_url_that_is_not_supported_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="NSTAR_DATABASE_URL") as refusal:
        Store.open(Settings(database_url=url))
    assert "secret" not in str(refusal.value)


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (tmp_path / "nstar.db").write_text("notes " * 100)
    with pytest.raises(UnavailableError, match="not a database"):
        Store.open(Settings(home=tmp_path, database_url=None))
    assert (tmp_path / "nstar.db").read_text() == "notes " * 100
