"""``python -m nstar_services.dispatcher [--only SWEEP_ID]``

Exit codes: 0 when told to stop or when the one sweep has ended, 1 where a restart may help, and
2 for bad input.
"""

import argparse
import logging
import os
import signal
import sys
import threading
from itertools import count
from typing import NoReturn

from nstar.errors import InputError, NotFoundError, NstarError, UnavailableError
from nstar.settings import Settings, load_settings
from nstar.status import ENDED, SweepState
from nstar_services.dispatcher.cluster import Cluster
from nstar_services.dispatcher.leadership import Leadership, RetryingDatabase
from nstar_services.dispatcher.loop import Dispatcher
from nstar_services.plugins import Watcher
from nstar_services.store import Store
from nstar_services.store.database import database_url

log = logging.getLogger("nstar_services.dispatcher")

STANDBY_SECONDS = 0.2


def _exit(code: int) -> NoReturn:
    """At once: Ray's exit handlers, and threads that wait on it, can take a minute."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)


def dispatch(settings: Settings, only: str | None) -> None:
    stopping = threading.Event()

    def listen() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread: a handler that took the event's lock could interrupt its holder.
            signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())

    def abandon(reason: str) -> None:
        log.error("%s", reason)
        cluster.close()
        _exit(1)

    def state() -> SweepState:
        return "running" if only is None else patient.status(only).state

    listen()
    cluster = Cluster(settings, on_lost=abandon)
    lead = Leadership(Store.open(settings, durable=False), settings.lease_seconds, on_lost=abandon)
    patient = Store(RetryingDatabase(database_url(settings), stopping))
    for attempt in count():
        if (now := state()) in ENDED or stopping.is_set():
            return
        if now != "paused" and lead.take():
            break
        if not attempt:
            log.info("The sweep is paused, or another dispatcher has the lead; standing by.")
        stopping.wait(STANDBY_SECONDS)
    try:
        log.info("Took the lead.")
        if only is None:
            Watcher(patient, settings).start()
        dispatcher = Dispatcher(settings, patient, lead, cluster, only=only, on_connect=listen)
        while not stopping.is_set():
            dispatcher.turn()
            if dispatcher.idle and (now := state()) in ENDED:
                return
            if now == "paused":
                raise UnavailableError(f"Sweep {only} is paused, so its dispatcher makes way.")
    finally:
        lead.resign()
        cluster.close()


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="python -m nstar_services.dispatcher")
    parser.add_argument("--only", metavar="SWEEP_ID", help="run this sweep alone, then exit")
    only = parser.parse_args().only
    logging.basicConfig(format="%(asctime)s %(levelname)s dispatcher: %(message)s")
    logging.getLogger("nstar_services").setLevel(logging.INFO)
    sys.setswitchinterval(0.001)  # the statistics must not keep the loop from its workers
    try:
        dispatch(load_settings(), only)
    except NstarError as error:
        print(error, file=sys.stderr, flush=True)
        _exit(2 if isinstance(error, InputError | NotFoundError) else 1)
    except SystemExit:
        pass  # Ray's own handler of SIGTERM, while Ray was starting
    except Exception:
        log.exception("The dispatcher has failed.")
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
