"""Every error reply has one shape, whatever raised it."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nstar.errors import BY_HTTP_STATUS, InputError, NstarError, Problem, SpecError
from nstar.spec.errors import path_of
from nstar.status import Reply


class ErrorReply(Reply):
    detail: str
    """What is wrong, in words."""
    problems: tuple[Problem, ...]
    """Each faulty field, by its path."""


def responses(*codes: int) -> dict[int | str, dict[str, Any]]:
    """For a route's OpenAPI description. They are JSON even where the route's own reply is not."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}
    return {c: {"description": BY_HTTP_STATUS[c].__doc__, "content": content} for c in codes}


def error_reply(error: NstarError) -> Response:
    detail = str(error).encode(errors="backslashreplace").decode()
    body = ErrorReply(
        detail=detail, problems=error.problems if isinstance(error, SpecError) else ()
    )
    return Response(body.model_dump_json(), error.http_status, media_type="application/json")


def install(app: FastAPI) -> None:
    @app.exception_handler(NstarError)
    async def ours(request: Request, error: NstarError) -> Response:
        return error_reply(error)

    @app.exception_handler(RequestValidationError)
    async def parameters(request: Request, error: RequestValidationError) -> Response:
        problems = (Problem(path_of(tuple(e["loc"][1:])), e["msg"]) for e in error.errors())
        return error_reply(SpecError(problems))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        body = ErrorReply(detail=error.detail, problems=()).model_dump()
        return JSONResponse(body, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return error_reply(InputError("The body was cut short."))
