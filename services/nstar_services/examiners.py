"""Has recipes examined on this machine, outside any sweep, as a plan needs them to be.

Users' code and torch load in worker processes alone, so the API can call this.
"""

import os
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from nstar.errors import UnavailableError
from nstar.settings import Settings
from nstar.spec.admission import Admitted
from nstar.spec.recipe import Recipe
from nstar_services.data_files import needs_of
from nstar_services.executors import machine
from nstar_services.executors.messages import Need, WorkerReply, next_action, request
from nstar_services.executors.processes import WarmParent
from nstar_services.executors.slots import SlotProcesses
from nstar_services.executors.supplies import answer_here
from nstar_services.plugins import code_for
from nstar_services.store import Store

K = TypeVar("K")
LONGEST_SECONDS = 300
"""For one recipe."""


@lru_cache(maxsize=1024)
def _turn(owner: str, code: frozenset[str | None]) -> threading.Lock:
    """Plans wait for each other, or each would start a machine's worth of workers.

    But code may hang, so they wait only for the same person's, of the same code.
    """
    return threading.Lock()


def examined(
    recipes: Mapping[K, Recipe],
    sweep: Admitted,
    store: Store,
    settings: Settings,
    owner: str,
    parent: WarmParent | None = None,
) -> dict[K, Recipe | str]:
    """Each recipe as settled for a CPU, or else the message of its fault."""
    found: dict[K, Recipe | str] = dict(recipes)
    if not (waiting := [key for key, recipe in recipes.items() if not recipe.settled]):
        return found

    def work(parent: WarmParent, _: int) -> None:
        for key in _taken_from(waiting):
            code, needs = (
                code_for(store, recipes[key]),
                needs_of(recipes[key], store, settings, sweep),
            )
            found[key] = _settled(recipes[key], code, needs, settings, parent)

    count = min(len(waiting), settings.workers or machine.workers())
    with (
        _turn(owner, frozenset(ref.sha256 for key in waiting for ref in recipes[key].plugins)),
        Path(os.devnull).open("wb") as quiet,
        closing(WarmParent(quiet)) as own,
        ThreadPoolExecutor(count) as threads,
    ):
        list(threads.map(partial(work, parent or own), range(count)))
    return found


def _taken_from(shared: list[K]) -> Iterator[K]:
    with suppress(IndexError):
        while True:
            yield shared.pop()


def _settled(
    recipe: Recipe,
    code: Sequence[str],
    needs: tuple[Need, ...],
    settings: Settings,
    parent: WarmParent,
) -> Recipe | str:
    with closing(SlotProcesses(parent, settings.environment(), gpus="")) as processes:
        limit = min(LONGEST_SECONDS, settings.job_seconds)
        timer = threading.Timer(limit, processes.kill)
        timer.start()
        try:
            while not recipe.settled:
                asked = request(next_action(recipe), recipe, (), code=code, arm="plan", needs=needs)
                reply: WorkerReply = pickle.loads(answer_here(asked, processes.advance))
                if reply.recipe is None:
                    return reply.error or f"{reply.edited[0]} changed while it was examined"
                recipe = reply.recipe
        except UnavailableError as error:
            return f"it took over {limit:g} s" if timer.finished.is_set() else str(error)
        finally:
            timer.cancel()
    return recipe
