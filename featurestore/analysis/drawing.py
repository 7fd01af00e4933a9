"""What every figure shares: its style, its frame, and users' text made fit to show."""

import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from featurestore.expr.arrow import Floats

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "#777777"
_MOST_WRITTEN_CELLS = 16
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
}


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def new_figure(title: str, notes: Sequence[str], draw: Callable[[Figure], None]) -> Figure:
    with style():
        draw(figure := Figure(figsize=(7.5, 5), layout="constrained"))
        width = int(figure.get_figwidth() * 10)
        figure.suptitle(textwrap.fill(short(title, 200), width), fontsize=11, fontweight="bold")
        if notes := [*notes, *filter(None, [figure.get_supxlabel()])]:
            figure.supxlabel(textwrap.fill(short(" ".join(notes), 600), int(width * 1.6)), fontsize=7.5, color=GREY)
    return figure


def short(value: object, most: int = 32) -> str:
    """A value as one line of text. A long one loses its middle, since names tend to differ at their ends."""
    text = "NULL" if value is None else "".join(char if char.isprintable() else " " for char in str(value))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def first(figure: Figure, items: Sequence[Any], most: int, what: str = "columns") -> Sequence[Any]:
    """As many items as stay legible. The figure says if that is not all."""
    if len(items) > most:
        figure.supxlabel(f"{figure.get_supxlabel()} The first {most} of {len(items):,} {what} are drawn.".strip())
    return items[:most]


def panels(figure: Figure, count: int, across: int = 4) -> list[Axes]:
    across = min(across, count) if count != 4 else 2
    down = math.ceil(count / across)
    figure.set_size_inches(max(2.8 * across, 6), max(2.1 * down + 0.7, 3.6))
    return [figure.add_subplot(down, across, position + 1) for position in range(count)]


def named_rows(figure: Figure, names: Sequence[object]) -> Axes:
    """Axes with a line for each name, the first at the top."""
    figure.set_size_inches(7.5, max(0.26 * len(names) + 1.4, 2.6))
    axes = figure.add_subplot()
    axes.set_yticks(range(len(names)), [short(name, 44) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    axes.margins(x=0.12)
    return axes


def heat_map(figure: Figure, values: Floats, rows: Sequence[str], columns: Sequence[str], meaning: str) -> None:
    """Values from -1 to 1, written in their cells while those are few."""
    written = len(columns) <= _MOST_WRITTEN_CELLS
    cell, margin = 0.45 if written else 0.17, 0.06 * max(len(short(name)) for name in [*rows, *columns])
    height = min(cell, 0.45 if len(rows) <= 20 else 0.24) * len(rows)
    figure.set_size_inches(max(cell * len(columns) + margin + 1.8, 6), max(height + margin + 1.4, 3.6))
    axes = figure.add_subplot()
    colours = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#CCCCCC")
    figure.colorbar(axes.imshow(values, cmap=colours, vmin=-1, vmax=1, aspect="auto"), label=meaning, shrink=0.8)
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(columns)), [short(name) for name in columns], **slanted if written else {"rotation": 90})
    axes.set_yticks(range(len(rows)), [short(name) for name in rows])
    axes.tick_params(length=0, labelsize=9 if written else 7.5)
    axes.spines[:].set_visible(False)
    for row, column in np.argwhere(~np.isnan(values)) if written else ():
        colour = "white" if abs(values[row, column]) > 0.6 else "black"
        axes.text(column, row, f"{values[row, column]:z.2f}", ha="center", va="center", fontsize=7.5, color=colour)
