"""What routes take from a request: the store, the settings, and bodies of a bounded size."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import ByteSize, StringConstraints

from nstar.errors import TooLargeError
from nstar.settings import Settings
from nstar_services.store import Store


async def _store(request: Request) -> Store:
    return request.app.state.store


async def _settings(request: Request) -> Settings:
    return request.app.state.settings


TheStore = Annotated[Store, Depends(_store)]
TheSettings = Annotated[Settings, Depends(_settings)]


async def _body(request: Request, limit: int, setting: str) -> bytes:
    """The body, whatever its content type. It is not read past the limit."""
    size = ByteSize(limit).human_readable(separator=" ")
    too_large = TooLargeError(f"the body is larger than {size} ({setting})")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _spec_body(request: Request, settings: TheSettings) -> bytes:
    return await _body(request, settings.max_spec_bytes, "NSTAR_MAX_SPEC_BYTES")


async def _table_body(request: Request, settings: TheSettings) -> bytes:
    return await _body(request, settings.max_table_bytes, "NSTAR_MAX_TABLE_BYTES")


async def _sent(
    file: Annotated[
        list[Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}:")]],
        Query(description="`SHA256:NAME`: for this spec alone, NAME is a content that you sent."),
    ] = [],  # noqa: B006
) -> dict[str, str]:
    return {name: sha256 for sha256, _, name in (entry.partition(":") for entry in file)}


SpecBody = Annotated[bytes, Depends(_spec_body)]
TableBody = Annotated[bytes, Depends(_table_body)]
Sent = Annotated[dict[str, str], Depends(_sent)]
SweepId = Annotated[str, Path(description="The `id` in the sweep's status.")]
Offset = Annotated[int, Query(ge=0, lt=2**31, description="Entries to skip.")]
