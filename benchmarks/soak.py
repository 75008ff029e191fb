"""Kill a busy service's processes at random, and check that nothing is lost or done twice.

``python -m benchmarks.soak`` runs `nstar serve` twice, with half of the kills each: on SQLite and
the embedded MLflow, and on PostgreSQL and an MLflow server. Kills come in rounds of 15, each with
a cut of the database and one of MLflow. Then a service that is left alone runs the same sweeps.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.havoc import PATIENCE, Rig
from nstar.errors import UnavailableError
from nstar.settings import Settings
from nstar_services.store import Store
from tests.support.crashes import Witness, outcome
from tests.support.service import Service, until
from tests.support.sweeps import tiny_spec
from tests.support.tracking import Mlflow, Proxy

TRAINING = ("worker", "worker", "worker", "keeper", "warm parent", "actor")
"""These are killed only once trials are flowing."""
EXPORTING = ("MLflow's client", "exporter", "exporter", "mlflow")
"""These, just after a sweep has ended."""
OTHERS = ("api", "api", "Ray's other", "reaper", "any", "any")
DISPATCHING = ("raylet", "gcs_server", "dispatcher", "dispatcher", "supervisor")
"""The first of these ends a round's training, and any more meet the service as it recovers."""
DECK = (*TRAINING, *EXPORTING, *OTHERS, *DISPATCHING)
ROUND = 15
SETUPS = ("embedded", "servers")
PLUGIN = """
import os
import time

import numpy as np

import nstar


@nstar.model("unhurried")
class Unhurried:
    def __init__(self, brake: str):
        self.brake = brake

    def fit(self, x, y):
        print("fit", os.urandom(8).hex())
        if os.access(self.brake, os.F_OK):
            time.sleep(0.2)
        self.weights = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
        return self

    def predict(self, x):
        return x @ self.weights
"""


def _table():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 8))
    rows = np.column_stack([x, x[:, 0] + x[:, 1] + 0.1 * rng.standard_normal(len(x))])
    return "\n".join(["a,b,c,d,e,f,g,h,y", *(",".join(map(repr, row)) for row in rows.tolist())])


def _long_spec(brake):
    """A plug-in on an uploaded table. It sleeps under the brake, so it lasts and costs nothing."""
    return {
        "name": "long",
        "task": {"kind": "table", "file": "table.csv", "target": "y"},
        "dims": [2, 4, 8],
        "samples": [8, 16, 32, 64, 128],
        "seeds": 40,
        "arms": {"own": {"model": {"kind": "unhurried", "brake": str(brake)}}},
    }


def _accepted(send):
    """The reply, once the service gives one. Every request here bears repeating."""

    def tried():
        reply = send()
        return reply.status_code != 503 and reply.raise_for_status()

    return until(tried, seconds=PATIENCE, what="the API")


def _submit(service, spec):
    _accepted(lambda: service.http.put("/v1/files/table.csv", content=_table()))
    key = {"Idempotency-Key": str(spec["root_seed"])}
    return _accepted(lambda: service.http.post("/v1/sweeps", json=spec, headers=key)).json()["id"]


class Soak:
    """It watches through the database, so that it sees commits while the API is down."""

    def __init__(self, rig, store, witness, brake, numbers):
        self._rig, self._store, self._witness = rig, store, witness
        self._brake, self._numbers = brake, numbers
        self.specs, self._unended = {}, set()

    def _start(self, spec):
        spec |= {"root_seed": next(self._numbers)}
        sweep = _submit(self._rig.service, spec)
        self.specs[sweep] = spec
        self._unended.add(sweep)
        return sweep

    def _until(self, condition, what):
        def met():
            assert self._rig.service.command.process.poll() is None, "The service has stopped."
            with suppress(UnavailableError):
                self._keep_busy()
                return condition() or time.sleep(0.2)
            return None

        return until(met, seconds=PATIENCE, what=what)

    def _keep_busy(self):
        left = 0
        for sweep in list(self._unended):
            if (status := self._store.status(sweep)).ended:
                assert status.state == "succeeded", status
                self._look(sweep)
                self._unended.remove(sweep)
            elif self.specs[sweep]["name"] == "long":
                left += 600 - status.trials.done
        if left < 100:
            self._start(_long_spec(self._brake))

    def _look(self, sweep):
        table, now = self._store.table(sweep), time.time()
        for trial in table[["d", "n", "seed"]].itertuples(index=False):
            self._witness.committed.setdefault((self.specs[sweep]["root_seed"], *trial), now)

    def _await_trials(self):
        done = self._until(self._store.figures, "the database").trials["done"]

        def flowing():
            figures = self._store.figures()
            return figures.trials["done"] > done and figures.jobs

        self._until(flowing, "trials to go on")

    def _note_commits(self):
        for sweep in self._unended:
            self._look(sweep)
        return self._store.figures()

    def round(self, victims, chance, tally):
        quick = self._start(tiny_spec(steps=400, samples={"min": 8, "max": 500}))
        victims = sorted(victims, key=DECK.index)
        database_cut = chance.randrange(len(victims))
        mlflow_cut = min(sum(victim in TRAINING for victim in victims), len(victims) - 1)
        self._await_trials()
        for place, victim in enumerate(victims):
            if victim in TRAINING and place:
                self._await_trials()
            if place == mlflow_cut:
                self._until(lambda: self._store.status(quick).ended, "a sweep to export")
                tally[f"Cut of MLflow: {self._rig.cut_mlflow()}", "all"] += 1
            if place == database_cut:
                tally[f"Cut of the database: {self._rig.cut_database()}", "all"] += 1
            time.sleep(chance.uniform(0, 1))
            figures = self._until(self._note_commits, "the database")
            self._rig.kill(victim)
            print(time.strftime("%X"), victim, file=sys.stderr, flush=True)
            tally[victim, "all"] += 1
            tally[victim, "jobs"] += figures.jobs > 0
            tally[victim, "export"] += figures.unexported > 0

    def finish(self):
        """Each sweep's spec and outcome, once all that needs no calm run has been checked."""
        service, outcomes = self._rig.service, []
        mlflow = Mlflow(service.mlflow_url)
        until(lambda: service.http.get("/readyz").is_success, seconds=PATIENCE, what="/readyz")
        for sweep, spec in self.specs.items():
            status = service.wait(sweep, exported=True, seconds=PATIENCE)
            assert status["state"] == "succeeded", status
            found = outcome(service, sweep)
            outcomes.append((spec, found))
            runs = mlflow.assert_shows(sweep, found[0])
            if spec["name"] == "long":
                lines = [each.text for each in self._store.logs(sweep).items]
                printed = Counter("\n".join(lines).splitlines())
                assert set(printed.values()) == {1}, f"Sweep {sweep} has no log, or a line twice."
        assert service.get("/v1/sweeps")["total"] == len(outcomes)

        run = runs[None, None]
        double = [{"key": "nstar.sweep_id", "value": sweep}]
        mlflow.post("runs/create", experiment_id=run["experiment_id"], tags=double)
        _must_fail(lambda: mlflow.assert_shows(sweep, found[0]), "a doubled run")
        return outcomes


