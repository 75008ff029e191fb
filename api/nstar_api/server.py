"""Runs the app under uvicorn."""

import logging
import threading
from importlib import import_module

import uvicorn

from nstar.settings import Settings
from nstar_api.access import require_token
from nstar_api.app import create_app
from nstar_services.intake import DATA_FOLDER
from nstar_services.memory import keep_lean
from nstar_services.plugins import withdraw_offer
from nstar_services.store import Store
from nstar_services.supervisor.claims import require_port


def serve(settings: Settings, *, host: str, port: int) -> None:
    """Answer requests until SIGINT or SIGTERM."""
    require_token(settings, host)
    require_port(host, port, option="--port")
    keep_lean()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nstar_api").setLevel(logging.INFO)
    with Store.open(settings) as store:
        store.publish(DATA_FOLDER, str(settings.data_folder))
        withdraw_offer(store, settings)
        # Loaded beside the first requests, so that neither they nor the first results wait for it.
        threading.Thread(target=import_module, args=["nstar.fitting"], daemon=True).start()
        uvicorn.run(
            create_app(settings, store, host=host),
            host=host,
            port=port,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=2,  # event streams would hold a shutdown for ever
            timeout_keep_alive=75,
        )
