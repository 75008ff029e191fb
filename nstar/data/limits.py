"""The size limit on a table, which also bounds what a compressed one unpacks to."""

from dataclasses import dataclass

from nstar.errors import TooLargeError

BYTES_PER_CELL = 4
"""An empty cell takes no room in a file and some in memory, so each counts for this much."""
MOST_COLUMNS = 16_384


@dataclass(frozen=True)
class Limit:
    max_bytes: int

    def check_bytes(self, size: float, *, unpacked: bool = False) -> None:
        if size > self.max_bytes:
            raise TooLargeError(
                f"the table {'unpacks to' if unpacked else 'is'} more than {self.max_bytes:,} "
                "bytes; drop the columns that are not needed, or raise NSTAR_MAX_TABLE_BYTES"
            )

    def check_shape(self, rows: int, columns: int) -> None:
        if columns > MOST_COLUMNS:
            raise TooLargeError(f"the table has {columns:,} columns; the most is {MOST_COLUMNS:,}")
        # A row costs about as much as a few cells, however narrow it is.
        if rows * max(columns, 4) > self.max_bytes // BYTES_PER_CELL:
            raise TooLargeError(
                f"the table has {rows:,} rows of {columns:,} cells, and the limit is "
                f"{self.max_bytes // BYTES_PER_CELL:,} cells; drop the columns that are not "
                "needed, or raise NSTAR_MAX_TABLE_BYTES"
            )
