import errno
import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from sqlalchemy import event, func, select, update

from nstar.errors import ConflictError, UnavailableError
from nstar.settings import Settings
from nstar_services.sharing.mounts import MARK
from nstar_services.store import Store, schema
from nstar_services.store.files import Bound
from tests.support.stored import spec_of


def add(store, *pieces, sender="ada", data=None):
    sha256 = hashlib.sha256(b"".join(pieces)).hexdigest()
    store.add_content(sha256, data or pieces, size=1, folder=False, sender=sender)
    return sha256


def read(store, sha256):
    return (content := store.content(sha256)) and b"".join(store.pieces(content))


def count(store, table):
    return store.database.run(
        lambda c: c.scalar(select(func.count()).select_from(table)), write=False
    )


def test_pruning_takes_only_contents_with_no_name_and_no_sweep(store):
    named, used, awaited = add(store, b"named"), add(store, b"us", b"ed"), add(store, b"awaited")
    store.name_file("ada", "a.csv", used)
    sweep = store.submit(spec_of(), files=[Bound(used)]).id
    store.name_file("ada", "a.csv", named)
    assert store.prune_files() == (0, 0)
    store.cancel(sweep)
    store.delete(sweep)
    assert store.prune_files() == (1, 4)
    assert [read(store, each) for each in (named, used, awaited)] == [b"named", None, b"awaited"]
    with pytest.raises(ConflictError, match="pruned"):
        store.submit(spec_of(), files=[Bound(used)])
    assert store.sweeps().total == 0


@pytest.mark.parametrize("marks", [[], [MARK]])
def test_pruning_shrinks_sqlite_s_file_by_many_steps(tmp_path, marks):
    for mark in marks:
        (tmp_path / mark).touch()
    with Store.open(Settings(home=tmp_path, database_url=None)) as store:
        store.name_file("ada", "a.csv", add(store, bytes(2**22)))
        store.unname_file("ada", "a.csv")
        store.prune_files()
        store.prune()
        assert sum(path.stat().st_size for path in tmp_path.glob("nstar.db*")) < 2**19


def test_a_deletion_does_not_lock_writers_out_for_as_long_as_a_backup_reads(tmp_path):
    with Store.open(Settings(home=tmp_path, database_url=None)) as store:
        for_ever = f"PRAGMA busy_timeout = {2**30}"
        event.listen(store.database.engine, "checkout", lambda c, *_: c.execute(for_ever))
        sweep = store.submit(spec_of()).id
        with ThreadPoolExecutor(1) as thread, store.database.begin(write=False) as backup:
            backup.execute(select(schema.sweeps)).all()
            store.cancel(sweep)
            thread.submit(store.delete, sweep).result(timeout=60)


def test_a_content_that_breaks_off_leaves_nothing_and_a_killed_one_is_pruned(store):
    def broken():
        yield b"half"
        raise EOFError

    with pytest.raises(EOFError):
        add(store, b"half", b"rest", data=broken())
    assert count(store, schema.contents) == count(store, schema.pieces) == 0
    store._begin("killed", False)
    store._add_piece("killed", 0, b"half")
    store.prune_files()
    assert count(store, schema.pieces) == 1  # it may still be arriving
    store.database.run(
        lambda c: c.execute(update(schema.contents).values(spared_until=0)), write=True
    )
    store.prune_files()
    assert count(store, schema.contents) == count(store, schema.pieces) == 0


def test_a_content_that_two_people_send_at_once_is_stored_once_for_both(store):
    together = Barrier(2)

    def send(sender):
        def pieces():
            yield b"a"
            together.wait(60)
            yield b"b"

        return add(store, b"ab", sender=sender, data=pieces())

    with ThreadPoolExecutor(2) as threads:
        (sha256,) = set(threads.map(send, ["ada", "bob"]))
    assert (read(store, sha256), count(store, schema.pieces)) == (b"ab", 2)
    assert [bool(store.content(sha256, sender=s)) for s in ("ada", "bob", "eve")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_files_are_restored_from_a_backup(store, tmp_path, target, request):
    named, folder = add(store, b"na", b"med"), add(store, b"fol", b"der")
    stored = store.name_file("ada", "a.csv", named)
    sweep = store.submit(spec_of(), files=[Bound(folder, "/job")]).id
    store.backup(tmp_path / "backup.db")
    url = request.getfixturevalue("postgres").new_schema() if target == "postgresql" else None
    with Store.open(Settings(home=tmp_path / "other", database_url=url)) as restored:
        add(restored, b"named", sender="bob")
        restored.restore(tmp_path / "backup.db")
        restored.prune_files()
        assert (read(restored, named), read(restored, folder)) == (b"named", b"folder")
        assert restored.named_file("ada", "a.csv") == stored
        assert restored.content(named, sender="ada")
        assert restored.working_folder(sweep) == Bound(folder, "/job")


def test_a_restore_says_which_folder_is_too_small_for_its_copy(store, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.backup(tmp_path / "backup.db")
    monkeypatch.setattr(shutil, "copyfile", refuse)
    with pytest.raises(UnavailableError, match=r"no room for a copy .* TMPDIR"):
        store.restore(tmp_path / "backup.db")
