"""What workers print is kept with its sweep."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    printed = sa.Column("printed", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("nstar_sweeps", printed)
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    its = sa.ForeignKey("nstar_sweeps.number", ondelete="CASCADE", name="nstar_logs_sweep_fk")
    op.create_table(
        "nstar_logs",
        sa.Column("sweep", serial, its, nullable=False, autoincrement=False),
        sa.Column("stop", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("start", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("arm", sa.Text, nullable=False),
        sa.Column("axis", sa.Text, nullable=False),
        sa.Column("x", sa.Double, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("sweep", "stop", name="nstar_logs_pk"),
    )
