"""Data files, kept by their content, and who may use each.

They lie in the database, since the API and the dispatcher may share nothing else. Each piece has a
transaction of its own, so a large file never keeps others from writing.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, exists, func, select, update
from sqlalchemy.exc import IntegrityError

from nstar.errors import ConflictError, NotFoundError, UnavailableError
from nstar.uploads import StoredFile
from nstar_services import disk
from nstar_services.store.database import Now, Transactional, put, reads, writes
from nstar_services.store.room import making_room
from nstar_services.store.schema import contents, file_names, pieces, senders, sweep_files, sweeps

SPARED_SECONDS = 3600
"""How long a content that is arriving, or that awaits its name or sweep, is not pruned."""
_NAMED = select(file_names, contents.c.size, contents.c.folder).join(contents)
_UNUSED = (
    contents.c.spared_until < Now(),
    ~exists().where(file_names.c.sha256 == contents.c.sha256),
    ~exists().where(sweep_files.c.sha256 == contents.c.sha256),
)


class Bound(NamedTuple):
    """A content of a sweep's."""

    sha256: str
    working_folder: str | None = None
    """The path that it had, if it is the folder in which the sweep's users' code runs."""


class Content(NamedTuple):
    id: str
    sha256: str
    size: int
    folder: bool


_CONTENT = select(*(contents.c[name] for name in Content._fields))


def _stored_file(row: Row[Any]) -> StoredFile:
    at = datetime.fromtimestamp(round(row.stored_at, 3), UTC)
    return StoredFile.model_validate({**row._mapping, "stored_at": at})


def _take_up(connection: Connection, sha256: str) -> None:
    """This locks its row, so it cannot be pruned before the transaction refers to it."""
    claim = update(contents).where(contents.c.sha256 == sha256).values(spared_until=0)
    if not connection.execute(claim).rowcount:
        raise ConflictError("A file was pruned a moment ago, before it was used. Send it again.")


def bind(connection: Connection, sweep: int, bound: Iterable[Bound]) -> None:
    """Keep these contents for as long as the sweep."""
    for sha256, folder in sorted(dict(bound).items()):
        _take_up(connection, sha256)
        put(connection, sweep_files, [{"sweep": sweep, "sha256": sha256, "working_folder": folder}])


