"""Personal tokens, and what one person can and cannot do to another's sweeps."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from nstar import Client
from nstar.errors import ConflictError, ForbiddenError, InputError, SpecError, UnauthorizedError
from tests.support.small import SMALL, nstar

TOKEN = "correct-horse-battery"
SPEC = SMALL.encode()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def shared(start_api):
    with start_api(NSTAR_TOKEN=TOKEN, NSTAR_MAX_PRIORITY="10") as http:
        http.headers.update(bearer(TOKEN))
        made = (http.post("/v1/tokens", json={"name": name}).json() for name in ("Ada", "bo"))
        http.tokens = {each["name"]: each["token"] for each in made} | {"operator": TOKEN}
        yield http


@pytest.fixture(scope="module")
def people(shared):
    with (
        Client(shared.url, token=shared.tokens["ada"]) as ada,
        Client(shared.url, token=shared.tokens["bo"]) as bo,
        Client(shared.url, token=TOKEN) as operator,
    ):
        yield ada, bo, operator


def test_no_route_lets_one_person_change_anothers_sweep(shared, people):
    ada, bo, operator = people
    sweep = ada.submit(SPEC)
    assert (sweep.owner, operator.submit(SPEC).owner) == ("ada", "operator")
    changes = [
        (method, path.format(id=sweep.id))
        for path, methods in shared.get("/openapi.json").json()["paths"].items()
        for method in methods
        if method != "get" and path.startswith("/v1/sweeps/{id}")
    ]
    assert len(changes) >= 6
    for method, path in changes:
        as_bo = bearer(shared.tokens["bo"])
        reply = shared.request(method, path, json={"priority": 1}, headers=as_bo)
        assert reply.status_code == 403, path
        assert "only ada or the operator can" in reply.json()["detail"]
    assert bo.status(sweep.id) == sweep
    assert sweep.id in {each.id for each in bo.sweeps(owner="ADA").items}
    assert {each.owner for each in bo.sweeps(owner="ada").items} == {"ada"}


@pytest.mark.parametrize(("who", "remark"), [(0, ""), (2, " The operator did this.")])
def test_the_owner_and_the_operator_steer_a_sweep(people, who, remark):
    sweep, client = people[0].submit(SPEC).id, people[who]
    steps = (client.pause, client.resume, client.cancel, client.retry)
    assert [step(sweep).state for step in steps] == ["paused", "queued", "cancelled", "queued"]
    status = client.set_priority(sweep, -3)
    assert (status.priority, status.owner) == (-3, "ada")
    assert client.history(sweep)[-1].message == f"Priority changed from 0 to -3.{remark}"
    client.cancel(sweep)
    with pytest.raises(ConflictError, match="has ended"):
        client.set_priority(sweep, 1)
    client.delete(sweep)


def test_an_idempotency_key_is_its_owners(people):
    first, again = ([each.submit(SPEC, idempotency_key="k").id for each in people] for _ in "12")
    assert first == again
    assert len(set(first)) == 3


def test_only_the_operator_goes_above_the_cap(shared, people):
    ada, _, operator = people
    sweep = ada.submit(SPEC + b"priority: 10").id
    for ask in (lambda: ada.submit(SPEC + b"priority: 11"), lambda: ada.set_priority(sweep, 11)):
        with pytest.raises(SpecError, match=r"priority: must be at most 10 \(NSTAR_MAX_PRIORITY"):
            ask()
    with pytest.raises(SpecError, match="at most 10"):
        ada.plan(SPEC + b"priority: 11")
    assert operator.set_priority(sweep, 11).priority == 11
    assert operator.submit(SPEC + b"priority: 2000000000").priority == 2 * 10**9
    for body in ("", "5", "priority: high", "priority: 1.5", "priority: 1e30", "urgency: 1"):
        assert shared.post(f"/v1/sweeps/{sweep}/priority", content=body).status_code == 422


def test_only_the_operator_manages_tokens(people):
    ada, _, operator = people
    for ask in (ada.tokens, lambda: ada.add_token("operator"), lambda: ada.revoke_token("bo")):
        with pytest.raises(ForbiddenError, match="Only the operator"):
            ask()
    with pytest.raises(ConflictError, match="revoke it first"):
        operator.add_token("ADA")
    for name in ("", "a b", "<b>", "x" * 65, "../sweeps", "ada\n", "аda"):
        for ask in (operator.add_token, operator.revoke_token):
            with pytest.raises(InputError, match="cannot be a person's name"):
                ask(name)


def test_a_revoked_token_ends_at_once_and_a_new_one_has_the_same_sweeps(shared, people):
    operator = people[2]
    token = operator.add_token("cy").token
    with Client(shared.url, token=token) as cy:
        sweep = cy.submit(SPEC).id
        with shared.stream("GET", f"/v1/sweeps/{sweep}/events", headers=bearer(token)) as events:
            assert operator.revoke_token("cy").revoked_at
            events.read()  # which returns only when the stream ends
        with pytest.raises(UnauthorizedError, match="revoked"):
            cy.status(sweep)
    with Client(shared.url, token=operator.add_token("cy").token) as cy:
        assert cy.cancel(sweep).state == "cancelled"
    assert token not in shared.command.log + shared.get("/v1/tokens").text


@pytest.mark.slow
def test_the_first_token_closes_an_open_service_until_all_are_cleared(start_api):
    with start_api() as http:

        def command(*words, **variables):
            ended = nstar(*words, home=http.home, **variables)
            assert ended.returncode == 0, ended.stderr
            return ended.stdout

        assert http.post("/v1/sweeps", content=SPEC).json()["owner"] == "operator"
        assert http.post("/v1/tokens", json={"name": "operator"}).status_code == 403
        token = command("token", "add", "ada").strip()
        assert http.get("/v1/sweeps").status_code == 401
        sweep = http.post("/v1/sweeps", content=SPEC, headers=bearer(token)).json()["id"]
        shown = command("priority", sweep, "-2", NSTAR_URL=http.url, NSTAR_TOKEN=token)
        assert "Owner: ada\nPriority: -2\n" in shown
        assert [sweep, "small", "ada", "-2"] == command("list").splitlines()[2].split()[:4]
        command("token", "revoke", "ada")
        for headers in ({}, bearer(token)):
            assert http.get("/v1/sweeps", headers=headers).status_code == 401
        assert "ada" in command("token", "list")
        command("token", "clear")
        assert http.get("/v1/sweeps").status_code == 200


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_overview_names_owners_and_offers_only_ones_own_buttons(shared, people):
    sweeps = [each.submit(SPEC).id for each in people[:2]]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(http_credentials={"username": "", "password": shared.tokens["bo"]})
        page.goto(f"{shared.url}/?sweep={sweeps[0]}")
        assert page.inner_text("#viewer") == "You are bo"
        assert "ada" in page.inner_text("#queue .chosen")
        assert page.locator("#actions button").count() == 0
        page.goto(f"{shared.url}/?sweep={sweeps[1]}")
        page.click("#actions button:text('Cancel')")
        page.wait_for_selector("#sweep .cancelled")
        browser.close()
