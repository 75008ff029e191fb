"""The tables. A change here needs a migration in `migrations/versions`.

Names start with ``nstar_``, so that they can share a PostgreSQL database with MLflow's. Times are
seconds since 1970 on the database's clock, the one clock that all machines share.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Dialect,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
)


class AnyText(TypeDecorator[str]):
    """Text from outside. PostgreSQL refuses NUL, and both drivers refuse a lone surrogate."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only INTEGER keys


def _required(name: str, kind: Any, default: Any = None) -> Column[Any]:
    return Column(name, kind, nullable=False, default=default)


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _of_sweep(*, primary_key: bool = False) -> Column[Any]:
    owner = ForeignKey("nstar_sweeps.number", ondelete="CASCADE")
    return Column(
        "sweep", Serial, owner, primary_key=primary_key, nullable=False, autoincrement=False
    )


metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
        "ix": "%(table_name)s_%(column_0_name)s_ix",
        "ck": "%(table_name)s_%(constraint_name)s_ck",
    }
)

_BEHIND = text("revision != exported_revision")

# All that a status shows is in this one row: nothing is counted when a client polls.
sweeps = Table(
    "nstar_sweeps",
    metadata,
    Column("number", Serial, primary_key=True),  # the order of submission
    Column("id", AnyText, nullable=False, unique=True),
    Column("idempotency_key", Text, unique=True),  # hashed
    _required("name", AnyText),
    _required("priority", Integer),
    Column("state", Text, nullable=False, index=True),
    _required("epoch", Integer, 0),  # raised by a retry, to void what was under way before it
    Column("waiting_for", AnyText),
    _required("done", BigInteger, 0),
    _required("cached", BigInteger, 0),
    _required("failed", BigInteger, 0),
    _required("pending", BigInteger, 0),
    _required("progress", Double, 0.0),
    _required("notices", JSON),
    _required("faults", JSON, list),
    _required("revision", BigInteger, 1),  # raised by every change of its trials or state
    _required("exported_revision", BigInteger, 0),
    _required("exported_trials", BigInteger, 0),
    Column("mlflow_link", AnyText),
    _required("created_at", Double),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("engines", JSON),
    Column("owner", Text, nullable=False, server_default="operator"),
    Column("urgent", Boolean, nullable=False, server_default=false()),  # put above the cap
    Column("seconds_left", Double),
    Column("printed", BigInteger, nullable=False, server_default="0"),  # where its logs end
    CheckConstraint(
        "state IN ('queued', 'running', 'paused', 'succeeded', 'partial', 'failed', 'cancelled')",
        name="state",
    ),
    Index("nstar_sweeps_unexported_ix", "number", sqlite_where=_BEHIND, postgresql_where=_BEHIND),
    sqlite_autoincrement=True,
)

# What is large and seldom written, apart from the row that every commit rewrites.
documents = Table(
    "nstar_documents",
    metadata,
    _of_sweep(primary_key=True),
    _required("spec", Text),
    _required("placement", JSON, dict),  # what `auto` came to, and what workers found
    Column("results", Text),
    Column("versions", JSON(none_as_null=True)),
)

events = Table(
    "nstar_events",
    metadata,
    Column("number", Serial, primary_key=True),
    _of_sweep(),
    _required("at", Double),
    _required("kind", Text),
    _required("message", AnyText),
    Index(None, "sweep", "number"),
)

# What workers printed. `start` and `stop` place an entry in all of its sweep's output.
logs = Table(
    "nstar_logs",
    metadata,
    _of_sweep(primary_key=True),
    _key("stop", BigInteger),
    _required("start", BigInteger),
    _required("at", Double),  # on its host's clock
    _required("arm", AnyText),
    _required("axis", AnyText),
    _required("x", Double),
    _required("host", AnyText),
    _required("text", LargeBinary),
)

# Sweeps that a user has changed, and the dispatcher has yet to look at.
inbox = Table(
    "nstar_inbox",
    metadata,
    Column("number", Serial, primary_key=True),
    _required("sweep_id", AnyText),
    sqlite_autoincrement=True,
)

