"""`nstar.run`: one sweep to its end, from Python, with nothing to start first.

The imports come late, so that the exporter's own can run beside them.
"""

import random
import sys
from collections import deque
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from nstar.errors import ConflictError, NstarError
from nstar.settings import Settings, load_settings
from nstar_services.supervisor.claims import service_on_same_database
from nstar_services.supervisor.session import Session, session_for
from nstar_services.sweep import Sweep

if TYPE_CHECKING:
    from nstar.plans import Plan
    from nstar.spec.sources import SpecLike

__all__ = ["Sweep", "SweepFailedError", "SweepInterrupted", "plan", "run", "run_to_end"]

FLUSH_SECONDS_WHEN_STOPPED = 5


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C has cancelled the sweep. ``sweep`` holds the trials that had finished."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"nstar.Sweep({sweep.id!r}) holds the trials that finished")
        self.sweep = sweep


class SweepFailedError(NstarError):
    """The sweep has no results. The message gives each cause, with your own lines."""

    def __init__(self, sweep: Sweep) -> None:
        from nstar.report.text import faults

        super().__init__("\n".join([f"Sweep {sweep.id} has failed.", *faults(sweep.status.faults)]))
        self.sweep = sweep

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of nstar's lines."""
        return f"{type(self).__name__}: {self}".splitlines()


def run(spec: "SpecLike", *, progress: bool = True) -> Sweep:
    """Run a sweep on this machine's cores, and return it. Trials that ran before are reused.

    ``spec`` is a path, a mapping or a ``SweepSpec``. It may name any of the definitions
    that this script or notebook has registered. Progress and a summary go to stderr, unless
    ``progress`` is false. MLflow gets the sweep in the background, by the time Python exits.

    Raises ``SpecError`` for a bad spec, and ``SweepFailedError`` if every trial fails. Ctrl-C
    keeps what has finished and raises ``SweepInterrupted``, a ``KeyboardInterrupt``.
    """
    settings = load_settings()
    with session_for(settings) as session:
        sweep, interrupted = run_to_end(spec, settings, session, progress=progress)
    if progress and sweep.results.arms and sweep.status.state != "failed":
        from nstar.progress import show_results

        show_results(sweep.results, in_full=interrupted)
    if interrupted:
        raise SweepInterrupted(sweep)
    if sweep.status.state == "failed":
        raise SweepFailedError(sweep)
    return sweep


def plan(spec: "SpecLike") -> "Plan":
    """The trials, time and memory that ``run`` would take, and the engine of each arm.

    Your own models are measured, in worker processes. Raises ``SpecError`` for a bad spec.
    """
    from nstar_services import intake
    from nstar_services.store import Store

    settings = load_settings()
    with session_for(settings) as session, Store.open(settings) as store:
        admitted = intake.admit_here(spec, store, settings)
        return intake.plan(admitted, store, settings, session.parent)


def _import_rich() -> None:
    """It draws from the caller's global generator as it is imported."""
    if "rich.style" not in sys.modules:
        state = random.getstate()
        import_module("rich.style")
        random.setstate(state)


def run_to_end(
    spec: "SpecLike", settings: Settings, session: Session, *, progress: bool = True
) -> tuple[Sweep, bool]:
    """The sweep, and whether Ctrl-C cut it short."""
    session.expect_users_code()
    session.ensure_exporting()
    _import_rich()
    import numpy as np

    from nstar.progress import follow
    from nstar.report.text import console
    from nstar_services.intake import admit_here, attended
    from nstar_services.store import Store
    from nstar_services.supervisor.single import statuses

    stderr = console(stderr=True)
    stderr.quiet = not progress
    with Store.open(settings) as store, np.errstate(all="warn", under="ignore"):  # the default
        admitted = admit_here(spec, store, settings)
        with attended(admitted, store, settings) as sweep_id:
            try:
                session.export(sweep_id)
                service = service_on_same_database(settings)
                handed = f", handed to the service at {service}" if service else ""
                stderr.print(f"Sweep {sweep_id}{handed}", soft_wrap=True)
                with closing(statuses(settings, session, store, sweep_id)) as updates:
                    if progress:
                        follow(updates, lambda: store.results(sweep_id), raises=not session.command)
                    deque(updates, maxlen=0)
            except KeyboardInterrupt:
                session.flush_seconds = min(session.flush_seconds, FLUSH_SECONDS_WHEN_STOPPED)
                with suppress(ConflictError):  # it has just ended
                    store.cancel(sweep_id)
                stderr.print(
                    "Stopped. Finished trials are kept: the same spec carries on from them."
                )
                return Sweep(sweep_id, settings=settings), True
    return Sweep(sweep_id, settings=settings), False
