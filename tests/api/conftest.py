from contextlib import contextmanager

import httpx
import pytest

from tests.support.service import NSTAR, Command, environment, free_port, until


@pytest.fixture(scope="session")
def start_api(tmp_path_factory):
    """Starts the API alone, on a new database. With no dispatcher, its sweeps stay queued."""

    @contextmanager
    def start(*arguments, **variables):
        folder, port = tmp_path_factory.mktemp("api"), free_port()
        words = [NSTAR, "api", "--port", str(port), *arguments]
        with (
            Command(words, env=environment(folder / "home", **variables), folder=folder) as command,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ):
            until(lambda: http.get("/healthz").is_success, what="the API")
            http.command, http.url = command, f"http://127.0.0.1:{port}"
            http.home = folder / "home"
            yield http

    return start


@pytest.fixture(scope="module")
def api(start_api):
    with start_api() as http:
        yield http
