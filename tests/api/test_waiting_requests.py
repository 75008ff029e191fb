"""Requests that wait for a user's code leave the API to everyone else."""

import asyncio
import threading

import httpx
import pytest

from nstar.errors import InputError
from nstar.settings import Settings
from nstar_api.app import create_app
from nstar_api.routes.sweeps import MOST_AT_ONCE
from nstar_services import intake
from nstar_services.store import Store


@pytest.mark.parametrize("route", ["/v1/plans", "/v1/sweeps"])
def test_one_persons_waiting_requests_do_not_take_all_threads(route, tmp_path, monkeypatch):
    gate, waiting = threading.Event(), []

    def admitted(*_, owner, sent):
        if owner == "ada":
            waiting.append(owner)
            gate.wait(60)
        raise InputError("It is no spec.")

    async def ask(app, ada, bo):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            hers = asyncio.gather(*(http.post(route, auth=("", ada)) for _ in range(60)))
            while len(waiting) < MOST_AT_ONCE:
                await asyncio.sleep(0.01)
            his, held = await http.post(route, auth=("", bo)), len(waiting)
            gate.set()
            return held, {reply.status_code for reply in [his, *await hers]}

    monkeypatch.setattr(intake, "admitted", admitted)
    with Store.open(settings := Settings(home=tmp_path)) as store:
        tokens = [store.add_token(name).token for name in ("ada", "bo")]
        assert asyncio.run(ask(create_app(settings, store), *tokens)) == (MOST_AT_ONCE, {422})
