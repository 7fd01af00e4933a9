"""What a data file's columns are like: exact counts over every row, and a bounded sample for their shapes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.build.job import start_job
from featurestore.definitions.reading import ReadOptions
from featurestore.engine.answers import answer
from featurestore.engine.frame import Frame
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr import Column, Type, call, column
from featurestore.names import ColumnNames
from featurestore.settings import Settings
from featurestore.sources.snapshots import take_snapshot
from featurestore.storage.backend import Backend
from featurestore.storage.manifest import Snapshot
from featurestore.transforms.needs import Grouped, Need, Stat

# The items of a list column are counted no further than this.
MOST_ITEMS = 50
HOW_TO_SET = "Give `init` a setting with `--set NAME=VALUE`."
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 10_000_000


@dataclass(frozen=True)
class Measures:
    """One column. Every column's `sample` is of the same rows."""

    name: str
    type: Type
    rows: int
    known: int
    distinct: int
    sample: pa.ChunkedArray = field(repr=False)
    least: Any = None
    greatest: Any = None
    # Why it cannot be read without a setting, and why it was read as text though it looks like something else.
    doubt: str | None = None
    note: str | None = None

    @property
    def gaps(self) -> int:
        return self.rows - self.known


@dataclass(frozen=True)
class MeasuredFile:
    """A file's columns, measured on the rows that have a label."""

    columns: list[Measures]
    label: Measures | None
    unlabelled: int

    @property
    def rows(self) -> int:
        return self.columns[0].rows


def measure_file(data: Path, label: str | None, options: ReadOptions, settings: Settings) -> MeasuredFile:
    """Read `data` as a source would be read, in a store that is thrown away."""
    with TemporaryDirectory(prefix="featurestore-") as folder:
        throwaway = Settings(Path(folder), memory_limit=settings.memory_limit, threads=settings.threads)
        with start_job(Backend(throwaway)) as job:
            with _offering_settings():
                snapshot = take_snapshot(data, options, job.staging, {}, job.resources)
            if not snapshot.rows:
                raise DataError(f"{data.name} has no rows.")
            paths = [job.staging.path(part.file) for part in snapshot.files]
            columns = {name: column(f"c{n}", type) for n, (name, type) in enumerate(snapshot.columns.items())}
            frame = Frame.of_files(paths, {each.id: (name, each.type) for name, each in columns.items()})
            rows = Rows(frame, {}, job.resources)
            if label is not None:
                label = _find_label(label, snapshot, data)
                rows = _labelled(rows, label, columns[label])
            found = {each.name: each for each in _measure(rows, columns, snapshot.reading)}
            return MeasuredFile([*found.values()], None if label is None else found[label], len(frame) - len(rows))


@contextmanager
def _offering_settings() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if any(f"`{name}" in str(error) for name in ReadOptions.model_fields):
            error.args = (f"{error} {HOW_TO_SET}",)
        raise


def _find_label(label: str, snapshot: Snapshot, data: Path) -> str:
    label = ColumnNames(snapshot.columns, data.name).find(label)
    if doubt := snapshot.reading["doubts"].get(label):
        raise DataError(f"the label cannot be read: {doubt} {HOW_TO_SET}")
    return label


def _labelled(rows: Rows, name: str, label: Column) -> Rows:
    missing = rows.collect({"missing": call("is_null", label)})["missing"].to_numpy()
    if missing.all():
        raise DataError(f"the label '{name}' has no values. Choose another column.")
    return replace(rows, mask=~missing) if missing.any() else rows


def _measure(rows: Rows, columns: Mapping[str, Column], reading: Mapping[str, Any]) -> Iterator[Measures]:
    needs = {name: _needs(each) for name, each in columns.items()}
    answers = iter(answer([need for each in needs.values() for need in each.values()], rows))
    sample = _sample(rows, min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(columns))).collect(columns)
    for name, each in columns.items():
        found = {measure: next(answers) for measure in needs[name]}
        if each.type == "list":
            found["distinct"] = found["distinct"].drop_null().num_rows
        remarks = {"doubt": reading["doubts"].get(name), "note": reading["notes"].get(name)}
        # A copy, since a large sample is mapped from a file that is about to be removed.
        values = pa.chunked_array([pa.concat_arrays(sample[name].chunks)])
        yield Measures(name, each.type, len(rows), sample=values, **found, **remarks)


def _needs(of: Column) -> dict[str, Need]:
    if of.type == "list":
        return {"known": Stat("count", of), "distinct": Grouped({"item": of}, {}, MOST_ITEMS + 1)}
    counts: dict[str, Need] = {"known": Stat("count", of), "distinct": Stat("count_distinct", of)}
    return counts if of.type == "string" else counts | {"least": Stat("min", of), "greatest": Stat("max", of)}


def _sample(rows: Rows, most: int) -> Rows:
    if len(rows) <= most:
        return rows
    chosen = np.zeros(len(rows), bool)
    chosen[np.random.default_rng(0).choice(len(rows), most, replace=False)] = True
    if rows.mask is None:
        return replace(rows, mask=chosen)
    mask = rows.mask.copy()
    mask[rows.mask] = chosen
    return replace(rows, mask=mask)
