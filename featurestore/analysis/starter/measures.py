"""What a data file's columns are like: exact counts, a bounded sample of their values, and what those show."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.build.job import start_job
from featurestore.build.ranking.association import Contingency
from featurestore.build.ranking.columns import mean_ranks, sample
from featurestore.definitions.reading import ReadOptions
from featurestore.engine.answers import answer
from featurestore.engine.frame import Frame
from featurestore.engine.keys import group_numbers
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr import NUMERIC, Column, Type, call, column
from featurestore.names import ColumnNames
from featurestore.settings import Settings
from featurestore.sources.columns import column_of
from featurestore.sources.frames import arrow_of, frame_columns
from featurestore.sources.snapshots import take_snapshot
from featurestore.storage.backend import Backend
from featurestore.storage.manifest import Snapshot
from featurestore.transforms.needs import Grouped, Need, Stat

# The items of a list column are counted no further than this.
MOST_ITEMS = 50
HOW_TO_SET = "Give `init` a setting with `--set NAME=VALUE`."
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 10_000_000


@dataclass(frozen=True, eq=False)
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

    file: str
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
            labels = None if label is None else found[label]
            return MeasuredFile(data.name, [*found.values()], labels, len(frame) - len(rows))


def as_parquet(frame: Any) -> bytes:
    """A pandas, Polars or Arrow frame as a file, which definitions can name."""

    def values(column: Any) -> Any:
        if (held := arrow_of(column)) is not None:
            return held
        return column_of([None if type(cell) is float and cell != cell else cell for cell in column.tolist()])

    if not (named := frame_columns(frame)):
        raise DataError("the frame has no columns.")
    table = pa.table([values(column) for _, column in named], [name for name, _ in named])
    pq.write_table(table, content := pa.BufferOutputStream())
    return bytes(content.getvalue())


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
    every = np.ones(len(rows), bool) if rows.mask is None else rows.mask
    some = replace(rows, mask=sample(every, min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(columns)), 1)).collect(columns)
    for name, each in columns.items():
        found = {measure: next(answers) for measure in needs[name]}
        if each.type == "list":
            found["distinct"] = found["distinct"].drop_null().num_rows
        remarks = {"doubt": reading["doubts"].get(name), "note": reading["notes"].get(name)}
        # A copy, since a large sample is mapped from a file that is about to be removed.
        values = pa.chunked_array([pa.concat_arrays(some[name].chunks)])
        yield Measures(name, each.type, len(rows), sample=values, **found, **remarks)


def _needs(of: Column) -> dict[str, Need]:
    if of.type == "list":
        return {"known": Stat("count", of), "distinct": Grouped({"item": of}, {}, MOST_ITEMS + 1)}
    counts: dict[str, Need] = {"known": Stat("count", of), "distinct": Stat("count_distinct", of)}
    return counts if of.type == "string" else counts | {"least": Stat("min", of), "greatest": Stat("max", of)}


FEW_CATEGORIES = 15
# Fewer values than this show no pattern, and may all fall outside train.
FEW_VALUES = 10
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|code|zip|zipcode|postcode))$|[a-z](Id|ID|Code)$")
_WORDS_OF_TEXT = 4
_YEARS = range(1500, 2200)


def is_code(column: Measures) -> bool:
    """Whether its name says that it holds codes, as `shop_id` and `zip` do."""
    return bool(_CODE_NAME.search(column.name))


def is_category(column: Measures) -> bool:
    """Whether its values are names, even if they are written as numbers."""
    return column.type in ("string", "bool") or (column.type == "int" and is_code(column))


def is_identifier(column: Measures) -> bool:
    if column.known <= FEW_VALUES:
        return column.distinct == column.known and is_code(column)
    if is_category(column):
        return column.distinct >= 0.9 * column.known
    if column.type != "int" or column.distinct < column.known or (column.least in _YEARS and column.greatest in _YEARS):
        return False
    if column.name.endswith("ID"):
        return True
    # Measurements that were packed so closely would repeat.
    return bool(column.greatest - column.least < (2 if column.known > 100 else 1) * column.known)


def is_free_text(column: Measures) -> bool:
    if column.type != "string" or column.distinct <= FEW_CATEGORIES or column.distinct < column.known / 10:
        return False
    return words(column) >= _WORDS_OF_TEXT


def words(column: Measures) -> float:
    """The mean number of words in a text, counted between spaces so that the parts of a code are one."""
    return float(pc.mean(pc.count_substring_regex(column.sample, r"\S*\pL\pL\S*")).as_py() or 0)


def is_misread(column: Measures) -> bool:
    """Whether it is amounts that leading zeros have kept as text, rather than codes."""
    return (
        bool(column.note) and column.distinct > FEW_CATEGORIES and not pc.all(pc.utf8_is_digit(column.sample)).as_py()
    )


def varying_parts(column: Measures) -> list[str]:
    """The parts of a date or a time that are not the same in every row."""

    def varying(*parts: str) -> list[str]:
        return [part for part in parts if pc.count_distinct(getattr(pc, part)(times)).as_py() > 1]

    times = column.sample.cast(pa.timestamp("us"))
    parts = varying("year", "month", "day", "day_of_week", "hour")
    if "day" not in parts:  # the weekday of the first of a month means nothing
        parts = [part for part in parts if part != "day_of_week"]
    return parts or ["minute", "second"]


def nearly_equals(column: Measures, label: Measures) -> bool:
    """Whether it orders the rows as the label does, or its values or its gaps group them as the label's do."""
    if column.rows < 2 * FEW_VALUES or label.distinct < 2:
        return False
    if column.type in NUMERIC and label.type in NUMERIC and abs(_rank_correlation(column, label)) >= 0.98:
        return True
    classes = group_numbers([label.sample])
    if not 0 < classes.max() < len(classes) / 2:
        return False
    groupings = [column.sample, column.sample.is_null()] if column.gaps else [column.sample]
    return any(Contingency(classes, group_numbers([each])).agreement() >= 0.9 for each in groupings)


def _rank_correlation(column: Measures, label: Measures) -> float:
    pairs = [
        np.asarray(each.sample.filter(column.sample.is_valid()).to_numpy(), np.float64) for each in (column, label)
    ]
    if len(pairs[0]) < 2 * FEW_VALUES or any(each.min() == each.max() for each in pairs):
        return 0.0
    return float(np.corrcoef(mean_ranks(pairs[0]), mean_ranks(pairs[1]))[0, 1])
