import pytest
from sqlalchemy import func, select

from nstar.settings import Settings
from nstar_services.store import Store, schema
from nstar_services.store.logs import KEPT_BYTES, Batch, Printed
from tests.support.stored import spec_of


def batch(*texts, arm="cnn"):
    made = Batch()
    for text in texts:
        made.add(Printed(1e9, arm, "noise", 0.5, "node", text))
    return made


@pytest.fixture
def sweep(store):
    return store.submit(spec_of()).id


def test_any_bytes_are_stored_once_and_read_as_harmless_text(store, sweep):
    for _ in range(2):  # as when a commit's reply is lost
        store.add_logs(sweep, batch(bytes(range(256)), "a\rb\r\n\u202e\n".encode(), arm="\x1b[2J"))
    logs = store.logs(sweep)
    assert [entry.text for entry in logs.items][1:] == ["a\nb\n\\u202e"]
    assert str(logs).replace("\n", "").replace("\t", "").isprintable()
    assert all(" \\x1b[2J noise=0.5 node | " in line for line in str(logs).split("\n"))
    assert not store.logs(sweep, after=logs.next).items
    assert store.logs(sweep, after=10**30).next == logs.next


@pytest.mark.parametrize("at_once", [1, 7, 50])
def test_a_long_log_keeps_both_ends_however_it_arrives(store, sweep, at_once):
    texts = [b"%d " % number + b"x" * 100_000 for number in range(50)]
    for start in range(0, 50, at_once):
        store.add_logs(sweep, batch(*texts[start : start + at_once]))
    items = store.logs(sweep).items
    each_end = KEPT_BYTES // 100_100
    assert [int(e.text.split()[0]) for e in items] == [*range(each_end), *range(50 - each_end, 50)]
    assert [index for index, entry in enumerate(items) if entry.after_gap] == [each_end]


def test_logs_are_in_backups_and_go_with_their_sweep(store, sweep, tmp_path):
    store.add_logs(sweep, batch(b"kept \xff"))
    store.backup(tmp_path / "backup.db")
    with Store.open(Settings(home=tmp_path / "other")) as restored:
        restored.restore(tmp_path / "backup.db")
        assert restored.logs(sweep) == store.logs(sweep)
        assert "kept" in restored.logs(sweep)
    store.cancel(sweep)
    store.delete(sweep)
    count = select(func.count()).select_from(schema.logs)
    assert store.database.run(lambda connection: connection.scalar(count), write=False) == 0
