"""Figures: the style and the frame that all share, and the figure of each view of `profile`."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import ndimage, special

from featurestore.build.ranking.association import Contingency
from featurestore.build.ranking.columns import codes, commonest_codes, floats, is_number, plain, quantile_bins
from featurestore.expr.arrow import Floats, Ints

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "#777777"
_MOST_WRITTEN_CELLS = 16
_RANKED_ROWS, _GROUPS = 5_000, 10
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
        _note(figure, f"The first {most} of {len(items):,} {what} are drawn.")
    return items[:most]


def foremost(figure: Figure, sample: pa.Table, names: Sequence[str], label: str | None, most: int) -> Sequence[str]:
    """As many columns as stay legible: the label, and then those that say most about it."""
    if len(names) <= most or label is None:
        return first(figure, names, most)
    rows = sample.take(np.linspace(0, len(sample) - 1, min(len(sample), _RANKED_ROWS)).astype(int))
    target = _groups(rows[label])

    def information(name: str) -> float:
        """Mutual information, less what chance would give so many groups."""
        table = Contingency(_groups(rows[name]), target)
        return table.information() - (table.shape[0] - 1) * (table.shape[1] - 1) / (2 * len(rows))

    _note(figure, f"Of {len(names):,} columns, the {most} that say most about {short(label)} are drawn.")
    return sorted(names, key=lambda name: -math.inf if name == label else -information(name))[:most]


def _groups(values: pa.ChunkedArray) -> Ints:
    """A few groups of rows: by quantile for numbers, and otherwise the commonest values and the rest."""
    is_quantity = is_number(values) and len(values.unique()) > _GROUPS
    return (quantile_bins if is_quantity else commonest_codes)(values, _GROUPS)


def _note(figure: Figure, text: str) -> None:
    figure.supxlabel(f"{figure.get_supxlabel()} {text}".strip())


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


Named = tuple[str, pa.ChunkedArray]
_MOST_PANELS = 24
_MOST_LINES = 40
_MOST_CELLS = 40
_MOST_CATEGORIES = 8
_DENSITY_STEPS = 8  # in each bar


def distributions(figure: Figure, sample: pa.Table, names: Sequence[str], label: str | None) -> None:
    shown = foremost(figure, sample, names, label, _MOST_PANELS)
    for axes, name in zip(panels(figure, len(shown)), shown, strict=True):
        _distribution(axes, name, sample[name], ORANGE if name == label else BLUE)


def transforms(figure: Figure, sample: pa.Table, pairs: Sequence[tuple[Named, Named]], label: str | None) -> None:
    by_name = {pair[1][0]: pair for pair in pairs}
    shown = [by_name[name] for name in foremost(figure, sample, [*by_name], label, _MOST_PANELS // 2)]
    grid = panels(figure, 2 * len(shown), across=2 if len(shown) < 4 else 4)
    for left, right, (before, after) in zip(grid[::2], grid[1::2], shown, strict=True):
        _distribution(left, f"before: {short(before[0], 24)}", before[1], GREY)
        _distribution(right, f"after: {short(after[0], 24)}", after[1], BLUE)


def _distribution(axes: Axes, title: str, values: pa.ChunkedArray, colour: str) -> None:
    gaps = f"\n{values.null_count / len(values):.1%} missing" if values.null_count else ""
    axes.set_title(short(title) + gaps)
    if not len(known := plain(values).drop_null()):
        axes.set_axis_off()
    elif pa.types.is_temporal(known.type):
        _times(axes, known, colour)
    elif is_number(known) and len(known.unique()) > _MOST_CATEGORIES:
        _histogram(axes, floats(known), colour)
    else:
        _categories(axes, known, colour)


def _histogram(axes: Axes, x: Floats, colour: str) -> None:
    """With a Gaussian density by Scott's rule, smoothed from finer bins so that many rows cost no more."""
    low, high, bars = x.min(), x.max(), int(np.clip(np.sqrt(len(x)), 8, 40))
    if not (x % 1).any() and high - low < 1e6:  # each bar must cover equally many whole numbers
        width = np.ceil((high - low + 1) / bars)
        bars = int((high - low) // width) + 1
        low, high = low - 0.5, low - 0.5 + bars * width
    if not 0 < (span := high - low) < np.inf:
        axes.set_axis_off()
        return
    shares = (x - low) / span
    fine = np.histogram(shares, steps := bars * _DENSITY_STEPS, (0, 1))[0]
    edges = low + span * np.linspace(0, 1, steps + 1)
    axes.stairs(fine.reshape(bars, -1).sum(axis=1), edges[::_DENSITY_STEPS], fill=True, color=colour, alpha=0.45)
    bandwidth = max(shares.std() * len(x) ** -0.2 * steps, _DENSITY_STEPS / 2)
    density = ndimage.gaussian_filter1d(fine * float(_DENSITY_STEPS), bandwidth, mode="constant")
    axes.plot(edges[:-1] + span / steps / 2, density, color=colour)
    axes.locator_params(nbins=4)
    axes.set_ylabel("rows")


def _times(axes: Axes, values: pa.ChunkedArray, colour: str) -> None:
    days = values.to_numpy().astype("datetime64[s]").astype(np.int64) / 86_400
    axes.hist(days, 30, color=colour, alpha=0.45)
    ticks = np.unique(np.linspace(days.min(), days.max(), 2 if np.ptp(days) < 3 else 3))
    unit = "m" if np.ptp(days) < 3 else "D"
    axes.set_xticks(
        ticks, [str(np.datetime64(round(day * 86_400), "s").astype(f"M8[{unit}]")) for day in ticks], size=7
    )
    axes.set_ylabel("rows")


def _categories(axes: Axes, values: pa.ChunkedArray, colour: str) -> None:
    counts = pa.Table.from_struct_array(values.value_counts())
    counts = counts.sort_by("values" if is_number(values) else [("counts", "descending"), ("values", "ascending")])
    shown = counts[:_MOST_CATEGORIES].to_pydict()
    axes.barh(range(len(shown["counts"])), shown["counts"], color=colour, alpha=0.6)
    axes.set_yticks(range(len(shown["counts"])), [_text(value) for value in shown["values"]], size=8)
    axes.invert_yaxis()
    axes.locator_params(axis="x", nbins=4, integer=True)
    axes.set_xlabel("rows" if len(counts) <= _MOST_CATEGORIES else f"rows; the commonest of {len(counts):,}")


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else short(value, 16)


def boxes(figure: Figure, sample: pa.Table, names: Sequence[str], label: str | None, has_classes: bool) -> None:
    shown, label = foremost(figure, sample, names, label, _MOST_PANELS), label if has_classes else None
    classes = codes(sample[label]) if label else np.zeros(len(sample), np.int64)
    by_size = np.argsort(-np.bincount(classes), kind="stable").tolist()
    members = [classes == code for code in sorted(first(figure, by_size, _MOST_CATEGORIES, "classes"))]
    texts = [_text(sample[label][int(np.argmax(rows))].as_py()) if label else "" for rows in members]
    dots = {"markersize": 2.5, "markeredgewidth": 0, "markerfacecolor": GREY, "rasterized": True}
    for axes, name in zip(panels(figure, len(shown)), shown, strict=True):
        x = floats(sample[name])
        groups = [x[rows & ~np.isnan(x)] for rows in members]
        drawn = axes.boxplot(groups, orientation="horizontal", widths=0.6, patch_artist=True, flierprops=dots)
        for box, median, colour in zip(drawn["boxes"], drawn["medians"], COLOURS, strict=False):
            box.set_facecolor((colour, 0.55))
            median.set_color("black")
        axes.set_yticks(range(1, len(texts) + 1), texts)
        axes.set(title=short(name), ylabel=short(label, 20) if label else "")
        axes.invert_yaxis()
        axes.locator_params(axis="x", nbins=4)


def qq(figure: Figure, sample: pa.Table, names: Sequence[str], label: str | None) -> None:
    """The line joins the quartiles."""
    shown = foremost(figure, sample, names, label, _MOST_PANELS)
    for axes, name in zip(panels(figure, len(shown)), shown, strict=True):
        axes.set(title=short(name), xlabel="normal quantile")
        if len(x := np.sort(floats(sample[name].drop_null()))):
            normal = special.ndtri((np.arange(len(x)) + 0.5) / len(x))
            # Evenly along the axis, which keeps every point of the tails.
            some = np.unique(np.searchsorted(normal, np.linspace(normal[0], normal[-1], 400)).clip(max=len(x) - 1))
            lower, upper = np.quantile(x, [0.25, 0.75])
            axes.plot(normal[some], x[some], ".", color=BLUE, markersize=3)
            ends = normal[[0, -1]]
            axes.plot(
                ends, (lower + upper) / 2 + ends * (upper - lower) / (2 * special.ndtri(0.75)), color=ORANGE, lw=1
            )


def missing(figure: Figure, counts: Mapping[str, int], rows: int) -> None:
    shown = first(figure, sorted(counts, key=lambda name: -counts[name]), _MOST_LINES)
    axes = named_rows(figure, shown)
    bars = axes.barh(range(len(shown)), [counts[name] / rows for name in shown], color=BLUE, height=0.7)
    axes.bar_label(bars, [f"{counts[name]:,}" for name in shown], padding=3, size=8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="share of rows that are NULL", xlim=(0, None if any(counts.values()) else 1))


def classes(figure: Figure, rows: Sequence[Mapping[str, Any]], label: str) -> None:
    shown = first(figure, rows, _MOST_LINES, "classes")
    axes, lines = named_rows(figure, [row["class"] for row in shown]), range(len(shown))
    made_up = [row.get("synthetic", 0) for row in shown]
    real = [row["rows"] - count for row, count in zip(shown, made_up, strict=True)]
    axes.barh(lines, real, color=BLUE, height=0.7, label="real")
    bars = axes.barh(lines, made_up, left=real, color=ORANGE, height=0.7, label="synthetic")
    axes.bar_label(bars, [f"{row['rows']:,} ({row['share']:.1%})" for row in shown], padding=3, size=8)
    axes.set(xlabel="rows", ylabel=short(label), xlim=(0, 1.22 * shown[0]["rows"]))
    if any(made_up):
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def correlation(figure: Figure, sample: pa.Table, values: Floats, names: Sequence[str], label: str | None) -> None:
    shown = foremost(figure, sample, names, label, _MOST_CELLS)
    places = [names.index(name) for name in shown]
    heat_map(figure, values[np.ix_(places, places)], shown, shown, "Pearson's r")


def loadings(figure: Figure, components: Sequence[tuple[str, float, Mapping[str, float]]]) -> None:
    shown = first(figure, components, _MOST_PANELS // 2, "components")
    inputs: Sequence[str] = list(dict.fromkeys(name for *_, each in shown for name in each))
    if len(inputs) > _MOST_CELLS:
        heaviest = sorted(inputs, key=lambda name: -sum(share * each.get(name, 0) ** 2 for _, share, each in shown))
        inputs = first(figure, heaviest, _MOST_CELLS, "inputs, by weight,")
    values = np.array([[each.get(name, np.nan) for *_, each in shown] for name in inputs])
    heat_map(figure, values, inputs, [f"{name} ({share:.0%})" for name, share, _ in shown], "loading")
