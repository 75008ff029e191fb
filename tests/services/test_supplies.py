"""A node's cache of files, and the way of a request's needs into it."""

import hashlib
import io
import math
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Event

import pandas as pd
import pytest

import nstar
from nstar.data import files, folders
from nstar.errors import NstarError
from nstar.plugins.faults import PluginError, blamed
from nstar.settings import Settings, load_settings
from nstar_services import intake
from nstar_services.executors.file_cache import FileCache
from nstar_services.executors.messages import JobOrder, JobReport, Need, WorkerRequest
from nstar_services.executors.receiver import Receiver
from nstar_services.executors.supplies import Supplier, answer_here
from nstar_services.store import Caller, Store
from tests.support.data_files import rows, table_spec, write_pictures
from tests.support.lab import Lab


def put(cache, data):
    with cache.held(sha256 := hashlib.sha256(data).hexdigest()) as path:
        cache.put(sha256, [data], size=len(data), folder=False)
    return path


def test_the_cache_drops_what_has_gone_unused_longest_but_nothing_that_is_held(tmp_path):
    cache = FileCache(Settings(home=tmp_path, file_cache_bytes=35))
    paths = [put(cache, letter * 10) for letter in (b"a", b"b", b"c")]
    with cache.held(paths[0].name):
        for age, path in enumerate(paths):
            os.utime(path.with_suffix(".held"), (age, age))
        paths.append(put(cache, b"d" * 10))
    assert [path.exists() for path in paths] == [True, False, True, True]
    cache.trim(0)
    assert list(cache.folder.iterdir()) == []


def test_the_cache_takes_in_no_wrong_content_and_mends_one_that_has_changed(tmp_path):
    cache = FileCache(Settings(home=tmp_path))
    with cache.held("0" * 64) as wrong, pytest.raises(NstarError, match="does not match"):
        cache.put("0" * 64, [b"x"], size=1, folder=False)
    assert not wrong.exists()
    (path := put(cache, b"right")).chmod(0o644)
    path.write_bytes(b"altered")
    assert not cache.has(path.name)
    assert put(cache, b"right").read_bytes() == b"right"


def test_a_writer_that_is_killed_leaves_no_entry_no_lock_and_in_the_end_no_draft(tmp_path):
    sha256 = hashlib.sha256(b"ab").hexdigest()
    script = f"""
import os
from nstar.settings import Settings
from nstar_services.executors.file_cache import FileCache
cache = FileCache(Settings(home={str(tmp_path)!r}))
with cache.held({sha256!r}), cache.arrival({sha256!r}, size=2, folder=False) as draft:
    draft.write(b"a")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    cache = FileCache(Settings(home=tmp_path))
    assert not cache.has(sha256)
    assert list(cache.folder.glob("*.draft*"))
    put(cache, b"another")
    assert not list(cache.folder.glob(f"{sha256}*"))
    assert put(cache, b"ab").read_bytes() == b"ab"


class Elsewhere(Receiver):
    """On a node that sees none of the dispatcher's files."""

    def __init__(self, written):
        super().__init__()
        self._written = written

    def unseen(self, versions):
        return list(versions)

    def write(self, token, piece):
        self._written.append(len(piece))
        super().write(token, piece)


def needing(**paths):
    needs = (Need(name, lambda path=path: nullcontext(path)) for name, path in paths.items())
    return WorkerRequest("", (), b"", needs=tuple(needs))


def echo(order):
    return JobReport(reply=order.request.call)


def paths_given(request, call=None):
    return pickle.loads(Supplier(echo, call).advance(JobOrder("", request, math.inf)).reply)


