"""Aggregates by group, in memory that grows with the groups and not with the rows.

An `Aggregation` turns any rows into a partial result: a table with a row for each group. Partial results merge, so the
local engine works through a large frame in runs, and Spark shuffles groups rather than rows. Medians and distinct
counts have no partial result. DuckDB sorts or hashes their values, and spills them to disk as it must.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.keys import Groups, SortedCodes, first_of_each, group_numbers, ordinals, take_rising
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.engine.statistics import MomentSums, interpolate
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, blocks, conform, flags, known_numbers, masked, slots, whole
from featurestore.expr.nodes import TEMPORAL, Expr, Type, identity
from featurestore.threads import ONE_THREAD, ThreadBudget
from featurestore.transforms.needs import Grouped, Stat

_LOW_BITS = 2**32 - 1
# Grouping holds about as much for each row as so many more columns would.
_WORKING_COLUMNS = 4


def is_mergeable(stat: Stat) -> bool:
    return stat.agg not in ("count_distinct", "median")


def result_type(stat: Stat) -> Type:
    if stat.of is None or stat.agg in ("count", "count_distinct"):
        return "int"
    if stat.agg in ("min", "max"):
        return stat.of.type
    if stat.of.type in TEMPORAL:
        return "timestamp"
    return "int" if stat.agg == "sum" and stat.of.type != "float" else "float"


class Aggregation:
    """Answers some `Grouped` needs together. Those with the same keys share a partial result, and all share one read.

    A partial result has the keys, the count of `rows`, and columns named like `c3.high`: a state of the column `c3`.
    """

    def __init__(self, needs: Sequence[Grouped]) -> None:
        self.needs = needs
        reads = [expr for need in needs for expr in (*need.keys.values(), *(s.of for s in need.stats.values())) if expr]
        distinct = {identity(expr): expr for expr in reads}
        self._names = {key: f"c{number}" for number, key in enumerate(distinct)}
        self.columns = {self._name(expr): expr for expr in distinct.values()}
        # For each grouping, which is its key columns and the most groups to keep, the states of each column.
        self._states: dict[tuple[tuple[str, ...], int | None], dict[str, set[str]]] = {}
        for need in needs:
            states = self._states.setdefault(self._grouping(need), {})
            for stat in need.stats.values():
                if stat.of:
                    states.setdefault(self._name(stat.of), set()).add(_state_for(stat))

    def partial(self, train: Rows) -> list[pa.Table]:
        """A partial result for each grouping."""
        found: list[pa.Table] = []
        for parts in train.runs(len(self.columns) + _WORKING_COLUMNS):
            new = self.partial_of(train.collect(self.columns, parts, encoded=True), train.resources.budget)
            if found:
                pa.default_memory_pool().release_unused()  # NumPy cannot reuse what Arrow has freed
            found = self.merge([found, new]) if found else new
        return found

    def partial_of(self, table: pa.Table, budget: ThreadBudget = ONE_THREAD) -> list[pa.Table]:
        """As `partial`, for a table of the values of `columns`."""
        codes, found = cache(lambda name: SortedCodes.of(table[name], budget)), []
        for (keys, most), wanted in self._states.items():
            rows = _by_item(table, keys)
            groups = Groups([codes(key) if rows is table else SortedCodes.of(rows[key]) for key in keys], len(rows))
            states = {"rows": groups.rows}
            for name, kinds in wanted.items():
                states |= {f"{name}.{state}": each for state, each in _partial(rows[name], kinds, groups).items()}
            found.append(_as_table(groups, states, most))
        return found

    def merge(self, partials: Iterable[Sequence[pa.Table]]) -> list[pa.Table]:
        """The partial results of all the rows, from those of several sets of rows."""
        merged = []
        for (keys, most), tables in zip(self._states, zip(*partials, strict=True), strict=True):
            table = pa.concat_tables(tables)
            groups = Groups([*map(SortedCodes.of, table.columns[: len(keys)])], len(table))
            merged.append(_as_table(groups, _merge_states(table, groups), most))
        return merged

    def finish(self, partials: Sequence[pa.Table], train: Rows | None = None) -> list[pa.Table]:
        """The answer to each need. Aggregates that are not mergeable read the `train` rows again."""
        by_grouping, answers = dict(zip(self._states, partials, strict=True)), []
        for need in self.needs:
            table = by_grouping[self._grouping(need)]
            columns = dict(zip(need.keys, table.columns, strict=False))
            for label, stat in need.stats.items():
                if not stat.of:
                    values = table["rows"]
                elif is_mergeable(stat):
                    values = _finish(stat, _states_of(table, self._name(stat.of)))
                else:
                    assert train is not None
                    values = _from_all_values(need, stat, table[f"{self._name(stat.of)}.count"].to_numpy(), train)
                columns[label] = conform(pa.chunked_array([whole(values)]), result_type(stat))
            answers.append(pa.table(columns))
        return answers

    def _name(self, expr: Expr) -> str:
        return self._names[identity(expr)]

    def _grouping(self, need: Grouped) -> tuple[tuple[str, ...], int | None]:
        return tuple(map(self._name, need.keys.values())), None if need.most is None else need.most + 1


def _state_for(stat: Stat) -> str:
    """What must be kept of a column's values, besides their count."""
    if stat.agg in ("sum", "mean"):
        return "sum" if result_type(stat) == "float" else "whole"
    return {"var": "squares", "var_pop": "squares", "min": "min", "max": "max"}.get(stat.agg, "count")


