"""Tokens at rest, and the owner of a sweep that a program runs on the database itself."""

import pytest
from pydantic import SecretStr

from nstar.errors import ConflictError
from nstar.progress import follow
from nstar.report.text import as_text, status_view, sweeps_view
from nstar.settings import Settings
from nstar_services import intake
from nstar_services.store import Caller, Store
from tests.support.small import SMALL
from tests.support.stored import spec_of


def test_a_backup_has_owners_and_working_tokens_but_no_token_itself(store, tmp_path):
    ada, bo = store.add_token("ada"), store.add_token("bo")
    store.revoke_token("bo")
    with pytest.raises(ConflictError, match="has a token"):
        store.add_token("ada")
    store.revoke_token(store.add_token("bo").name)
    sweep = store.submit(spec_of(), by=Caller("ada"))
    store.backup(backup := tmp_path / "backup.db")
    assert ada.token[-64:].encode() not in backup.read_bytes()
    with Store.open(Settings(home=tmp_path / "restored")) as restored:
        restored.restore(backup)
        holders = [restored.token_holder(each.token.encode()) for each in (ada, bo)]
        assert holders == [("ada", True), (None, True)]
        assert restored.tokens() == store.tokens()
        assert restored.status(sweep.id).owner == "ada"


def test_a_run_is_its_token_holders_and_takes_up_nobody_elses(store, settings):
    def run(token):
        own = settings.model_copy(update={"token": token and SecretStr(token)})
        with intake.attended(intake.admit_here(SMALL.encode(), store, own), store, own) as sweep:
            return store.status(sweep)

    token = store.add_token("ada").token
    first, other, again = run(token), run(None), run(token)
    assert (first.owner, other.owner, again.id) == ("ada", "operator", first.id)


@pytest.mark.parametrize(("seconds", "words"), [(0, "1 s"), (200, "3.3 min"), (10**6, "12 days")])
def test_the_time_left_is_shown_wherever_a_sweep_is(settings, capsys, seconds, words):
    with Store.open(settings) as store:
        status = store.submit(spec_of()).model_copy(update={"seconds_left": seconds})
    follow([status], lambda: None)
    assert f"about {words} left" in capsys.readouterr().err
    assert f"about {words} left" in as_text(status_view(status))
    assert f" {words} " in as_text(sweeps_view([status]))
