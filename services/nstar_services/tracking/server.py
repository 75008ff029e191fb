"""`python -m nstar_services.tracking.server`: MLflow's UI and REST API on the embedded store."""

import argparse
import os
from urllib.parse import urlsplit

import uvicorn

from nstar.settings import load_settings
from nstar_services.memory import keep_lean
from nstar_services.tracking import embedded
from nstar_services.tracking.backend import PROXY, configure
from nstar_services.tracking.location import Location


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=5000)
    options = parser.parse_args()
    location = Location.of(load_settings())
    configure()
    keep_lean()
    # MLflow's server reads these as it is imported; `mlflow server` sets them the same way.
    # They are not public, hence the narrow pin on MLflow.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=location.uri,
        _MLFLOW_SERVER_REGISTRY_STORE=location.uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=PROXY,
        _MLFLOW_SERVER_ARTIFACT_DESTINATION=location.artifacts.as_uri(),
        _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
        _MLFLOW_SGI_NAME="uvicorn",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    if location.public_url:
        public = urlsplit(location.public_url)
        hosts = ["localhost", "localhost:*", "127.0.0.1", "127.0.0.1:*", "[[]::1]:*", public.netloc]
        origin = f"{public.scheme}://{public.netloc}"
        os.environ.setdefault("MLFLOW_SERVER_ALLOWED_HOSTS", ",".join(hosts))
        os.environ.setdefault("MLFLOW_SERVER_CORS_ALLOWED_ORIGINS", origin)
    if location.embedded:
        embedded.prepare(location)
        embedded.steer_connections(location, durable=True)
    from mlflow.server.fastapi_app import app

    uvicorn.run(  # one process, where `mlflow server` is sixteen
        app,
        host=options.host,
        port=options.port,
        log_level="warning",
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    main()
