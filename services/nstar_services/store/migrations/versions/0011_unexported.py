"""The exporter finds its work without reading every sweep."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    behind = sa.text("revision != exported_revision")
    op.create_index(
        "nstar_sweeps_unexported_ix",
        "nstar_sweeps",
        ["number"],
        sqlite_where=behind,
        postgresql_where=behind,
    )
