"""The code blocks of the README and the manual."""

import re
from dataclasses import dataclass

from tests.support.small import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(
    r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    excused: bool
    """Marked `<!-- not run: REASON -->`."""

    @property
    def file(self):
        """The name under which it is saved, if its first line is that name as a comment."""
        named = re.match(r"# ([\w.-]+\.(?:py|yaml))\n", self.text)
        return named and named[1]

    @property
    def runs(self):
        return self.language in ("sh", "python") and not (self.excused or self.file)


def blocks(page):
    found = _FENCED.findall(page.read_text(encoding="utf-8"))
    return [Block(language, text, bool(excuse)) for excuse, language, text in found]
