"""What a sweep's workers and plug-ins printed."""

from typing import Annotated

from fastapi import APIRouter, Query

from nstar.logs import Logs
from nstar_api.errors import responses
from nstar_api.identity import TheCaller
from nstar_api.inputs import SweepId, TheStore

router = APIRouter(prefix="/v1", tags=["sweeps"], responses=responses(404, 422))


@router.get("/sweeps/{id}/logs")
def logs(
    id: SweepId,
    store: TheStore,
    caller: TheCaller,
    after: Annotated[int, Query(ge=0, description="The `next` of an earlier reply.")] = 0,
) -> Logs:
    """What the sweep's workers and plug-ins have printed. For its owner and the operator."""
    return store.logs(id, after=after, by=caller)
