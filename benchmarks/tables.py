"""How long `nstar fit` takes on a sweep's own trials.csv, and how long its report takes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nstar.report.files import files
from nstar.results import Results
from nstar.tables.writing import trials_csv
from tests.support.studies import made_up_study

SHAPE = {"dims": tuple(2**k for k in range(3, 8)), "sizes": tuple(2**k for k in range(4, 14))}


def timed(*command: str | Path) -> tuple[float, float, bytes]:
    """Wall seconds, CPU seconds and output of a new process."""
    start, before = time.perf_counter(), os.times()
    output = subprocess.run(command, check=True, capture_output=True).stdout
    after = os.times()
    return time.perf_counter() - start, sum(after[2:4]) - sum(before[2:4]), output


def main() -> None:
    nstar = Path(sys.executable).with_name("nstar")
    print("| Rows | MB | nstar fit: wall s | CPU s | pandas.read_csv alone: CPU s | Ratio |")
    print("|---|---|---|---|---|---|")
    for arms, seeds in ((4, 50), (20, 1000)):
        study = made_up_study({f"arm {i}": i / arms for i in range(arms)}, seeds=seeds, **SHAPE)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trials.csv")
            size = path.write_bytes(trials_csv(study.table))
            wall, cpu, output = timed(nstar, "fit", path, "--target-error", "0.1", "--json")
            reading = "import sys, pandas; pandas.read_csv(sys.argv[1])"
            _, plain, _ = timed(sys.executable, "-c", reading, path)
        if Results.model_validate_json(output) != study.results:
            raise SystemExit("the fit differs from the sweep's own results")
        print(
            f"| {len(study.table):,} | {size / 1e6:.0f} | {wall:.1f} | {cpu:.1f} | {plain:.1f} "
            f"| {cpu / plain:.1f} |"
        )

    study = made_up_study({"cnn": 0.1, "lcn": 0.7, "fcn": 1.2}, **SHAPE)
    start = time.process_time()
    count = len(files(study))
    print(f"\nAll {count} files of a sweep of three arms: {time.process_time() - start:.1f} CPU s")


if __name__ == "__main__":
    main()
