"""Results as a terminal and a notebook show them."""

from xml.etree import ElementTree

import nstar
from tests.support.studies import made_up_study, made_up_trials


def test_printed_results_give_each_n_star_and_exponent_in_ascii_numbers():
    results = made_up_study({"falls": -0.3, "hard": 4.0}, dims=(8, 64), sizes=(2, 8, 64)).results
    rows = [line.split() for line in str(results).splitlines()]
    falls = results.arms["falls"]
    assert ["falls", "8", f"{falls.thresholds[0].n:.3g}"] in [row[:3] for row in rows]
    assert ["falls", f"{falls.exponent.value:.2f}"] in [row[:2] for row in rows]
    assert ["hard", "8", ">=", "64", "a", "bound"] in [row[:6] for row in rows]


def test_a_notebook_gets_tables_in_which_labels_stay_text():
    label = "<b>[red]$x$ & \x1b[2J"
    results = nstar.fit(made_up_trials({label: 1.0}, dims=(8, 16), seeds=2), target_error=0.1)
    shown = results._repr_mimebundle_(include=None, exclude=None)
    page = ElementTree.fromstring(shown["text/html"])
    first = [[cell.text for cell in row][:2] for row in page.find("table").iter("tr")]
    assert first == [["Arm", "d"], [label.replace("\x1b", "?"), "8"], [None, "16"]]
    assert shown["text/plain"] == str(results)
    assert "<b>[red]$x$ & ?[2J" in str(results)
