"""``python -m nstar_services.dispatcher [--only SWEEP_ID]``: a dispatcher on Ray.

Exit codes: 0 when told to stop or when the one sweep has ended, 1 where a restart may help, and
2 for bad input.
"""

import argparse
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from nstar.errors import NstarError
from nstar.settings import Settings, load_settings
from nstar_services.dispatcher.loop import dispatch
from nstar_services.executors.base import Executor
from nstar_services.executors.ray import RayExecutor
from nstar_services.memory import keep_lean

log = logging.getLogger("nstar_services.dispatcher")


def _exit(code: int) -> NoReturn:
    """At once: Ray's exit handlers, and threads that wait on it, can take a minute."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)


def main(make_executor: Callable[[Settings, Callable[[str], None]], Executor]) -> NoReturn:
    def abandon(reason: str) -> None:
        log.error("%s", reason)
        executor.close()
        _exit(1)

    parser = argparse.ArgumentParser(prog="python -m nstar_services.dispatcher")
    parser.add_argument("--only", metavar="SWEEP_ID", help="run this sweep alone, then exit")
    only = parser.parse_args().only
    logging.basicConfig(format="%(asctime)s %(levelname)s dispatcher: %(message)s")
    logging.getLogger("nstar_services").setLevel(logging.INFO)
    sys.setswitchinterval(0.001)  # the statistics must not keep the loop from its workers
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread: a handler that took the event's lock could interrupt its holder.
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    keep_lean()
    gc.freeze()  # or each full collection walks every module
    try:
        settings = load_settings()
        executor = make_executor(settings, abandon)
        dispatch(settings, executor, only, stopping, on_lost=abandon)
    except NstarError as error:
        print(error, file=sys.stderr, flush=True)
        _exit(error.exit_code)
    except SystemExit:
        pass  # Ray's own handler of SIGTERM, while Ray was starting
    except Exception:
        log.exception("The dispatcher has failed.")
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main(RayExecutor)
