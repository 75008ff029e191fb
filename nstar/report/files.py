"""Everything that a study leaves behind, in ``--out`` and in MLflow."""

from pathlib import Path

from nstar.report.cache import figure_files
from nstar.report.content import Content
from nstar.report.latex import exponents_table
from nstar.report.page import render
from nstar.report.study import Study
from nstar.tables.writing import trials_csv


def files(study: Study, home: Path | None = None) -> dict[str, bytes]:
    """File contents by name. No name depends on anything that a user wrote.

    With ``home``, figures that were drawn before are taken from there, and new ones kept there.
    """
    figures = figure_files(Content.of(study), ("svg", "png", "pdf"), home)
    made = {
        "report.html": render(study, figures).encode(),
        "results.json": study.results.model_dump_json(indent=2).encode() + b"\n",
        "trials.csv": trials_csv(study.table),
        "exponents.tex": exponents_table(study.results).encode(),
    }
    if study.spec is not None:
        made["spec.yaml"] = study.spec.to_yaml().encode()
    return made | {name: file for name, file in figures.items() if not name.endswith(".svg")}


def report_page(study: Study, home: Path | None = None) -> str:
    """``report.html`` alone."""
    return render(study, figure_files(Content.of(study), ("svg",), home))
