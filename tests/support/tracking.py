"""MLflow as tests see it: its REST API, a server of their own, and a proxy that misbehaves."""

import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support.service import Command, environment, free_port, until


class Mlflow:
    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        return self._call("GET", f"/api/2.0/mlflow/{route}", params=query).json()

    def post(self, route, **body):
        return self._call("POST", f"/api/2.0/mlflow/{route}", json=body).json()

    def _call(self, method, path, **options):
        reply = httpx.request(method, self.url + path, timeout=60, trust_env=False, **options)
        return reply.raise_for_status()

    def runs(self, sweep_id, *, view="ALL"):
        """A sweep's runs in every experiment, by (arm, x). Fails if any is doubled."""
        experiments = self.get("experiments/search", max_results=1000, view_type="ALL")
        found = self.post(
            "runs/search",
            experiment_ids=[each["experiment_id"] for each in experiments["experiments"]],
            filter=f"tags.`nstar.sweep_id` = '{sweep_id}'",
            run_view_type=view,
            max_results=5000,
        )
        runs = {}
        for run in map(flat_run, found.get("runs", [])):
            x = run["tags"].get("nstar.x", run["tags"].get("nstar.d"))
            place = run["tags"].get("nstar.arm"), x and float(x)
            assert place not in runs, f"The run for {place} is doubled."
            runs[place] = run
        return runs

    def history(self, run, key):
        """The (step, value) pairs of a metric, ascending."""
        found = self.get(
            "metrics/get-history", run_id=run["run_id"], metric_key=key, max_results=25000
        )
        return sorted((int(point["step"]), point["value"]) for point in found.get("metrics", []))

    def artifact(self, run, path):
        return self._call(
            "GET", "/get-artifact", params={"run_id": run["run_id"], "path": path}
        ).content

    def assert_shows(self, sweep_id, results, *, status="FINISHED", view="ALL"):
        """Every run is there once, in that state, and holds exactly the numbers of ``results``."""
        runs = self.runs(sweep_id, view=view)
        expected = {(None, None)}
        for label, arm in results["arms"].items():
            expected |= {(label, None)} | {(label, curve["d"]) for curve in arm["curves"]}
            run = runs[label, None]
            assert run["tags"]["mlflow.parentRunId"] == runs[None, None]["run_id"]
            exponent = arm["exponent"] or {}
            assert run["metrics"].get("exponent") == exponent.get("value")
            assert run["metrics"].get("exponent_low") == exponent.get("low")
            assert run["metrics"].get("exponent_high") == exponent.get("high")
            n_star = [(at["d"], at["n"]) for at in arm["thresholds"] if not at["censored"]]
            assert self.history(run, "n_star") == n_star
            for curve in arm["curves"]:
                child = runs[label, curve["d"]]
                assert child["tags"]["mlflow.parentRunId"] == run["run_id"]
                for key in ("test_error", "train_error", "param_norm"):
                    points = [
                        p for p in zip(curve["n"], curve[key], strict=True) if p[1] is not None
                    ]
                    assert self.history(child, key) == points
        assert set(runs) == expected
        assert {(run["status"], run["lifecycle_stage"]) for run in runs.values()} == {
            (status, "active")
        }
        return runs


def flat_run(run):
    parts = {
        part: {item["key"]: item["value"] for item in run["data"].get(part, [])}
        for part in ("tags", "params", "metrics")
    }
    return run["info"] | parts


@contextmanager
def mlflow_server(folder, **variables):
    """The embedded server, on the store in ``folder / "home"``."""
    port = free_port()
    command = [sys.executable, "-m", "nstar_services.tracking.server", "--port", str(port)]
    with Command(command, env=environment(folder / "home", **variables), folder=folder) as server:
        mlflow = Mlflow(f"http://127.0.0.1:{port}")

        def answers():
            assert server.process.poll() is None, server.log
            return mlflow.get("experiments/search", max_results=1)

        until(answers, what="MLflow")
        yield mlflow


class Proxy(ThreadingHTTPServer):
    """Passes requests on. ``down`` drops them; ``lose_reply(path)`` may drop a reply.

    ``answer(path, body)`` may give a status and a JSON reply in the server's place.
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=target, timeout=60, trust_env=False)
        self.down = False
        self.lose_reply = lambda path: False
        self.answer = lambda path, body: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.upstream.close()


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down:
            return
        kind = {"Content-Type": self.headers.get("Content-Type", "application/octet-stream")}
        if own := self.server.answer(self.path, body):
            reply = httpx.Response(own[0], json=own[1])
        else:
            send = self.server.upstream.request
            reply = send(self.command, self.path, content=body, headers=kind)
        if self.server.lose_reply(self.path):
            return
        with suppress(ConnectionError):
            self.send_response(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

    do_GET = do_POST = do_PUT = do_PATCH = relay

    def log_message(self, *_):
        pass