class Files(Transactional):
    @reads
    def content(
        self, connection: Connection, sha256: str, *, sender: str | None = None
    ) -> Content | None:
        """With ``sender``, only if they have sent it: anyone can read a hash off a sweep's spec."""
        query = _CONTENT.where(contents.c.sha256 == sha256)
        if sender is not None:
            query = query.join(senders).where(senders.c.owner == sender)
        row = connection.execute(query).first()
        return Content(*row) if row else None

    def add_content(
        self, sha256: str, data: Iterable[bytes], *, size: int, folder: bool, sender: str
    ) -> None:
        """``data``, of about that size, must match the digest. It is read only if it is new."""
        if self._note_sender(sha256, folder, sender):
            return
        if self.database.folder:
            disk.require(self.database.folder, size)
        draft, size = secrets.token_hex(16), 0
        try:
            self._begin(draft, folder)
            for number, piece in enumerate(data):
                self._add_piece(draft, number, piece)
                size += len(piece)
            with suppress(IntegrityError):  # the same content has just come from someone else
                self._complete(draft, sha256, size)
        finally:
            with suppress(UnavailableError):  # then it is left for `prune`
                self._drop(draft)
        self._note_sender(sha256, folder, sender)

    @writes
    def _note_sender(self, connection: Connection, sha256: str, folder: bool, sender: str) -> bool:
        its = contents.c.sha256 == sha256
        spare = update(contents).where(its).values(spared_until=Now() + SPARED_SECONDS)
        if not connection.execute(spare).rowcount:
            return False
        if connection.scalar(select(contents.c.folder).where(its)) != folder:
            raise ConflictError(f"A file and a folder cannot both have the digest {sha256}.")
        put(connection, senders, [{"sha256": sha256, "owner": sender}])
        return True

    @writes
    def _begin(self, connection: Connection, draft: str, folder: bool) -> None:
        put(connection, contents, [{"id": draft, "size": 0, "folder": folder, "spared_until": 0}])
        self._spare(connection, draft)

    @staticmethod
    def _spare(connection: Connection, draft: str, **values: Any) -> None:
        change = update(contents).where(contents.c.id == draft)
        connection.execute(change.values(spared_until=Now() + SPARED_SECONDS, **values))

    @writes
    def _add_piece(self, connection: Connection, draft: str, number: int, data: bytes) -> None:
        self._spare(connection, draft)
        put(connection, pieces, [{"content": draft, "number": number, "data": data}])

    @writes
    def _complete(self, connection: Connection, draft: str, sha256: str, size: int) -> None:
        self._spare(connection, draft, sha256=sha256, size=size)

    def _drop(self, draft: str) -> None:
        """Unless it is complete."""
        while making_room(self.database, partial(self._drop_some, draft)):
            pass

    @writes
    def _drop_some(self, connection: Connection, draft: str) -> bool:
        unfinished = (contents.c.id == draft) & contents.c.sha256.is_(None)
        its = pieces.c.content.in_(select(contents.c.id).where(unfinished))
        last = connection.scalar(select(func.max(pieces.c.number)).where(its))
        if last is None:
            connection.execute(delete(contents).where(unfinished))
            return False
        connection.execute(delete(pieces).where(its, pieces.c.number == last))
        return True

    def pieces(self, content: Content) -> Iterator[bytes]:
        number = 0
        while (piece := self._piece(content.id, number)) is not None:
            yield piece
            number += 1

    @reads
    def _piece(self, connection: Connection, content: str, number: int) -> bytes | None:
        its = (pieces.c.content == content) & (pieces.c.number == number)
        return connection.scalar(select(pieces.c.data).where(its))

    @writes
    def name_file(self, connection: Connection, owner: str, name: str, sha256: str) -> StoredFile:
        """Each person has names of their own. Sweeps keep what a name stood for before."""
        _take_up(connection, sha256)
        row = {"owner": owner, "name": name, "sha256": sha256, "stored_at": 0}
        put(connection, file_names, [row], replacing="sha256")
        its = (file_names.c.owner == owner) & (file_names.c.name == name)
        connection.execute(update(file_names).where(its).values(stored_at=Now()))
        return _stored_file(connection.execute(_NAMED.where(its)).one())

    @reads
    def named_file(self, connection: Connection, owner: str, name: str) -> StoredFile | None:
        query = _NAMED.where(file_names.c.owner == owner, file_names.c.name == name)
        row = connection.execute(query).first()
        return _stored_file(row) if row else None

    @reads
    def named_files(
        self, connection: Connection, owner: str, *, limit: int, offset: int
    ) -> tuple[tuple[StoredFile, ...], int]:
        """A page of them, by name, and how many there are in all."""
        own = file_names.c.owner == owner
        page = _NAMED.where(own).order_by(file_names.c.name).limit(limit).offset(offset)
        total = connection.execute(select(func.count()).select_from(file_names).where(own))
        return tuple(map(_stored_file, connection.execute(page))), total.scalar_one()

    @writes
    def unname_file(self, connection: Connection, owner: str, name: str) -> None:
        its = (file_names.c.owner == owner) & (file_names.c.name == name)
        if not connection.execute(delete(file_names).where(its)).rowcount:
            raise NotFoundError(f"There is no uploaded file {name!r}.")

    @reads
    def working_folder(self, connection: Connection, sweep_id: str) -> Bound | None:
        query = select(sweep_files.c.sha256, path := sweep_files.c.working_folder).join(sweeps)
        row = connection.execute(query.where(sweeps.c.id == sweep_id, path.is_not(None))).first()
        return Bound(*row) if row else None

    def prune_files(self) -> tuple[int, int]:
        """Delete the contents that have no name and no sweep. Their number, and their bytes."""
        unused = select(contents.c.id, contents.c.sha256, contents.c.size).where(*_UNUSED)
        sizes = []
        for row in self.database.run(lambda c: c.execute(unused).all(), write=False):
            with suppress(IntegrityError):  # a sweep has just taken it up
                if making_room(self.database, partial(self._withdraw, row.id)):
                    self._drop(row.id)
                    sizes += [row.size] if row.sha256 else []
        return len(sizes), sum(sizes)

    @writes
    def _withdraw(self, connection: Connection, content: str) -> bool:
        its = contents.c.id == content
        row = connection.execute(select(contents).where(its, *_UNUSED).with_for_update()).first()
        if row:
            connection.execute(delete(senders).where(senders.c.sha256 == row.sha256))
            connection.execute(update(contents).where(its).values(sha256=None))
        return bool(row)
