"""People have tokens, and sweeps have owners. Those stored so far are the operator's."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for column in (
        sa.Column("owner", sa.Text(), nullable=False, server_default="operator"),
        sa.Column("urgent", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("seconds_left", sa.Double()),
    ):
        op.add_column("nstar_sweeps", column)
    sweeps = sa.table("nstar_sweeps", sa.column("priority"), sa.column("urgent"))
    op.execute(sweeps.update().where(sweeps.c.priority > 100).values(urgent=sa.true()))
    op.create_table(
        "nstar_people",
        sa.Column("name", sa.Text()),
        sa.Column("digest", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("name", name="nstar_people_pk"),
        sa.UniqueConstraint("digest", name="nstar_people_digest_uq"),
    )
