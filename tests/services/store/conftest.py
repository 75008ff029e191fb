"""Every test of the store runs on both databases."""

import pytest

from nstar.settings import Settings
from nstar_services.store import Store, new_holder
from nstar_services.store.queue import Queue
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    shared = request.param == "postgresql"
    url = request.getfixturevalue("postgres").new_schema() if shared else None
    return Settings(home=tmp_path / "home", database_url=url)


@pytest.fixture
def store(settings):
    with Store.open(settings) as opened:
        yield opened


@pytest.fixture
def queue(store):
    leading = Queue(store.database, new_holder())
    assert leading.take_lead(600, strike=0.125)
    return leading
