"""Passes over a table's rows: surveying them, and writing their Parquet copy."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.compute.frame import BATCH_ROWS
from featurestore.compute.streams import map_ahead
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.hashing import content_hash
from featurestore.ingest.convert import convert, without
from featurestore.ingest.facts import Facts, merge
from featurestore.ingest.options import ReadOptions
from featurestore.ingest.plans import Plan, Survey, given_rules, plan_source
from featurestore.ingest.rules import Rule
from featurestore.ingest.survey import survey
from featurestore.ingest.tables import Batch, RawTable
from featurestore.names import ColumnNames

T = TypeVar("T")
_GROUP_BYTES = 2**26
_ROWS_WORTH_THREADS = 10_000


@dataclass
class Rows:
    """A table, with the values in its folders' names as more columns."""

    table: RawTable
    partition: Mapping[str, str | None]
    threads: int

    def __post_init__(self) -> None:
        own = ColumnNames(self.table.names, "")
        self.partition = {name: value for name, value in self.partition.items() if name not in own}
        self.names = [*self.table.names, *self.partition]

    def batches(self) -> Iterator[Batch]:
        for batch in self.table.batches():
            constants = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in self.partition.values()]
            yield Batch([*batch.columns, *constants], batch.numbers)

    def new_survey(self) -> Survey:
        table = self.table
        return Survey({name: {} for name in self.names}, table.layout, table.unnamed, table.is_text)

    def add_facts(self, found: Survey, batch: Batch, given: Mapping[str, Rule]) -> None:
        """Add the facts of the `given` columns in one batch."""
        columns = dict(zip(self.names, batch.columns, strict=True))

        def facts_of(name: str) -> Facts:
            is_text = self.table.is_text or name in self.partition or given[name].type not in (None, "string")
            keep = partial(batch.floats.__setitem__, name)
            return survey(without(columns[name], given[name].nulls), is_text, self._place(batch), keep)

        for name, facts in zip(given, self._map(facts_of, given, batch), strict=True):
            found.columns[name] = merge([found.columns[name], facts])
        found.rows += len(batch)

    def converted(self, batch: Batch, plan: Plan) -> pa.Table:
        columns = dict(zip(self.names, batch.columns, strict=True))

        def values_of(name: str) -> pa.Array:
            own, rule = plan[name]
            if own in batch.floats and rule.type == "float" and rule.decimal in (None, "."):
                return conform(pa.chunked_array([batch.floats[own]]), "float").chunk(0)
            return convert(own, columns[own], rule, self._place(batch))

        return pa.table(self._map(values_of, plan, batch), list(plan))

    def _map(self, work: Callable[[str], T], names: Iterable[str], batch: Batch) -> list[T]:
        return list(map_ahead(work, names, self.threads if len(batch) >= _ROWS_WORTH_THREADS else 1))

    def _place(self, batch: Batch) -> Callable[[int], str]:
        return lambda row: f"{self.table.unit} {batch.numbers[row]}"


def survey_and_write(rows: Rows, options: ReadOptions, path: Path) -> tuple[Survey, Plan | None]:
    """Survey every row, while writing a copy by the plan that the first batch suggests.

    That plan is returned if every value fitted it. It is nearly always the final one, which saves a second pass.
    """
    given, found = given_rules(rows.names, options), rows.new_survey()
    guess: Plan | None = None
    with Writer(path) as writer:
        for number, batch in enumerate(rows.batches()):
            rows.add_facts(found, batch, given)
            plan = None
            with suppress(DataError):  # if the fault is real, the final plan meets it again
                latest = plan_source({"": found}, options)[1][""] if guess or number == 0 else None
                if latest and (number == 0 or _extends(latest, guess or {})):
                    writer.write(rows.converted(batch, latest))
                    plan = latest
            guess = plan
    found.empty_rows = rows.table.empty_rows
    return found, guess


def _extends(plan: Plan, earlier: Plan) -> bool:
    """Whether `plan` gives the same values as `earlier` did, for the rows that `earlier` was made from."""

    def agrees(new: Rule, old: Rule) -> bool:
        settings = ("decimal", "currency", "date_order")
        same_settings = all(getattr(old, name) in (None, getattr(new, name)) for name in settings)
        return new.type == old.type and new.nulls == old.nulls and same_settings

    return plan.keys() == earlier.keys() and all(agrees(plan[name][1], earlier[name][1]) for name in plan)


def write(rows: Rows, plan: Plan, path: Path) -> None:
    with Writer(path) as writer:
        types = {name: ARROW_TYPES[rule.type] if rule.type else pa.null() for name, (_, rule) in plan.items()}
        writer.write(pa.schema(types).empty_table())
        for batch in rows.batches():
            writer.write(rows.converted(batch, plan))


class Writer:
    """Writes tables to one Parquet file in a thread of its own, in row groups of a useful size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._pool.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._waiting and not failure:
                self._flush()
            self._writing.result()
        finally:
            self._pool.shutdown()
            if self._file:
                self._file.close()

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        rows, size = sum(map(len, self._waiting)), sum(one.get_total_buffer_size() for one in self._waiting)
        if rows >= BATCH_ROWS or size >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        table, self._waiting = pa.concat_tables(self._waiting), []
        self._writing.result()
        if not self._file:
            text = [field.name for field in table.schema if field.type == pa.string()]
            # Floats hardly compress, and trying takes longer than writing them.
            packed = {field.name: "snappy" for field in table.schema if field.type != pa.float64()}
            self._file = pq.ParquetWriter(
                self._path,
                table.schema,
                use_dictionary=text,
                compression=packed,
                write_statistics=False,
                write_batch_size=2**16,
                max_rows_per_page=2**16,
            )
        self._writing = self._pool.submit(self._file.write_table, table)


def hash_values(path: Path) -> str:
    """The SHA-256 of the values in one of our copies, whatever bytes the Parquet writer chose."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        digests = {name: [hashlib.sha256() for _ in range(5)] for name in file.schema_arrow.names}
        for batch in file.iter_batches(BATCH_ROWS):
            for name, values in zip(batch.column_names, batch.columns, strict=True):
                for digest, part in zip(digests[name], _streams(values), strict=False):
                    digest.update(part)
    return content_hash([[name, *(digest.hexdigest() for digest in own)] for name, own in digests.items()])


def _streams(values: pa.Array) -> Iterator[bytes]:
    """Runs of bytes that together define the values, and that do not depend on where batches end."""
    yield np.asarray(values.is_valid()).tobytes()
    values = values.drop_null()
    if pa.types.is_list(values.type):
        yield np.asarray(values.value_lengths()).tobytes()
        yield from _streams(values.flatten())
    elif values.type == pa.string():
        yield np.asarray(pc.binary_length(values)).tobytes()
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "")
        yield joined[0].as_buffer().to_pybytes()
    elif len(values):
        yield np.asarray(values).tobytes()
