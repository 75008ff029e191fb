"""Every error reply has one shape, whatever raised it."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nstar.errors import BY_HTTP_STATUS, NstarError, Problem, SpecError
from nstar.spec.errors import path_of
from nstar.status import Reply

_MEANINGS = {401: "The token is missing or wrong.", 403: "The Host or Origin is foreign."} | {
    code: kind.__doc__ for code, kind in BY_HTTP_STATUS.items()
}


class ErrorReply(Reply):
    detail: str
    """What is wrong, in words."""
    problems: tuple[Problem, ...]
    """Each faulty field, by its path."""


def responses(*codes: int) -> dict[int | str, dict[str, Any]]:
    """For a route's OpenAPI description. They are JSON even where the route's own reply is not."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}
    return {code: {"description": _MEANINGS[code], "content": content} for code in codes}


def error_reply(code: int, detail: str, problems: Iterable[Problem] = ()) -> Response:
    body = ErrorReply(detail=_encodable(detail), problems=tuple(problems)).model_dump_json()
    return Response(body, code, media_type="application/json")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def install(app: FastAPI) -> None:
    @app.exception_handler(NstarError)
    async def ours(request: Request, error: NstarError) -> Response:
        problems = error.problems if isinstance(error, SpecError) else ()
        return error_reply(error.http_status, str(error), problems)

    @app.exception_handler(RequestValidationError)
    async def parameters(request: Request, error: RequestValidationError) -> Response:
        faults = SpecError(Problem(path_of(tuple(e["loc"][1:])), e["msg"]) for e in error.errors())
        return error_reply(422, str(faults), faults.problems)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        reply = error_reply(error.status_code, error.detail)
        reply.headers.update(error.headers or {})
        return reply

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return error_reply(422, "The body was cut short.")
