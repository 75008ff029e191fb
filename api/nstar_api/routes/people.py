"""Personal tokens, which the operator makes, lists and revokes."""

import logging
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from nstar.errors import ForbiddenError
from nstar.spec.errors import validated
from nstar.spec.fields import Section
from nstar.spec.reading import read_document
from nstar.status import NewToken, Person
from nstar_api.errors import responses
from nstar_api.identity import TheCaller
from nstar_api.inputs import SpecBody, TheSettings, TheStore
from nstar_api.openapi import document_body

log = logging.getLogger(__name__)


class TokenRequest(Section):
    name: str
    """The person, as their sweeps will show. `operator` gets all the operator's rights."""


async def _operator_only(request: Request, caller: TheCaller) -> None:
    # Or any user of the machine could take an open service for themselves, and for good.
    if not request.state.identity.proven:
        raise ForbiddenError(
            "This service asks for no token, so it cannot tell who its operator is. Use "
            "`nstar token` on its NSTAR_HOME, with NSTAR_URL unset."
        )
    if not caller.is_operator:
        raise ForbiddenError(f"Only the operator manages tokens, and this one is {caller.name}'s.")


router = APIRouter(prefix="/v1/tokens", tags=["people"], dependencies=[Depends(_operator_only)])


@router.post(
    "",
    status_code=201,
    responses=responses(409, 413, 422),
    openapi_extra=document_body(TokenRequest, {"name": "ada"}),
)
def add_token(
    body: SpecBody, response: Response, store: TheStore, settings: TheSettings
) -> NewToken:
    """Make a person's token. It works at once, and is shown only in this reply."""
    made = store.add_token(validated(TokenRequest, read_document(body, settings), {}).name)
    log.info("%s has a new token", made.name)
    response.headers["Cache-Control"] = "no-store"
    return made


@router.get("")
def list_tokens(store: TheStore) -> list[Person]:
    """Everyone who has a token, or has had one."""
    return store.tokens()


@router.delete("/{name}", responses=responses(404, 422))
def revoke_token(name: Annotated[str, Path(description="The person.")], store: TheStore) -> Person:
    """End a person's token at once. Their sweeps go on, and stay theirs."""
    person = store.revoke_token(name)
    log.info("%s's token is revoked", person.name)
    return person
