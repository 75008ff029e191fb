"""Fill a real disk under work, and check that the work pauses, says why, and loses nothing.

``python -m benchmarks.full_disk [CASE ...]`` mounts a small tmpfs in a mount namespace of its own,
so it needs root on Linux. Trials have one attempt, and note each start.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from nstar.errors import DiskFullError
from nstar.settings import Settings
from nstar_services import disk as disks
from nstar_services.store import Store, new_holder
from nstar_services.store.queue import Queue
from tests.support import stored
from tests.support.crashes import trials
from tests.support.postgres import Postgres
from tests.support.service import NSTAR, Command, Service, environment, until
from tests.support.tracking import Mlflow

PLUGIN = """
import os
import time

import nstar


@nstar.trial("gated")
def gated(n: int, d: int, seed: int, notes: str) -> float:
    if n in (8, 16, 32):  # not the call by which nstar examines it
        print("starting", d, n, seed)
        note = os.open(f"{notes}/starts", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(note, f"{d} {n} {seed}\\n".encode())
        os.close(note)
        while seed == 100 and os.access(f"{notes}/gate", os.F_OK):
            time.sleep(0.05)
    return d / n + seed / 1e4
"""
SIZES, DIMS, SEEDS = (8, 16, 32), (4, 8), 400
FULL = "is full"


class Disk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        """To the last byte, as another program would."""
        with suppress(OSError), (self.path / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(2**20))

    def clear(self):
        (self.path / "ballast").unlink()


@contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", path], check=True)
    try:
        yield Disk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class Gated:
    """A sweep that stops in the middle of a job, until its gate is opened."""

    def __init__(self, folder, name):
        (notes := folder / name).mkdir()
        self._starts, self._gate = notes / "starts", notes / "gate"
        self._starts.touch()
        self._gate.touch()
        arms = {"own": {"trial": {"kind": "gated", "notes": str(notes)}}}
        self.spec = {"name": name, "dims": DIMS, "samples": SIZES, "seeds": SEEDS, "arms": arms}

    def wait_at_gate(self):
        until(lambda: " 100\n" in self._starts.read_text(), what="the gate")

    def open(self):
        self._gate.unlink()

    def check(self, rows):
        """Each trial has its right value, and ran once."""
        right = {(d, n, s): d / n + s / 1e4 for d in DIMS for n in SIZES for s in range(SEEDS)}
        assert {(row["d"], row["n"], row["seed"]): row["test_error"] for row in rows} == right
        starts = Counter(self._starts.read_text().splitlines())
        assert (len(starts), set(starts.values())) == (len(right), {1}), starts.most_common(3)


def _variables(folder):
    (plugin := folder / "gated.py").write_text(PLUGIN)
    return {"NSTAR_PLUGINS": str(plugin), "NSTAR_WORKERS": "1", "NSTAR_MAX_ATTEMPTS": "1"}


def _served(folder, disk, **variables):
    old, new = Gated(folder, "old"), Gated(folder, "new")
    with Service(folder, env=_variables(folder) | variables) as service:
        old.open()
        service.wait(old_id := service.submit(old.spec), exported=True)
        sweep = service.submit(new.spec)
        new.wait_at_gate()

        def says_why():
            disk.fill()  # what nstar gives up of its reserve is taken too
            return FULL in (service.status(sweep)["waiting_for"] or "")

        disk.fill()
        new.open()
        until(says_why, what="the status to name the disk")
        until(lambda: says_why() and FULL in service.command.log, what="the log to name the disk")
        for reply in service.http.get("/readyz"), service.http.post("/v1/sweeps", json=old.spec):
            assert (reply.status_code, FULL in reply.text) == (503, True), reply.text
        assert service.status(sweep)["state"] == "running"

        service.http.delete(f"/v1/sweeps/{old_id}").raise_for_status()
        pruned = subprocess.run([NSTAR, "prune"], env=service.env, capture_output=True, text=True)
        assert f"{len(SIZES) * len(DIMS) * SEEDS:,} trials" in pruned.stdout, pruned

        disk.clear()
        status = service.wait(sweep, exported=True)
        assert (status["state"], status["faults"]) == ("succeeded", []), status
        new.check(trials(service, sweep))
        Mlflow(service.mlflow_url).assert_shows(sweep, service.get(f"/v1/sweeps/{sweep}/results"))
        service.wait_ready()
        assert "is being restarted" not in service.command.log


def sqlite(folder):
    """`nstar serve`, with its database, MLflow, logs and compiled code on the disk"""
    with small_disk(folder / "home") as disk:
        _served(folder, disk)


def postgresql(folder):
    """`nstar serve`, with PostgreSQL's tables on the disk"""
    with ExitStack() as stack:
        folder.chmod(0o755)
        disk = stack.enter_context(small_disk(folder / "disk"))
        server = stack.enter_context(Postgres())
        (tables := disk.path / "tables").mkdir()
        shutil.chown(tables, "nobody")
        server.execute(f"CREATE TABLESPACE small LOCATION '{tables}'")
        server.execute("CREATE DATABASE filled TABLESPACE small")
        _served(folder, disk, NSTAR_DATABASE_URL=server.url("filled"))


def run(folder):
    """`nstar run`, with its home on one disk that fills, and `--out` on another"""
    sweep = Gated(folder, "alone")
    (spec := folder / "spec.json").write_text(json.dumps(sweep.spec))
    with small_disk(folder / "home") as home, small_disk(folder / "out") as out:
        env = environment(home.path, **_variables(folder))
        with Command([NSTAR, "run", spec, "--out", out.path], env=env, folder=folder) as command:
            sweep.wait_at_gate()
            out.fill()
            home.fill()
            sweep.open()
            for disk in home, out:
                said = f"{disk.path} {FULL}"
                until(lambda said=said: said in command.log or command.process.poll(), what=said)
                assert command.process.poll() is None
                disk.clear()
            assert command.process.wait(300) == 0
            assert "Traceback" not in command.log
        with Store.open(Settings(home=home.path)) as store:
            sweep.check(store.table(store.sweeps().items[0].id).to_dict("records"))
        assert (out.path / "report.html").stat().st_size


def quota(folder):
    """The store alone, on a disk that claims to have room. A large sweep is deleted to make some"""
    roomy = shutil.disk_usage(folder)._replace(free=2**40)
    with (
        small_disk(folder / "home") as disk,
        Store.open(Settings(home=disk.path)) as store,
        patch("shutil.disk_usage", return_value=roomy),
    ):
        disks.keep_reserve(disk.path)
        queue = Queue(store.database, new_holder())
        assert queue.take_lead(600, strike=0)
        spec = stored.spec_of(seeds=1000, samples=list(range(8, 28)))
        large = stored.fill(store, queue, spec, finish=False)
        store.cancel(large)
        kept = stored.fill(store, queue, stored.spec_of(root_seed=1))
        table = store.table(kept)
        with suppress(DiskFullError):
            for root_seed in range(2, 10_000):
                disk.fill()
                store.submit(stored.spec_of(root_seed=root_seed))
        assert "quota" in store.health()["workers"].detail
        disk.fill()
        store.delete(large)
        assert store.prune() == 60_000
        until(lambda: not disks.shortage(disk.path), seconds=30, what="the room to be noticed")
        assert store.table(kept).equals(table)
        store.submit(spec)


CASES = {case.__name__: case for case in (sqlite, postgresql, run, quota)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if not options.inside:
        again = [sys.executable, "-m", __spec__.name, "--inside", *options.cases]
        os.execvp("unshare", ["unshare", "--mount", *again])
    print("| Paused, said why, and lost nothing | Seconds |\n|---|--:|", flush=True)
    for name in options.cases or CASES:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))
        print(f"| {CASES[name].__doc__} | {time.monotonic() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()
