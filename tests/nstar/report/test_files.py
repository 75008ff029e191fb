"""The files of a study: all there, the same each time, and safe with any label."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from nstar.analysis import analyse
from nstar.fitting import fit
from nstar.report import Study
from nstar.report.content import Content
from nstar.report.figures import figure, scaling
from nstar.report.files import files, report_page
from nstar.report.latex import escaped, exponents_table
from nstar.results import Results
from nstar.spec.sweep import SweepSpec
from nstar.tables.trials import read_trials
from tests.support.studies import all_failed, made_up_study, made_up_trials

FIGURES = ("n_star", "errors", "norms", "gains", "training")


@pytest.fixture(scope="module")
def study():
    return made_up_study({"cnn": 0.1, "lcn": 1.0})


def figures(study):
    return {name: figure(Content.of(study), name) for name in FIGURES}


def scaling_svg(results):
    return scaling(results).saved("svg")


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def svg_text(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_the_files_hold_the_study(study):
    made = files(study)
    pictures = {f"{name}.{kind}" for name in FIGURES for kind in ("pdf", "png")}
    others = {"report.html", "results.json", "trials.csv", "exponents.tex", "spec.yaml"}
    assert set(made) == pictures | others
    assert Results.model_validate(json.loads(made["results.json"])) == study.results
    assert fit(made["trials.csv"], target_error=0.1) == study.results
    assert SweepSpec.parse(made["spec.yaml"]) == study.spec
    for name in FIGURES:
        assert Image.open(io.BytesIO(made[f"{name}.png"])).width == 1350
        assert made[f"{name}.pdf"].startswith(b"%PDF")
        assert b"/FontFile" not in made[f"{name}.pdf"]
        assert b"/Type3" not in made[f"{name}.pdf"]


def test_a_prior_is_disclosed_wherever_its_result_is_shown(study):
    (prior,) = study.results.arms["cnn"].priors
    for drawn in figures(study).values():
        assert prior in " ".join(texts(drawn))
    assert prior in " ".join(str(study.results).split())
    assert escaped(prior) in exponents_table(study.results)


def test_the_figure_draws_the_estimates(study):
    figure = scaling(study.results)
    (axes,) = figure.axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    arm = study.results.arms["lcn"]
    drawn = [line.get_xydata().tolist() for line in axes.lines]
    assert [[t.d, t.n] for t in arm.thresholds] in drawn
    slopes = [np.polyfit(*np.log(line).T, 1)[0] for line in drawn if len(line) == 2]
    assert pytest.approx(arm.exponent.value) in slopes
    assert pytest.approx(arm.theory_exponent) in slopes
    bars = [bar.tolist() for bars in axes.collections for bar in bars.get_segments()]
    assert all([[t.d, t.low], [t.d, t.high]] in bars for t in arm.thresholds)


def test_the_gains_figure_draws_what_theory_predicts():
    spec = SweepSpec.load(Path(__file__).parents[3] / "examples/invariance.yaml")
    table = made_up_trials({"plain": 1.5, "invariant": 0.5}, dims=(4, 8), seeds=2)
    study = Study(results=fit(table, target_error=0.1), table=table, spec=spec)
    gains = figures(study)["gains"]
    assert {"|G|", "R₃"} <= set(texts(gains))
    assert [[4, 4], [8, 8]] in [line.get_xydata().tolist() for line in gains.axes[0].lines]


def test_a_bound_is_an_arrow_that_points_to_the_truth():
    results = made_up_study({"hard": 4.0, "easy": -2.0}, dims=[8], sizes=[8, 64]).results
    (axes,) = scaling(results).axes
    arrows = [line for line in axes.lines if hasattr(line.get_marker(), "vertices")]
    tips = {line.get_ydata()[0]: np.sign(line.get_marker().vertices[:, 1].sum()) for line in arrows}
    assert tips == {64: 1, 8: -1}


@pytest.mark.parametrize(
    "exponents",
    [{"w" * 100: 1.0, "W" * 99: 1.01, "b": 0.99}, {f"arm {i}": i / 64 for i in range(64)}],
    ids=["long and close", "64 arms"],
)
def test_names_stay_on_the_sheet_and_clear_of_each_other(exponents):
    figure = scaling(made_up_study(exponents, dims=(8, 64), seeds=2).results)
    boxes = [text.get_window_extent() for text in figure.texts]
    assert len(boxes) > len(exponents)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_any_label_is_drawn_as_text():
    labels = [
        "cnn (k=3)*",
        "<script>",
        "=1+1",
        "模型",
        r"$\frac{a$",
        "_hidden",
        "x" * 7000,
        "a\nb\x07",
    ]
    results = fit(
        made_up_trials(dict.fromkeys(labels, 1.0), dims=(8, 16), seeds=2), target_error=0.1
    )
    shown = svg_text(scaling_svg(results))
    assert all(label in shown for label in labels[:6])
    assert "x…x" in shown
    assert scaling(results).saved("png").startswith(b"\x89PNG")


def test_latex_escapes_labels():
    labels = [r"\input{x}", "a_b & 50% #1 $~^", "[1]", "σ=1"]
    results = fit(made_up_trials(dict.fromkeys(labels, 1.0), seeds=2), target_error=0.1)
    body = exponents_table(results).split(r"\midrule")[1].split(r"\bottomrule")[0]
    rows = [re.split(r"(?<!\\)&", row) for row in body.strip().splitlines()]
    assert {len(row) for row in rows} == {7}
    assert {row[0].strip() for row in rows} == {
        r"\textbackslash{}input\{x\}",
        r"a\_b \& 50\% \#1 \$\textasciitilde{}\textasciicircum{}",
        "{[}1{]}",
        r"$\sigma$=1",
    }


@pytest.mark.parametrize("values", [(0.001, 0.0316227766, 0.25, 1.5), (3, 30, 300, 3000)])
def test_another_axis_is_named_and_drawn_at_its_values(values):
    axis = "<i>lr_0"
    rows = made_up_trials({"a": 0.1, "b": 0.05}, dims=values, seeds=2).rename(columns={"d": axis})
    table = read_trials(rows, axis=axis)
    results = analyse(table, target_error=0.1, statistic="median")
    study, shown = Study(results=results, table=table), [f"{x:.6g}" for x in values]
    drawn = figures(study)
    points = [[x, at.n] for x, at in zip(values, results.arms["a"].thresholds, strict=True)]
    assert points in [line.get_xydata().tolist() for line in drawn["n_star"].axes[0].lines]
    assert {axis, *shown} <= set(texts(drawn["n_star"])) & set(texts(drawn["gains"]))
    assert {f"{axis} =", *shown} <= set(texts(drawn["errors"]))
    boxes = [text.get_window_extent() for text in drawn["errors"].texts]
    assert all(box.x0 > 0 and box.count_overlaps(boxes) == 1 for box in boxes)
    page = report_page(study)
    assert axis not in page
    assert all(f"&lt;i&gt;lr_0 = {x}:" in page for x in shown)
    assert f"at {axis}={shown[0]}" in str(results)
    latex = exponents_table(results)
    assert escaped(axis) in latex
    assert f"{shown[0]}--{shown[-1]}" in latex


def extremes(rows):
    errors = np.select([rows["n"] < 20, rows["n"] < 99, rows["n"] < 999], [np.inf, 1e300, 1e-300])
    return rows.assign(test_error=errors, param_norm=0.0)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (
            {"change": lambda rows: rows[:0], "status": {"state": "queued"}},
            "no trial has a result yet",
        ),
        ({"change": lambda rows: rows[:1], "status": {"state": "running"}}, "not finished"),
        ({"change": all_failed, "status": {"state": "failed"}}, "the sweep failed"),
        ({"change": lambda rows: rows.assign(test_error=np.inf)}, "diverged"),
        ({"change": extremes, "status": {"state": "cancelled"}}, "cancelled"),
        ({"sizes": [8, 16]}, "only a bound"),
    ],
    ids=["empty", "one trial", "failed", "diverged", "extreme errors", "all censored"],
)
def test_a_sweep_in_any_state_has_a_report(shape, words):
    study = made_up_study({"a": 1.0}, dims=(8, 16), seeds=2, **shape)
    assert words in report_page(study).lower()
    assert scaling(study.results).saved("png")


def test_trials_run_elsewhere_have_a_report():
    table = read_trials(made_up_trials({"a": 1.0}))
    made = files(Study(results=analyse(table, target_error=0.1, statistic="mean"), table=table))
    assert {name.split(".")[0] for name in made} == {
        *("report", "results", "trials", "exponents", "n_star", "errors")
    }


def test_threads_and_a_users_settings_change_no_byte(study):
    alone = scaling_svg(study.results)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = dict(matplotlib.rcParams.copy())
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(scaling_svg, [study.results] * 4)) == {alone}
        assert dict(matplotlib.rcParams.copy()) == before