def test_a_node_is_sent_each_content_once_in_pieces_however_many_workers_ask(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_FILE_CACHE_DIR", str(tmp_path / "node"))
    (large := tmp_path / "large").write_bytes(os.urandom(2 * folders.CHUNK_BYTES + 1))
    tree, written = write_pictures(tmp_path / "tree"), []
    request = needing(large=large, tree=tree)
    with ThreadPoolExecutor(3) as threads:
        calls = [Elsewhere(written).call for _ in range(3)]
        found = list(threads.map(lambda call: paths_given(request, call), calls))
    assert found[0] == found[1] == found[2]
    assert {path.parent for path in found[0].values()} == {tmp_path / "node"}
    assert found[0]["large"].read_bytes() == large.read_bytes()
    assert subprocess.run(["diff", "-r", tree, found[0]["tree"]]).returncode == 0
    assert sorted(written) == sorted([*map(len, files.pieces(tree)), 1, *[folders.CHUNK_BYTES] * 2])


def test_a_file_that_the_worker_can_see_is_not_copied_and_a_missing_one_is_named(tmp_path):
    (path := tmp_path / "piece").write_text("x")
    assert paths_given(needing(piece=path)) == {"piece": path}
    assert paths_given(needing(piece=path), Receiver().call) == {"piece": path}
    reply = pickle.loads(answer_here(needing(lost=tmp_path / "lost"), echo))
    assert "Cannot bring 'lost' to a worker" in reply.error


def test_a_worker_takes_other_jobs_while_one_waits_for_its_file(tmp_path):
    arrived, left = Event(), Event()

    @contextmanager
    def slow():
        arrived.wait(60)
        yield tmp_path
        left.set()

    supplier, plain = Supplier(echo), WorkerRequest("", (), b"plain")
    waiting = WorkerRequest("", (), b"", needs=(Need("slow", slow),))
    first = supplier.advance(JobOrder("slow", waiting, 0.01))
    assert first.unfinished
    assert first.ran > 0  # which uses up its slice
    assert supplier.advance(JobOrder("void", plain, 60, behind=True)).unfinished
    assert supplier.advance(JobOrder("other", plain, 60)).reply == b"plain"
    arrived.set()
    assert pickle.loads(supplier.advance(JobOrder("slow", None, 60)).reply) == {"slow": tmp_path}
    assert left.wait(60)


def test_a_folder_s_archive_depends_on_its_content_alone_and_a_flat_digest_is_as_released(tmp_path):
    tree = write_pictures(tmp_path / "tree")
    copy = shutil.copytree(tree, tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(copy / "test" / "cat" / "0.png", (0, 0))
    (copy / "test" / ".DS_Store").touch()
    archive = b"".join(files.pieces(tree))
    assert archive == b"".join(files.pieces(copy))
    assert folders.unpack(io.BytesIO(archive)) == files.digest(tree) == files.digest(copy)
    (copy / "test" / "cat" / "0.png").rename(copy / "test" / "dog" / "cat.png")
    assert files.digest(copy) != files.digest(tree)
    flat = sorted((tree / "test" / "cat").iterdir())
    listing = "".join(f"{hashlib.sha256(p.read_bytes()).hexdigest()} {p.name}\n" for p in flat)
    assert files.digest(flat[0].parent) == hashlib.sha256(listing.encode()).hexdigest()


def test_code_that_misses_a_file_is_told_that_such_files_do_not_travel():
    with pytest.raises(PluginError, match=r"absent\.txt.* are not sent there"), blamed("task 't'"):
        Path("absent.txt").read_text()


def test_a_sweep_keeps_its_file_through_an_edit_a_prune_a_retry_and_a_restore(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(rows(1))
    calm = nstar.run(table_spec(path), progress=False)
    with Store.open(first := Settings(home=tmp_path / "first", data_dir=tmp_path)) as store:
        admitted = intake.admit_here(table_spec("rows.csv"), store, first)
        sweep = intake.submit(admitted, store, by=Caller()).id
        store.cancel(sweep)
        path.write_bytes(rows(2))
        store.prune_files()
        store.backup(tmp_path / "backup.db")
    with Lab(tmp_path, "local", NSTAR_DATA_DIR=str(tmp_path), NSTAR_WORKERS="1") as lab:
        lab.store.restore(tmp_path / "backup.db")
        lab.store.retry(sweep)
        lab.dispatcher("--only", sweep)
        assert lab.wait(sweep).state == "succeeded"
        pd.testing.assert_series_equal(lab.measurements(sweep).test_error, calm.trials.test_error)
    path.unlink()
    FileCache(load_settings()).trim(0)
    assert len(calm.data(d=2, n=8).y_train) == 8


def test_runs_that_start_together_store_their_file_once(tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_bytes(rows(1))
    settings, pieces, reads, again = Settings(home=tmp_path / "home"), files.pieces, [], Event()

    def slowly(path):
        reads.append(path)
        again.set() if len(reads) > 1 else again.wait(1)
        return pieces(path)

    def start(admitted):
        with intake.attended(admitted, store, settings) as sweep:
            return sweep

    monkeypatch.setattr(files, "pieces", slowly)
    with Store.open(settings) as store, ThreadPoolExecutor(3) as threads:
        list(threads.map(start, [intake.admit_here(table_spec(path), store, settings)] * 3))
    assert reads == [path]
