"""What a worker's process does with a request. Both cross the cluster as pickled bytes."""

import math
import pickle
import platform
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata

from nstar.errors import NstarError
from nstar.trials import Job, Recipe, TrialRecord
from nstar_workers.jobs import prepare, run_job

_LIBRARIES = ("nstar", "numpy", "scipy", "numba", "llvmlite", "torch", "triton", "sklearn")
_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 1000, 6000


@dataclass(frozen=True, kw_only=True)
class WorkerReply:
    """With ``error`` set, the request failed."""

    recipe: Recipe | None = None
    """As prepared; None where it asks for a GPU that torch cannot use."""
    records: list[TrialRecord] = field(default_factory=list)
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    traceback: str | None = None


def answer(request: bytes) -> bytes:
    """Prepare a recipe or run a job. Whatever a model raises is a reply, not the worker's end."""
    try:
        work, code = pickle.loads(request)
        return pickle.dumps(_run(work, code) if isinstance(work, Job) else _prepare(work, code))
    except BaseException as error:
        named = isinstance(error, NstarError)
        message = str(error) if named else f"{type(error).__name__}: {error}"
        # A plug-in's error brings the lines of its author's code, which say more than ours.
        message, heading, frames = message.partition("\nTraceback (most recent call last):")
        trace = ((heading + frames).strip() or traceback.format_exc())[-_LONGEST_TRACEBACK:]
        return pickle.dumps(
            WorkerReply(error=_printable(message[:_LONGEST_MESSAGE]), traceback=_printable(trace))
        )


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _has_cuda() -> bool:
    if metadata.version("torch").endswith("+cpu"):
        return False  # known without seconds of importing
    import torch

    return torch.cuda.is_available()


def _prepare(recipe: Recipe, code: Sequence[str]) -> WorkerReply:
    if recipe.device == "cpu" or _has_cuda():
        return WorkerReply(recipe=prepare(recipe, code))
    if "cpu" not in recipe.model.devices(recipe.training):
        raise NstarError("This engine needs a GPU, and torch cannot use the worker's.")
    return WorkerReply()


def _run(job: Job, code: Sequence[str]) -> WorkerReply:
    start = time.perf_counter()
    records = run_job(job, code)
    seconds = time.perf_counter() - start
    # The database would refuse these, and that must cost the job, not the dispatcher.
    if tuple((record.n, record.seed) for record in records) != job.trials:
        raise NstarError("The model's records do not match the trials that it was given.")
    if any(math.isnan(record.test_error + record.train_error) for record in records):
        raise NstarError("The model reported an error that is not a number.")
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    versions = {name: str(sys.modules[name].__version__) for name in loaded}
    versions["python"] = platform.python_version()
    return WorkerReply(records=records, seconds=seconds, versions=versions)
