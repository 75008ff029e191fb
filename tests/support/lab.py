"""A store with real dispatcher processes beside it, and sweeps of the probe model to feed them."""

import json
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from nstar import SweepSpec
from nstar.plugins.loading import describe_apart, gathered
from nstar.settings import Settings
from nstar_services.plugins import publish_here
from nstar_services.store import Store
from tests.support.service import Command, environment, until

PROBE = str(Path(__file__).with_name("probe.py"))
STAND_IN_GPUS = {
    "PYTHONPATH": f"{Path(__file__).with_name('stand_in_gpus')}:{Path(__file__).parents[2]}"
}
"""Variables for a dispatcher or a node whose declared GPUs are to work."""
EXECUTORS = ("local", "ray")
_LOCAL = """
from nstar_services.dispatcher.__main__ import main
from nstar_services.executors.local import LocalExecutor
from nstar_services.executors.processes import WarmParent

main(lambda settings, on_lost: LocalExecutor(settings, WarmParent()))
"""


@cache
def _probe():
    return gathered(PROBE)


class Lab:
    """Keyword arguments are environment variables for its dispatchers."""

    def __init__(self, folder, executor="ray", **variables):
        self.folder, self.executor = folder, executor
        # A probe that hangs then holds its slot, as tests of the order of jobs need it to.
        self.env = environment(folder / "home", **{"NSTAR_SLICE_SECONDS": "3600"} | variables)
        self.settings = Settings(
            home=folder / "home", database_url=variables.get("NSTAR_DATABASE_URL")
        )
        self._stack = ExitStack()
        self.store = self._stack.enter_context(Store.open(self.settings))
        for bundle in _probe():
            self.store.publish(f"plugins/{bundle.sha256}", bundle.model_dump_json())

    def dispatcher(self, *arguments, **variables):
        entry = {"local": ["-c", _LOCAL], "ray": ["-m", "nstar_services.dispatcher"]}
        command = [sys.executable, *entry[self.executor], *arguments]
        started = Command(command, env=self.env | variables, folder=self.folder)
        return self._stack.enter_context(started)

    def publish(self, plugin):
        """The manifest of a plug-in's file, for `submit`."""
        return publish_here(self.store, self.settings.model_copy(update={"plugins": str(plugin)}))

    def submit(self, spec, manifest=None, **options):
        parsed = SweepSpec.parse(json.dumps(spec), plugins=manifest or describe_apart(_probe()))
        return self.store.submit(parsed, **options).id

    def forget(self, sweep_id):
        """Delete a sweep, and its trials from the cache."""
        self.store.delete(sweep_id)
        self.store.prune()

    def until(self, sweep_id, condition):
        """The first status that meets the condition."""

        def met():
            status = self.store.status(sweep_id)
            assert condition(status) or not status.ended, status
            return condition(status) and status

        try:
            return until(met)
        except TimeoutError as error:
            raise AssertionError(self.store.status(sweep_id)) from error

    def wait(self, sweep_id):
        return self.until(sweep_id, lambda status: status.ended)

    def run(self, spec):
        return self.wait(self.submit(spec))

    def events(self, sweep_id):
        return [event.kind for event in self.store.events(sweep_id)]

    def workers(self):
        return self.store.figures().workers

    def measurements(self, sweep_id):
        """The table without its timings."""
        return self.store.table(sweep_id).drop(columns="seconds")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)


class Probe:
    """The test's side of the probe model. Sweeps in different folders share no trial."""

    def __init__(self, folder):
        self.folder = folder

    def spec(self, tag="", *, seconds=0.0, **changes):
        """Twelve trials, unless changed."""
        model = {"kind": "probe", "folder": str(self.folder), "tag": tag, "seconds": seconds}
        return {
            "name": f"probe {tag}",
            "task": {"kind": "separation", "noise": 0.1},
            "dims": [8, 16],
            "samples": [100, 200],
            "seeds": 3,
            "test_samples": 64,
            "arms": {"probe": {"model": model}},
            **changes,
        }

    def gpu_spec(self, tag, gpus):
        task = {"kind": "probe", "folder": str(self.folder), "tag": tag}
        arms = {"fcn": {"model": {"kind": "fcn", "widths": [2]}, "training": {"steps": 2}}}
        sizes = {"dims": [1, 2, 3, 4], "samples": [8], "seeds": 1}
        return self.spec(tag, task=task, arms=arms, resources={"gpus": gpus}, **sizes)

    def tell(self, order):
        """``refuse`` to be built, or ``fork``, ``hang``, ``raise`` or ``die`` in a fit.

        With ``-d16``, ``-n100`` or ``-TAG`` appended, the last four apply only there.
        """
        (self.folder / order).touch()

    def withdraw(self, order):
        (self.folder / order).unlink()

    def fits(self, **matching):
        log = self.folder / "fits"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [fit for fit in map(json.loads, lines) if matching.items() <= fit.items()]

    def first_fit(self, **matching):
        return until(lambda: self.fits(**matching), what="a fit")[0]
