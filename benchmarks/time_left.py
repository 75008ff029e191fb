"""How close a status's `seconds_left` comes, for three of the examples that two people run at once.

python -m benchmarks.time_left
"""

import statistics
import tempfile
import time
from pathlib import Path

from nstar import SweepSpec
from nstar_services.store import Caller
from tests.support.lab import Lab

EXAMPLES = Path(__file__).parents[1] / "examples"
OWNERS = {"quick": "ada", "locality": "ada", "depth": "bo"}


def forecasts(lab: Lab, ids: list[str]) -> dict[str, list[tuple[float, float | None]]]:
    """For each sweep, twice a second: the seconds that it really had left, and those it told."""
    told: dict[str, list[tuple[float, float | None]]] = {id: [] for id in ids}
    ended: dict[str, float] = {}
    while len(ended) < len(ids):
        for status in map(lab.store.status, told.keys() - ended.keys()):
            if status.ended:
                ended[status.id] = time.monotonic()
            else:
                told[status.id].append((time.monotonic(), status.seconds_left))
        time.sleep(0.5)
    return {id: [(ended[id] - at, left) for at, left in told[id]] for id in ids}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), "local") as lab:
        lab.dispatcher()
        specs = {name: SweepSpec.load(EXAMPLES / f"{name}.yaml") for name in OWNERS}
        ids = [lab.store.submit(specs[name], by=Caller(OWNERS[name])).id for name in OWNERS]
        for name, pairs in zip(OWNERS, forecasts(lab, ids).values(), strict=True):
            ratios = [told / real for real, told in pairs if told and real > 2]
            line = f"{name}: {pairs[0][0]:.0f} s"
            if len(ratios) > 1:
                low, *_, high = statistics.quantiles(ratios, n=10, method="inclusive")
                line += f"; told / real: median {statistics.median(ratios):.2f}"
                line += f", and 80% within {low:.2f} to {high:.2f}"
            print(line)


if __name__ == "__main__":
    main()
