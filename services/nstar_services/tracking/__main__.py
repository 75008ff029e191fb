"""`python -m nstar_services.tracking`: the exporter."""

import argparse
import importlib
import logging
import os
import sys

from nstar.errors import NstarError
from nstar.settings import load_settings
from nstar_services.tracking.location import without_logins


class _WithoutLogins(logging.Formatter):
    """MLflow's errors quote the whole tracking URI, which may hold a password."""

    def format(self, record: logging.LogRecord) -> str:
        return without_logins(super().format(record))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="SWEEP_ID", help="export this sweep alone")
    parser.add_argument("--server", metavar="URL", help="where nstar serves the UI; it is watched")
    options = parser.parse_args()
    handler = logging.StreamHandler()
    handler.setFormatter(_WithoutLogins("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("nstar_services").setLevel(logging.INFO)
    # It shares the cores with training. No signal is caught: an export may be cut at any point.
    os.nice(5)
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"

    from nstar_services.store import Store
    from nstar_services.supervisor.claims import claimed_url
    from nstar_services.tracking.exporter import Exporter

    try:
        settings = load_settings()
        with Store.open(settings, durable=False) as store:
            ui_url = options.server or claimed_url(settings, "ui")
            exporter = Exporter(
                settings, store, only=options.only, ui_url=ui_url, watch_ui=bool(options.server)
            )
            importlib.import_module("nstar.report.files")  # now, while the sweep still runs
            exporter.run()
    except NstarError as error:
        print(error, file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
