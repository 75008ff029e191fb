"""Data files: those that a user uploads under a name, and the contents that clients send."""

import hashlib
import logging
import tempfile
from functools import partial
from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.concurrency import run_in_threadpool

from nstar.data import folders
from nstar.data.files import check_size
from nstar.errors import InputError, NotFoundError, UnavailableError
from nstar.settings import Settings
from nstar.status import person_name
from nstar.uploads import FilePage, StoredFile, upload_name
from nstar_api.errors import responses
from nstar_api.identity import TheCaller
from nstar_api.inputs import Offset, TheSettings, TheStore
from nstar_services import disk
from nstar_services.store import Caller, Store

_DIGEST = "^[0-9a-f]{64}$"
_BODY = {
    "requestBody": {
        "description": "The file's bytes, under any content type.",
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
Name = Annotated[str, Path(description="What your specs write in `file`. It may have slashes.")]
Digest = Annotated[str, Path(pattern=_DIGEST, description="The SHA-256 of the content.")]
IsFolder = Annotated[bool, Query(description="The body is an uncompressed tar of a folder.")]
Owner = Annotated[str | None, Query(description="For the operator: whose files. Unset: your own.")]

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["files"], responses=responses(422))


@router.put("/files/{name:path}", responses=responses(409, 413), openapi_extra=_BODY)
async def upload(
    name: Name,
    request: Request,
    store: TheStore,
    settings: TheSettings,
    caller: TheCaller,
    folder: IsFolder = False,
    sha256: Annotated[
        str | None,
        Query(pattern=_DIGEST, description="It must match. If you sent it before, send no body."),
    ] = None,
) -> StoredFile:
    """Store a data file, which your tasks then name. Earlier sweeps keep what they were given."""
    name = upload_name(name)
    sha256 = await _received(name, request, store, settings, caller, folder, sha256)
    log.info("file=%r stored for %s", name, caller.name)
    return await run_in_threadpool(store.name_file, caller.name, name, sha256)


@router.get("/files")
def list_files(
    store: TheStore,
    settings: TheSettings,
    caller: TheCaller,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Offset = 0,
    owner: Owner = None,
) -> FilePage:
    """A page of your uploads, by name, and the limit on their size."""
    items, total = store.named_files(_whose(caller, owner, "see it"), limit=limit, offset=offset)
    most = settings.max_file_bytes
    return FilePage(items=items, total=total, limit=limit, offset=offset, max_file_bytes=most)


@router.get("/files/{name:path}", responses=responses(404))
def stored_file(name: Name, store: TheStore, caller: TheCaller) -> StoredFile:
    """The hash and size of one of your uploads."""
    if found := store.named_file(caller.name, name := upload_name(name)):
        return found
    raise NotFoundError(f"There is no uploaded file {name!r}.")


@router.delete("/files/{name:path}", status_code=204, responses=responses(404))
def delete_file(name: Name, store: TheStore, caller: TheCaller, owner: Owner = None) -> None:
    """Forget a name. Its content stays while a sweep uses it, and then until `nstar prune`."""
    store.unname_file(_whose(caller, owner, "delete from it"), upload_name(name))


@router.put(
    "/contents/{sha256}", status_code=204, responses=responses(409, 413), openapi_extra=_BODY
)
async def send_content(
    sha256: Digest,
    request: Request,
    store: TheStore,
    settings: TheSettings,
    caller: TheCaller,
    folder: IsFolder = False,
) -> None:
    """Store a content with no name, for the `file` parameter of a submission."""
    await _received("the body", request, store, settings, caller, folder, sha256)


@router.get("/contents/{sha256}", status_code=204, responses=responses(404))
def has_content(sha256: Digest, store: TheStore, caller: TheCaller) -> None:
    """Whether you have sent this content, and need not again."""
    if not store.content(sha256, sender=caller.name):
        raise NotFoundError("You have sent no such content.")


def _whose(caller: Caller, owner: str | None, verb: str) -> str:
    owner = caller.name if owner is None else person_name(owner)
    caller.must_own(owner, "That list of files", verb)
    return owner


async def _received(
    name: str,
    request: Request,
    store: Store,
    settings: Settings,
    caller: Caller,
    folder: bool,
    sha256: str | None,
) -> str:
    """The digest of the body, once it is stored. Until it is whole, it is in no folder."""
    check_size(
        name, stated := int(request.headers.get("content-length", 0)), settings.max_file_bytes
    )
    if sha256:
        known = await run_in_threadpool(partial(store.content, sha256, sender=caller.name))
        if known:
            return sha256
    try:
        settings.file_cache_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.require(place := settings.file_cache_folder, stated)  # /tmp may be memory
        with disk.writing(place), tempfile.TemporaryFile(dir=place) as spool:
            buffer, size = bytearray(), 0
            async for chunk in request.stream():
                check_size(name, size := size + len(chunk), settings.max_file_bytes)
                buffer += chunk
                if len(buffer) >= folders.CHUNK_BYTES:
                    await run_in_threadpool(spool.write, buffer)
                    buffer.clear()
            await run_in_threadpool(spool.write, buffer)
            if not size:
                raise InputError("The body is empty. With curl, send a file by --upload-file.")
            return await run_in_threadpool(_stored, spool, store, caller, folder, sha256)
    except OSError as error:
        raise UnavailableError(f"The service cannot take a file: {error.strerror}.") from error


def _stored(
    spool: IO[bytes], store: Store, caller: Caller, folder: bool, expected: str | None
) -> str:
    size = spool.tell()
    spool.seek(0)
    sha256 = folders.unpack(spool) if folder else hashlib.file_digest(spool, "sha256").hexdigest()  # type: ignore[call-overload]
    if expected not in (None, sha256):
        raise InputError(f"What came has the SHA-256 {sha256}. Did the file change on its way?")
    spool.seek(0)
    pieces = iter(partial(spool.read, folders.CHUNK_BYTES), b"")
    store.add_content(sha256, pieces, size=size, folder=folder, sender=caller.name)
    return sha256