def _must_fail(check, fault):
    """Each check is shown a fault of its kind."""
    try:
        check()
    except AssertionError:
        return
    raise AssertionError(f"The soak does not notice {fault}.")


def _none_repeated(witness):
    repeated = witness.repeated()
    assert not repeated, f"Committed trials ran again: {repeated}"


def _same(found, calm, spec):
    assert found == calm, f"Sweep {spec['root_seed']} differs from its calm run."


def disturbed(folder, variables, shares, chance, tally):
    witness, outcomes, numbers = Witness(folder), [], iter(range(1, sys.maxsize))
    for setup, own in shares.items():
        (place := folder / setup).mkdir()
        (brake := folder / "brake").mkdir()  # a file that the spec names would enter the key
        with Rig(place, chance, variables | witness.variables, embedded=setup == "embedded") as rig:
            url = rig.service.env.get("NSTAR_DATABASE_URL")
            with Store.open(Settings(home=rig.service.home, database_url=url)) as store:
                soak = Soak(rig, store, witness, brake, numbers)
                for start in range(0, len(own), ROUND):
                    soak.round(own[start : start + ROUND], chance, tally)
                brake.rmdir()
                outcomes += soak.finish()
    _none_repeated(witness)
    witness.committed[next(iter(witness.committed))] = 0
    _must_fail(lambda: _none_repeated(witness), "a trial that starts after its commit")
    return outcomes


def compare(folder, variables, outcomes):
    """With a service that is left alone. Its MLflow is down, to save the time of the export."""
    (place := folder / "calm").mkdir()
    with Proxy("http://127.0.0.1") as nowhere:
        nowhere.down = True
        calm = Service(place, env=variables | {"MLFLOW_TRACKING_URI": nowhere.url})
        with calm.start(ready=False):
            sweeps = [_submit(calm, spec) for spec, _ in outcomes]
            for sweep, (spec, found) in zip(sweeps, outcomes, strict=True):
                calm.wait(sweep, seconds=PATIENCE)
                _same(found, undisturbed := outcome(calm, sweep), spec)
    found[1][0][-2] = np.nextafter(found[1][0][-2], np.inf)
    _must_fail(lambda: _same(found, undisturbed, spec), "an error that is off by one bit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=SETUPS, help="give one set-up all the kills")
    options = parser.parse_args()
    if options.kills < 2:
        parser.error("it takes at least 2 kills")
    chance, victims, tally = random.Random(options.seed), [], Counter()
    while len(victims) < options.kills:
        victims += chance.sample(DECK, len(DECK))
    setups = [options.only] if options.only else SETUPS
    parts = np.array_split(victims[: options.kills], len(setups))
    shares = {setup: part.tolist() for setup, part in zip(setups, parts, strict=True)}
    with tempfile.TemporaryDirectory() as name:
        (plugin := Path(name, "unhurried.py")).write_text(PLUGIN)
        variables = {"NSTAR_WORKERS": "2", "NSTAR_PLUGINS": str(plugin)}
        outcomes = disturbed(Path(name), variables, shares, chance, tally)
        compare(Path(name), variables, outcomes)

    trials = sum(len(table) for _, (_, table) in outcomes)
    print(f"{options.kills} kills during {len(outcomes)} sweeps of {trials:,} trials in all.")
    print("Every sweep equals its calm run, in the database and in MLflow. No committed trial ran")
    print("again. No MLflow run is doubled or left RUNNING, and no process is left behind.\n")
    print("| Harm | Times | With jobs under lease | With MLflow behind |\n|---|--:|--:|--:|")
    for harm in sorted({harm for harm, _ in tally}, key=lambda harm: (harm not in DECK, harm)):
        counts = (tally.get((harm, column), "") for column in ("all", "jobs", "export"))
        print(f"| {harm} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
