"""The report: one HTML page that loads nothing and runs no script."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from nstar.report import wording
from nstar.report.latex import exponents_table
from nstar.report.study import Study
from nstar.version import __version__


def render(study: Study, figures: Mapping[str, bytes]) -> str:
    """``figures`` has the study's figures as SVG files."""
    return _template().render(
        results=study.results,
        status=study.status,
        name=study.spec.name if study.spec else "Trials run elsewhere",
        spec=study.spec.to_yaml() if study.spec else None,
        versions={"nstar": __version__, **study.versions},
        figures={name: file.decode() for name, file in figures.items() if name.endswith(".svg")},
        axis=wording.axis_name(study.results),
        priors=wording.arms_by_prior(study.results),
        latex=exponents_table(study.results),
        wording=wording,
        trials=len(study.table),
        runs=_runs(study),
    )


def _runs(study: Study) -> list[dict[str, Any]]:
    """How many trials of each arm ran, on what, and for how long."""
    table = study.table.reindex(columns=["arm", "engine", "device", "state", "seconds"])
    return [
        {
            "arm": arm,
            "engines": ", ".join(rows["engine"].dropna().unique()),
            "devices": ", ".join(rows["device"].dropna().unique()),
            "trials": len(rows),
            "diverged": int((rows["state"] == "diverged").sum()),
            "lost": int((rows["state"] == "failed").sum()),
            "seconds": float(rows["seconds"].sum()) or None,
        }
        for arm, rows in table.groupby("arm", sort=False)
    ]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nstar.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=wording.size,
        slope=wording.slope,
        interval=wording.interval,
        x_value=wording.x_value,
        one_line=wording.one_line,
    )
    return environment.get_template("report.html")
