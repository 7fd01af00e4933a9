"""Counts, sums and means by group, added up over stretches of the rows. Memory then grows only with the groups."""

from dataclasses import replace
from typing import TypeGuard

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.aggregates import Aggregator, Measure
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import conform, type_from_arrow
from featurestore.transforms.needs import Grouped, Need, Stat


def adds_up(need: Need) -> TypeGuard[Grouped]:
    return isinstance(need, Grouped) and all(
        stat.agg == "count" or (stat.agg in ("sum", "mean") and stat.of and stat.of.type == "float")
        for stat in need.stats.values()
    )


class Totals:
    """Answers `need`, given the answer to `partial` for each stretch."""

    def __init__(self, need: Grouped, resources: Resources) -> None:
        self._need, self._resources = need, resources
        self._keys = [f"key{number}" for number in range(len(need.keys))]
        stats = {}
        for number, stat in enumerate(need.stats.values()):
            stats[f"count{number}"] = Stat("count", stat.of)
            if stat.agg != "count":
                stats[f"sum{number}"] = Stat("sum", stat.of)
        self.partial = replace(need, keys=dict(zip(self._keys, need.keys.values(), strict=True)), stats=stats)
        self._table: pa.Table | None = None

    def add(self, table: pa.Table) -> None:
        if self._table is not None:
            table = self._added_up(pa.concat_tables([self._table, table]))
        # A sum that overflowed is NULL, which adding would skip. As an infinity it stays lost.
        for name in (name for name in table.column_names if name.startswith("sum")):
            lost = pc.and_(table[name].is_null(), pc.greater(table[name.replace("sum", "count")], 0))
            table = table.set_column(table.column_names.index(name), name, pc.if_else(lost, float("inf"), table[name]))
        self._table = table

    def answer(self) -> pa.Table:
        table = self._table
        assert table is not None
        columns = dict(zip(self._need.keys, table.columns, strict=False))
        for number, (name, stat) in enumerate(self._need.stats.items()):
            columns[name] = count = table[f"count{number}"]
            if stat.agg != "count":
                total = table[f"sum{number}"]
                columns[name] = conform(
                    pc.divide(total, count.cast("double")) if stat.agg == "mean" else total, "float"
                )
        return pa.table(columns)

    def _added_up(self, table: pa.Table) -> pa.Table:
        aggregator = Aggregator(table, {field.name: type_from_arrow(field.type) for field in table.schema})
        sums = [Measure("sum", name) for name in self.partial.stats]
        most = None if self._need.most is None else self._need.most + 1
        return pa.table(aggregator.aggregate(self._keys, sums, most, self._resources), names=table.column_names)
