"""Data files are stored. Sweeps from before go on reading their nodes' data folders."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, autoincrement=False)


def _of_content(table: str, key: list[str], *columns: Any) -> None:
    op.create_table(
        table,
        *columns,
        _required("sha256", sa.Text()),
        sa.PrimaryKeyConstraint(*key, name=f"{table}_pk"),
        sa.ForeignKeyConstraint(["sha256"], ["nstar_contents.sha256"], name=f"{table}_sha256_fk"),
    )


def upgrade() -> None:
    op.create_table(
        "nstar_contents",
        _required("id", sa.Text()),
        sa.Column("sha256", sa.Text()),
        _required("size", sa.BigInteger()),
        _required("folder", sa.Boolean()),
        _required("spared_until", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="nstar_contents_pk"),
        sa.UniqueConstraint("sha256", name="nstar_contents_sha256_uq"),
    )
    op.create_table(
        "nstar_pieces",
        _required("content", sa.Text()),
        _required("number", sa.Integer()),
        _required("data", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("content", "number", name="nstar_pieces_pk"),
        sa.ForeignKeyConstraint(["content"], ["nstar_contents.id"], name="nstar_pieces_content_fk"),
    )
    _of_content("nstar_senders", ["sha256", "owner"], _required("owner", sa.Text()))
    _of_content(
        "nstar_file_names",
        ["owner", "name"],
        _required("owner", sa.Text()),
        _required("name", sa.Text()),
        _required("stored_at", sa.Double()),
    )
    _of_content(
        "nstar_sweep_files",
        ["sweep", "sha256"],
        _required("sweep", sa.BigInteger().with_variant(sa.Integer(), "sqlite")),
        sa.Column("working_folder", sa.Text()),
        sa.ForeignKeyConstraint(
            ["sweep"],
            ["nstar_sweeps.number"],
            name="nstar_sweep_files_sweep_fk",
            ondelete="CASCADE",
        ),
    )
    for table in ("nstar_file_names", "nstar_sweep_files"):
        op.create_index(f"{table}_sha256_ix", table, ["sha256"])
