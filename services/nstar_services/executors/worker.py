"""What a worker's process does with a request. Both it and the reply travel as pickled bytes."""

import io
import math
import pickle
import platform
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from nstar.data.files import receive as receive_files
from nstar.errors import NstarError
from nstar.plugins.faults import PluginError, own_lines
from nstar.plugins.importing import receive
from nstar.plugins.reads import edited
from nstar.plugins.registry import PACKAGES, built_in
from nstar.spec.recipe import Recipe
from nstar.trials import Job
from nstar_services.executors import working_folder
from nstar_services.executors.messages import WorkerReply
from nstar_workers import gpu_check, jobs
from nstar_workers.datasets import Dataset

_LIBRARIES = ("nstar", "numpy", "scipy", "llvmlite", "torch", "sklearn")
_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 1000, 6000

for role in PACKAGES:
    built_in(role)  # once in the warm parent, and not in each of its workers


def answer(call: bytes) -> bytes:
    """Whatever a model raises is a reply, not the worker's end."""
    files: dict[str, str] = {}
    try:
        action, recipe, work, code = pickle.load(stream := io.BytesIO(call))
        receive_files(given := pickle.load(stream) if stream.tell() < len(call) else {})
        code = working_folder.entered(given, code)
        files = recipe.fingerprint.files if recipe and recipe.fingerprint else {}
        reply = WorkerReply(edited=edited(files))
        pickled = pickle.dumps(reply if reply.edited else _done(action, recipe, work, code))
    except BaseException as error:
        pickled = pickle.dumps(_failure(error))
    # Results would be stored under a key that stands for what the files held before.
    return pickle.dumps(WorkerReply(edited=paths)) if (paths := edited(files)) else pickled


def _done(action: str, recipe: Recipe, work: Any, code: Sequence[str]) -> WorkerReply:
    match action:
        case "check_gpu":
            gpu_check.multiply()
            return WorkerReply()
        case "examine":
            return WorkerReply(recipe=jobs.examine(recipe, code))
        case "prepare":
            return _prepare(recipe, code)
        case "make":
            return WorkerReply(pieces=jobs.make(work))
        case "run":
            return _run(Job(recipe=recipe, trials=work), code)
    ((n, seed),) = work
    if action == "fit":
        return WorkerReply(pickled=jobs.fit(recipe, n, seed, code))
    return _data(recipe, n, seed, code)


def _failure(error: BaseException) -> WorkerReply:
    """nstar's own traceback is shown only for what neither a user's code nor a check explains."""
    if isinstance(error, PluginError):
        message, trace = error.message, error.traceback
    elif isinstance(error, NstarError):
        message, trace = str(error), own_lines(error)
    else:
        message = f"{type(error).__name__}: {error}"
        trace = own_lines(error) or traceback.format_exc()
    trace = trace and _printable(trace[-_LONGEST_TRACEBACK:])
    return WorkerReply(error=_printable(message[:_LONGEST_MESSAGE]), traceback=trace)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _prepare(recipe: Recipe, code: Sequence[str]) -> WorkerReply:
    prepared = jobs.prepare(recipe, code)
    obstacle = jobs.gpu_obstacle(prepared) if prepared.device == "cuda" else None
    return WorkerReply(recipe=prepared, gpu_obstacle=obstacle)


def _run(job: Job, code: Sequence[str]) -> WorkerReply:
    start = time.perf_counter()
    records = jobs.run_job(job, code)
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


def _data(recipe: Recipe, n: int, seed: int, code: Sequence[str]) -> WorkerReply:
    receive(code)
    data = Dataset(recipe, seed)
    (x, y), (x_test, y_test) = data.train(n), data.test(recipe.test_samples)
    x, x_test = map(data.at(n).scaling.filled, (x, x_test))
    dtype = x.dtype
    if recipe.model.builds == "module":
        from nstar_workers.learner.checks import checked

        dtype = checked(recipe).spec.probe.x.dtype
    arrays = x.astype(dtype), y.copy(), x_test.astype(dtype), y_test.copy()  # none is read-only
    return WorkerReply(pickled=pickle.dumps(arrays))
