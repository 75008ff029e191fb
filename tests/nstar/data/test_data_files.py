"""A spec reads only files in the data folder, and only as they were when it was submitted."""

import hashlib
import os

import pytest

from nstar.data import folders
from nstar.data.files import digest, verified
from nstar.data.places import Places
from nstar.errors import InputError


def locate(folder, name, **options):
    return Places(folder).find(name, **options)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    (folder / "sets").mkdir(parents=True)
    (folder / "sets" / "a.csv").write_text("x,y\n")
    (tmp_path / "private.csv").write_text("not for specs")
    return folder


@pytest.mark.parametrize("name", ["sets/a.csv", "./sets/../sets/a.csv", "sets\\a.csv", "link.csv"])
def test_a_file_inside_is_found_however_it_is_named(folder, name):
    (folder / "link.csv").symlink_to("sets/a.csv")
    assert locate(folder, name) == folder / "sets" / "a.csv"


def test_the_data_folder_may_itself_be_a_link(folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    assert locate(tmp_path / "alias", "sets/a.csv") == folder / "sets" / "a.csv"


@pytest.mark.parametrize(
    "name",
    [
        "../private.csv",
        "../absent.csv",
        "..\\private.csv",
        "{}/private.csv",
        "out.csv",
        "up/private.csv",
        "../data2/b.csv",
    ],
)
def test_a_name_that_leads_outside_is_refused_whether_or_not_it_exists(folder, tmp_path, name):
    (folder / "out.csv").symlink_to(tmp_path / "private.csv")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(InputError, match="leads out of the data folder"):
        locate(folder, name.format(tmp_path))


def test_a_folder_with_a_link_to_the_outside_is_refused(folder, tmp_path):
    assert locate(folder, "sets", allow_folder=True) == folder / "sets"
    (folder / "sets" / "b.csv").symlink_to(tmp_path / "private.csv")
    with pytest.raises(InputError, match=r"sets/b\.csv' leads out"):
        locate(folder, "sets", allow_folder=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.csv", "there is no 'absent.csv' in the data folder"),
        ("sets/a.csv/b", "there is no"),
        ("sets", "not a regular file"),
        ("pipe", "not a regular file"),
        ("loop", "cannot read"),
        ("a\0b", "cannot read"),
        ("a" * 500, "cannot read"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(folder, name, message):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")
    with pytest.raises(InputError, match=message):
        locate(folder, name)


def test_a_folder_of_very_many_files_is_refused(folder, monkeypatch):
    monkeypatch.setattr(folders, "MOST_FILES", 5)
    for number in range(5):
        (folder / "sets" / str(number)).touch()
    with pytest.raises(InputError, match="more than"):
        locate(folder, "sets", allow_folder=True)


def test_the_digest_follows_the_content_of_a_file_and_of_its_folder(folder):
    path = folder / "sets" / "a.csv"
    before = digest(path.parent)
    assert digest(path) == hashlib.sha256(b"x,y\n").hexdigest()
    (path.parent / ".DS_Store").touch()
    assert digest(path.parent) == before
    path.write_text("x,y,z\n")
    assert digest(path) == hashlib.sha256(b"x,y,z\n").hexdigest()
    assert digest(path.parent) != before


def test_a_worker_refuses_a_file_that_has_changed(folder, monkeypatch):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(folder))
    path = folder / "sets" / "a.csv"
    submitted = digest(path)
    assert verified("sets/a.csv", submitted) == path
    path.write_text("edited since")
    with pytest.raises(InputError, match=r"is not the 'sets/a\.csv' that the sweep was submitted"):
        verified("sets/a.csv", submitted)
