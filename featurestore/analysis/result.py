"""What an analysis gives."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from featurestore.display import MOST_COLUMNS, MOST_ROWS, table_html
from featurestore.engine.tables import to_pandas
from featurestore.errors import DataError, DefinitionError, suggest
from featurestore.storage.backend import Backend
from featurestore.transforms.fitting import quietly

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FilePath = str | os.PathLike[str]
_PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True, repr=False)
class Analysis:
    """A `table`, and a `figure` that is drawn when it is asked for."""

    name: str
    title: str
    arrow: pa.Table
    # What was asked for, such as the method and its seed.
    settings: dict[str, Any]
    # What was found beside the table, such as how many rows were looked at.
    summary: dict[str, Any]
    # The builds that it is about. A source's profile has none.
    builds: list[str]
    draw: Callable[[Figure], None]
    # What a reader must know to trust it, such as that it rests on a sample.
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        table = self.table.to_string(
            max_rows=MOST_ROWS, max_cols=MOST_COLUMNS, max_colwidth=40, show_dimensions="truncate"
        )
        return "\n".join([self.title, table, *self.notes])

    def _repr_html_(self) -> str:
        """The figure, which holds the title and the notes, and the head of the table, folded away."""
        self._save(picture := io.BytesIO(), format="png", dpi=100)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        table = table_html(self.arrow[:MOST_ROWS].to_pylist(), len(self.arrow))
        image = f'<img src="{source}" alt="{escape(self.title)}" style="max-width: 100%">'
        return f"<div>{image}<details><summary>table</summary>{table}</details></div>"

    @cached_property
    def table(self) -> pd.DataFrame:
        return to_pandas(self.arrow)

    def figure(self) -> Figure:
        """A new matplotlib figure, which pyplot knows nothing of."""
        from featurestore.analysis.drawing import new_figure

        return new_figure(self.title, self.notes, self.draw)

    def plot(self, path: FilePath) -> Path:
        """Save the figure as PNG, SVG or PDF, by the file's extension."""
        target = picture_path(path)
        try:
            self._save(target, dpi=150)
        except OSError as error:
            raise DataError(f"cannot write {target}: {error.strerror or error}.") from None
        return target

    def _save(self, target: Path | io.BytesIO, **options: Any) -> None:
        from featurestore.analysis.drawing import style

        figure = self.figure()
        with style(), quietly():  # of glyphs that the font lacks
            figure.savefig(target, **options)

    def to_json(self) -> dict[str, Any]:
        about = {"analysis": self.name, "builds": self.builds, "settings": self.settings, "notes": self.notes}
        return about | self.summary | {"table": self.arrow.to_pylist()}


def picture_path(path: FilePath) -> Path:
    """`path`, if a figure can be saved there."""
    if (target := Path(path)).suffix.lower() not in _PICTURES:
        raise DataError(f"cannot tell a picture's format from '{target.name}'. End the name with .png, .svg or .pdf.")
    if not target.parent.is_dir():
        raise DataError(f"cannot write {target}: there is no folder {target.parent}.")
    return target


def published(backend: Backend, plot: FilePath | None, analyse: Callable[[], Analysis]) -> Analysis:
    """Run an analysis, save its figure if asked to, and log both to the runs of its builds."""
    from featurestore.audit.tracking.backlog import log_analysis
    from featurestore.storage.locations import check_output

    check_output(backend, plot)
    target = picture_path(plot) if plot else None  # before work that may be long
    analysis = analyse()
    if target:
        analysis.plot(target)
    for build in dict.fromkeys(analysis.builds):
        log_analysis(backend, build, analysis.name, analysis.arrow, target, analysis.settings)
    return analysis


def table_of(rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """With a column for every key of any row."""
    rows = list(rows)
    return pa.table({key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)})


def one_of(setting: str, given: str, options: Iterable[str]) -> None:
    if given not in (options := list(options)):
        raise DefinitionError(f"there is no {setting} '{given}'.{suggest(str(given), options)}")


def within(setting: str, given: float, least: int, most: int) -> None:
    if not least <= given <= most:
        raise DefinitionError(f"`{setting}` must be from {least:,} to {most:,}, but is {given}.")


def sample_note(used: int, rows: int, what: str = "It rests", seed: int = 0) -> list[str]:
    return [f"{what} on a random sample of {used:,} of the {rows:,} rows (seed {seed})."] if used < rows else []
