"""The overview page. It is drawn here, and a small script fetches it again to keep it live."""

from contextlib import suppress

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from nstar import __version__
from nstar.errors import NotFoundError
from nstar.report.page import template
from nstar.report.text import counts, time_left
from nstar.spec.writing import dump_document
from nstar.status import OPERATOR, Status
from nstar_api.inputs import Offset, TheStore
from nstar_api.openapi import EXAMPLE_SPEC
from nstar_services.store import Store

PAGE = 25
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
def overview(
    request: Request, store: TheStore, sweep: str | None = None, offset: Offset = 0
) -> HTMLResponse:
    health, identity = store.health(), request.state.identity
    view: dict[str, object] = {"figures": None}
    if health["database"].up:
        chosen = _chosen(store, sweep)
        view = {
            "figures": store.figures(),
            "sweeps": store.sweeps(limit=PAGE, offset=offset),
            "chosen": chosen,
            "results": chosen and store.results(chosen.id),
            "history": chosen and store.events(chosen.id)[-8:],
        }
    page = template("nstar_api", "overview.html").render(
        view,
        health=health,
        counts=counts,
        time_left=time_left,
        viewer=identity.caller.name if identity.proven else None,
        operator=OPERATOR,
        offset=offset,
        page=PAGE,
        version=__version__,
        example=dump_document(EXAMPLE_SPEC),
    )
    return HTMLResponse(page, headers=_HEADERS)


def _chosen(store: Store, sweep_id: str | None) -> Status | None:
    """The sweep that was asked for, or else the newest that runs, or else the newest."""
    if sweep_id:
        with suppress(NotFoundError):
            return store.status(sweep_id)
    newest = store.sweeps(limit=1, state="running").items or store.sweeps(limit=1).items
    return newest[0] if newest else None
