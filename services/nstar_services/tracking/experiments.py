"""Which experiment holds a sweep's runs: the one of its name, where that is ours to write to."""

import getpass
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from nstar_services.tracking import names
from nstar_services.tracking.backend import (
    Backend,
    RefusedError,
    StoredExperiment,
    UploadError,
)
from nstar_services.tracking.location import Location
from nstar_services.tracking.mirror import SWEEP_TAG, live_runs, withdraw

logger = logging.getLogger(__name__)
R = TypeVar("R")

USER_TAG = "nstar.user"
"""On an experiment, whose nstar created it."""


class Experiments:
    """Like the mirror, it remembers nothing of MLflow: each pass comes to the same choice."""

    def __init__(self, backend: Backend, location: Location) -> None:
        self._backend, self._location = backend, location

    def write(self, name: str, sweep_id: str, work: Callable[[str], R]) -> R:
        """Call ``work`` with an experiment's id, and with the next one's if that refuses it."""
        *choices, last = self._names(name, sweep_id)
        for choice in self._ordered(choices, sweep_id):
            experiment = None
            try:
                experiment = self._opened(choice)
                return work(experiment.id)
            except RefusedError as error:
                if isinstance(error, UploadError) and experiment and self._is_own(experiment):
                    raise  # another of ours would have its artifacts in the same store
                logger.info("sweep=%s cannot use the experiment %r: %s", sweep_id, choice, error)
                if experiment:
                    with suppress(RefusedError):
                        withdraw(self._backend, experiment.id, sweep_id)
        return work(self._opened(last).id)

    def _names(self, name: str, sweep_id: str) -> list[str]:
        if not self._location.remote:
            return [names.name(name)]
        if not self._location.databricks:
            own = (name, f"{name} ({self._user()})", f"{name} ({self._user()}, {sweep_id})")
            return list(map(names.name, own))
        home = f"/Users/{self._backend.databricks_user()}"
        paths = [f"{home}/{names.file(own)}" for own in (name, f"{name} ({sweep_id})")]
        return [names.name(name), *paths] if name.startswith("/") else paths

    def _ordered(self, choices: list[str], sweep_id: str) -> list[str]:
        """Once a sweep has had to give way, later ones follow it, but for those that have begun."""
        if len(choices) < 2 or (second := self._found(choices[1])) is None:
            return choices
        with suppress(RefusedError):
            first = self._found(choices[0])
            if first and not first.deleted and live_runs(self._backend, first.id, sweep_id):
                return choices
        return choices[1:] if self._is_own(second) else choices

    def _found(self, name: str) -> StoredExperiment | None:
        with suppress(RefusedError):
            return self._backend.experiment(name)
        return None

    def _opened(self, name: str) -> StoredExperiment:
        """The experiment of that name, which is created or restored if need be."""
        if (found := self._backend.experiment(name)) is None:
            return self._backend.create_experiment(name, {USER_TAG: self._user()})
        if not self._is_own(found) and _is_absent_folder(found.artifact_location):
            raise RefusedError(f"its folder {found.artifact_location} is on another host")
        if found.deleted:
            if not (self._is_own(found) or self._is_from_earlier_release(found)):
                raise RefusedError("it is someone else's, and deleted")
            self._backend.restore_empty(found.id)
        return found

    def _is_own(self, experiment: StoredExperiment) -> bool:
        if not self._location.remote or (self._location.databricks and USER_TAG in experiment.tags):
            return True
        return experiment.tags.get(USER_TAG) == self._user()

    def _is_from_earlier_release(self, experiment: StoredExperiment) -> bool:
        if USER_TAG in experiment.tags:
            return False
        return any(SWEEP_TAG in run.tags for run in self._backend.runs(experiment.id))

    def _user(self) -> str:
        login = urlsplit(self._location.uri).username or os.environ.get("MLFLOW_TRACKING_USERNAME")
        with suppress(KeyError, OSError):  # a container's user may have no name
            login = login or getpass.getuser()
        return names.value(unquote(login or f"user {os.getuid()}"))


def _is_absent_folder(location: str) -> bool:
    """MLflow's client would create it here, where the server cannot read it."""
    parts = urlsplit(location)
    return parts.scheme in ("", "file") and not os.access(unquote(parts.path), os.F_OK)
