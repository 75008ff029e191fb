"""`python -m nstar_services.tracking.server`: MLflow's UI and REST API on the embedded store."""

import argparse

import uvicorn

from nstar.settings import load_settings
from nstar_services.tracking.backend import server_app
from nstar_services.tracking.location import Location


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=5000)
    options = parser.parse_args()
    uvicorn.run(
        server_app(Location.of(load_settings())),
        host=options.host,
        port=options.port,
        log_level="warning",
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    main()