def _by_item(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Where a key is a list, a row for each of its distinct items that is not NULL."""
    for key in (key for key in dict.fromkeys(keys) if pa.types.is_list(table[key].type)):
        lists = whole(table[key])
        pairs = pa.table({"row": pc.list_parent_indices(lists), "item": lists.flatten()}).drop_null()
        pairs = pairs.filter(first_of_each(group_numbers(pairs.columns)))
        others = table.drop_columns(key)
        table = others.take(pairs["row"]).append_column(key, pairs["item"]) if others.num_columns else pairs.select([1])
        table = table.rename_columns([*others.column_names, key])
    return table


def _as_table(groups: Groups, states: Mapping[str, Any], most: int | None) -> pa.Table:
    keys = {f"key{number}": values[:most] for number, values in enumerate(groups.keys)}
    return pa.table(keys | {name: take_rising(values, groups.filled[:most]) for name, values in states.items()})


def _states_of(table: pa.Table, name: str) -> dict[str, pa.Array]:
    prefix = f"{name}."
    return {each.removeprefix(prefix): whole(table[each]) for each in table.column_names if each.startswith(prefix)}


def _known(column: pa.ChunkedArray, groups: Groups) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """The cells and the numbers of the rows that are not NULL, a block at a time. Times are in microseconds."""
    for block in blocks(len(column)):
        values, cells = column[block], groups.cell[block].astype(np.int64, copy=False)
        values = whole(conform(values, "timestamp") if pa.types.is_temporal(column.type) else values)
        yield cells.compress(flags(values.is_valid())) if values.null_count else cells, known_numbers(values)


def _count(column: pa.Array | pa.ChunkedArray, groups: Groups) -> Ints:
    """How many values of each cell are not NULL."""
    if not column.null_count:
        return groups.rows
    return groups.rows - np.bincount(groups.cell.compress(flags(whole(column.is_null()))), minlength=groups.size)


def _partial(column: pa.ChunkedArray, kinds: set[str], groups: Groups) -> dict[str, Any]:
    """The states of one column, for each cell."""
    count = _count(column, groups)
    states: dict[str, Any] = {"count": count}
    if kinds & {"sum", "squares"}:
        order = 2 if "squares" in kinds else 1
        states |= _as_states(MomentSums.partial_by_group(lambda: _known(column, groups), count, order))
    if "whole" in kinds:  # Integers are summed exactly, in halves that cannot overflow.
        upper, lower = states["upper"], states["lower"] = np.zeros((2, groups.size), np.int64)
        for cells, numbers in _known(column, groups):
            values = numbers.astype(np.int64, copy=False)
            np.add.at(upper, cells, values >> 32)
            np.add.at(lower, cells, values & _LOW_BITS)
    return states | {kind: _extreme(kind, column, groups) for kind in ("min", "max") if kind in kinds}


def _merge_states(table: pa.Table, groups: Groups) -> dict[str, Any]:
    merged: dict[str, Any] = {"rows": _add(table["rows"].to_numpy(), groups)}
    for name in (each.removesuffix(".count") for each in table.column_names if each.endswith(".count")):
        states = _states_of(table, name)
        pooled = _as_states(_as_moments(states).pooled(groups.cell, groups.size)) if "high" in states else {}
        for state, values in states.items():
            if state in ("min", "max"):
                pooled[state] = _extreme(state, values, groups)
            elif state not in pooled:
                pooled[state] = _add(slots(values), groups)
            merged[f"{name}.{state}"] = pooled[state]
    return merged


def _finish(stat: Stat, states: Mapping[str, pa.Array]) -> pa.Array:
    if stat.agg in ("count", "min", "max"):
        return states[stat.agg]
    if _state_for(stat) == "whole":
        count, upper, lower = (slots(states[name]) for name in ("count", "upper", "lower"))
        if stat.agg == "mean":  # of times: long division, to the nearest microsecond
            quotient, rest = np.divmod(upper, divisor := np.maximum(count, 1))
            return pa.array((quotient << 32) + ((rest << 32) + lower + divisor // 2) // divisor, mask=count == 0)
        upper = upper + (lower >> 32)
        overflowed = (upper < LOWEST >> 32) | (upper > HIGHEST >> 32)
        return pa.array(upper << 32 | lower & _LOW_BITS, mask=(count == 0) | overflowed)
    return pa.array(finish_moments(stat.agg, _as_moments(states)))


def finish_moments(agg: str, moments: MomentSums) -> NDArray[np.float64]:
    """The `sum`, `mean`, `var` or `var_pop` of each group."""
    if agg in ("sum", "mean"):
        return moments.sum() if agg == "sum" else moments.mean()
    return moments.variance(ddof=int(agg == "var"))


def _as_states(moments: MomentSums) -> dict[str, Any]:
    squares = {"squares": moments.central[0]} if len(moments.central) else {}
    return {"count": moments.count, "high": moments.high, "low": moments.low, **squares}


def _as_moments(states: Mapping[str, pa.Array]) -> MomentSums:
    count, high, low = (slots(states[name]) for name in ("count", "high", "low"))
    return MomentSums(
        count, high, low, slots(states["squares"])[None] if "squares" in states else np.empty((0, len(low)))
    )


def _add(integers: Ints, groups: Groups) -> Ints:
    np.add.at(totals := np.zeros(groups.size, np.int64), groups.cell, integers)
    return totals


def _extreme(kind: str, column: pa.Array | pa.ChunkedArray, groups: Groups) -> pa.Array:
    """The `min` or the `max` of each cell, for values of any type."""
    cells, values, counts = groups.cell, whole(column), _count(column, groups)
    if values.null_count:
        cells, values = cells.compress(flags(values.is_valid())), values.drop_null()
    if not len(values):
        return pa.nulls(groups.size, values.type)
    ranks, restore = ordinals(values)
    choose, start = (np.minimum, ranks.max()) if kind == "min" else (np.maximum, ranks.min())
    best = np.full(groups.size, start)
    for block in blocks(len(cells)):
        choose.at(best, cells[block], ranks[block])
    return masked(restore(best), counts > 0)


def _from_all_values(need: Grouped, stat: Stat, counts: Ints, train: Rows) -> pa.Array | pa.ChunkedArray:
    """The median or the distinct count of each group. `counts` says how many values each has."""
    assert stat.of
    keys: dict[str, Expr] = {f"key{number}": key for number, key in enumerate(need.keys.values())}
    table = _by_item(train.collect({**keys, "x": stat.of}), list(keys))
    if not len(table):
        return pa.array(counts) if stat.agg == "count_distinct" else pa.nulls(len(counts))
    if stat.agg == "count_distinct":
        query = "SELECT count(x) FROM (SELECT DISTINCT * FROM rows)"
        query += f" GROUP BY {', '.join(keys)} ORDER BY {', '.join(keys)}" if keys else ""
        return pa.chunked_array(_query(query, table, train.resources))[: len(counts)]
    is_time, sizes = stat.of.type in TEMPORAL, counts[counts > 0]
    value = "epoch_us(x)" if is_time else "x::DOUBLE"
    query = f"SELECT {value} FROM rows WHERE x IS NOT NULL ORDER BY {', '.join([*keys, 'x'])}"
    middles = (np.cumsum(sizes) - sizes)[:, None] + np.stack([(sizes - 1) // 2, sizes // 2], axis=1)
    low, high = _pick(_query(query, table, train.resources), middles.ravel()).reshape(-1, 2).T
    medians = pa.array(low + (high - low + 1) // 2 if is_time else interpolate(low, high, 0.5))
    return medians.take(pa.array(np.cumsum(counts > 0) - 1, mask=counts == 0))


def _query(query: str, rows: pa.Table, resources: Resources) -> Iterable[pa.Array]:
    """The one column of a query on the table `rows`, a batch at a time."""
    pa.default_memory_pool().release_unused()  # or what Arrow has freed would be held beside DuckDB's share
    with resources.new_cursor() as cursor:
        yield from (batch[0] for batch in cursor.register("rows", rows).sql(query).to_arrow_reader(BATCH_ROWS))


def _pick(batches: Iterable[pa.Array], positions: Ints) -> NDArray[Any]:
    """The values at some rising positions of a stream."""
    picked, start = [np.empty(0, np.int64)], 0
    for batch in batches:
        first, last = np.searchsorted(positions, [start, start + len(batch)])
        picked.append(slots(batch)[positions[first:last] - start])
        start += len(batch)
    return np.concatenate(picked)
