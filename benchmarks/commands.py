"""Whole commands, as a user waits for them: ``python -m benchmarks.commands``."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import warm
from nstar import SweepSpec
from tests.support.service import NSTAR, environment

STUDY = Path(__file__).parents[1] / "examples" / "separation.yaml"


def _row(name: str, home: Path, *arguments: object) -> None:
    env = environment(home, NSTAR_CACHE_DIR=str(home / "compiled"))
    started = time.perf_counter()
    with (
        subprocess.Popen(
            [NSTAR, *map(str, arguments)], env=env, stdout=subprocess.DEVNULL
        ) as process,
        warm.memory_samples(process.pid) as memory,
    ):
        if process.wait():
            raise RuntimeError(f"{name} ended with code {process.returncode}")
        seconds = time.perf_counter() - started
    peak = f"{max(memory):.2f}" if seconds > 3 else ""
    print(f"| {name} | {seconds:.2f} | {peak} |", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    print("| Command | Seconds | Peak memory, GB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _row("`nstar --help`", folder, "--help")
        for root, state in enumerate(["a new `NSTAR_HOME`", "compiled"]):
            tiny = warm.grid(dims=[8, 16], samples=[50, 100], seeds=4, root_seed=root)
            (folder / "tiny.yaml").write_text(tiny.to_yaml())
            _row(f"`nstar run`, 32 trials, {state}", folder / "tiny", "run", folder / "tiny.yaml")
        for state in ("a new `NSTAR_HOME`", "again"):
            _row(f"`nstar run` of the separation study, {state}", folder / "study", "run", STUDY)
    with warm.service(2) as served, warm.memory_samples(served.command.process.pid) as memory:
        seconds, _ = warm.timed(served, SweepSpec.load(STUDY))
    print(f"| The separation study posted to `nstar serve` | {seconds:.2f} | {max(memory):.2f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
