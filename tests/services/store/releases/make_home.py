"""Store a small home, as a user of this release leaves it, for later releases to open.

Run it with the Python of the release. It uses the command line and the REST API alone.

    python tests/services/store/releases/make_home.py
"""

import io
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx

import nstar

PLUGIN = """
from torch import nn

import nstar


@nstar.model("mlp")
def mlp(d: int, width: int = 4) -> nn.Module:
    if width > d:
        raise ValueError("wider than its input")
    return nn.Sequential(nn.Linear(d, width), nn.Tanh(), nn.Linear(width, 1))


@nstar.task("mean")
def mean(n: int, d: int, rng):
    x = rng.standard_normal((n, d))
    return x, x.mean(axis=1)
"""
TABLE = "a,b,c,y\n" + "".join(f"{i % 7},{i % 11},{i % 13},{i % 7 - i % 11}\n" for i in range(120))

CNN = {"kind": "cnn", "channels": 2, "activations": "square", "init": "pooling"}
FUSED = {"model": CNN, "training": {"steps": 60}}
BATCHED = {"model": CNN, "training": {"steps": 20, "engine": "batched"}}
MLP = {"model": {"kind": "mlp"}, "training": {"steps": 40, "lr": 0.05}, "task": {"kind": "mean"}}
SHARED = {"task": {"kind": "separation"}, "dims": [8, 16], "samples": [16, 64], "seeds": 2}
SEARCH = {"samples": {"min": 4, "max": 64}}
SPECS = {
    "nets": {"arms": {"d": FUSED, "fcn": {"model": {"kind": "fcn", "widths": [4]}}}},
    "batched": {"arms": {"cnn": BATCHED}},
    "plug-in": {"arms": {"mlp": MLP}},
    "partial": {"arms": {"mlp": MLP | {"dims": [2, 8]}}},
    "table": SEARCH
    | {
        "task": {"kind": "table", "file": "rows.csv"},
        "dims": [3, 6, 12],
        "arms": {"linear": {"model": {"kind": "linear"}}},
    },
    "kernel": SEARCH
    | {
        "task": {"kind": "invariant", "group": {"kind": "cyclic"}, "degree": 2},
        "dims": [3, 4],
        "arms": {"plain": {"model": {"kind": "kernel"}}},
    },
    "paused": {"dims": [8, 16, 32], "arms": {"fused": FUSED, "batched": BATCHED, "mlp": MLP}},
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def until(condition):
    while True:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.05)


def use(http):
    """Run the sweeps, and note what the release says of each."""
    until(lambda: http.get("/readyz").is_success)
    routes, specs = {}, {}
    for name, fields in SPECS.items():
        specs[name] = SHARED | fields | {"name": name, "test_samples": 30}
        reply = http.post("/v1/sweeps", json=specs[name], headers={"Idempotency-Key": name})
        assert reply.is_success, reply.text
        route = routes[name] = f"/v1/sweeps/{reply.json()['id']}"
        if name == "paused":
            until(lambda route=route: http.get(route).json()["trials"]["done"])
            http.post(f"{route}/pause").raise_for_status()
        else:
            until(lambda route=route: http.get(route).json()["ended_at"])
    time.sleep(5)  # for jobs that were running at the pause
    until(lambda: not any(http.get(route).json()["mlflow_backlog"] for route in routes.values()))
    return {
        name: {
            "spec": specs[name],
            "status": http.get(route).json(),
            "results": http.get(f"{route}/results").json(),
            "trials": http.get(f"{route}/trials.csv").text,
        }
        for name, route in routes.items()
    }


def anonymous(text):
    return text.replace(str(Path(nstar.__file__).parents[1]), "...").replace(sys.prefix, "...")


def tidy(home):
    """Leave out what names this machine, and the figures, which are most of the bytes."""
    for path in (home / "nstar.db", home / "mlflow" / "mlflow.db"):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            if path.name == "nstar.db":
                database.create_function("anonymous", 1, anonymous)
                database.execute("UPDATE nstar_sweeps SET faults = anonymous(faults)")
                database.execute("DELETE FROM nstar_heartbeats")
                database.execute("DELETE FROM nstar_publications WHERE name = 'plugins/watched'")
            database.execute("VACUUM")
    kept = ("*.db", "data/*", "results.json", "trials.csv")
    return sorted(path for pattern in kept for path in home.rglob(pattern))


def main():
    with tempfile.TemporaryDirectory(prefix="nstar-") as folder:
        home, port = Path(folder) / "home", free_port()
        (home / "data").mkdir(parents=True)
        (home / "data" / "rows.csv").write_text(TABLE)
        (plugin := Path(folder) / "mine.py").write_text(PLUGIN)
        serve = ["serve", "--port", port, "--mlflow-port", free_port(), "--plugin", plugin]
        command = [Path(sys.executable).with_name("nstar"), *serve]
        with (
            subprocess.Popen(command, env=os.environ | {"NSTAR_HOME": str(home)}) as service,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ):
            try:
                said = use(http)
            finally:
                service.terminate()
        files = {str(path.relative_to(folder)): path.read_bytes() for path in tidy(home)}
    files |= {"mine.py": PLUGIN.encode(), "said.json": anonymous(json.dumps(said)).encode()}
    with tarfile.open(Path(__file__).with_name(f"{nstar.__version__}-home.tar.xz"), "w:xz") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    main()
