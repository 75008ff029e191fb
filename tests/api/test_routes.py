import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nstar
from nstar import Client, SpecError, SweepSpec
from nstar.errors import ConflictError, NotFoundError, UnavailableError
from tests.support.service import free_port
from tests.support.small import SMALL


def total(api):
    return api.get("/v1/sweeps").json()["total"]


@pytest.mark.parametrize(
    "content_type", ["application/x-www-form-urlencoded", "application/json", "text/plain"]
)
def test_a_spec_is_taken_under_any_content_type(api, content_type):
    reply = api.post("/v1/sweeps", content=SMALL, headers={"Content-Type": content_type})
    assert reply.status_code == 202
    status = api.get(reply.headers["Location"]).json()
    assert (status["name"], status["state"]) == ("small", "queued")
    assert "dispatcher" in status["waiting_for"]
    stored = api.get(reply.headers["Location"] + "/spec").text
    assert SweepSpec.parse(stored) == SweepSpec.parse(SMALL)


def test_a_bad_spec_gets_one_refusal_for_all_its_faults_and_is_not_queued(api):
    before = total(api)
    bad = SMALL.replace("seeds: 4", "seedz: 3").replace("[8, 16]", "[8, -1]")
    reply = api.post("/v1/sweeps", content=bad)
    assert reply.status_code == 422
    assert {problem["path"] for problem in reply.json()["problems"]} == {"seedz", "dims[1]"}
    assert "did you mean 'seeds'" in reply.json()["detail"]
    assert total(api) == before


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused(api, chunked):
    chunks = [b"#" * 100_000] * 100
    reply = api.post("/v1/sweeps", content=iter(chunks) if chunked else b"".join(chunks))
    assert reply.status_code == 413
    assert "NSTAR_MAX_SPEC_BYTES" in reply.json()["detail"]


