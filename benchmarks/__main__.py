"""Run benchmarks one after another: ``python -m benchmarks [NAME ...]``. Each prints Markdown.

With no name it runs those on speed. Each is also a module with options of its own.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

SPEED = (
    "engines",
    "own_sweep",
    "sweep",
    "workers",
    "load",
    "commands",
    "tables",
    "kernels",
    "anchors",
)
OTHERS = ("calibration", "lengths", "neighbours", "soak", "growth", "full_disk", "time_left")


def _processor() -> str:
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.machine()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SPEED + OTHERS))
    names = parser.parse_args().names or SPEED
    if unknown := set(names) - {*SPEED, *OTHERS}:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    print(f"{_processor()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    failed = False
    for name in names:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        failed |= subprocess.run(command, env=env, check=False).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
