"""Whose request it is, by its token."""

import base64
import hashlib
import hmac
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from nstar.errors import UnauthorizedError, UnavailableError
from nstar.settings import Settings
from nstar.status import OPERATOR
from nstar_services.store import Caller, Store

_WRONG = "The token is missing or wrong. Set NSTAR_TOKEN to the service's."
_NOT_YOURS = (
    "The token is missing, wrong or revoked. Set NSTAR_TOKEN to your own. The operator makes one "
    "with `nstar token add NAME`, and their own with `nstar token add operator`."
)


@dataclass(frozen=True)
class Identity:
    caller: Caller | UnavailableError
    """Or what keeps it from being known."""
    proven: bool = True
    """False on a service that asks for no token."""


def _given(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    given = value.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return b""
    return given if scheme.lower() == "bearer" else b""


class Doorkeeper:
    """It asks the database at every request, so that a new or revoked token counts at once.

    A service with no `NSTAR_TOKEN` is open until the first personal token is made. From then on,
    leaving one's token out must not make one the operator, even on loopback.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store, self._cap = store, settings.max_priority
        self._digest = hashlib.sha256(settings.bearer).digest() if settings.bearer else None
        self._shared = store.token_holder(b"")[1]

    async def admit(self, headers: Headers) -> Identity:
        given, operator = _given(headers), Caller(OPERATOR, self._cap)
        # Digests have one length, so the comparison does not give away the token's.
        if self._digest and hmac.compare_digest(hashlib.sha256(given).digest(), self._digest):
            return Identity(operator)
        try:
            name, self._shared = await run_in_threadpool(self._store.token_holder, given)
        except UnavailableError as error:
            if not (self._digest or self._shared):
                return Identity(error, proven=False)  # it may see what is down, and change nothing
            if given:
                raise UnavailableError(
                    "The database is down, so tokens cannot be checked."
                ) from None
            name = None
        if name is not None:
            return Identity(Caller(name, self._cap))
        if self._digest or self._shared:
            raise UnauthorizedError(_NOT_YOURS if self._shared else _WRONG)
        return Identity(operator, proven=False)


async def _caller(request: Request) -> Caller:
    identity: Identity = request.state.identity
    if isinstance(identity.caller, UnavailableError):
        raise identity.caller
    return identity.caller


TheCaller = Annotated[Caller, Depends(_caller)]
