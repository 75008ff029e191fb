"""Run a million trials through `nstar serve`, and see whether it gets slower or larger.

``python -m benchmarks.growth`` submits equal sweeps one after another. Every trial really runs: 500
of each sweep train a slight CNN, and the rest are a plug-in's formula. Each sweep is followed, read
and exported to MLflow as usual.
The last tenth alternates with the second tenth of a young service, since a machine's speed drifts.
It exits with 1 unless the two cost the same, and the old service holds the memory that it held
after its own first tenth.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import usage
from tests.support.service import ENDED, Service

SEEDS, DIMS = 250, (8, 16)
STEP = SEEDS * len(DIMS)
COST_RATIO = 1.2
"""More is not flat. CPU times on a shared machine vary by nearly as much."""
MEMORY_RATIO, SLACK_MEGABYTES = 1.05, 10
"""Nor is more than this, in any part or in all."""
REST_SECONDS = 2
PLUGIN = """
import nstar


@nstar.trial("formula")
def formula(n: int, d: int, seed: int) -> float:
    if seed % 1000 == 0:
        print(n, d, seed)
    return d / n * (1 + seed % 97 / 500)
"""


class Sample(NamedTuple):
    """Of one sweep."""

    stored: int
    microseconds: Counter[str]
    """Of CPU time for a trial, by part."""
    lasted: float
    """Microseconds of wall time for a trial."""
    idle: Counter[str]
    """The share of a core that each part took afterwards, with nothing to do."""
    megabytes: Counter[str]
    """At rest, afterwards."""
    peak: float


def _spec(trials: int, number: int) -> dict[str, Any]:
    cnn = {"model": {"kind": "cnn", "channels": 2}, "training": {"steps": 8, "batch_size": 16}}
    return {
        "name": "growth",
        "task": {"kind": "separation", "noise": 0.1},
        "dims": DIMS,
        "samples": list(range(64, 63 + trials // STEP)),
        "seeds": SEEDS,
        "root_seed": number,
        "test_samples": 64,
        "arms": {"cnn": cnn | {"samples": [64]}, "own": {"trial": {"kind": "formula"}}},
    }


def _sweep(service: Service, trials: int, number: int) -> Sample:
    root = service.command.process.pid
    before, started = usage.cpu_seconds(root), time.monotonic()
    with usage.peaks(root) as peaks:
        sweep = service.submit(_spec(trials, number))
        while (status := service.status(sweep))["state"] not in ENDED or status["mlflow_backlog"]:
            time.sleep(1)
        if (status["trials"]["done"], status["trials"]["cached"]) != (trials, 0):
            raise RuntimeError(f"The sweep did not run all its trials: {status}")
        for route in ("results", "trials.csv"):
            service.http.get(f"/v1/sweeps/{sweep}/{route}").raise_for_status()
        for route in ("/v1/sweeps", "/metrics"):
            service.http.get(route).raise_for_status()
    time.sleep(REST_SECONDS)
    after, ended = usage.cpu_seconds(root), time.monotonic()
    time.sleep(REST_SECONDS)
    idle = _times(usage.cpu_seconds(root) - after, 1 / (time.monotonic() - ended))
    each, lasted = _times(after - before, 1e6 / trials), (ended - started) * 1e6 / trials
    sample = Sample(number * trials, each, lasted, idle, usage.megabytes(root), max(peaks))
    row = _row(f"{sample.stored:,}", sample.megabytes, sample.peak)
    print(row, _row("us", each), file=sys.stderr, flush=True)
    return sample


def _service(folder: Path) -> AbstractContextManager[Service]:
    folder.mkdir()
    (plugin := folder / "formula.py").write_text(PLUGIN)
    variables = {"NSTAR_WORKERS": "2", "NSTAR_PLUGINS": str(plugin)}
    return Service(folder, env=variables).start(ready=False)


def _times(values: Counter[str], factor: float) -> Counter[str]:
    return Counter({part: value * factor for part, value in values.items()})


def _medians(values: Sequence[Counter[str]]) -> Counter[str]:
    """Other load now and then slows a sweep, or keeps a part from coming to rest."""
    return Counter({part: median(each[part] for each in values) for part in usage.PARTS})


def _less_waiting(samples: Sequence[Sample], young: Sequence[Sample]) -> list[Sample]:
    """A service polls while it waits for a busy machine, which is no cost of a trial.

    The rate is that of the young service, so polls that get dearer still count.
    """
    idle = _medians([sample.idle for sample in young])
    return [s._replace(microseconds=s.microseconds - _times(idle, s.lasted)) for s in samples]


def _cost(samples: Sequence[Sample]) -> Counter[str]:
    return _medians([sample.microseconds for sample in samples])


def _at_rest(samples: Sequence[Sample]) -> Counter[str]:
    return _medians([sample.megabytes for sample in samples])


def faults(samples: Sequence[Sample], early: Sequence[Sample]) -> list[str]:
    """What is not flat."""
    tenth = len(samples) // 10
    late, found = samples[-tenth:], []
    if (ratio := _cost(late).total() / _cost(early).total()) > COST_RATIO:
        found.append(f"A trial costs {ratio:.2f} times what it did.")
    first, last = _at_rest(samples[tenth - 1 : 2 * tenth - 1]), _at_rest(late)
    sizes = {part: (first[part], last[part]) for part in usage.PARTS}
    sizes["The service"] = first.total(), last.total()
    sizes["Its peak"] = max(s.peak for s in samples[: 2 * tenth]), max(s.peak for s in late)
    return found + [
        f"{part} grew from {before:.0f} to {after:.0f} MB."
        for part, (before, after) in sizes.items()
        if after > before * MEMORY_RATIO + SLACK_MEGABYTES
    ]


def _row(label: str, values: Counter[str], *more: float) -> str:
    cells = (*(values[part] for part in usage.PARTS), values.total(), *more)
    return f"| {label} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |"


def _table(*headings: str) -> str:
    return f"\n| {' | '.join(headings)} |\n|{'--:|' * len(headings)}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=40, help="at least 10")
    parser.add_argument(
        "--trials", type=int, default=25_000, help=f"of a sweep, in steps of {STEP}"
    )
    options = parser.parse_args(argv)
    if options.sweeps < 10 or options.trials <= STEP or options.trials % STEP:
        parser.error(f"it takes 10 sweeps or more, each of two or more times {STEP} trials")
    trials, tenth = options.trials, options.sweeps // 10
    with tempfile.TemporaryDirectory() as folder, _service(Path(folder, "old")) as old:
        samples = [_sweep(old, trials, k) for k in range(1, options.sweeps - tenth + 1)]
        with _service(Path(folder, "young")) as young:
            beside = [_sweep(young, trials, k) for k in range(1, tenth + 1)]
            for _ in range(tenth):
                for service, own in ((old, samples), (young, beside)):
                    own.append(_sweep(service, trials, len(own) + 1))
        stored = (old.home / "nstar.db").stat().st_size / samples[-1].stored

    samples, early = (_less_waiting(own, beside) for own in (samples, beside[tenth:]))
    print(_table("MB at rest, after trials", *usage.PARTS, "All", "Peak"))
    for sample in (samples[0], samples[tenth - 1], samples[5 * tenth - 1], samples[-1]):
        print(_row(f"{sample.stored:,}", sample.megabytes, sample.peak))
    print(_table("CPU microseconds a trial, up to", *usage.PARTS, "All"))
    for window in (early, samples[-tenth:]):
        print(_row(f"{window[-1].stored:,}", _cost(window)))
    idle = [_medians([s.idle for s in own]).total() for own in (early, samples[-tenth:])]
    print(
        f"\nThat leaves out polling, which took {idle[0]:.0%} of a core, and at last {idle[1]:.0%}."
    )
    print(f"A trial takes {stored:.0f} bytes of the database.")
    print("\n".join(found := faults(samples, early)) or "Both are flat.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
