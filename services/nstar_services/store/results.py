"""What a sweep has found: its table, traces and results."""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache
from sqlalchemy import Connection, Row, func, select

from nstar import __version__
from nstar.spec.sweep import SweepSpec
from nstar.trials import Cell, Recipe, Trace
from nstar_services.store.database import Database, Transactional, reads
from nstar_services.store.records import ITS_TRIAL, read_rows, unpack
from nstar_services.store.schema import documents, members, recipes, trials
from nstar_services.store.sweeps import bounded, find, spec_of, statuses

if TYPE_CHECKING:
    import pandas as pd

    from nstar.report import Study
    from nstar.results import Results
    from nstar.search import Outcome


def analysed(spec: SweepSpec, table: "pd.DataFrame") -> "Results":
    from nstar.statistics.analysis import analyse

    results = analyse(table, target_error=spec.target_error, statistic=spec.statistic)
    return results.model_copy(update={"axis": spec.axis_name})  # an empty table names none


def versions_of(connection: Connection, sweep: int) -> dict[str, str]:
    """What the sweep's trials ran on. Where that differs between them, all are named."""
    used = select(members.c.recipe).where(members.c.sweep == sweep).distinct()
    found: dict[str, set[str]] = {}
    for versions in connection.scalars(select(recipes.c.versions).where(recipes.c.key.in_(used))):
        for name, version in versions.items():
            found.setdefault(name, set()).add(version)
    return {"nstar": __version__} | {name: ", ".join(sorted(v)) for name, v in found.items()}


def _table(
    connection: Connection, sweep: int, spec: SweepSpec, limit: int | None = None, offset: int = 0
) -> "pd.DataFrame":
    from nstar.trial_table import sweep_table

    return sweep_table(spec, read_rows(connection, sweep, spec, limit=limit, offset=offset))


def _final(connection: Connection, sweep: int) -> tuple["Results | None", dict[str, str] | None]:
    from nstar.results import Results

    stored = select(documents.c.results, documents.c.versions).where(documents.c.sweep == sweep)
    results, versions = connection.execute(stored).one()
    return Results.model_validate_json(results) if results else None, versions


def _traces(connection: Connection, sweep: int, arm: int, cell: Cell) -> dict[int, Trace]:
    place = {"sweep": sweep, "arm": arm, "effort": cell.effort, "x": cell.x, "n": cell.n}
    query = select(members.c.seed, trials.c.trace).join(trials, ITS_TRIAL)
    query = query.where(*(members.c[name] == value for name, value in place.items()))
    rows = connection.execute(query.order_by(members.c.seed))
    return {seed: unpack(packed) for seed, packed in rows if packed}


def _nearest_cells(table: "pd.DataFrame", results: "Results") -> list[Cell]:
    """For each arm and x, the cell nearest to n*."""
    ran = table[(table["effort"] == 1) & (table["state"] != "failed")]
    sizes = ran.groupby(["arm", "x"])["n"].unique().to_dict()
    return [
        Cell(arm, at.x, int(min(sizes[arm, at.x], key=lambda n: abs(math.log(n / at.n)))))
        for arm, found in results.arms.items()
        for at in found.thresholds
        if (arm, at.x) in sizes
    ]


class SweepResults(Transactional):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._interim: LRUCache[tuple[str, int], Results] = LRUCache(32)
        self._analysing = threading.RLock()

    @reads
    def table(self, connection: Connection, sweep_id: str) -> "pd.DataFrame":
        """Every trial that has finished or failed."""
        number = find(connection, sweep_id).number
        return _table(connection, number, spec_of(connection, number))

    @reads
    def trials(
        self, connection: Connection, sweep_id: str, *, limit: int = 1000, offset: int = 0
    ) -> tuple["pd.DataFrame", int]:
        """A page of the table, and how many rows it has in all."""
        row = find(connection, sweep_id)
        spec = spec_of(connection, row.number)
        page = _table(connection, row.number, spec, bounded(limit), bounded(offset))
        return page, row.done + row.failed

    def results(self, sweep_id: str) -> "Results":
        """The results stored at its end, or else those of the trials so far."""
        row, final = self._stored(sweep_id)
        if final is not None:
            return final
        with self._analysing:  # many clients that ask at once share one analysis
            known = self._interim.get((row.id, row.revision))
            return known or self._analyse(row, self.spec_and_table(sweep_id))

    @reads
    def _stored(self, connection: Connection, sweep_id: str) -> tuple[Row[Any], "Results | None"]:
        row = find(connection, sweep_id)
        return row, _final(connection, row.number)[0]

    @reads
    def spec_and_table(
        self, connection: Connection, sweep_id: str
    ) -> tuple[SweepSpec, "pd.DataFrame"]:
        number = find(connection, sweep_id).number
        spec = spec_of(connection, number)
        return spec, _table(connection, number, spec)

    def _analyse(self, row: Row[Any], sweep: tuple[SweepSpec, "pd.DataFrame"]) -> "Results":
        with self._analysing:
            if (key := (row.id, row.revision)) not in self._interim:
                self._interim[key] = analysed(*sweep)
            return self._interim[key]

    def study(self, sweep_id: str) -> "Study":
        """All that a report shows, as it was at one moment."""
        from nstar.report import Study

        def read(connection: Connection) -> tuple[Any, ...]:
            row = find(connection, sweep_id)
            spec = spec_of(connection, row.number)
            final, versions = _final(connection, row.number)
            versions = versions or versions_of(connection, row.number)
            status = statuses(connection, [row])[0]
            return row, spec, _table(connection, row.number, spec), final, versions, status

        row, spec, table, final, versions, status = self.database.run(read, write=False)
        results = final or self._analyse(row, (spec, table))
        traces = self._traces(row.number, spec, _nearest_cells(table, results))
        return Study(
            results=results,
            table=table,
            spec=spec,
            status=status,
            versions=versions,
            traces={cell: seeds for cell, seeds in traces.items() if seeds},
        )

    @reads
    def _traces(
        self, connection: Connection, sweep: int, spec: SweepSpec, cells: Iterable[Cell]
    ) -> dict[Cell, dict[int, Trace]]:
        arms = list(spec.arms)
        return {cell: _traces(connection, sweep, arms.index(cell.arm), cell) for cell in cells}

    @reads
    def cached_outcomes(
        self, connection: Connection, recipe: Recipe, seeds: int
    ) -> dict[int, "Outcome"]:
        """By n, the cells whose first ``seeds`` seeds are all in the cache."""
        import numpy as np

        from nstar.search import Outcome

        query = select(trials.c.n, trials.c.test_error, trials.c.train_error)
        query = query.where(trials.c.recipe == recipe.key, trials.c.seed < seeds)
        cells: dict[int, list[tuple[float, float]]] = {}
        for n, test, train in connection.execute(query.order_by(trials.c.n, trials.c.seed)):
            cells.setdefault(n, []).append((test, train))
        return {n: Outcome(*np.array(cell).T) for n, cell in cells.items() if len(cell) == seeds}

    @reads
    def cached_counts(
        self, connection: Connection, recipe: Recipe, seeds: int
    ) -> Mapping[int, int]:
        """How many of the first ``seeds`` seeds are in the cache, at each n that has any."""
        query = select(trials.c.n, func.count()).group_by(trials.c.n)
        query = query.where(trials.c.recipe == recipe.key, trials.c.seed < seeds)
        return {n: count for n, count in connection.execute(query)}  # noqa: C416
