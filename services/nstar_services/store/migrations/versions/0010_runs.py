"""Single runs may go side by side, each with leases of its own."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    with op.batch_alter_table("nstar_leases") as table:
        table.add_column(sa.Column("scope", sa.Text(), nullable=False, server_default=""))
        table.drop_constraint("nstar_leases_pk", type_="primary")
        table.create_primary_key("nstar_leases_pk", ["recipe", "n", "seed", "scope"])