recipes = Table(
    "nstar_recipes",
    metadata,
    _key("key", Text),
    _required("device", Text),
    _required("engine", Text),
    _required("versions", JSON),  # of the worker that ran it last
)

# The cache. A trial is written once, belongs to no sweep, and is never a fault.
trials = Table(
    "nstar_trials",
    metadata,
    Column("recipe", Text, ForeignKey(recipes.c.key), primary_key=True),
    _key("n", Integer),
    _key("seed", Integer),
    _required("state", Text),
    _required("train_error", Double),
    _required("test_error", Double),
    Column("param_norm", Double),
    _required("seconds", Double),
    _required("extras", JSON),
    Column("trace", LargeBinary),
    CheckConstraint("state IN ('done', 'diverged')", name="state"),
)

# The trials that a sweep asked for and is no longer waiting for. A failed one has no recipe.
members = Table(
    "nstar_members",
    metadata,
    _of_sweep(primary_key=True),
    _key("arm", Integer),  # its place in the spec
    _key("effort", Double),
    _key("x", Double),  # the value of the axis
    _key("n", Integer),
    _key("seed", Integer),
    # What pilot trials tried or chose. 0 stands for the spec's own setting.
    Column("steps", Integer, primary_key=True, autoincrement=False, server_default="0"),
    Column("lr", Double, primary_key=True, server_default="0"),
    Column("settled", Boolean, primary_key=True, server_default=false()),
    Column("recipe", Text),
    _required("cached", Boolean),
    ForeignKeyConstraint(["recipe", "n", "seed"], [trials.c.recipe, trials.c.n, trials.c.seed]),
    Index(None, "recipe", "n", "seed"),
    sqlite_with_rowid=False,
)

# Trials that are running, or have been tried in vain. The key lets one job hold each.
leases = Table(
    "nstar_leases",
    metadata,
    _key("recipe", Text),
    _key("n", Integer),
    _key("seed", Integer),
    Column("job", Text),
    _required("strikes", Double, 0.0),
    Column("scope", Text, primary_key=True, server_default=""),  # the sweep of a single run
)

# Everyone who has had a token. A revoked one has no digest.
people = Table(
    "nstar_people",
    metadata,
    _key("name", Text),
    Column("digest", Text, unique=True),
    _required("created_at", Double),
    Column("revoked_at", Double),
)

# Data files, and archives of folders. One with no digest is arriving, or being deleted.
contents = Table(
    "nstar_contents",
    metadata,
    _key("id", Text),
    Column("sha256", Text, unique=True),
    _required("size", BigInteger),
    _required("folder", Boolean),
    _required("spared_until", Double),  # from pruning, though nothing refers to it
)

pieces = Table(
    "nstar_pieces",
    metadata,
    Column("content", Text, ForeignKey(contents.c.id), primary_key=True),
    _key("number", Integer),
    _required("data", LargeBinary),
)

# Who has shown that they have a content, and so may use it by its digest.
senders = Table(
    "nstar_senders",
    metadata,
    Column("sha256", Text, ForeignKey(contents.c.sha256), primary_key=True),
    _key("owner", Text),
)

file_names = Table(
    "nstar_file_names",
    metadata,
    _key("owner", Text),
    _key("name", Text),
    Column("sha256", Text, ForeignKey(contents.c.sha256), nullable=False, index=True),
    _required("stored_at", Double),
)

sweep_files = Table(
    "nstar_sweep_files",
    metadata,
    _of_sweep(primary_key=True),
    Column("sha256", Text, ForeignKey(contents.c.sha256), primary_key=True, index=True),
    Column("working_folder", AnyText),
)

# Roles that one process at a time may have, such as the lead among dispatchers.
locks = Table(
    "nstar_locks",
    metadata,
    _key("name", Text),
    _required("holder", Text),
    _required("expires_at", Double),
)

heartbeats = Table(
    "nstar_heartbeats",
    metadata,
    _key("component", Text),
    _required("process", Text),
    _required("up", Boolean),
    Column("detail", AnyText),
    _required("figures", JSON),
    _required("expires_at", Double),
)

# What one process publishes for the others, such as the plug-ins that the API must not import.
publications = Table(
    "nstar_publications", metadata, _key("name", AnyText), _required("content", Text)
)
