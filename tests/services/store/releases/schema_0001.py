"""The schema of the first release, as its migration made it on either database."""

import sqlalchemy as sa
from alembic import op

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "nstar_heartbeats",
        sa.Column("component", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("up", sa.Boolean(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=True),
        sa.Column("figures", sa.JSON(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("component", name=op.f("nstar_heartbeats_pk")),
    )
    op.create_table(
        "nstar_inbox",
        sa.Column("number", SERIAL, nullable=False),
        sa.Column("sweep_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("nstar_inbox_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "nstar_leases",
        sa.Column("recipe", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("n", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("seed", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("job", sa.Text(), nullable=True),
        sa.Column("strikes", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("recipe", "n", "seed", name=op.f("nstar_leases_pk")),
    )
    op.create_table(
        "nstar_locks",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("nstar_locks_pk")),
    )
    op.create_table(
        "nstar_publications",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("nstar_publications_pk")),
    )
    op.create_table(
        "nstar_recipes",
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("engine", sa.Text(), nullable=False),
        sa.Column("versions", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("nstar_recipes_pk")),
    )
    op.create_table(
        "nstar_sweeps",
        sa.Column("number", SERIAL, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("request", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("waiting_for", sa.Text(), nullable=True),
        sa.Column("done", sa.BigInteger(), nullable=False),
        sa.Column("cached", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("pending", sa.BigInteger(), nullable=False),
        sa.Column("progress", sa.Double(), nullable=False),
        sa.Column("notices", sa.JSON(), nullable=False),
        sa.Column("faults", sa.JSON(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("exported_revision", sa.BigInteger(), nullable=False),
        sa.Column("exported_trials", sa.BigInteger(), nullable=False),
        sa.Column("mlflow_link", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'paused', 'succeeded', 'partial', 'failed', "
            "'cancelled')",
            name=op.f("nstar_sweeps_state_ck"),
        ),
        sa.PrimaryKeyConstraint("number", name=op.f("nstar_sweeps_pk")),
        sa.UniqueConstraint("id", name=op.f("nstar_sweeps_id_uq")),
        sa.UniqueConstraint("idempotency_key", name=op.f("nstar_sweeps_idempotency_key_uq")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("nstar_sweeps_state_ix"), "nstar_sweeps", ["state"], unique=False)
    op.create_table(
        "nstar_documents",
        sa.Column("sweep", SERIAL, autoincrement=False, nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.Column("placement", sa.JSON(), nullable=False),
        sa.Column("results", sa.Text(), nullable=True),
        sa.Column("versions", sa.JSON(none_as_null=True), nullable=True),
        sa.ForeignKeyConstraint(
            ["sweep"],
            ["nstar_sweeps.number"],
            name=op.f("nstar_documents_sweep_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("sweep", name=op.f("nstar_documents_pk")),
    )
    op.create_table(
        "nstar_events",
        sa.Column("number", SERIAL, nullable=False),
        sa.Column("sweep", SERIAL, autoincrement=False, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["sweep"],
            ["nstar_sweeps.number"],
            name=op.f("nstar_events_sweep_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("number", name=op.f("nstar_events_pk")),
    )
    op.create_index(
        op.f("nstar_events_sweep_ix"), "nstar_events", ["sweep", "number"], unique=False
    )
    op.create_table(
        "nstar_trials",
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("n", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("seed", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("train_error", sa.Double(), nullable=False),
        sa.Column("test_error", sa.Double(), nullable=False),
        sa.Column("param_norm", sa.Double(), nullable=True),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("extras", sa.JSON(), nullable=False),
        sa.Column("trace", sa.LargeBinary(), nullable=True),
        sa.CheckConstraint("state IN ('done', 'diverged')", name=op.f("nstar_trials_state_ck")),
        sa.ForeignKeyConstraint(
            ["recipe"], ["nstar_recipes.key"], name=op.f("nstar_trials_recipe_fk")
        ),
        sa.PrimaryKeyConstraint("recipe", "n", "seed", name=op.f("nstar_trials_pk")),
    )
    op.create_table(
        "nstar_members",
        sa.Column("sweep", SERIAL, autoincrement=False, nullable=False),
        sa.Column("arm", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("effort", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("d", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("n", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("seed", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("recipe", sa.Text(), nullable=True),
        sa.Column("cached", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["recipe", "n", "seed"],
            ["nstar_trials.recipe", "nstar_trials.n", "nstar_trials.seed"],
            name=op.f("nstar_members_recipe_fk"),
        ),
        sa.ForeignKeyConstraint(
            ["sweep"],
            ["nstar_sweeps.number"],
            name=op.f("nstar_members_sweep_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint(
            "sweep", "arm", "effort", "d", "n", "seed", name=op.f("nstar_members_pk")
        ),
        sqlite_with_rowid=False,
    )
    op.create_index(
        op.f("nstar_members_recipe_ix"), "nstar_members", ["recipe", "n", "seed"], unique=False
    )
