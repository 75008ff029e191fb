"""A stored sweep as a program sees it. Its imports come late, as those of `run` do."""

import math
import pickle
import warnings
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nstar.errors import NotFoundError, NstarError, UnavailableError
from nstar.settings import Settings, load_settings
from nstar_services.executors import machine
from nstar_services.executors.slots import SlotProcesses
from nstar_services.supervisor.session import session_for

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from rich.console import Group

    from nstar.logs import Logs

CHANGED = (
    "The code of arm {arm!r}, or a file, variable or library that it uses, has changed since this "
    "sweep ran, so this may not be what its row was measured on."
)
EARLIER = (
    "Arm {arm!r} was trained by an earlier release, whose results differ from this one's, so this "
    "may not be what its row was measured on. Run the sweep again."
)
NONE_KEPT = (
    "Trial {kind!r} makes its own data and model, and returns only numbers, so nstar has neither. "
    "Call its code with the row's n, d and seed."
)


class TrialData(NamedTuple):
    """A trial's samples, in the task's own units. Only the training labels have noise."""

    x_train: "NDArray[Any]"
    y_train: "NDArray[Any]"
    x_test: "NDArray[Any]"
    y_test: "NDArray[Any]"


class Sweep:
    """What `nstar.run` returns. ``Sweep(id)`` opens any sweep in `NSTAR_HOME`, as it stands now."""

    def __init__(self, id: str, *, settings: Settings | None = None) -> None:
        from nstar_services.store import Store

        self.id = id
        self._settings = settings or load_settings()
        with Store.open(self._settings) as store:
            self.status = store.status(id)
            self.spec, self.trials = store.spec_and_table(id)
            self.results = store.results(id)

    def model(
        self,
        *,
        arm: str | None = None,
        d: int | None = None,
        x: float | None = None,
        n: int | None = None,
        seed: int = 0,
        effort: float = 1,
    ) -> Any:
        """The trained module or estimator behind a row of ``trials``. A worker trains it again.

        It takes inputs and predicts in the task's own units, whatever scaling it learnt under.
        Name as many columns as it takes to single out the row.
        """
        return self._ask("fit", arm=arm, d=d, x=x, n=n, seed=seed, effort=effort)

    def data(
        self,
        *,
        arm: str | None = None,
        d: int | None = None,
        x: float | None = None,
        n: int | None = None,
        seed: int = 0,
        effort: float = 1,
    ) -> TrialData:
        """The training and test samples of a row of ``trials``."""
        return TrialData(*self._ask("data", arm=arm, d=d, x=x, n=n, seed=seed, effort=effort))

    def logs(self) -> "Logs":
        """What its workers and your code printed. Trials that were cached printed nothing here."""
        from nstar_services.store import Store

        with Store.open(self._settings) as store:
            return store.logs(self.id)

    def _row(self, wanted: dict[str, Any]) -> Any:
        rows = self.trials
        for column, value in wanted.items():
            if value is not None:
                if (matching := rows[rows[column] == value]).empty:
                    there = sorted(rows[column].unique().tolist())
                    raise NotFoundError(f"No such trial has {column}={value!r}; there are {there}.")
                rows = matching
        for column in wanted:
            if len(there := sorted(rows[column].unique().tolist())) > 1:
                raise NotFoundError(f"Several trials match. Give {column}, one of {there}.")
        if rows["state"].iloc[0] == "failed":
            raise NotFoundError("That trial failed; the sweep's `status.faults` say why.")
        return next(rows.itertuples())

    def _ask(self, action: Literal["fit", "data"], **wanted: Any) -> Any:
        from nstar.spec.base import Choice
        from nstar.spec.pieces import pieces
        from nstar_services.data_files import needs_of
        from nstar_services.executors.messages import Action, WorkerReply, request
        from nstar_services.executors.supplies import answer_here
        from nstar_services.pieces import PieceFolder
        from nstar_services.plugins import code_for
        from nstar_services.store import Store

        arms = [own for label, own in self.spec.arms.items() if wanted["arm"] in (None, label)]
        if arms and all(own.trial for own in arms):
            raise NotFoundError(NONE_KEPT.format(kind=arms[0].learner.kind))
        row = self._row(wanted)
        if trial := self.spec.arms[row.arm].trial:
            raise NotFoundError(NONE_KEPT.format(kind=trial.kind))
        x = next(x for x in self.spec.values_of(row.arm) if x == row.x)
        # The column `lr` also serves rows from when each trial chose among the rates by itself.
        noted = (row.chosen_steps, getattr(row, "lr", math.nan), row.chosen_lr)
        steps, *rates = (0 if math.isnan(value) else value for value in noted)
        choice = Choice(int(steps), float(max(rates)))
        recipe = self.spec.recipe(row.arm, x, effort=row.effort, choice=choice, device=row.device)
        recipe = replace(recipe, engine=row.engine)
        gpu = next(iter(machine.gpus()), None) if (action, row.device) == ("fit", "cuda") else ""
        if gpu is None:
            raise UnavailableError("That trial was trained on a GPU, and this machine has none.")
        with (
            Store.open(self._settings) as store,
            session_for(self._settings) as session,
            closing(
                SlotProcesses(session.parent, self._settings.environment(), gpus=gpu)
            ) as processes,
        ):
            code, keys = code_for(store, recipe), store.keys(self.id)
            needs = needs_of(recipe, store, self._settings, self.id)
            needs += PieceFolder(self._settings).needs(pieces(recipe))

            def answer(action: Action) -> WorkerReply:
                asked = request(
                    action, recipe, ((row.n, row.seed),), code=code, arm=row.arm, needs=needs
                )
                reply: WorkerReply = pickle.loads(answer_here(asked, processes.advance))
                if reply.error:
                    raise NstarError("\n".join(filter(None, [reply.error, reply.traceback])))
                return reply

            # An earlier release stored trials under the key of the unexamined recipe.
            if recipe.key not in keys and recipe.user_code:
                now = answer("examine").recipe or recipe
                if replace(recipe, fingerprint=now.fingerprint).key not in keys:
                    warnings.warn(CHANGED.format(arm=row.arm), stacklevel=3)
            elif recipe.key not in keys:
                warnings.warn(EARLIER.format(arm=row.arm), stacklevel=3)
            reply = answer(action)
        return pickle.loads(reply.pickled)

    def _view(self) -> "Group":
        from rich.console import Group

        from nstar.report import text

        results = text.results_view(self.results, with_faults=False)
        return Group(text.status_view(self.status), "", *results.renderables)

    def __repr__(self) -> str:
        from nstar.report.text import as_text

        return as_text(self._view())

    def _repr_html_(self) -> str:
        from nstar.report.text import as_html

        return as_html(self._view())
