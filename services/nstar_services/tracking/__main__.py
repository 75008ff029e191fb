"""`python -m nstar_services.tracking`: the exporter."""

import argparse
import gc
import logging
import os
import sys
import threading
from contextlib import closing

from nstar.errors import NstarError
from nstar_services.memory import keep_lean
from nstar_services.tracking.location import Location
from nstar_services.tracking.process import BackendProcess


def _named() -> set[str]:
    """The lines of the standard input, to which each further one is added as it comes."""
    lines: set[str] = set()
    stdin = os.fdopen(0, closefd=False)  # the exit would wait for the lock of `sys.stdin`
    threading.Thread(target=lines.update, args=[map(str.strip, stdin)], daemon=True).start()
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--named", action="store_true", help="only sweeps whose id comes on stdin")
    parser.add_argument("--ui", metavar="URL", help="where nstar serves the UI, for links")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # the default would spend a tenth of the imports on collecting
    keep_lean()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nstar_services").setLevel(logging.INFO)
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    try:
        with closing(BackendProcess()) as backend:  # first, since its imports take longest
            from nstar.settings import load_settings

            settings = load_settings()
            backend.open(Location.of(settings))
            # It shares the cores with training. No signal is caught: an export may be cut anywhere.
            os.nice(5)
            from nstar_services.tracking.exporter import Exporter

            only = _named() if options.named else None
            Exporter(settings, backend, only=only, ui_url=options.ui).run()
    except NstarError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
