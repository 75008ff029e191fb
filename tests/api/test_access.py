import pytest

from nstar import Client
from nstar.errors import UnauthorizedError
from tests.support.small import SMALL, nstar

TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def locked(start_api):
    with start_api(
        NSTAR_TOKEN=TOKEN, NSTAR_PUBLIC_URL="https://lab.example/nstar/", NSTAR_ALLOWED_HOSTS="api"
    ) as http:
        yield http


@pytest.mark.parametrize("command", ["serve", "api"])
def test_listening_beyond_loopback_needs_a_token(command, tmp_path):
    ended = nstar(command, "--host", "0.0.0.0", home=tmp_path)
    assert ended.returncode == 2
    assert "NSTAR_TOKEN" in ended.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "elsewhere.example"},
        {"Host": "localhost.elsewhere.example", "Origin": "http://localhost.elsewhere.example"},
        {"Host": "elsewhere.example@localhost"},
        {"Host": "["},
    ],
    ids=str,
)
def test_a_foreign_origin_or_host_is_refused(api, headers):
    assert api.post("/v1/sweeps", content=SMALL, headers=headers).status_code == 403
    assert api.get("/v1/sweeps").json()["total"] == 0


def test_the_services_own_origin_is_let_in(api):
    for headers in ({"Origin": api.url}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}):
        assert api.post("/v1/plans", content=SMALL, headers=headers).status_code == 200


def test_every_route_but_healthz_needs_the_token(locked):
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    paths = locked.get("/openapi.json", headers=bearer).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/"), ("get", "/docs"), ("get", "/static/overview.js")]
    opened = {path for method, path in routes if locked.request(method, path).status_code != 401}
    assert opened == {"/healthz"}


@pytest.mark.parametrize(
    "value", [b"Bearer wrong", b"Bearer", TOKEN.encode(), b"Basic !!!", "Bearer é".encode()]
)
def test_a_wrong_token_is_refused(locked, value):
    assert locked.get("/v1/sweeps", headers={b"Authorization": value}).status_code == 401


def test_the_token_opens_it_and_is_never_logged(locked):
    with Client(locked.url, token=TOKEN) as client:
        status = client.submit(SMALL.encode())
    assert status.links.report == f"https://lab.example/nstar/v1/sweeps/{status.id}/report"
    for host in ("lab.example", "api:8000"):
        assert locked.get("/", auth=("anyone", TOKEN), headers={"Host": host}).status_code == 200
    with (
        Client(locked.url, token="wrong") as client,
        pytest.raises(UnauthorizedError, match="NSTAR_TOKEN"),
    ):
        client.sweeps()
    assert status.id in locked.command.log
    assert TOKEN not in locked.command.log


def test_a_spec_cannot_read_outside_the_data_folder(api, tmp_path):
    (tmp_path / "private.csv").write_text("a,y\n" + "hidden,1\n" * 50)
    task = f"{{kind: table, file: {tmp_path / 'private.csv'}, target: y}}"
    spec = f"name: x\ntask: {task}\ndims: [1]\narms: {{a: {{model: {{kind: linear}}}}}}"
    reply = api.post("/v1/sweeps", content=spec)
    assert reply.status_code == 422
    assert "out of the data folder" in reply.text
    assert "hidden" not in reply.text
