import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, inspect, text

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar_services.store import Store, migrations, schema
from nstar_services.store.database import Database, database_url, sqlite_url
from nstar_services.store.queue import Queue
from tests.services.store.releases.make import facts
from tests.support.service import environment
from tests.support.stored import fill, spec_of

RELEASES = sorted((Path(__file__).parent / "releases").glob("*.db.gz"))


def described(connection):
    inspector = inspect(connection)
    parts = ("columns", "pk_constraint", "foreign_keys", "indexes", "check_constraints")
    return {
        (table, part): sorted(map(repr, found)) if isinstance(found, list) else found
        for table in schema.metadata.tables
        for part in (*parts, "unique_constraints")
        for found in [getattr(inspector, f"get_{part}")(table)]
    }


def test_migrations_give_the_schema_that_the_code_declares(store):
    with store.database.begin(write=True) as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": migrations.VERSION_TABLE}
        )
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
    expected = json.loads(release.with_suffix("").with_suffix(".json").read_text())
    (tmp_path / "nstar.db").write_bytes(gzip.decompress(release.read_bytes()))
    store.restore(tmp_path / "nstar.db")
    with Store.open(Settings(home=tmp_path, database_url=None)) as in_place:
        for opened in (store, in_place):
            assert {s.id: facts(opened.study(s.id)) for s in opened.sweeps()[0]} == expected


def test_stored_engines_that_are_gone_become_module(store, tmp_path):
    """Only a GPU settles on `triton`, so the first release's database is edited to look so."""
    path = tmp_path / "old.db"
    path.write_bytes(gzip.decompress(RELEASES[0].read_bytes()))
    placement = {"gpus": [1.0] * 3, "engines": {"0/8/1": ["cuda", "triton"]}}
    with closing(sqlite3.connect(path, isolation_level=None)) as old:
        edit = "UPDATE nstar_documents SET spec = replace(spec, ?, ?), placement = ?"
        old.execute(edit, ('"engine":"auto"', '"engine":"triton"', json.dumps(placement)))
    store.restore(path)
    (queued,), _ = store.sweeps(state="queued")
    stored = Queue(store.database, "reader").load(queued.id)
    assert {arm.training.engine for arm in stored.spec.arms.values()} == {"module"}
    assert stored.placement["engines"] == {"0/8/1": ["cuda", "module"]}


def test_a_current_database_opens_without_alembic(store, settings):
    code = "import sys; from nstar.settings import Settings; from nstar_services.store import Store"
    code += "; Store.open(Settings()); sys.exit('alembic' in sys.modules)"
    env = environment(settings.home, NSTAR_DATABASE_URL=settings.database_url or "")
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0


def test_the_first_releases_schema_is_upgraded_in_place_with_its_rows(settings, tmp_path):
    """On PostgreSQL too: a restore would upgrade the SQLite file, and copy from that."""
    path = tmp_path / "old.db"
    path.write_bytes(gzip.decompress(RELEASES[0].read_bytes()))
    settings.home.mkdir()
    with (
        closing(Database(sqlite_url(path))) as old,
        closing(Database(database_url(settings))) as new,
        old.begin(write=False) as source,
        new.begin(write=True) as target,
    ):
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(migrations.FOLDER))
        command.upgrade(config, "0001")
        (tables := MetaData()).reflect(target)
        for table in tables.sorted_tables:
            rows = source.execute(table.select()).mappings().all()
            if rows and table.name != migrations.VERSION_TABLE:
                target.execute(table.insert(), rows)
    expected = json.loads(RELEASES[0].with_suffix("").with_suffix(".json").read_text())
    with Store.open(settings) as store:
        assert {s.id: facts(store.study(s.id)) for s in store.sweeps()[0]} == expected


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


def test_a_migration_that_is_killed_is_finished_by_the_next_start(
    store, queue, settings, tmp_path, monkeypatch
):
    sweep = fill(store, queue, spec_of())
    before, head = store.table(sweep), migrations.revisions()[-1]
    store.close()
    folder = shutil.copytree(migrations.FOLDER, tmp_path / "migrations")
    (folder / "versions" / "9000_later.py").write_text(NEXT_RELEASE.format(head=head))
    url = settings.database_url or ""
    env = environment(settings.home, NSTAR_DATABASE_URL=url, DIE_HALFWAY="1")
    assert subprocess.run([sys.executable, "-c", OPEN, folder], env=env).returncode == -9
    with closing(Database(database_url(settings))) as database:
        assert database.run(migrations.stored_revision, write=False) == head

    monkeypatch.setattr(migrations, "FOLDER", folder)
    with Store.open(settings) as upgraded:
        assert upgraded.database.run(migrations.stored_revision, write=False) == "9000"
        assert upgraded.status(sweep).name == "tiny+"
        assert upgraded.table(sweep).equals(before)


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
