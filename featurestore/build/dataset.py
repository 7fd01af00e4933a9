"""Reading a build's table."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.display import MOST_COLUMNS, fields_html, table_html
from featurestore.engine.model_frames import Levels, find_levels, for_models, model_names
from featurestore.engine.streams import in_step
from featurestore.engine.tables import to_pandas, write_file
from featurestore.errors import NotFoundError, StoreError, counted, listed, missing_package, suggest
from featurestore.expr.arrow import Mask, choose_rows, flags, whole
from featurestore.expr.plan import ROW, SPLIT, SPLITS
from featurestore.results import BuildResult
from featurestore.storage.build import Build, Locate
from featurestore.storage.files import RECOVERY, StoredFile
from featurestore.storage.manifest import BuildColumn
from featurestore.threads import ThreadBudget

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

Groups = Sequence[Sequence[StoredFile]]
_VALUES_PER_BATCH = 8_000_000
_VALUES_PER_WRITE = 2_000_000  # small enough for the allocator to reuse their memory


@dataclass(frozen=True)
class Selection:
    """Some of a table: `wanted` is what must be read to give the columns `names` of the rows in `split`."""

    groups: Groups
    locate: Locate
    wanted: list[BuildColumn]
    names: list[str]
    split: str | None

    def stream(self, size: int | None = None) -> Iterator[pa.Table]:
        size = max(size, 1) if size else max(_VALUES_PER_BATCH // len(self.wanted), 1024)
        by_group = _by_group(self.wanted).items()
        streams = [_stream_group(self.groups[group], held, self.locate, size) for group, held in by_group]
        return (_choose(_join(tables), self.split, self.names) for tables in in_step(*streams))


class TrainingData:
    """A build's table: `_split`, the `keep` columns, the features, then the label. It is read on demand."""

    def __init__(
        self,
        stored: Build,
        result: BuildResult,
        threads: int,
        on_spark: Callable[[Selection], Any] | None = None,
        check_output: Callable[[str | os.PathLike[str]], None] = lambda _: None,
    ) -> None:
        self._check_output = check_output
        self._on_spark = on_spark
        self._threads = threads
        self.stored = stored
        self.result = result

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count:,} {split}" for split, count in self.rows.items())
        return f"<{self.stored.manifest.set}, build {self.build}: {len(self.features)} features; {sizes} rows>"

    def _repr_html_(self) -> str:
        """What the table holds, and its first rows with the label in front."""
        about = {"build": self.build, "rows": self.rows, "label": self.labels, "features": self.features}
        names = [*self.labels, *self.features]
        head = next(self.batches(columns=names[:MOST_COLUMNS], size=5)).to_pylist()
        title = f"{self.stored.manifest.set}: {counted(len(self.features), 'feature')}"
        return fields_html(title, about) + table_html(head, sum(self.rows.values()), len(names))

    @property
    def build(self) -> str:
        """The build's id."""
        return self.stored.id

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows in each split."""
        return self.stored.manifest.rows

    @property
    def features(self) -> list[str]:
        """The names of the columns of X."""
        return self.stored.manifest.names("feature")

    @property
    def labels(self) -> list[str]:
        """The names of the label's columns: usually one, or none."""
        return self.stored.manifest.names("label")

    def to_arrow(self, split: str | None = None, columns: Sequence[str] | None = None) -> pa.Table:
        """The whole table, or one split. Name `_row` among `columns` to get each row's position in its source."""
        wanted, names = self._wanted(split, columns)
        read = partial(read_columns, self.stored.manifest.groups, locate=self.stored.locate, threads=self._threads)
        rows = None
        if split and len(self.rows) > 1:
            rows = flags(whole(pc.equal(read([each for each in wanted if each.name == SPLIT])[0], split)))
        return _choose(read([each for each in wanted if each.name != SPLIT or SPLIT in names], rows=rows), None, names)

    def to_pandas(self, split: str | None = None, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """As `to_arrow`. Integers and booleans that have NULLs get pandas' nullable types."""
        return to_pandas(self.to_arrow(split, columns))

    def to_polars(self, split: str | None = None, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """As `to_arrow`, but a Polars frame."""
        try:
            import polars as pl
        except ImportError:
            raise missing_package("to_polars", "polars") from None
        return pl.DataFrame(self.to_arrow(split, columns))

    def to_spark(self, split: str | None = None, columns: Sequence[str] | None = None) -> Any:
        """As `to_arrow`, but a Spark DataFrame that the executors read. Its partitions hold the rows in order."""
        assert self._on_spark
        return self._on_spark(self._select(split, columns))

    def xy(self, split: str | None = "train") -> tuple[pd.DataFrame, pd.Series | pd.DataFrame | None]:
        """The features and the label of one split, ready for scikit-learn, LightGBM and XGBoost.

        Text is a pandas category with the train rows' levels, and names lose any characters that those refuse.
        """
        table, labels = self.to_arrow(split, [*self.features, *self.labels]), self.labels
        X, y = (to_pandas(table.select(names)) for names in (self.features, labels))
        X = for_models(X, model_names(self.features), self._levels)
        return X, y[labels[0]] if len(labels) == 1 else y if labels else None

    def weights(self, split: str | None = "train") -> pd.Series | None:
        """The `sample_weight` of each row that `xy` gives, or None if the set has no `weight`."""
        name = self.stored.manifest.choices.get("weight")
        return self.to_pandas(split, [name])[name] if name else None

    def batches(
        self, split: str | None = None, columns: Sequence[str] | None = None, size: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The table in order, in bounded memory, at most `size` rows at a time."""
        for table in self._select(split, columns).stream(size):
            yield from table.combine_chunks().to_batches() if table.num_rows else ()

    def write(self, path: str | os.PathLike[str], split: str | None = None, *, exact: bool = False) -> None:
        """Save the table as Parquet or CSV, by the file's extension.

        In CSV, text that a spreadsheet would run as a formula is escaped, unless `exact` is set.
        """
        self._check_output(path)
        with ThreadBudget(self._threads) as budget:
            chosen = self._select(split, None)
            write_file(chosen.stream(max(_VALUES_PER_WRITE // len(chosen.wanted), 1024)), path, budget, exact=exact)

    @cached_property
    def _levels(self) -> Levels:
        return train_levels(self.stored)

    def _select(self, split: str | None, columns: Sequence[str] | None) -> Selection:
        return Selection(self.stored.manifest.groups, self.stored.locate, *self._wanted(split, columns), split)

    def _wanted(self, split: str | None, names: Sequence[str] | None) -> tuple[list[BuildColumn], list[str]]:
        """The columns to read, and the names of those to give."""
        by_name = {column.name: column for column in self.stored.manifest.columns}
        if split is not None and split not in self.rows:
            hint = f" It has {listed(self.rows)}." if split in SPLITS else suggest(split, self.rows)
            raise NotFoundError(f"build {self.build} has no {split} rows.{hint}")
        names = [name for name in by_name if name != ROW] if names is None else list(dict.fromkeys(names))
        if not names:
            raise NotFoundError("`columns` is empty. Name some, or leave it out to get them all.")
        for name in names:
            if name not in by_name:
                raise NotFoundError(f"build {self.build} has no column '{name}'.{suggest(name, by_name)}")
        return [by_name[name] for name in dict.fromkeys([*names, *([SPLIT] if split else [])])], names


def train_levels(build: Build) -> Levels:
    """The values that each feature of text has in a build's train rows."""
    columns = build.manifest.columns
    if not (texts := [each for each in columns if each.role == "feature" and each.type == "string"]):
        return {}
    wanted = [*texts, *(each for each in columns if each.name == SPLIT)]
    train = Selection(build.manifest.groups, build.locate, wanted, [each.name for each in texts], "train")
    return find_levels(train.stream())


def read_columns(
    groups: Groups, columns: Sequence[BuildColumn], locate: Locate, threads: int, rows: Mask | None = None
) -> pa.Table:
    """Some of a build's columns: whole, or for some `rows`, which are chosen from each file as it is read."""
    by_group = _by_group(columns)
    tasks = [(group, file, wanted) for group in by_group for file, wanted in _shares(groups[group], locate, rows)]

    def read(task: tuple[int, StoredFile, Mask | None]) -> pa.Table:
        group, file, wanted = task
        with _opened(file, locate) as parquet:
            table = parquet.read(_stored_names(by_group[group]), use_threads=len(tasks) < pa.cpu_count() <= threads)
        return _named(table if wanted is None else choose_rows(table, wanted), by_group[group])

    pieces = defaultdict(list)
    with ThreadBudget(threads) as budget:
        for (group, *_), piece in zip(tasks, budget.map(read, tasks), strict=True):
            pieces[group].append(piece)
    return _join([pa.concat_tables(each) for each in pieces.values()]).select([column.name for column in columns])


def _shares(files: Sequence[StoredFile], locate: Locate, rows: Mask | None) -> Iterator[tuple[StoredFile, Mask | None]]:
    """Each of a group's files, with its part of `rows`."""
    start = 0
    for file in files:
        if rows is None:
            yield file, None
            continue
        with _opened(file, locate) as parquet:
            stop = start + parquet.metadata.num_rows
        yield file, rows[start:stop]
        start = stop


@contextmanager
def _opened(file: StoredFile, locate: Locate) -> Iterator[pq.ParquetFile]:
    """Page checksums catch the damage that leaves no trace in a file's times, such as a failing disk's."""
    try:
        with pq.ParquetFile(locate(file), memory_map=True, page_checksum_verification=True) as parquet:
            yield parquet
    except (OSError, pa.ArrowInvalid) as error:
        raise StoreError(f"the store's file {file.path} is damaged ({error}). {RECOVERY}") from None


def _stream_group(
    files: Sequence[StoredFile], held: list[BuildColumn], locate: Locate, size: int
) -> Iterator[pa.Table]:
    for file in files:
        with _opened(file, locate) as parquet:
            for batch in parquet.iter_batches(size, columns=_stored_names(held), use_threads=False):
                yield _named(pa.table(batch), held)


def _by_group(columns: Sequence[BuildColumn]) -> dict[int, list[BuildColumn]]:
    by_group = defaultdict(list)
    for column in columns:
        by_group[column.group].append(column)
    return by_group


def _stored_names(columns: Sequence[BuildColumn]) -> list[str]:
    return list(dict.fromkeys(column.stored_as for column in columns))


def _named(table: pa.Table, columns: Sequence[BuildColumn]) -> pa.Table:
    return pa.table({column.name: table[column.stored_as] for column in columns})


def _join(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.table({name: table[name] for table in tables for name in table.column_names})


def _choose(table: pa.Table, split: str | None, names: list[str]) -> pa.Table:
    if SPLIT in table.column_names:
        table = table.set_column(table.column_names.index(SPLIT), SPLIT, table[SPLIT].cast(pa.string()))
    chosen = table.select(names)
    return chosen.filter(pc.equal(table[SPLIT], split)) if split else chosen
