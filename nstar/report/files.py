"""Everything that a study leaves behind, in ``--out`` and in MLflow."""

from nstar.report.figures import figures
from nstar.report.latex import exponents_table
from nstar.report.page import render
from nstar.report.study import Study
from nstar.tables.writing import trials_csv


def files(study: Study) -> dict[str, bytes]:
    """File contents by name. No name depends on anything that a user wrote."""
    drawn = figures(study)
    made = {
        "report.html": render(study, drawn).encode(),
        "results.json": study.results.model_dump_json(indent=2).encode() + b"\n",
        "trials.csv": trials_csv(study.table),
        "exponents.tex": exponents_table(study.results).encode(),
    }
    if study.spec is not None:
        made["spec.yaml"] = study.spec.to_yaml().encode()
    for name, figure in drawn.items():
        made[f"{name}.png"] = figure.saved("png")
        if name != "n_star":  # embedding fonts in all five would double the time of all of this
            figure.outline_text()
        made[f"{name}.pdf"] = figure.saved("pdf")
    return made
