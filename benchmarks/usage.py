"""The CPU time and the memory of each part of a service, in terms that other load hardly moves."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PARTS = ("API", "Dispatcher", "Workers", "Exporter", "MLflow", "Ray", "Supervisor")
_MODULES = {
    "nstar_cli": "API",
    "nstar_services.dispatcher": "Dispatcher",
    "nstar_services.executors.parent": "Workers",
    "nstar_services.tracking": "Exporter",
    "nstar_services.tracking.server": "MLflow",
}


def parts(root: int) -> Iterator[tuple[str, psutil.Process]]:
    """The process and its descendants, each with the part that it belongs to."""
    found: dict[int, str] = {}
    for process in [top := psutil.Process(root), *top.children(recursive=True)]:  # parents first
        with suppress(psutil.Error):
            words, above = process.cmdline(), found.get(process.ppid(), "Supervisor")
            part = next((_MODULES[word] for word in words if word in _MODULES), above)
            if above == "Dispatcher" and words and "/ray/" in words[0]:
                part = "Ray"
            found[process.pid] = part
            yield part, process


def cpu_seconds(root: int) -> Counter[str]:
    """A process that has ended counts for its parent."""
    used: Counter[str] = Counter()
    for part, process in parts(root):
        with suppress(psutil.Error):
            used[part] += sum(process.cpu_times()[:4])
    return used


def megabytes(root: int) -> Counter[str]:
    """Memory that is no file's, of which a page that processes share counts once."""
    held: Counter[str] = Counter()
    for part, process in parts(root):
        with suppress(OSError):
            summary = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes = re.findall(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+) kB", summary, re.MULTILINE)
            held[part] += sum(map(int, sizes)) * 1024 / 1e6
    return held


@contextmanager
def peaks(root: int) -> Iterator[list[float]]:
    """The total of :func:`megabytes`, once a second."""
    samples, done = [megabytes(root).total()], threading.Event()

    def sample() -> None:
        while not done.wait(1):
            samples.append(megabytes(root).total())

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
