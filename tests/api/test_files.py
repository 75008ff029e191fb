"""Uploads, and the files that clients send with a spec."""

import hashlib
import io
import json
import re
import socket
import subprocess
import tarfile
import tracemalloc
from pathlib import Path

import httpx
import pytest

from nstar.client import Client
from nstar.data.files import digest
from nstar.errors import ForbiddenError, NotFoundError, SpecError, TooLargeError
from nstar.settings import Settings
from nstar_services.store import Store
from tests.support.data_files import rows, table_spec, write_pictures
from tests.support.service import NSTAR, environment, until
from tests.support.sweeps import write_spec

LIMIT = 2**20


@pytest.fixture(scope="module")
def api(start_api):
    with start_api(NSTAR_MAX_FILE_BYTES=str(LIMIT), NSTAR_TOKEN="o" * 32) as http:
        http.home = http.command.log_path.parent / "home"
        with Store.open(Settings(home=http.home)) as store:
            http.tokens = {name: store.add_token(name).token for name in ("ada", "bob")}
        http.headers["Authorization"] = f"Bearer {http.tokens['ada']}"
        yield http


@pytest.fixture
def ada(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = []
    with Client(api.url, token=api.tokens["ada"], on_sending=said.append) as client:
        client.said = said
        yield client


@pytest.fixture
def bob(api):
    with Client(api.url, token=api.tokens["bob"]) as client:
        yield client


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def bound_to(client, spec):
    return client._call("GET", f"/v1/sweeps/{client.submit(spec).id}/spec").text


def stored_rows(api):
    with Store.open(Settings(home=api.home)) as store, store.database.begin(write=False) as db:
        tables = ("nstar_contents", "nstar_pieces", "nstar_file_names")
        return [db.exec_driver_sql(f"SELECT count(*) FROM {name}").scalar() for name in tables]


def test_an_upload_is_named_by_tasks_listed_replaced_and_deleted(api, ada):
    for seed in (1, 2):
        stored = api.put("/v1/files/sets/a b.csv", content=rows(seed)).raise_for_status().json()
        assert (stored["sha256"], stored["size"]) == (sha256(rows(seed)), len(rows(seed)))
        assert stored["sha256"] in bound_to(ada, table_spec("./sets/a b.csv"))
    assert stored in api.get("/v1/files").json()["items"]
    assert api.get("/v1/files/sets/a b.csv").json() == stored
    ada.delete_upload("sets/a b.csv")
    with pytest.raises(NotFoundError):
        ada.delete_upload("sets/a b.csv")
    with pytest.raises(SpecError, match=r"no 'sets/a b\.csv' .* or among your uploads"):
        ada.submit(table_spec("sets/a b.csv"))


def test_two_people_never_get_each_other_s_file_even_by_its_hash(api, ada, bob, tmp_path):
    for client, seed in ((ada, 3), (bob, 4)):
        (tmp_path / "own.csv").write_bytes(rows(seed))
        client.upload("own.csv", "data.csv")
    assert sha256(rows(3)) in bound_to(ada, table_spec("data.csv"))
    assert sha256(rows(4)) in bound_to(bob, table_spec("data.csv"))
    bobs = sha256(rows(4))
    with pytest.raises(SpecError, match="there is no"):
        ada.plan(table_spec("other.csv", sha256=bobs))
    assert bob.plan(table_spec("other.csv", sha256=bobs))
    assert api.get(f"/v1/contents/{bobs}").status_code == 404
    assert api.put("/v1/files/taken.csv", params={"sha256": bobs}).status_code == 422
    claim = api.post("/v1/sweeps", params={"file": f"{bobs}:data.csv"}, json=table_spec("data.csv"))
    assert "does not have your 'data.csv'" in claim.text
    with pytest.raises(ForbiddenError):
        ada.uploads(owner="bob")
    with pytest.raises(ForbiddenError):
        ada.delete_upload("data.csv", owner="bob")


@pytest.mark.parametrize(
    "name",
    [
        "%2e%2e/out.csv",
        "a/%2e%2e/%2e%2e/out.csv",
        "%2Ftmp/out.csv",
        "..%5Cout",
        "a%00b",
        "",
        "x" * 1001,
    ],
)
def test_a_name_cannot_leave_its_folder(api, name):
    reply = api.put(f"/v1/files/{name}", content=b"x")
    assert (reply.status_code, "cannot name a file" in reply.text) == (422, True)


def begin_upload(api, length):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), timeout=60)
    lines = ["PUT /v1/files/big HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    lines += [f"Authorization: {api.headers['Authorization']}", "Expect: 100-continue", "", ""]
    connection.sendall("\r\n".join(lines).encode())
    return connection


def test_the_limit_holds_before_the_body_and_during_it_and_nothing_is_left(api, ada, tmp_path):
    before = stored_rows(api)
    with begin_upload(api, LIMIT + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    unstated = api.put("/v1/files/big", content=iter([bytes(LIMIT), b"x"]))
    assert (unstated.status_code, "1.0 MiB (NSTAR_MAX_FILE_BYTES)" in unstated.text) == (413, True)
    (tmp_path / "big.csv").write_bytes(bytes(LIMIT + 1))
    with pytest.raises(TooLargeError, match=r"'big\.csv' is larger"):
        ada.submit(table_spec("big.csv"))
    assert api.put("/v1/files/big", params={"sha256": "0" * 64}, content=b"x").status_code == 422

    def spools():
        files = api.command.family()[0].open_files()
        return [file for file in files if str(api.home / "files") in file.path]

    with begin_upload(api, 1000) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        connection.sendall(b"half")
    until(lambda: not spools())
    assert stored_rows(api) == before
    assert {
        path.name[:64] for path in (api.home / "files").iterdir() if len(path.name) < 64
    } == set()
    assert api.put("/v1/files/big", content=bytes(LIMIT)).is_success


def test_a_client_sends_a_file_once_from_beside_the_spec_or_the_current_folder(ada, tmp_path):
    (tmp_path / "specs").mkdir()
    spec = write_spec(tmp_path / "specs", table_spec("rows.csv"))
    (tmp_path / "rows.csv").write_bytes(rows(5))
    assert ada.plan(spec)
    assert sha256(rows(5)) in bound_to(ada, spec)
    assert len(ada.said) == 1
    (tmp_path / "specs" / "rows.csv").write_bytes(rows(6))
    assert sha256(rows(6)) in bound_to(ada, spec)
    assert sha256(rows(5)) in bound_to(
        ada, write_spec(tmp_path / "specs", table_spec("../rows.csv"))
    )
    assert "rows.csv" not in [file.name for file in ada.uploads().items]


def test_a_spec_s_file_cannot_make_a_client_send_what_lies_elsewhere(ada, tmp_path, monkeypatch):
    for name in ("private.csv", "work/.secrets/key.csv", "work/specs/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(rows(7))
    monkeypatch.chdir(tmp_path / "work")
    for name in ("../private.csv", str(tmp_path / "private.csv"), ".secrets/key.csv"):
        with pytest.raises(SpecError, match="leads out"):
            ada.submit(write_spec(tmp_path / "work" / "specs", table_spec(name)))
    assert ada.said == []


def test_a_file_in_the_data_folder_is_stored_with_its_sweep(api, ada):
    (api.home / "data").mkdir(exist_ok=True)
    (api.home / "data" / "shared.csv").write_bytes(rows(8))
    assert api.post("/v1/sweeps", json=table_spec("shared.csv")).status_code == 202
    with Store.open(Settings(home=api.home)) as store:
        store.prune_files()
        assert b"".join(store.pieces(store.content(sha256(rows(8))))) == rows(8)


def test_a_tree_of_folders_has_one_digest_however_it_comes(api, ada, tmp_path):
    folder = write_pictures(tmp_path / "pets")
    spec = table_spec("pets") | {"task": {"kind": "images", "file": "pets"}, "dims": [16]}
    assert digest(folder) in bound_to(ada, spec)
    (folder / "train" / ".DS_Store").write_text("stray")
    archive = subprocess.run(["tar", "-C", folder, "-cf", "-", "."], capture_output=True).stdout
    stored = api.put("/v1/files/animals?folder=true", content=archive).json()
    assert (stored["sha256"], stored["folder"]) == (digest(folder), True)
    with pytest.raises(SpecError, match="'animals' is not a regular file"):
        ada.plan(table_spec("animals"))


@pytest.mark.parametrize(
    ("names", "kind", "words"),
    [
        (["../out"], tarfile.REGTYPE, "no path inside"),
        (["/tmp/out"], tarfile.REGTYPE, "no path inside"),
        (["link"], tarfile.SYMTYPE, "not a regular file"),
        (["a", "./a"], tarfile.REGTYPE, "twice"),
        (["a", "a/b/c"], tarfile.REGTYPE, "as a file and as a folder"),
        ([".hidden"], tarfile.REGTYPE, "no files"),
    ],
)
def test_an_archive_that_is_no_plain_folder_is_refused(api, names, kind, words):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in names:
            (member := tarfile.TarInfo(name)).type = kind
            tar.addfile(member)
    reply = api.put("/v1/files/tree?folder=true", content=archive.getvalue())
    assert (reply.status_code, words in reply.text) == (422, True)


@pytest.mark.slow
def test_neither_an_upload_nor_a_backup_holds_a_file_in_memory(start_api, tmp_path):
    def peak(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    size = 400 * 2**20
    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(size)
    with start_api() as api, Client(api.url) as client:
        api.post("/v1/fits", content="x")  # waits for the imports that it makes in the background
        before = peak(api.command.process.pid)
        tracemalloc.start()
        try:
            assert client.upload(large).size == size
            with Store.open(Settings(home=api.command.log_path.parent / "home")) as store:
                store.backup(tmp_path / "backup.db")
            assert tracemalloc.get_traced_memory()[1] < size / 4
        finally:
            tracemalloc.stop()
        assert peak(api.command.process.pid) - before < size / 4
    assert (tmp_path / "backup.db").stat().st_size > size
    (tmp_path / "backup.db").unlink()


def test_the_commands(api, tmp_path):
    def nstar(*words):
        env = environment(tmp_path, NSTAR_URL=api.url, NSTAR_TOKEN=api.tokens["bob"])
        done = subprocess.run(
            [NSTAR, *words], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "kept.csv").write_bytes(rows(9))
    assert sha256(rows(9))[:12] in nstar("files", "upload", "kept.csv")
    assert "kept.csv" in [
        file["name"] for file in json.loads(nstar("files", "list", "--json"))["items"]
    ]
    nstar("files", "delete", "kept.csv")
