"""Every refusal has one shape, whatever raised it."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nstar.errors import (
    ConflictError,
    InputError,
    NotFoundError,
    NstarError,
    Problem,
    SpecError,
    TooLargeError,
)
from nstar.spec.refusals import path_of
from nstar.status import Reply

_CODES = ((TooLargeError, 413), (InputError, 422), (NotFoundError, 404), (ConflictError, 409))
_MEANINGS = {
    401: "The token is missing or wrong",
    403: "The Host or Origin is foreign",
    404: "There is no such sweep",
    409: "The request does not fit what is stored",
    413: "The body is past its size limit",
    422: "The input is at fault; nothing is queued",
    503: "The database is down or full",
}


class Refusal(Reply):
    detail: str
    """What is wrong, in words."""
    problems: tuple[Problem, ...]
    """Each faulty field, by its path."""


def responses(*codes: int) -> dict[int | str, dict[str, Any]]:
    """For a route's OpenAPI description. They are JSON even where the route's own reply is not."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Refusal"}}}
    return {code: {"description": _MEANINGS[code], "content": content} for code in codes}


def refusal(code: int, detail: str, problems: Iterable[Problem] = ()) -> Response:
    body = Refusal(detail=_encodable(detail), problems=tuple(problems)).model_dump_json()
    return Response(body, code, media_type="application/json")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def install(app: FastAPI) -> None:
    @app.exception_handler(NstarError)
    async def ours(request: Request, error: NstarError) -> Response:
        code = next((code for kind, code in _CODES if isinstance(error, kind)), 503)
        return refusal(code, str(error), error.problems if isinstance(error, SpecError) else ())

    @app.exception_handler(RequestValidationError)
    async def parameters(request: Request, error: RequestValidationError) -> Response:
        faults = SpecError(Problem(path_of(tuple(e["loc"][1:])), e["msg"]) for e in error.errors())
        return refusal(422, str(faults), faults.problems)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        reply = refusal(error.status_code, error.detail)
        reply.headers.update(error.headers or {})
        return reply

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return refusal(422, "The body was cut short.")
