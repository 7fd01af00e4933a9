"""Aggregates that can be merged. Each task aggregates its own stretch, so Spark is handed groups rather than rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark.sql import Column as SparkColumn
from pyspark.sql import Window
from pyspark.sql import functions as sql

from featurestore.engine.aggregates import result_type
from featurestore.engine.spark.tasks import by_position, collect
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.nodes import TEMPORAL, Expr, Type, identity
from featurestore.transforms.needs import Aggregate, Grouped, Stat

if TYPE_CHECKING:
    from featurestore.engine.spark.engine import SparkEngine


def type_of(stat: Stat) -> Type:
    return result_type(stat.agg, stat.of.type if stat.of else None)


def is_mergeable(stat: Stat) -> bool:
    """A mean of times is not, since each part of it would be rounded."""
    if stat.of and stat.of.type in TEMPORAL:
        return stat.agg in ("count", "min", "max")
    return stat.agg not in ("count_distinct", "median")


def aggregate(
    engine: SparkEngine, keys: Sequence[Expr], stats: Sequence[Stat], most: int | None
) -> list[pa.ChunkedArray]:
    """A column for each key and then for each aggregate of the train rows, in the order of the keys."""
    merger = _Merger(len(keys))
    merged = [merger.merged(stat).alias(f"s{number}") for number, stat in enumerate(stats)]
    need = Grouped(dict(zip(merger.keys, keys, strict=True)), dict(merger.partials.values()), most)
    reads = [*keys, *(stat.of for stat in stats if stat.of)]
    key_types: list[Type] = ["string" if key.type == "list" else key.type for key in keys]
    schema = by_position(ARROW_TYPES[type] for type in [*key_types, *map(type_of, need.stats.values())])
    rows = engine.tables(lambda local: local.answer([need], reads)[0], reads, schema)
    if keys:  # the default of 200 partitions would cost each task more than its groups do
        rows = rows.repartition(engine.tasks.enough_for(len(engine)), *merger.keys)
    if merger.windows:
        rows = rows.withColumns(merger.windows)
    groups = rows.groupBy(*merger.keys).agg(*merged or [sql.count("*")])
    if most is not None:
        groups = groups.orderBy(*map(sql.asc_nulls_last, merger.keys)).limit(most + 1)
    table = in_order(collect(groups), merger.keys)
    return [conform(table[place], type) for place, type in enumerate([*key_types, *map(type_of, stats)])]


def in_order(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    return table.sort_by([(key, "ascending") for key in keys]) if keys else table


class _Merger:
    """Says how to merge each aggregate, and notes the partial ones that it takes."""

    def __init__(self, keys: int) -> None:
        self.keys = [f"c{number}" for number in range(keys)]
        self.partials: dict[Hashable, tuple[str, Stat]] = {}
        self.windows: dict[str, SparkColumn] = {}

    def merged(self, stat: Stat) -> SparkColumn:
        def part(agg: Aggregate) -> SparkColumn:
            name = f"c{len(self.keys) + len(self.partials)}"
            return sql.col(self.partials.setdefault((agg, identity(stat.of)), (name, Stat(agg, stat.of)))[0])

        match stat.agg:
            case "min":
                return sql.min(part("min"))
            case "max":
                return sql.max(part("max"))
            case "count":
                return sql.sum(part("count"))
            case "sum":
                overflowed = sql.max(part("sum").isNull() & (part("count") > 0))
                return sql.when(~overflowed, sql.try_sum(part("sum")))
            case "mean":
                total = sql.coalesce(part("sum").cast("double"), part("mean") * part("count"))
                return sql.try_divide(sql.sum(total), sql.sum(part("count")))
        # Measured from one of the parts' means, which keeps the digits that a sum of squares would lose.
        count, name = part("count"), f"offset{len(self.windows)}"
        self.windows[name] = part("mean") - sql.min(part("mean")).over(Window.partitionBy(*self.keys))
        total, offset = sql.sum(count), sql.col(name)
        squares = sql.sum(count * (part("var_pop") + offset**2)) - sql.try_divide(sql.sum(count * offset) ** 2, total)
        squares = sql.when(sql.min(part("min")) == sql.max(part("max")), 0.0).otherwise(squares)
        return sql.try_divide(squares, total - 1 if stat.agg == "var" else total)
