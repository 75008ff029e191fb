"""The report in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from nstar.report.files import report_page
from nstar.status import Fault
from tests.support.studies import made_up_study

HOSTILE = "</svg></pre></title><script>alert(1)</script>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_report_stands_alone_and_shows_labels_as_text(tmp_path):
    fault = Fault(arm="模型", d=64, message=HOSTILE, traceback=HOSTILE)
    study = made_up_study(
        {"模型": 0.2, "<script>": 1.8},
        name=HOSTILE,
        status={"state": "partial", "faults": [fault], "notices": [HOSTILE]},
    )
    path = tmp_path / "report.html"
    path.write_text(report_page(study), encoding="utf-8")
    requests, complaints = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())

        assert (requests, complaints) == ([path.as_uri()], [])
        assert page.locator("script").count() == 0
        assert page.inner_text("h1") == HOSTILE
        assert "<script>" in page.text_content("#n_star")
        assert "模型" in page.text_content("#n_star")
        assert [figure.is_visible() for figure in page.locator("figure svg").all()] == [True] * 5
        assert f"{study.results.arms['模型'].exponent.value:.2f}" in page.inner_text("table")
        assert "pooling is a prior" in page.inner_text(".prior")
        assert "censored" in page.inner_text(".warning")
        assert page.text_content("#spec") == study.spec.to_yaml()
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        browser.close()
