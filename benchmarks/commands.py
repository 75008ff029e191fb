"""Whole commands, as a user waits for them: ``python -m benchmarks.commands``.

With ``--against OTHER/bin/nstar``, another installation runs each command in turn with this one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import yaml

import nstar
from benchmarks import warm
from tests.support.service import NSTAR, environment

STUDY = Path(__file__).parents[1] / "examples" / "separation.yaml"


def _small(root_seed: int) -> nstar.SweepSpec:
    return warm.grid(dims=[8, 16], samples=[50, 100], seeds=4, root_seed=root_seed)


def _commands(folder: Path, study: bool) -> Iterator[tuple[str, Path, list[object]]]:
    """Each with its home, in an order in which the earlier fill the caches of the later."""
    for root_seed in (0, 1):
        fields = _small(root_seed).model_dump(mode="json", exclude_unset=True)
        (folder / f"{root_seed}.yaml").write_text(yaml.safe_dump(fields))
    yield "`nstar --help`", folder, ["--help"]
    for state, root_seed in [("a new home", 0), ("compiled", 1), ("cached", 1)]:
        spec = folder / f"{root_seed}.yaml"
        yield f"`nstar run`, 32 trials, {state}", folder / "small", ["run", spec]
    for state in ("a new home", "cached") if study else ():
        yield f"`nstar run`, the separation study, {state}", folder / "study", ["run", STUDY]


def _measure(command: Sequence[object], home: Path, *, memory: bool) -> float:
    """Seconds, or the peak in GB. Sampling the memory takes too much CPU to do both at once."""
    env = environment(home, NSTAR_CACHE_DIR=str(home / "compiled"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    home.mkdir(exist_ok=True)  # it runs there, where no checkout can shadow its own
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env=env, cwd=home, text=True, **quiet
    ) as process:
        with warm.memory_samples(process.pid) if memory else nullcontext() as samples:
            said = process.communicate()[1]
        if process.returncode:
            raise RuntimeError(f"{command} ended with code {process.returncode}:\n{said}")
    return max(samples) if memory else time.perf_counter() - started


def _second_run(repeats: int) -> tuple[float, float]:
    """The median seconds of a further `nstar.run` in this process, and of its training."""
    times = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["NSTAR_HOME"] = home
        for root_seed in range(1 + repeats):
            spec, started = _small(root_seed), time.perf_counter()
            sweep = nstar.run(spec, progress=False)
            times.append((time.perf_counter() - started, sweep.trials["seconds"].sum()))
    whole, training = map(statistics.median, zip(*times[1:], strict=True))
    return whole, training


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="NSTAR", help="another `nstar` program")
    parser.add_argument("--repeats", type=int, default=3, help="the median of these is shown")
    parser.add_argument("--no-study", action="store_true", help="leave out the separation study")
    parser.add_argument("--memory", action="store_true", help="show peak GB in place of seconds")
    options = parser.parse_args(argv)
    programs = [NSTAR, *([options.against.absolute()] if options.against else [])]
    found: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.repeats):
        for index, program in enumerate(programs):
            with tempfile.TemporaryDirectory() as folder:
                for name, home, arguments in _commands(Path(folder), not options.no_study):
                    figure = _measure([program, *arguments], home, memory=options.memory)
                    found[name][index].append(figure)
    headings = ["Peak GB" if options.memory else "Seconds"]
    headings += ["The other", "Ratio"] if options.against else []
    print(f"| Command | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name, runs in found.items():
        ours, *theirs = map(statistics.median, runs.values())
        figures = [ours, *theirs, *(ours / other for other in theirs)]
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    whole, training = _second_run(options.repeats)
    print(
        f"\nA further `nstar.run` of 32 trials takes {whole:.2f} s; they train for {training:.2f}."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
