"""Kill a busy service's processes at random, and check that nothing is lost or done twice.

``python -m benchmarks.soak`` starts PostgreSQL and `nstar serve` on loopback, and signals only
those. It then runs the same sweeps on a service that is left alone, and compares the two.
"""

import argparse
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.crashes import Witness, outcome
from tests.support.postgres import Postgres
from tests.support.service import ENDED, Service, alive, until
from tests.support.sweeps import tiny_spec
from tests.support.tracking import Mlflow

VICTIMS = {
    "Worker": "worker",
    "Dispatcher": "dispatcher",
    "Ray's head": "gcs_server",
    "API": "api",
    "MLflow's server": "mlflow",
    "Exporter": "exporter",
    "PostgreSQL": None,
}
IN_FLIGHT = 2


class Soak:
    def __init__(self, service, postgres, witness, steps):
        self.service, self.postgres, self.witness = service, postgres, witness
        self._steps = steps
        self.specs = {}
        self._active = []
        self._done = {}

    def feed(self):
        """Keep the service busy, and note what it has committed."""
        for sweep_id in list(self._active):
            status = self.service.status(sweep_id)
            self._done[sweep_id] = status["trials"]["done"]
            if status["state"] in ENDED:
                self.witness.look(self.service, sweep_id, self.specs[sweep_id]["root_seed"])
                self._active.remove(sweep_id)
        while len(self._active) < IN_FLIGHT:
            search = {"min": 8, "max": 2000}
            spec = tiny_spec(steps=self._steps, seeds=16, samples=search, root_seed=len(self.specs))
            key = {"Idempotency-Key": str(spec["root_seed"])}
            reply = self.service.http.post("/v1/sweeps", json=spec, headers=key).raise_for_status()
            self.specs[sweep_id := reply.json()["id"]] = spec
            self._active.append(sweep_id)

    def kill(self, victim):
        """Kill one, and return the seconds until it is replaced, all is ready, and trials flow."""
        name, command = VICTIMS[victim], self.service.command
        self._until(self._look)
        if name is None:
            started = time.monotonic()
            self.postgres.stop(signal.SIGKILL)
            self.postgres.start()  # as its own supervisor would
        else:
            before = self._until(lambda: command.find(name))
            started = time.monotonic()
            with suppress(psutil.NoSuchProcess):
                before[0].kill()
            self._until(lambda: not alive(before[:1]) and set(command.find(name)) - set(before))
        if name == "mlflow":
            self._until(
                lambda: Mlflow(self.service.mlflow_url).get("experiments/get", experiment_id=0)
            )
        self._until(lambda: self.service.get("/readyz"))
        done = sum(self._done.values())
        self._until(lambda: sum(self._done.values()) > done)
        return time.monotonic() - started

    def _look(self):
        for sweep_id in self._active:
            self.witness.look(self.service, sweep_id, self.specs[sweep_id]["root_seed"])
        return True

    def _until(self, condition):
        def tolerant():
            assert self.service.command.process.poll() is None, "The service has stopped."
            try:
                self.feed()  # an idle service would have no reason to replace a worker
                return condition()
            except httpx.HTTPStatusError as error:
                if error.response.status_code != 503:
                    raise
                return None
            finally:
                time.sleep(0.1)

        return until(tolerant, seconds=300)


def disturbed(folder, options):
    """Each sweep's spec and outcome, and the times to recover."""
    chance, witness, times = random.Random(options.seed), Witness(folder), defaultdict(list)
    victims = [list(VICTIMS)[i % len(VICTIMS)] for i in range(options.kills)]
    chance.shuffle(victims)
    with Postgres() as postgres:
        variables = {"NSTAR_DATABASE_URL": postgres.new_database(), "NSTAR_WORKERS": "2"}
        with Service(folder, env=variables | witness.variables) as service:
            soak = Soak(service, postgres, witness, options.steps)
            for number, victim in enumerate(victims, 1):
                time.sleep(chance.uniform(0, 1))
                times[victim].append(seconds := soak.kill(victim))
                print(f"{number}. {victim}: {seconds:.1f} s", file=sys.stderr)

            outcomes = []
            for sweep_id, spec in soak.specs.items():
                status = service.wait(sweep_id, exported=True, seconds=900)
                assert status["state"] == "succeeded", status
                outcomes.append((spec, found := outcome(service, sweep_id)))
                Mlflow(service.mlflow_url).assert_shows(sweep_id, found[0])
            assert service.get("/v1/sweeps")["total"] == len(outcomes)
    repeated = witness.repeated()
    assert not repeated, f"Committed trials ran again: {repeated}"
    return outcomes, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20000, help="training steps of a trial")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        outcomes, times = disturbed(Path(one), options)
        with Service(Path(other)) as calm:
            ids = [calm.submit(spec) for spec, _ in outcomes]
            for sweep_id, (spec, found) in zip(ids, outcomes, strict=True):
                calm.wait(sweep_id, seconds=3600)
                assert outcome(calm, sweep_id) == found, f"Sweep {spec['root_seed']} differs."

    trials = sum(len(table) for _, (_, table) in outcomes)
    print(f"{options.kills} kills during {len(outcomes)} sweeps of {trials} trials in all.")
    print("Every sweep equals its undisturbed run, in the database and in MLflow.")
    print("No committed trial ran again. No MLflow run is doubled or left RUNNING.\n")
    print("| Killed | Kills | Median seconds to recover | Longest |\n|---|---|---|---|")
    for victim in (victim for victim in VICTIMS if victim in times):
        seconds = times[victim]
        print(
            f"| {victim} | {len(seconds)} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |"
        )


if __name__ == "__main__":
    main()
