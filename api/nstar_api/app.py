"""The FastAPI app, put together."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from nstar import __version__
from nstar.settings import Settings
from nstar_api import errors
from nstar_api.access import AccessControl
from nstar_api.identity import Doorkeeper
from nstar_api.openapi import complete
from nstar_api.routes import files, logs, operations, overview, people, results, sweeps, tools
from nstar_services.store import Store

DESCRIPTION = """How many samples does a model need as the input dimension d grows?

Post a spec to `/v1/sweeps`, follow its status, and read n* and the exponents from its results.
"""


def create_app(settings: Settings, store: Store, *, host: str = "127.0.0.1") -> FastAPI:
    """``host`` is the address that it will listen on."""
    # FastAPI's own /docs would load its scripts from the internet.
    app = FastAPIOffline(
        title="nstar",
        version=__version__,
        description=DESCRIPTION,
        redoc_url=None,
        responses=errors.responses(401, 403, 503),
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
    )
    app.state.settings, app.state.store, app.state.turns = settings, store, {}
    for routes in (sweeps, files, logs, results, tools, people, operations, overview):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.state.doorkeeper = doorkeeper = Doorkeeper(settings, store)
    app.add_middleware(AccessControl, settings=settings, doorkeeper=doorkeeper, host=host)
    errors.install(app)
    complete(app)
    return app
