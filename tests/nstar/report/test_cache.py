"""Figures are drawn once for what they show."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nstar.report import cache, figures
from nstar.report.content import Content
from nstar.report.files import files, report_page
from nstar.trials import Trace
from tests.support.studies import made_up_study


@pytest.fixture(scope="module")
def study():
    return made_up_study({"cnn": 0.1}, dims=(8, 16), seeds=2)  # one arm, so no gains to show


@pytest.fixture
def drawn(monkeypatch):
    """The names of the figures that have been drawn."""
    names, draw = [], figures.figure
    monkeypatch.setattr(figures, "figure", lambda c, name: names.append(name) or draw(c, name))
    return names


def plot(study, home):
    return cache.figure_files(Content(study.results), ["svg"], home, ["n_star"])


def test_another_sweep_with_the_same_results_does_not_load_matplotlib(study, tmp_path):
    first = files(study, tmp_path)
    assert first == files(study)
    again = replace(study, status=study.status.model_copy(update={"id": "def456"}))
    script = (
        "import pickle, sys; from nstar.report.files import files;"
        "made = files(*pickle.load(sys.stdin.buffer));"
        "pickle.dump((made, 'matplotlib' in sys.modules), sys.stdout.buffer)"
    )
    given = pickle.dumps((again, tmp_path))
    second, loaded = pickle.loads(
        subprocess.check_output([sys.executable, "-c", script], input=given)
    )
    assert not loaded
    assert second == first | {"report.html": first["report.html"].replace(b"abc123", b"def456")}


def test_only_a_figure_whose_content_changed_is_drawn_again(study, tmp_path, drawn):
    before = report_page(study, tmp_path)
    drawn.clear()
    trace = Trace(steps=(1, 2), loss=(9.0, 8.0), norm=(1.0, 1.0))
    changed = replace(study, traces={cell: {0: trace} for cell in study.traces})
    assert report_page(changed, tmp_path) != before
    assert drawn == ["training"]
    assert plot(made_up_study({"cnn": 0.5}, dims=(8, 16), seeds=2), tmp_path) != plot(
        study, tmp_path
    )


def test_those_who_ask_at_once_share_one_drawing(study, tmp_path, drawn):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(plot, [study] * 4, [tmp_path] * 4))
    assert drawn == ["n_star"]
    assert made == [plot(study, None)] * 4


def test_an_emptied_file_or_an_unusable_home_costs_a_drawing(study, tmp_path):
    expected = plot(study, tmp_path)
    (kept,) = tmp_path.glob("figures/*.svg")
    kept.write_bytes(b"")
    assert plot(study, tmp_path) == expected
    assert kept.read_bytes() == expected["n_star.svg"]
    assert plot(study, kept) == expected


def test_the_figures_used_least_recently_make_room(tmp_path, drawn, monkeypatch):
    a, b, c = (made_up_study({name: 1.0}, dims=(8, 16), seeds=2) for name in "abc")
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * len(plot(a, tmp_path)["n_star.svg"]))
    for study in (b, a, c):
        plot(study, tmp_path)
    drawn.clear()
    plot(a, tmp_path), plot(c, tmp_path)
    assert not drawn
    plot(b, tmp_path)
    assert drawn == ["n_star"]
