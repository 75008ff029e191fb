"""On the PYTHONPATH of a service, this notes when each trial starts on a worker."""

import os
import sys
import time
from importlib.machinery import PathFinder


def _noting(run_job):
    def noted(job, *arguments, **options):
        recipe = job.recipe
        lines = (f"{time.time()} {recipe.root_seed} {recipe.d} {n} {s}\n" for n, s in job.trials)
        with open(os.environ["TRIAL_STARTS"], "a") as file:  # noqa: PTH123
            file.write("".join(lines))
        return run_job(job, *arguments, **options)

    return noted


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "nstar_workers.jobs":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module.run_job = _noting(module.run_job)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder)
