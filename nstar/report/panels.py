"""Charts with a panel for each arm, and in it a line for each d."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from nstar.report.canvas import FAINT, MARKERS, WIDTH, Sheet, log_axis, padded, sheet

MOST_PANELS, MOST_LINES = 12, 8
LEFT, GAP, RIGHT = 0.72, 0.22, 0.2
TITLE, PANEL, TICKS, KEY_ROW = 0.28, 1.75, 0.22, 0.18
KEYS_IN_A_ROW = 10

Column = Sequence[float | None]


@dataclass(frozen=True, kw_only=True)
class Line:
    d: int
    x: Sequence[int]
    y: Column
    band: tuple[Column, Column] | None = None
    star: tuple[float, float] | None = None
    """The point at n*."""


def panels(
    lines: Mapping[str, Sequence[Line]],
    titles: Mapping[str, str],
    *,
    across: str,
    quantity: str,
    notes: Sequence[str],
    level: float | None = None,
) -> Sheet | None:
    """None if there is nothing to draw. ``level`` is a value to mark with a rule."""
    arms = [arm for arm, own in lines.items() if any(y is not None for ln in own for y in ln.y)]
    if not arms:
        return None
    shown = {arm: _thinned(lines[arm]) for arm in arms[:MOST_PANELS]}
    cuts = [f"The first {MOST_PANELS} of {len(arms)} arms."] if len(arms) > MOST_PANELS else []
    if any(len(lines[arm]) > MOST_LINES for arm in shown):
        cuts.append(f"At most {MOST_LINES} values of d are drawn for an arm.")
    styles = _styles(sorted({line.d for own in shown.values() for line in own}))
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    height = PANEL * (1.4 if len(shown) == 1 else 1)
    foot = rows * (TITLE + height + TICKS)
    key_rows = math.ceil(len(styles) / KEYS_IN_A_ROW)
    figure = sheet(foot + 0.3 + KEY_ROW * key_rows, [" ".join([notes[0], *cuts]), *notes[1:]])
    width = (WIDTH - LEFT - RIGHT + GAP) / columns - GAP
    limits = _limits([line for own in shown.values() for line in own], level)
    for place, (arm, own) in enumerate(shown.items()):
        row, column = divmod(place, columns)
        left, top = LEFT + column * (width + GAP), row * (TITLE + height + TICKS) + TITLE
        axes = figure.place(left, top, width, height)
        figure.write(left, top - 0.11, titles[arm], weight="bold")
        log_axis(axes.xaxis, *padded(x for line in own for x in line.x), most=12 // columns)
        log_axis(axes.yaxis, *limits)
        axes.tick_params(labelleft=column == 0)
        if level:
            axes.axhline(level, color=FAINT, linewidth=0.8, linestyle=(0, (4, 2)))
        for line in own:
            _draw(axes, line, styles[line.d], limits)
    figure.write(LEFT + (WIDTH - LEFT - RIGHT) / 2, foot + 0.07, across, ha="center")
    figure.write(0.16, (foot + TITLE - TICKS) / 2, quantity, ha="center", rotation=90)
    _key(figure, styles, foot + 0.28)
    return figure


def _thinned(lines: Sequence[Line]) -> list[Line]:
    places = np.linspace(0, len(lines) - 1, min(len(lines), MOST_LINES)).round()
    return [lines[int(place)] for place in places]


def _styles(dims: Sequence[int]) -> dict[int, dict[str, Any]]:
    """From dark to light as d grows, which grey keeps."""
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(dims)))
    return {
        d: {"color": colour, "marker": MARKERS[i % len(MARKERS)], "ms": 2.8, "mew": 0, "lw": 1}
        for i, (d, colour) in enumerate(zip(dims, colours, strict=True))
    }


def _limits(lines: Sequence[Line], level: float | None) -> tuple[float, float]:
    values = [y for line in lines for y in line.y if y and y > 0]
    middle = level or (float(np.median(values)) if values else 1.0)
    # An error of 1e-300, or of 1e30 just short of divergence, must not set the scale.
    return padded(np.clip([*values, middle], middle * 1e-4, middle * 1e4))


def _draw(axes: Axes, line: Line, style: dict[str, Any], limits: tuple[float, float]) -> None:
    def within(column: Column) -> Any:
        return np.clip(np.array(column, dtype=float), *limits)

    if line.band:
        axes.fill_between(line.x, *map(within, line.band), color=style["color"], alpha=0.15, lw=0)
    axes.plot(line.x, within(line.y), markevery=max(1, len(line.x) // 10), clip_on=False, **style)
    if line.star:
        axes.plot(*line.star, "o", ms=5, mfc="white", mec=style["color"], mew=1.1, zorder=3)


def _key(figure: Sheet, styles: Mapping[int, dict[str, Any]], top: float) -> None:
    step = (WIDTH - LEFT - RIGHT) / KEYS_IN_A_ROW
    figure.write(LEFT - 0.08, top, "d =", ha="right", size=7.5)
    for place, (d, style) in enumerate(styles.items()):
        row, column = divmod(place, KEYS_IN_A_ROW)
        x, down = LEFT + column * step, top + row * KEY_ROW
        figure.key([x, x + 0.08, x + 0.16], down, markevery=[1], **(style | {"ms": 4.5}))
        figure.write(x + 0.19, down, str(d), size=7.5)
