"""Who uses a shared service: their tokens, of which only hashes are kept, and what they may do."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, select, update

from nstar.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    Problem,
    SpecError,
)
from nstar.settings import MAX_PRIORITY, Settings
from nstar.status import OPERATOR, NewToken, Person, person_name
from nstar_services.store.database import Now, Transactional, reads, upsert, writes
from nstar_services.store.schema import people

_HOLDER = select(people.c.name).where(people.c.digest == bindparam("digest"))
_ANYONE = select(people.c.name).limit(1)


@dataclass(frozen=True)
class Caller:
    """Who asks. One who can open the database itself is the operator."""

    name: str = OPERATOR
    max_priority: int = MAX_PRIORITY

    @property
    def is_operator(self) -> bool:
        return self.name == OPERATOR

    def must_own(self, owner: str, thing: str, verb: str) -> None:
        """As in ``must_own("ada", "Sweep 3f2a", "cancel it")``. The operator always may."""
        if not (self.is_operator or self.name == owner):
            who = "the operator" if owner == OPERATOR else f"{owner} or the operator"
            raise ForbiddenError(f"{thing} is {owner}'s, so only {who} can {verb}.")

    def ranking(self, priority: int) -> dict[str, Any]:
        """A sweep's columns at that priority, if the caller may give it."""
        urgent = priority > self.max_priority
        if urgent and not self.is_operator:
            cap = f"must be at most {self.max_priority} (NSTAR_MAX_PRIORITY)"
            raise SpecError([Problem("priority", f"{cap}; only the operator can go higher")])
        return {"priority": priority, "urgent": urgent}


THE_OPERATOR = Caller()


def _digest(token: bytes) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token).hexdigest()


def _person(row: Row[Any]) -> Person:
    made, revoked = (at and datetime.fromtimestamp(round(at), UTC) for at in row[-2:])
    return Person(name=row.name, created_at=made, revoked_at=revoked)


def _named(connection: Connection, name: str) -> Row[Any] | None:
    return connection.execute(select(people).where(people.c.name == name)).first()


class People(Transactional):
    def add_token(self, name: str) -> NewToken:
        """A token for a person who has none that works. It cannot be had again."""
        token = f"nstar_{secrets.token_hex(32)}"
        person = self._add_token(person_name(name), _digest(token.encode()))
        return NewToken(**person.model_dump(), token=token)

    @writes
    def _add_token(self, connection: Connection, name: str, digest: str) -> Person:
        values = {"digest": digest, "created_at": Now(), "revoked_at": None}
        add = upsert(connection.dialect.name, people).values(name=name, **values)
        revoked = people.c.digest.is_(None)
        add = add.on_conflict_do_update(index_elements=["name"], set_=values, where=revoked)
        connection.execute(add)
        row = _named(connection, name)
        if row is None or row.digest != digest:
            raise ConflictError(f"{name} has a token. To replace it, revoke it first.")
        return _person(row)

    @reads
    def tokens(self, connection: Connection) -> list[Person]:
        return list(map(_person, connection.execute(select(people).order_by(people.c.name))))

    @writes
    def revoke_token(self, connection: Connection, name: str) -> Person:
        """The person stays on record, so that revoking the last token opens no door."""
        live = (people.c.name == (name := person_name(name))) & people.c.digest.is_not(None)
        connection.execute(update(people).where(live).values(digest=None, revoked_at=Now()))
        if (row := _named(connection, name)) is None:
            raise NotFoundError(f"Nobody named {name} has had a token.")
        return _person(row)

    @writes
    def clear_tokens(self, connection: Connection) -> int:
        """Forget everyone, so that the service is one user's again."""
        return connection.execute(delete(people)).rowcount

    def caller(self, settings: Settings) -> Caller:
        """A program with the database itself is the operator, unless it has a person's token."""
        name = self.token_holder(settings.bearer)[0] if settings.bearer else None
        return Caller(name or OPERATOR, settings.max_priority)

    @reads
    def token_holder(self, connection: Connection, token: bytes) -> tuple[str | None, bool]:
        """Whose token it is, and whether anyone has ever had one."""
        if token and (name := connection.scalar(_HOLDER, {"digest": _digest(token)})):
            return name, True
        return None, connection.scalar(_ANYONE) is not None
