"""Logs by REST, the client and the command, for those who may read them."""

import json

import pytest

from nstar import Client
from nstar.errors import ForbiddenError
from nstar.settings import Settings
from nstar_services.store import Store
from nstar_services.store.logs import Batch, Printed
from tests.support.small import SMALL, nstar

TOKEN = "correct-horse-battery"


def test_only_the_owner_and_the_operator_read_a_sweeps_logs(start_api, tmp_path):
    def printed(text):
        (batch := Batch()).add(Printed(1e9, "cnn", "d", 8, "node", text))
        store.add_logs(sweep, batch)

    with start_api(NSTAR_TOKEN=TOKEN) as http, Store.open(Settings(home=http.home)) as store:
        http.headers["Authorization"] = f"Bearer {TOKEN}"
        ada, bo = (http.post("/v1/tokens", json={"name": n}).json()["token"] for n in ("ada", "bo"))
        with Client(http.url, token=ada) as owner, Client(http.url, token=bo) as other:
            sweep = owner.submit(SMALL.encode()).id
            printed(b"a secret\x1b[2J\n")
            with pytest.raises(ForbiddenError, match="only ada or the operator can read its logs"):
                other.logs(sweep)
            entries = owner.follow_logs(sweep)
            assert next(entries).text == r"a secret\x1b[2J"
            printed(b"one\ntwo\n")
            owner.cancel(sweep)
            assert [entry.text for entry in entries] == ["one\ntwo"]
        reply = http.get(f"/v1/sweeps/{sweep}/logs").json()
        assert (reply["ended"], reply["items"][0]["x"]) == (True, 8)
        assert http.get("/v1/sweeps/none/logs").status_code == 404
        where = {"home": tmp_path, "cwd": tmp_path, "NSTAR_URL": http.url, "NSTAR_TOKEN": ada}
        lines = nstar("logs", sweep, "--follow", **where).stdout.splitlines()
        assert [line.partition(" cnn d=8 node | ")[2] for line in lines[1:]] == ["one", "two"]
        as_json = nstar("logs", sweep, "--json", **where).stdout.splitlines()
        assert list(map(json.loads, as_json)) == reply["items"]
