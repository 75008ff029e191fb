"""The store, put together."""

from collections.abc import Sequence
from typing import Any, Self

from sqlalchemy import Connection, Row, select, update

from nstar.settings import Settings
from nstar_services.store.database import Database, database_url, put, reads, writes
from nstar_services.store.files import Files
from nstar_services.store.health import Liveness
from nstar_services.store.logs import SweepLogs
from nstar_services.store.maintenance import Maintenance
from nstar_services.store.migrations import migrate
from nstar_services.store.people import People
from nstar_services.store.results import SweepResults
from nstar_services.store.schema import publications, sweeps
from nstar_services.store.sweeps import Sweeps

_UNEXPORTED = (
    select(sweeps.c.id, sweeps.c.revision, sweeps.c.state, sweeps.c.mlflow_link)
    .where(sweeps.c.revision != sweeps.c.exported_revision)
    .order_by(sweeps.c.number)
)


class Store(Sweeps, SweepResults, SweepLogs, Liveness, People, Files, Maintenance):
    """Safe to share between threads. A database that is down raises ``UnavailableError``."""

    @classmethod
    def open(cls, settings: Settings, *, durable: bool = True) -> Self:
        """Connect, and create or upgrade the schema. See ``Database`` for ``durable``."""
        database = Database(database_url(settings), durable=durable)
        try:
            migrate(database)
        except BaseException:
            database.close()
            raise
        return cls(database)

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    @reads
    def unexported(self, connection: Connection) -> dict[str, Row[*tuple[Any, ...]]]:
        """By id, the sweeps that have changed since their export, oldest first."""
        return {row.id: row for row in connection.execute(_UNEXPORTED)}

    @writes
    def mark_exported(
        self, connection: Connection, sweep_id: str, *, revision: int, trials: int
    ) -> None:
        """Note that MLflow shows this revision, with so many finished trials."""
        exported = {"exported_revision": revision, "exported_trials": trials}
        connection.execute(update(sweeps).where(sweeps.c.id == sweep_id).values(exported))

    @reads
    def mlflow_links(self, connection: Connection) -> Sequence[Row[str, str]]:
        linked = select(sweeps.c.id, sweeps.c.mlflow_link).where(sweeps.c.mlflow_link != "")
        return connection.execute(linked).all()

    @writes
    def set_mlflow_link(self, connection: Connection, sweep_id: str, link: str) -> None:
        connection.execute(update(sweeps).where(sweeps.c.id == sweep_id).values(mlflow_link=link))

    @writes
    def publish(self, connection: Connection, name: str, content: str) -> None:
        """Leave a document, such as the plug-ins' schemas, for the other processes."""
        put(connection, publications, [{"name": name, "content": content}], replacing="content")

    @reads
    def published(self, connection: Connection, name: str) -> str | None:
        return connection.scalar(select(publications.c.content).where(publications.c.name == name))
