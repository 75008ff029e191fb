import pandas as pd
import pytest

from nstar.errors import ConflictError, InputError, NotFoundError
from nstar.settings import Settings
from nstar_services.store import Store
from tests.support.stored import fill, spec_of


def test_pruning_takes_only_the_trials_that_no_sweep_uses(store, queue):
    wide = fill(store, queue, spec_of(dims=[8, 16]))
    narrow = fill(store, queue, spec_of(dims=[8], seeds=2))
    before = store.table(narrow)
    assert store.prune() == 0
    store.delete(wide)
    with pytest.raises(NotFoundError):
        store.status(wide)
    assert store.prune() == 18 - 6
    pd.testing.assert_frame_equal(store.table(narrow), before)
    assert store.cached_counts(spec_of().recipe("cnn", 16), 3) == {}


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_backup_restores_into_either_database(store, queue, tmp_path, target, request):
    ids = [fill(store, queue, spec_of(), failing=[16]), store.submit(spec_of()).id]
    assert store.backup(tmp_path / "backup.db") == 2
    assert sorted(path.name for path in tmp_path.glob("*backup*")) == ["backup.db"]
    url = request.getfixturevalue("postgres").new_schema() if target == "postgresql" else None
    with Store.open(Settings(home=tmp_path / "other", database_url=url)) as restored:
        assert restored.restore(tmp_path / "backup.db") == 2
        for sweep in ids:
            old, new = store.study(sweep), restored.study(sweep)
            assert (new.status, new.results, new.traces) == (old.status, old.results, old.traces)
            assert restored.events(sweep) == store.events(sweep)
            pd.testing.assert_frame_equal(new.table, old.table)
        newest = restored.submit(spec_of()).id
        assert [status.id for status in restored.sweeps().items] == [newest, *ids[::-1]]


def test_neither_backup_nor_restore_overwrites(store, tmp_path):
    store.submit(spec_of())
    store.backup(tmp_path / "backup.db")
    with pytest.raises(InputError, match="exists"):
        store.backup(tmp_path / "backup.db")
    with pytest.raises(InputError, match="Cannot write"):
        store.backup(tmp_path / "missing" / "backup.db")
    with pytest.raises(ConflictError, match="empty"):
        store.restore(tmp_path / "backup.db")


@pytest.mark.parametrize("content", [None, b"", b"arm,d,n\n" * 500])
def test_a_file_that_is_no_backup_is_refused_by_name(store, tmp_path, content):
    if content is not None:
        (tmp_path / "other.db").write_bytes(content)
    with pytest.raises(InputError, match=r"other\.db"):
        store.restore(tmp_path / "other.db")
