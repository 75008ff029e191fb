"""Cells lie on an axis that need not be d, and the `batched` and `triton` engines are gone."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

REMOVED_ENGINES = ("batched", "triton")

sweeps = sa.table("nstar_sweeps", sa.column("number"), sa.column("faults", sa.JSON))
documents = sa.table(
    "nstar_documents",
    *map(sa.column, ("sweep", "spec", "results")),
    sa.column("placement", sa.JSON),
)


def upgrade() -> None:
    with op.batch_alter_table("nstar_sweeps", table_kwargs={"sqlite_autoincrement": True}) as table:
        table.drop_column("request")
    op.alter_column("nstar_members", "d", new_column_name="x")
    with op.batch_alter_table("nstar_members", table_kwargs={"sqlite_with_rowid": False}) as table:
        table.alter_column("x", type_=sa.Double())

    connection = op.get_bind()
    for number, faults in connection.execute(sa.select(sweeps)).all():
        if faults:
            update = sweeps.update().where(sweeps.c.number == number)
            connection.execute(update.values(faults=_with_x(faults)))
        its = documents.c.sweep == number
        row = connection.execute(sa.select(documents).where(its)).one()
        connection.execute(
            documents.update()
            .where(its)
            .values(
                spec=_spec(row.spec),
                placement=_placement(row.placement),
                results=row.results and _results(row.results),
            )
        )


def _spec(text: str) -> str:
    spec = json.loads(text)
    for arm in spec["arms"].values():
        if arm["training"].get("engine") in REMOVED_ENGINES:
            arm["training"]["engine"] = "module"
    return json.dumps(spec)


def _placement(placement: dict[str, Any]) -> dict[str, Any]:
    for settled in placement.get("engines", {}).values():
        if settled[1] in REMOVED_ENGINES:
            settled[1] = "module"
    return placement


def _results(text: str) -> str:
    results = json.loads(text)
    # An arm's label may be any text, `d` among them, so the mapping of arms is stepped over.
    arms = {label: _with_x(arm) for label, arm in results.pop("arms").items()}
    return json.dumps(_with_x(results) | {"axis": "d", "arms": arms})


def _with_x(value: Any) -> Any:
    """The same document, with `x` beside each `d` and each pair of `dims`."""
    if isinstance(value, list):
        return list(map(_with_x, value))
    if not isinstance(value, dict):
        return value
    record = {name: item if name == "extras" else _with_x(item) for name, item in value.items()}
    if record.keys() & {"d", "dims"}:
        record["x"] = record.get("d", record.get("dims"))
    return record
