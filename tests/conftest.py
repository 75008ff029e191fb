"""Keeps the tests apart from the user's own nstar, and makes them repeatable."""

import os

import pytest
from hypothesis import settings

from nstar.plugins.registry import REGISTERED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            theirs = name.startswith("NSTAR_") or name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI")
            if theirs and name != "NSTAR_CACHE_DIR":
                patch.delenv(name)
        patch.setenv("NSTAR_HOME", str(tmp_path_factory.mktemp("home")))
        if "NSTAR_CACHE_DIR" not in os.environ:  # one for all, so that each net compiles once
            patch.setenv("NSTAR_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        yield


@pytest.fixture(autouse=True)
def _own_definitions():
    """What one test registers, no other sees."""
    before = len(REGISTERED)
    yield
    del REGISTERED[before:]
