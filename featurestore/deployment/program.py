"""Expressions from named fields to named results, for one row or for a frame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from featurestore.engine.tables import like
from featurestore.expr.batch import BatchProgram
from featurestore.expr.nodes import Expr, Invoke
from featurestore.expr.query import output_type
from featurestore.expr.scalar import RowProgram
from featurestore.expr.sharing import SharedWork
from featurestore.sources.fields import Field, Fields
from featurestore.sources.request_frames import columns_of, read_column, read_values

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Up to so many rows, one at a time is quicker than setting up a query.
_FEW_ROWS = 400
_BATCH_ROWS = 2**18


class Program:
    """Threads may share it."""

    def __init__(self, fields: Iterable[Field], outputs: Mapping[str, Expr], definitions: Mapping[str, Expr]) -> None:
        self.fields = Fields(fields)
        self.compute = RowProgram(outputs, definitions).run
        self._outputs, self._definitions = outputs, definitions
        graph = SharedWork(outputs, definitions)
        self._schema = pa.schema({name: output_type(node) for name, node in graph.outputs.items()})
        # A user's pandas function takes as long for one row as for many.
        self._few_rows = 1 if any(isinstance(node, Invoke) for node in graph.nodes) else _FEW_ROWS

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return self.compute(self.fields.read(row))

    def frame(self, frame: Any) -> Any:
        return like(frame, self.table(*columns_of(frame)))

    def table(self, columns: Mapping[str, Any], rows: int) -> pa.Table:
        found = self.fields.find(columns)
        given = {field: columns[found[field.name]] for field in self.fields.all}
        return self._row_by_row(given, rows) if rows <= self._few_rows or not given else self._in_batches(given, rows)

    def _row_by_row(self, given: Mapping[Field, Any], rows: int) -> pa.Table:
        values = {field.id: read_values(field, column) for field, column in given.items()}
        results = [self.compute({id: column[row] for id, column in values.items()}) for row in range(rows)]
        return pa.Table.from_pylist(results, self._schema)

    def _in_batches(self, given: Mapping[Field, Any], rows: int) -> pa.Table:
        table = pa.table({field.id: read_column(field, column) for field, column in given.items()})
        with self._database.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            starts = range(0, rows, _BATCH_ROWS)
            return pa.concat_tables([self._batch.run(table.slice(start, _BATCH_ROWS), cursor) for start in starts])

    @cached_property
    def _batch(self) -> BatchProgram:
        return BatchProgram(self._outputs, self._definitions)

    @cached_property
    def _database(self) -> DuckDBPyConnection:
        import duckdb

        return duckdb.connect(
            config={"TimeZone": "UTC", "autoinstall_known_extensions": False, "python_enable_replacements": False}
        )