def test_an_idempotency_key_gives_one_sweep(api):
    def post(spec):
        return api.post("/v1/sweeps", content=spec, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as pool:
        assert len({reply.json()["id"] for reply in pool.map(post, [SMALL] * 8)}) == 1
    assert post(SMALL + "root_seed: 1").status_code == 409


def test_many_submissions_at_once_to_a_new_database_while_clients_poll(start_api):
    with start_api() as api, ThreadPoolExecutor(36) as pool:
        together, done = threading.Barrier(32), threading.Event()

        def submit(seed):
            together.wait()
            return api.post("/v1/sweeps", content=f"{SMALL}root_seed: {seed}")

        def poll():
            codes = set()
            while not done.is_set():
                codes.add(api.get("/v1/sweeps").status_code)
            return codes

        pollers = [pool.submit(poll) for _ in range(4)]
        try:
            replies = list(pool.map(submit, range(32)))
        finally:
            done.set()
        assert {reply.status_code for reply in replies} == {202}
        assert set.union(*(poller.result() for poller in pollers)) == {200}
        pages = [api.get(f"/v1/sweeps?limit=10&offset={o}").json() for o in range(0, 40, 10)]
        listed = [sweep["id"] for page in pages for sweep in page["items"]]
        assert sorted(listed) == sorted(reply.json()["id"] for reply in replies)


def test_the_client_steers_a_sweep_and_raises_what_the_service_says(api):
    with Client(api.url) as client:
        sweep = client.submit(SweepSpec.parse(SMALL)).id
        assert client.pause(sweep).state == "paused"
        assert [s.id for s in client.sweeps(state="paused").items] == [sweep]
        assert client.resume(sweep).state == "queued"
        with pytest.raises(TimeoutError):
            client.wait(sweep, timeout=0.1)
        with pytest.raises(ConflictError, match="cancel it"):
            client.delete(sweep)
        assert client.cancel(sweep).state == "cancelled"
        assert [e.kind for e in client.history(sweep)] == [
            "submitted",
            "paused",
            "resumed",
            "cancelled",
        ]
        assert (client.results(sweep).arms, len(client.trials(sweep))) == ({}, 0)
        assert "small" in client.report(sweep)
        client.delete(sweep)
        with pytest.raises(NotFoundError):
            client.status(sweep)
        with pytest.raises(SpecError) as caught:
            client.submit({"name": "x", "dims": range(8, 10)})
        assert {problem.path for problem in caught.value.problems} == {"task", "arms"}


def test_the_client_says_when_there_is_no_service():
    with (
        Client(f"127.0.0.1:{free_port()}") as client,
        pytest.raises(UnavailableError, match="nstar serve"),
    ):
        client.sweeps()


def test_a_plan_counts_a_list_of_n_exactly_and_queues_nothing(api):
    before = total(api)
    grid = SMALL.replace("{min: 8, max: 2e3}", "[20, 40, 80]")
    plan = api.post("/v1/plans", content=grid).json()
    assert (plan["trials"], plan["exact"]) == ({"total": 48, "cached": 0, "to_run": 48}, True)
    assert plan["spec"]["target_error"] == 0.1
    assert not api.post("/v1/plans", content=SMALL).json()["exact"]
    assert total(api) == before


def test_the_examples_in_the_openapi_document_work(start_api):
    tried = {}
    with start_api(NSTAR_TOKEN="the-operators-token") as api:
        api.auth = ("", "the-operators-token")
        for path, methods in api.get("/openapi.json").json()["paths"].items():
            bodies = methods.get("post", {}).get("requestBody", {}).get("content", {})
            for kind, body in bodies.items():
                sent = {"content" if kind == "text/csv" else "json": body["example"]}
                url = path.format_map(tried.get("/v1/sweeps", {}))
                tried[path] = api.post(url, **sent).raise_for_status().json()
                api.delete("/v1/tokens/ada")  # each type of content has the same example
    assert tried["/v1/sweeps"]["state"] == "queued"
    assert tried["/v1/fits"]["arms"]["example"]["exponent"]["value"] == pytest.approx(1)
    assert tried["/v1/theory/harmonics"]["total"][:3] == [1, 6, 20]


def test_a_fit_takes_other_column_names_and_names_a_bad_row(api):
    rows = "".join(f"a;{d};{n};0;{d * d / n}\n" for d in (2, 4, 8) for n in (20, 200, 2000))
    table = "arm;d;n;seed;loss\n" + rows.replace(".", ",")
    fitted = api.post("/v1/fits?target_error=0.1&column=test_error=loss", content=table).json()
    assert fitted["arms"]["a"]["exponent"]["value"] == pytest.approx(2, abs=0.05)
    refused = api.post("/v1/fits?column=test_error=loss", content=table + "a;2;5;0;-1\n")
    assert refused.status_code == 422
    assert "11" in refused.json()["detail"]
    assert api.post("/v1/fits?target_error=nan", content=table).status_code == 422


def test_a_fit_tests_an_expected_law(api):
    rows = "".join(f"{d},{n},{d / n}\n" for d in (2, 4, 8) for n in (8, 16, 32, 64, 128))
    fitted = api.post("/v1/fits?expect=power=1", content="d,n,test_error\n" + rows).json()
    tested = fitted["arms"]["model"]["expectation"]
    assert (tested["verdict"], tested["constant"]["value"]) == ("consistent", pytest.approx(10))
    assert api.post("/v1/fits?expect=d", content="d,n,test_error\n" + rows).status_code == 422


def test_a_fit_takes_another_axis(api):
    rows = "".join(f"{lr},{n},{1 / lr / n}\n" for lr in (0.1, 0.01) for n in (20, 200, 2000))
    fitted = api.post("/v1/fits?axis=lr", content="lr,n,test_error\n" + rows).json()
    assert fitted["axis"] == "lr"
    assert fitted["arms"]["model"]["exponent"]["value"] == pytest.approx(-1)


def test_the_catalog_describes_each_kind(api):
    catalog = api.get("/v1/catalog").json()
    assert {"cnn", "lcn", "fcn", "linear", "kernel"} <= catalog["models"].keys()
    assert "lr" in catalog["models"]["cnn"]["training"]["properties"]
    assert "truncation" in catalog["tasks"]["separation"]["fields"]["properties"]


def test_readiness_and_metrics_say_what_is_down(api):
    api.post("/v1/sweeps", content=SMALL)
    ready = api.get("/readyz")
    up = {name: part["up"] for name, part in ready.json()["components"].items()}
    assert (ready.status_code, up) == (503, {"database": True, "workers": False, "mlflow": False})
    families = text_string_to_metric_families(api.get("/metrics").text)
    seen = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert seen["nstar_up", "workers"] == 0
    assert seen["nstar_sweeps", "queued"] == api.get("/v1/sweeps?state=queued").json()["total"]


def test_the_api_loads_neither_torch_nor_ray(api):
    sweep = api.post("/v1/sweeps", content=SMALL).json()["id"]
    api.get(f"/v1/sweeps/{sweep}/report").raise_for_status()
    loaded = " ".join(m.path for m in psutil.Process(api.command.process.pid).memory_maps())
    assert "/pydantic_core/" in loaded
    assert "/torch/" not in loaded
    assert "/ray/" not in loaded


def test_the_api_viewer_needs_no_other_host(api):
    page = api.get("/docs").text
    assert "swagger-ui" in page
    assert "://" not in page


def test_a_client_does_not_get_the_built_in_for_a_task_that_its_program_defines(api):
    nstar.task("parity")(lambda n, d, rng: None)

    def spec(kind):
        arms = {"a": {"model": {"kind": "linear"}}}
        return {"name": "namesake", "task": {"kind": kind}, "dims": [8], "arms": arms}

    with Client(api.url) as client:
        with pytest.raises(nstar.SpecError, match="'parity' is a plug-in's, which is not on offer"):
            client.plan(spec("parity"))
        assert client.plan(spec("sparse")).trials.to_run
