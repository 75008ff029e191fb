"""A small sweep beside four that misbehave: ``python -m benchmarks.neighbours``.

One hangs, one segfaults, one leaks and one changes torch's and NumPy's globals. The service has Ray
and two workers. The small sweep first runs alone on it, which also loads torch and compiles.
"""

import sys
import tempfile
import time
from pathlib import Path

from nstar import Client
from nstar.settings import Settings
from nstar_services.store import Store
from tests.support.neighbourhood import CULPRITS, PLUGIN, lasting_spec, names, small_spec
from tests.support.service import Service, until

TARGET_SECONDS = 20


def main() -> int:
    env = {"NSTAR_WORKERS": "2", "NSTAR_PLUGINS": str(PLUGIN)}
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(folder, env=env) as served,
        Client(served.url) as client,
    ):

        def small() -> tuple[float, str]:
            started = time.perf_counter()
            status = client.wait(served.submit(small_spec()))
            seconds = time.perf_counter() - started
            if status.state != "succeeded" or status.trials.cached:
                raise RuntimeError(f"The sweep did not run all its trials: {status}")
            table = client.trials(status.id).drop(columns="seconds").to_csv()
            served.wait(status.id, exported=True)
            with Store.open(Settings(home=served.home)) as store:
                store.delete(status.id)
                store.prune()
            return seconds, table

        runs = {"Alone, as the service's first": small(), "Alone": small()}
        bad = {kind: served.submit(lasting_spec(kind, Path(folder))) for kind in CULPRITS}
        runs["Submitted right behind the four"] = small()
        for kind, sweep_id in bad.items():
            until(lambda: names(client.status(sweep_id), *CULPRITS[kind]), what=kind)  # noqa: B023
        served.submit(lasting_spec("crasher", Path(folder)))  # the first may be over
        runs["Once each has shown its fault"] = small()

    expected = next(iter(runs.values()))[1]
    print("| The small sweep | Seconds | Same trials, bit for bit |\n|---|--:|---|")
    for name, (seconds, table) in runs.items():
        print(f"| {name} | {seconds:.1f} | {'yes' if table == expected else 'no'} |")
    beside = [seconds for name, (seconds, _) in runs.items() if not name.startswith("Alone")]
    same = all(table == expected for _, table in runs.values())
    return 0 if same and max(beside) <= TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
