"""Aggregating a table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from featurestore.engine.keys import rank_words
from featurestore.engine.resources import Resources
from featurestore.engine.tallies import tally
from featurestore.errors import DataError
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import TEMPORAL, Type
from featurestore.transforms.needs import Aggregate

_SQL = {"count_distinct": "count(DISTINCT {})", "mean": "avg({})", "var": "var_samp({})"}
TOO_LARGE = "the train values are too large for their mean or variance to be found. Take a log first."


class Measure(NamedTuple):
    """An aggregate of a column or, with none, the count of rows."""

    agg: Aggregate
    column: str | None = None


def result_type(agg: Aggregate, of: Type | None) -> Type:
    if of is None or agg in ("count", "count_distinct"):
        return "int"
    if agg in ("min", "max"):
        return of
    if of in TEMPORAL:
        return "timestamp"
    return "int" if agg == "sum" and of != "float" else "float"


class Aggregator:
    """The table's columns have plain names. Encoded text is grouped by its rank, at a third of the cost."""

    def __init__(self, table: pa.Table, types: Mapping[str, Type]) -> None:
        self._types = types
        self._words: dict[str, pa.Array] = {}
        for position, field in enumerate(table.schema):
            if pa.types.is_dictionary(field.type):
                ranks, self._words[field.name] = rank_words(table[position])
                table = table.set_column(position, field.name, ranks)
        self._table = table

    def column(self, name: str) -> pa.ChunkedArray:
        return self._as_text(name, self._table[name])

    def aggregate(
        self, keys: Sequence[str], measures: Sequence[Measure], most: int | None, resources: Resources
    ) -> list[pa.ChunkedArray]:
        """A column for each key and then for each measure, in the order of the keys. A list's items are keys."""
        if keys and all(map(self._is_sum, measures)) and (tallied := tally(self._table, keys, measures)):
            columns = [column.slice(0, most) for column in tallied]
        else:
            columns = self._in_sql(keys, measures, most, resources)
        sources = [*keys, *(measure.column if measure.agg in ("min", "max") else None for measure in measures)]
        types = [
            *("string" if self._types[key] == "list" else self._types[key] for key in keys),
            *map(self._type, measures),
        ]
        return [
            conform(self._as_text(name, column), type)
            for name, column, type in zip(sources, columns, types, strict=True)
        ]

    def _in_sql(
        self, keys: Sequence[str], measures: Sequence[Measure], most: int | None, resources: Resources
    ) -> list[pa.ChunkedArray]:
        import duckdb

        cursor = resources.cursor
        items = ", ".join(f"unnest(list_distinct({key})) AS {key}" for key in {*keys} if self._types[key] == "list")
        source = f"(SELECT * REPLACE ({items}) FROM train)" if items else "train"
        query = f"SELECT {', '.join([*keys, *map(self._sql, measures)])} FROM {source}"
        query += f" GROUP BY {', '.join(keys)} ORDER BY {', '.join(keys)}" if keys else ""
        query += f" LIMIT {most}" if most is not None else ""
        try:
            result = cursor.register("train", self._table).sql(query).to_arrow_table()
        except duckdb.OutOfRangeException:
            raise DataError(TOO_LARGE) from None
        finally:
            cursor.unregister("train")
        assert result is not None
        return list(result.columns)

    def _is_sum(self, measure: Measure) -> bool:
        """Whether `tally` can give it."""
        of_floats = measure.agg in ("sum", "mean") and self._types.get(measure.column or "") == "float"
        return measure.agg == "count" or of_floats

    def _as_text(self, name: str | None, values: pa.ChunkedArray) -> pa.ChunkedArray:
        return pa.chunked_array([self._words[name]]).take(values) if name in self._words else values

    def _type(self, measure: Measure) -> Type:
        return result_type(measure.agg, self._types[measure.column] if measure.column else None)

    def _sql(self, measure: Measure) -> str:
        if not (value := measure.column):
            return "count(*)"
        if self._types[value] == "bool" and measure.agg not in ("min", "max"):
            value += "::INTEGER"
        sql = _SQL.get(measure.agg, measure.agg + "({})").format(value)
        return f"TRY_CAST({sql} AS BIGINT)" if self._type(measure) == "int" else sql
