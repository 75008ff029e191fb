"""What workers print. Of each sweep's output, the start and the end are kept.

An entry's place is its span in all that the sweep has printed. So a reader can ask for what is new,
and sees where something is left out.
"""

from collections import deque
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from nstar.logs import LogEntry, Logs, harmless
from nstar.status import ENDED
from nstar_services.store.database import Transactional, reads, writes
from nstar_services.store.people import THE_OPERATOR, Caller
from nstar_services.store.schema import logs, sweeps
from nstar_services.store.sweeps import find

KEPT_BYTES = 2**20
"""At each end of a sweep's output."""
_ROW_BYTES = 64


class Printed(NamedTuple):
    at: float
    arm: str
    axis: str
    x: float
    host: str
    text: bytes

    @property
    def size(self) -> int:
        return _ROW_BYTES + len(self.arm) + len(self.axis) + len(self.host) + len(self.text)


class Batch:
    """One sweep's output that has yet to be stored, less what the store would not keep."""

    def __init__(self) -> None:
        self.first: list[tuple[int, Printed]] = []
        self.last: deque[tuple[int, Printed]] = deque()
        self.size = 0

    def add(self, printed: Printed) -> None:
        start, self.size = self.size, self.size + printed.size
        (self.first if start < KEPT_BYTES else self.last).append((start, printed))
        while self.last and self.last[0][0] < self.size - KEPT_BYTES:
            self.last.popleft()


class SweepLogs(Transactional):
    @writes
    def add_logs(self, connection: Connection, sweep_id: str, batch: Batch) -> None:
        sweep = find(connection, sweep_id, lock=True)
        entries = [*batch.first, *batch.last]
        before, end, its = sweep.printed, sweep.printed + batch.size, logs.c.sweep == sweep.number
        latest = select(*logs.c[Printed._fields]).where(its, logs.c.stop == before)
        if connection.execute(latest).first() == entries[-1][1]:
            return  # a repeat of a commit whose reply was lost
        cut = end - KEPT_BYTES if end > 2 * KEPT_BYTES else 0
        spans = ((before + start, before + start + each.size, each) for start, each in entries)
        rows = [
            {"sweep": sweep.number, "start": start, "stop": stop, **each._asdict()}
            for start, stop, each in spans
            if stop <= KEPT_BYTES or start >= cut
        ]
        connection.execute(delete(logs).where(its, logs.c.stop > KEPT_BYTES, logs.c.start < cut))
        connection.execute(insert(logs), rows)
        connection.execute(update(sweeps).where(sweeps.c.id == sweep_id).values(printed=end))

    @reads
    def logs(
        self, connection: Connection, sweep_id: str, *, after: int = 0, by: Caller = THE_OPERATOR
    ) -> Logs:
        """What its workers have printed, from the ``next`` of an earlier reply on."""
        sweep = find(connection, sweep_id)
        by.must_own(sweep.owner, f"Sweep {sweep.id}", "read its logs")  # they can hold secrets
        after = min(max(after, 0), sweep.printed)
        new = select(logs).where(logs.c.sweep == sweep.number, logs.c.stop > after)
        items = []
        for row in connection.execute(new.order_by(logs.c.stop)):
            entry = LogEntry(
                at=datetime.fromtimestamp(round(row.at, 3), UTC),
                arm=row.arm,
                axis=row.axis,
                x=int(row.x) if row.x.is_integer() else row.x,
                host=row.host,
                text=harmless(row.text.decode(errors="backslashreplace")).removesuffix("\n"),
                after_gap=row.start > after,
            )
            items.append(entry)
            after = row.stop
        return Logs(items=tuple(items), next=after, ended=sweep.state in ENDED)
