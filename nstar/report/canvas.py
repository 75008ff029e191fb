"""What every figure shares: the style, the sheet it is drawn on, and how it is saved.

Margins are set in inches and ticks by hand, because Matplotlib's own layout and logarithmic
labels take several times as long as the drawing.
"""

import io
import math
import textwrap
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import matplotlib.style
from matplotlib import font_manager, patheffects
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import NullLocator

from nstar.estimates import BaseResults
from nstar.report.content import Format
from nstar.report.wording import arms_by_prior, one_line, some, x_value

WIDTH = 6.75
"""Inches: the text width of a two-column paper."""
INK, FAINT = "#1a1a1a", "#555555"
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#1a1a1a", "#CC79A7", "#E69F00", "#56B4E9")
"""Okabe and Ito's. Markers differ too, and eleven of them with seven colours give 77 pairs."""
MARKERS = ("o", "s", "D", "p", "X", "<", ">", "P", "*", "h", "d")
"""No upright triangles: on an interval's bar they would pass for a bound's arrow."""
NOTE_SIZE, NOTE_LINE = 6.8, 0.135
FONT = "DejaVu Sans"
FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei"),
    *("Droid Sans Fallback", "Hiragino Sans GB", "Microsoft YaHei", "Arial Unicode MS"),
)
STYLE = {
    "font.size": 8.5,
    "text.parse_math": False,
    "text.color": INK,
    "axes.edgecolor": FAINT,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # or each drawing would measure every tick to place a title
    "grid.color": "#ebebeb",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.bottom": False,
    "ytick.left": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # the browser has fonts for more scripts than a server has
    "svg.hashsalt": "nstar",
}
SAVING: dict[Format, dict[str, Any]] = {
    "svg": {"metadata": dict.fromkeys(("Date", "Creator", "Format", "Type"))},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"pil_kwargs": {"compress_level": 3}},
}

_LOCK = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    """Matplotlib's settings and fonts are global, so one thread draws at a time."""
    style = STYLE | {"font.family": [*_fonts(), "sans-serif"]}
    with _LOCK, matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class Sheet(Figure):
    """A figure that keeps its style when it is saved, and shows itself in a notebook."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with styled():
            super().savefig(*args, **kwargs)

    def saved(self, format: Format) -> bytes:
        """The same figure always gives the same bytes. An SVG is ready to stand in a page."""
        file = io.BytesIO()
        self.savefig(file, format=format, **SAVING[format])
        content = file.getvalue()
        return content[content.index(b"<svg") :] if format == "svg" else content

    def outline_text(self) -> None:
        """From now on, draw letters as shapes: to embed a font takes as long as two figures."""
        for text in self.findobj(Text):
            text.set_path_effects([patheffects.Normal()])

    def _repr_svg_(self) -> str:
        return self.saved("svg").decode()

    def place(self, left: float, top: float, width: float, height: float) -> Axes:
        """Axes at so many inches from the upper left corner."""
        across, down = self.get_size_inches()
        box = (left / across, 1 - (top + height) / down, width / across, height / down)
        axes = self.add_axes(box)
        axes.xaxis.set_label_coords(0.5, -0.3 / height)  # as for the title
        axes.yaxis.set_label_coords(-0.5 / width, 0.5)
        return axes

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        across, down = self.get_size_inches()
        # With ligatures, a PDF would embed each font twice.
        self.text(left / across, 1 - top / down, text, va="center", fontfeatures=["-liga"], **style)

    def key(self, lefts: Sequence[float], top: float, **style: Any) -> None:
        """A sample of a line or a marker, outside the axes."""
        heights = [self.get_figheight() - top] * len(lefts)
        self.add_artist(Line2D(lefts, heights, transform=self.dpi_scale_trans, **style))


def sheet(height: float, notes: Iterable[str]) -> Sheet:
    """A sheet with ``height`` inches to draw on, and the notes below that."""
    lines = [line for note in notes for line in _wrapped(one_line(note, 1000))]
    figure = Sheet(figsize=(WIDTH, height + NOTE_LINE * len(lines) + 0.08))
    for row, line in enumerate(lines):
        figure.write(0.12, height + NOTE_LINE * (row + 0.5), line, size=NOTE_SIZE, color=FAINT)
    return figure


def arm_name(results: BaseResults, label: str, most: int = 22) -> str:
    """The label as figures show it, with a dagger for a prior."""
    wide = any(unicodedata.east_asian_width(character) == "W" for character in label)
    name = one_line(label, most * 2 // 3 if wide else most)
    if not all(ord(character) in _characters() for character in name):
        # In a PDF or PNG these characters are boxes, so the arm's place tells which it is.
        name += f" #{list(results.arms).index(label) + 1}"
    return f"{name} †" if results.arms[label].priors else name


def prior_notes(results: BaseResults) -> list[str]:
    return [f"† {prior} ({some(arms)})" for prior, arms in arms_by_prior(results).items()]


def text_width(text: str, *, size: float, weight: str = "normal") -> float:
    """In inches."""
    font = font_manager.FontProperties(size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def log_axis(
    axis: Axis, low: float, high: float, *, most: int = 6, at: Sequence[float] = ()
) -> None:
    """Make the axis logarithmic from low to high, with ticks ``at`` those values if they fit."""
    name = "x" if axis is axis.axes.xaxis else "y"
    axis.axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    least_gap = (high / low) ** (1 / most)
    ticks: Sequence[float] = at or _round_numbers(low, high, most)
    if any(after / before < least_gap for before, after in pairwise(at)):
        powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
        ticks = [2**p for p in powers[:: math.ceil(math.log2(least_gap))]]
        if not all(isinstance(x, int) for x in at):
            ticks = _round_numbers(low, high, most // 2)
        ticks = ticks if len(ticks) > 2 else [at[0], at[-1]]
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(ticks, [x_value(tick) if at else _tick(tick) for tick in ticks])


def padded(values: Iterable[float], share: float = 0.06) -> tuple[float, float]:
    """Limits for a logarithmic axis that leave some room around the values."""
    logs = [min(max(math.log10(value), -30), 30) for value in values if value > 0] or [0.0]
    room = max(share * (max(logs) - min(logs)), 0.2 - (max(logs) - min(logs)) / 2)
    return 10 ** (min(logs) - room), 10 ** (max(logs) + room)


def _wrapped(note: str) -> list[str]:
    for characters in range(140, 40, -8):
        lines = textwrap.wrap(note, characters)
        if all(text_width(line, size=NOTE_SIZE) < WIDTH - 0.3 for line in lines):
            break
    return lines


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for leads in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [lead * 10.0**p for p in powers for lead in leads if low <= lead * 10.0**p <= high]
        if len(ticks) <= most:
            break
    return ticks[:: math.ceil(len(ticks) / most) or 1]


def _tick(value: float) -> str:
    if 1e-3 <= value < 1e6:
        return f"{value:,g}"
    lead, power = f"{value:e}".split("e")
    raised = str(int(power)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return f"10{raised}" if float(lead) == 1 else f"{float(lead):g}·10{raised}"


@cache
def _fonts() -> tuple[str, ...]:
    installed = set(font_manager.get_font_names())
    return (FONT, *[name for name in FALLBACK_FONTS if name in installed][:1])


@cache
def _characters() -> frozenset[int]:
    faces = (font_manager.get_font(font_manager.findfont(name)) for name in _fonts())
    return frozenset(code for face in faces for code in face.get_charmap())
