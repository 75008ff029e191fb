import re
import runpy
import shlex

import pytest
import typer.main

from nstar import SweepSpec
from nstar.settings import Settings
from nstar.spec.reading import read_document
from nstar_cli.main import app
from tests.support.manual import PAGES, blocks
from tests.support.small import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_generated_pages_are_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "docs" / "reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@each_page
def test_blocks_are_well_formed_even_if_they_are_not_run(page):
    for block in blocks(page):
        assert block.language in ("sh", "python", "yaml", "json", "text", "toml", "latex")
        if block.language == "python":
            compile(block.text, page.name, "exec")
        elif block.language == "yaml":
            whole = "arms" in read_document(block.text, Settings())
            if whole and not block.file:  # one that is saved is run, with its plug-ins
                SweepSpec.parse(block.text)
        elif block.language == "sh":
            for line in re.findall(
                r"(?m)(?:^| |bin/)nstar ([^|>&;#\n]*)", block.text.replace("\\\n", "")
            ):
                parse_command(shlex.split(line))


def parse_command(words):
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    command.make_context("nstar", list(words)).close()
    for word in words:
        if word.startswith("examples/") and "NAME" not in word:
            assert (ROOT / word).exists()
