"""One real `nstar serve`, used through its routes, the client, the commands and a browser."""

import json
import shutil
from urllib.parse import urlsplit

import jsonschema
import pytest
from playwright.sync_api import expect, sync_playwright

import nstar as library
from nstar import Client, SweepSpec
from tests.support.service import Service
from tests.support.small import SMALL, nstar

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), env={"NSTAR_TOKEN": TOKEN}) as started:
        yield started


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url, token=TOKEN) as opened:
        yield opened


@pytest.fixture(scope="module")
def sweep(client):
    status = client.wait(client.submit(SMALL.encode()).id)
    assert status.state == "succeeded"
    return status


@pytest.fixture
def command(service, tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    return lambda *words: nstar(*words, home=service.home, cwd=tmp_path, NSTAR_TOKEN=TOKEN)


def conforms(service, reply, schema):
    components = service.get("/openapi.json")["components"]
    jsonschema.validate(reply, {"$ref": f"#/components/schemas/{schema}", "components": components})


def test_results_trials_and_fits_agree_exactly(service, client, sweep):
    results, route = client.results(sweep.id), f"/v1/sweeps/{sweep.id}"
    assert all(arm.exponent for arm in results.arms.values())
    table, trials = service.http.get(f"{route}/trials.csv").content, client.trials(sweep.id)
    assert len(trials) == sweep.trials.done
    assert library.fit(table, target_error=0.1) == results
    assert library.fit(trials, target_error=0.1) == results
    posted = service.http.post("/v1/fits?target_error=0.1", content=table).json()
    assert posted == service.get(f"{route}/results")
    assert list(results.exponents_frame()["exponent"]) == [
        arm.exponent.value for arm in results.arms.values()
    ]


def test_replies_on_a_whole_service_fit_their_schemas(service, sweep):
    route = f"/v1/sweeps/{sweep.id}"
    conforms(service, service.get("/readyz"), "Readiness")
    conforms(service, service.get(f"{route}/results"), "Results")
    conforms(service, service.get(f"{route}/trials?limit=5&offset=3"), "TrialPage")


def test_a_diverging_rate_loses_and_replies_stay_strict_json(service, client):
    def run(lr):
        spec = SweepSpec.parse(SMALL).model_dump(mode="json")
        spec["arms"] = {"cnn": spec["arms"]["cnn"]}
        spec["arms"]["cnn"]["training"] |= {"lr": lr, "optimizer": "sgd", "steps": 100}
        status = client.wait(client.submit(spec | {"samples": [40, 80]}).id)
        for tail in ("", "/results", "/trials"):
            text = service.http.get(f"/v1/sweeps/{status.id}{tail}").text
            json.loads(text, parse_constant=pytest.fail)
        return client.trials(status.id), client.results(status.id)

    (alone, _), (wild, results) = run(0.001), run(1e6)
    assert set(alone.state) == {"done"}
    assert (set(wild.state), set(wild.test_error)) == ({"diverged"}, {float("inf")})
    assert "diverged" in [warning.code for warning in results.arms["cnn"].warnings]
    for rates in ([1e6, 0.001], [0.001, 1e6]):
        both, _ = run(rates)
        assert list(both.test_error) == list(alone.test_error)
        assert set(both.chosen_lr) == {0.001}


def test_events_follow_a_sweep_to_its_end(service, client):
    sweep_id = client.submit(f"{SMALL}root_seed: 1".encode()).id
    with service.http.stream("GET", f"/v1/sweeps/{sweep_id}/events") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        lines = [line.partition(": ")[2] for line in reply.iter_lines() if line[:1] in ("e", "d")]
    events = [(kind, json.loads(data)) for kind, data in zip(lines[::2], lines[1::2], strict=True)]
    statuses = [data for kind, data in events if kind == "status"]
    done = [status["trials"]["done"] for status in statuses]
    assert done == sorted(done)
    assert (events[0][1]["kind"], statuses[-1]["state"]) == ("submitted", "succeeded")
    conforms(service, statuses[-1], "Status")


def test_a_plan_sees_through_the_cache(client, sweep):
    again = client.plan(SMALL.encode())
    assert (again.exact, again.trials.to_run, again.trials.cached) == (True, 0, sweep.trials.done)
    ran = int(client.trials(sweep.id).n.iloc[0])
    grid = SMALL.replace("{min: 8, max: 2e3}", f"[{ran}, 77]").replace("seeds: 4", "seeds: 5")
    planned = client.plan(grid.encode()).trials
    trials = client.wait(client.submit(grid.encode()).id).trials
    assert 0 < planned.cached < planned.total
    assert (planned.total, planned.cached) == (trials.done, trials.cached)


def test_run_hands_over_and_the_other_commands_agree(command, client, sweep, tmp_path):
    expected = client.results(sweep.id).model_dump(mode="json")
    ran = command("run", "small.yaml", "--json", "--out", "ran")
    assert (ran.returncode, json.loads(ran.stdout)) == (0, expected)
    assert "handed to the service" in ran.stderr
    assert str(tmp_path / "ran") in ran.stderr
    submitted = command("submit", "small.yaml", "--wait", "--json", "--out", "submitted")
    assert (submitted.returncode, json.loads(submitted.stdout)) == (0, expected)
    names = [{path.name for path in (tmp_path / out).iterdir()} for out in ("ran", "submitted")]
    assert names[0] == names[1] >= {"report.html", "trials.csv", "n_star.pdf", "spec.yaml"}
    status = json.loads(command("status", sweep.id, "--json").stdout)
    assert status["links"]["mlflow"].startswith(client.url.rpartition(":")[0])
    assert "pooling is a prior" in command("results", sweep.id).stdout
    assert command("cancel", sweep.id).returncode == 2


def test_run_hands_a_service_the_file_from_its_own_data_folder(command, service, tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n" + "".join(f"{i % 7},{i % 5}.5\n" for i in range(99)))
    task = "task: {kind: table, file: t.csv, target: y}"
    (tmp_path / "t.yaml").write_text(
        f"name: t\n{task}\ndims: [1]\narms: {{a: {{model: {{kind: linear}}}}}}"
    )
    ended = command("run", "t.yaml", "--data-dir", ".")
    assert ended.returncode == 0, ended.stderr
    assert not (service.home / "data" / "t.csv").exists()
    latest = service.get("/v1/sweeps")["items"][0]
    assert (latest["name"], latest["state"]) == ("t", "succeeded")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_overview_page_leads_from_a_spec_to_its_report(service):
    name = "<img src=x onerror=alert(1)> 模型"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(http_credentials={"username": "", "password": TOKEN})
        hosts, errors = set(), []
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        expect.set_options(timeout=120_000)
        page.goto(service.url)
        expect(page.locator("#health .up")).to_have_count(3)

        page.fill("#spec", SMALL.replace("seeds", "seedz"))
        page.click("button[value=sweeps]")
        expect(page.locator("#answer")).to_contain_text("did you mean 'seeds'")
        page.fill("#spec", f"{SMALL}resources: {{gpus: 1}}")
        page.click("button[value=sweeps]")
        expect(page.locator("#sweep")).to_contain_text("GPU")
        page.click("button:text('Cancel')")
        expect(page.locator("#sweep .state")).to_have_text("cancelled")

        page.fill("#spec", SMALL.replace("small", f"'{name}'") + "root_seed: 2")
        page.click("button[value=sweeps]")
        expect(page.locator("#sweep h2")).to_have_text(f"{name} succeeded")
        expect(page.locator("#results tbody tr")).to_have_count(2)
        expect(page.locator("#results img")).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#actions a", has_text="MLflow")).to_be_visible()
        page.click("#actions a:text('Report')")
        expect(page.locator("h1")).to_contain_text(name)
        browser.close()
    assert (hosts - {""}, errors) == ({urlsplit(service.url).netloc}, [])
