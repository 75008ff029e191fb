"""The parts of a home that hosts share. `acceptance/test_shared_home.py` has whole runs."""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from nstar.errors import DiskFullError, UnavailableError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.executors.file_cache import FileCache
from nstar_services.sharing import leases, locks, mounts
from nstar_services.store import Store
from nstar_services.store.schema import publications
from nstar_services.supervisor import claims
from tests.support.stored import spec_of


@pytest.fixture
def shared(tmp_path):
    (home := tmp_path / "shared").mkdir()
    (home / mounts.MARK).touch()
    return Settings(home=home, database_url=None)


def journal_mode(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_only_known_local_file_systems_count_as_one_hosts(tmp_path, monkeypatch):
    table = [("", "ext4"), ("home", "autofs"), ("home", "nfs4"), ("home/ssd", "xfs")]
    table += [("scratch", "lustre"), ("new", "unheard-of")]
    listed = [SimpleNamespace(mountpoint=tmp_path / place, fstype=kind) for place, kind in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    (exports := tmp_path / "etab").write_text(f"{tmp_path}/served\t10.0.0.0/24(rw)\n")
    monkeypatch.setattr(mounts, "_EXPORTS", exports)
    (tmp_path / "link").symlink_to(tmp_path / "scratch" / "ada")
    names = ["home/ada", "home/ssd/ada", "homely", "scratch", "link/.nstar", "new/a", "served/a"]
    assert [n for n in names if not mounts.is_shared(tmp_path / n)] == ["home/ssd/ada", "homely"]


@pytest.mark.parametrize("refusal", [None, errno.ENOSYS, errno.ENOLCK])
def test_a_log_that_a_crash_left_is_taken_in_whole(tmp_path, shared, monkeypatch, refusal):
    local = Settings(home=tmp_path / "local", database_url=None)
    with Store.open(local) as store:
        ids = {store.submit(spec_of()).id for _ in range(3)}
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(local.home / f"nstar.db{suffix}", shared.home)
    with closing(sqlite3.connect(f"file:{shared.home}/nstar.db?immutable=1", uri=True)) as alone:
        assert not alone.execute("SELECT * FROM nstar_sweeps").fetchall()

    def refuse(*args):
        raise OSError(refusal, os.strerror(refusal))

    if refusal:
        monkeypatch.setattr(fcntl, "lockf", refuse)
        monkeypatch.setattr(fcntl, "flock", refuse)
    with Store.open(shared) as store, claims.claim(shared, "serve", "http://127.0.0.1:1"):
        ids.add(store.submit(spec_of()).id)
        assert {sweep.id for sweep in store.sweeps().items} == ids
        assert store.backup(shared.home / "backup.db") == 4
    assert journal_mode(shared.home / "nstar.db") == "delete"
    assert journal_mode(local.home / "nstar.db") == "wal"
    assert not list(shared.home.glob("nstar.db-*"))


def test_a_writer_that_lost_its_turn_commits_nothing(shared):
    def write(connection):
        connection.execute(publications.insert().values(name="late", content=""))
        shutil.rmtree(shared.home / "nstar.db.lease")  # as another host does, after a long silence

    with Store.open(shared) as store:
        with pytest.raises(UnavailableError, match="Another host took over"):
            store.database.run(write, write=True)
        assert store.published("late") is None


def test_sweeps_can_be_read_and_deleted_when_a_quota_has_no_block_for_the_lock(shared, monkeypatch):
    with Store.open(shared) as store:
        sweep = store.submit(spec_of()).id
    disk.keep_reserve(shared.home)
    reserve, mkdir = shared.home / disk.RESERVE, os.mkdir
    disk.spend_reserve(shared.home)  # and that half has been used up too
    quota = reserve.stat().st_size

    def within_quota(path, *args):
        if reserve.stat().st_size >= quota and not os.path.isdir(path):  # noqa: PTH112
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        mkdir(path, *args)

    monkeypatch.setattr(os, "mkdir", within_quota)
    monkeypatch.setattr(disk, "refuses", lambda *args: True)
    with Store.open(shared) as store:
        assert "is full" in store.status(sweep).waiting_for
        assert reserve.stat().st_size > 0.9 * quota  # the rest is for making room
        store.cancel(sweep)
        store.delete(sweep)
        assert store.sweeps().total == 0
        quota = 0
        with pytest.raises(DiskFullError):
            store.sweeps()


DIES = """
import os, socket, sys
from pathlib import Path
from nstar_services.sharing import leases, locks
leases.LEASE_SECONDS, name = 0.5, sys.argv[2]
socket.gethostname = lambda: name
with locks.locked(Path(sys.argv[1])):
    os._exit(0)
"""


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_lock_outlives_its_holder_only_on_another_host_and_only_for_a_while(
    shared, monkeypatch, elsewhere
):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    path, host = shared.home / "mark", "node" if elsewhere else socket.gethostname()
    subprocess.run([sys.executable, "-c", DIES, path, host], check=True)
    assert locks.is_locked(path) == elsewhere
    with locks.locked(path):
        assert locks.is_locked(path)
    assert not locks.is_locked(path)


def test_another_hosts_service_gets_sweeps_but_its_loopback_address_is_not_used(
    shared, monkeypatch
):
    url = "http://127.0.0.1:8000"
    monkeypatch.setattr(claims, "host", lambda: "login")
    with claims.claim(shared, "serve", url), claims.claim(shared, "ui", url):
        assert claims.live_service(shared) == claims.claimed_url(shared, "ui") == url
        monkeypatch.setattr(claims, "host", lambda: "node")
        assert claims.live_service(shared) is claims.claimed_url(shared, "ui") is None
        assert claims.service_on_same_database(shared) == f"{url} on login"
        with (
            claims.claim(shared, "ui", url),
            pytest.raises(UnavailableError, match=f"already running .* {url} on login"),
        ):
            claims.claim(shared, "serve", url).__enter__()


def test_a_data_file_arrives_once_and_stays_while_another_host_may_use_it(shared, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)  # as between hosts
    cache, key = FileCache(shared), hashlib.sha256(b"rows").hexdigest()
    with cache.held(key) as path, cache.arrival(key, size=4, folder=False) as draft:
        draft.write(b"rows")
        with pytest.raises(TimeoutError):
            cache.arrival(key, size=4, folder=False, wait=False).__enter__()
        cache.trim(0)
        draft.finish()
    assert path.read_bytes() == b"rows"
    os.utime(path.with_suffix(".held"), (0, 0))
    cache.trim(0)
    assert not path.exists()
