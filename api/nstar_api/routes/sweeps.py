"""Submitting, following and steering sweeps."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from nstar.errors import NotFoundError, UnauthorizedError, UnavailableError
from nstar.plans import Plan
from nstar.spec.errors import validated
from nstar.spec.fields import Integer, Section
from nstar.spec.reading import read_document
from nstar.status import Event, Status, SweepPage, SweepState
from nstar_api.errors import responses
from nstar_api.identity import TheCaller
from nstar_api.inputs import Offset, Sent, SpecBody, SweepId, TheSettings, TheStore
from nstar_api.openapi import SPEC_BODY, document_body
from nstar_services import intake

POLL_SECONDS = 0.25
MOST_AT_ONCE = 4
"""Of one person's plans, and of their submissions."""

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["sweeps"], responses=responses(422))


class PriorityRequest(Section):
    priority: Integer
    """Only the operator can go above `NSTAR_MAX_PRIORITY`."""


async def _in_turn(request: Request, caller: TheCaller, _: SpecBody) -> AsyncIterator[None]:
    """These may wait long for a user's code, and must leave threads for everyone's requests."""
    turns: dict[tuple[str, str], asyncio.Semaphore] = request.app.state.turns
    async with turns.setdefault((caller.name, request.url.path), asyncio.Semaphore(MOST_AT_ONCE)):
        yield


def linked(status: Status, request: Request) -> Status:
    """With the address of its report, as the user reaches it."""
    base = (request.app.state.settings.public_url or str(request.base_url)).rstrip("/")
    links = status.links.model_copy(update={"report": f"{base}/v1/sweeps/{status.id}/report"})
    return status.model_copy(update={"links": links})


@router.post(
    "/sweeps",
    status_code=202,
    responses=responses(409, 413),
    openapi_extra=SPEC_BODY,
    dependencies=[Depends(_in_turn, scope="function")],
)
def submit(
    body: SpecBody,
    request: Request,
    response: Response,
    store: TheStore,
    settings: TheSettings,
    caller: TheCaller,
    sent: Sent,
    idempotency_key: Annotated[
        str, Header(max_length=1024, description="A key that you repeat gives the same sweep.")
    ] = "",
) -> Status:
    """Queue a sweep. The reply comes once it is stored durably."""
    sweep = intake.admitted(body, store, settings, owner=caller.name, sent=sent)
    status = intake.submit(sweep, store, by=caller, idempotency_key=idempotency_key or None)
    log.info("sweep=%s accepted from %s", status.id, caller.name)
    response.headers["Location"] = f"/v1/sweeps/{status.id}"
    return linked(status, request)


@router.post(
    "/plans",
    responses=responses(413),
    openapi_extra=SPEC_BODY,
    dependencies=[Depends(_in_turn, scope="function")],
)
def plan(
    body: SpecBody, store: TheStore, settings: TheSettings, caller: TheCaller, sent: Sent
) -> Plan:
    """A dry run: the resolved spec, the trials to run and already cached, time and memory."""
    sweep = intake.admitted(body, store, settings, owner=caller.name, sent=sent)
    caller.ranking(sweep.spec.priority)  # refused now, as it would be at submission
    return intake.plan(sweep, store, settings, owner=caller.name)


@router.get("/sweeps")
def list_sweeps(
    request: Request,
    store: TheStore,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Offset = 0,
    state: SweepState | None = None,
    owner: str | None = None,
) -> SweepPage:
    """A page of sweeps, newest first."""
    page = store.sweeps(limit=limit, offset=offset, state=state, owner=owner)
    return page.model_copy(update={"items": tuple(linked(s, request) for s in page.items)})


@router.get("/sweeps/{id}", responses=responses(404))
def status(id: SweepId, request: Request, store: TheStore) -> Status:
    """Where the sweep stands."""
    return linked(store.status(id), request)


@router.get("/sweeps/{id}/history", responses=responses(404))
def history(id: SweepId, store: TheStore) -> list[Event]:
    """What has happened to the sweep, oldest first."""
    return store.events(id)


@router.get("/sweeps/{id}/events", response_class=EventSourceResponse, responses=responses(404))
async def events(
    current: Annotated[Status, Depends(status)], request: Request, store: TheStore
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events until the sweep ends: `status` on each change, `history` for each line."""
    sent, told = None, 0
    while True:
        try:
            await request.app.state.doorkeeper.admit(request.headers)  # a token may be revoked
            current = await run_in_threadpool(status, current.id, request, store)
            lines = await run_in_threadpool(store.events, current.id, offset=told)
        except (NotFoundError, UnauthorizedError):
            return
        except UnavailableError:
            lines = []
        for line in lines:
            yield ServerSentEvent(event="history", data=line)
        if current != sent:
            yield ServerSentEvent(event="status", data=current)
        if current.ended:
            return
        sent, told = current, told + len(lines)
        await asyncio.sleep(POLL_SECONDS)


@router.post("/sweeps/{id}/cancel", responses=responses(404, 409))
def cancel(id: SweepId, request: Request, store: TheStore, caller: TheCaller) -> Status:
    """Stop the sweep. Finished trials are kept."""
    return linked(store.cancel(id, by=caller), request)


@router.post("/sweeps/{id}/pause", responses=responses(404, 409))
def pause(id: SweepId, request: Request, store: TheStore, caller: TheCaller) -> Status:
    """Start no more of its jobs until it is resumed."""
    return linked(store.pause(id, by=caller), request)


@router.post("/sweeps/{id}/resume", responses=responses(404, 409))
def resume(id: SweepId, request: Request, store: TheStore, caller: TheCaller) -> Status:
    """Go on with a paused sweep."""
    return linked(store.resume(id, by=caller), request)


@router.post("/sweeps/{id}/retry", responses=responses(404, 409))
def retry(id: SweepId, request: Request, store: TheStore, caller: TheCaller) -> Status:
    """Run only the trials that failed, or that a cancelled sweep never reached."""
    return linked(store.retry(id, by=caller), request)


@router.post(
    "/sweeps/{id}/priority",
    responses=responses(404, 409, 413),
    openapi_extra=document_body(PriorityRequest, {"priority": 5}),
)
def set_priority(
    id: SweepId,
    body: SpecBody,
    request: Request,
    store: TheStore,
    settings: TheSettings,
    caller: TheCaller,
) -> Status:
    """Change the priority of a sweep that has not ended."""
    asked = validated(PriorityRequest, read_document(body, settings), {})
    return linked(store.set_priority(id, asked.priority, by=caller), request)


@router.delete("/sweeps/{id}", status_code=204, responses=responses(404, 409))
def delete(id: SweepId, store: TheStore, caller: TheCaller) -> None:
    """Forget a sweep that has ended. Its trials stay cached, and its MLflow runs stay."""
    store.delete(id, by=caller)
    log.info("sweep=%s deleted by %s", id, caller.name)
