"""Answers transforms' needs from the train rows. Needs that read the same columns share one pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.errors import DataError
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import DRAW, Column, Expr
from featurestore.expr.types import Type
from featurestore.offline.rows import Rows, Train
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

__all__ = ["Train", "answer"]

_SQL = {"count_distinct": "count(DISTINCT {})", "mean": "avg({})", "var": "var_samp({})"}
_VALUES_PER_PASS = 2_000_000


def answer(needs: Sequence[Need], train: Rows) -> list[Any]:
    """The answer to each need, in order."""
    answers: dict[int, Any] = {}

    def run(positions: list[int]) -> None:
        found = _Pass([needs[position] for position in positions], train).answers()
        answers.update(zip(positions, found, strict=True))

    train.resources.map(run, _passes(needs, len(train)))
    return [answers[position] for position in range(len(needs))]


def _identity(expr: Expr) -> Hashable:
    return expr.id if isinstance(expr, Column) else expr


def _reads(need: Need) -> list[Expr]:
    match need:
        case Stat(of=None):
            return []
        case Stat(of=Expr() as of) | Quantiles(of=of):
            return [of]
        case Grouped():
            return [*need.keys.values(), *(stat.of for stat in need.stats.values() if stat.of)]
        case Sample():
            return [*need.columns.values(), DRAW]
        case Moments():
            return list(need.of)
    raise TypeError(need)


def _passes(needs: Sequence[Need], rows: int) -> list[list[int]]:
    """Positions of needs, by pass. On few rows a pass costs more than its columns, so one takes many."""
    by_column: dict[Hashable, list[int]] = defaultdict(list)
    for position, need in enumerate(needs):
        by_column[next(map(_identity, _reads(need)), None)].append(position)
    shared = list(by_column.values())
    width = min(max(_VALUES_PER_PASS // max(rows, 1), 1), 32)
    return [[p for group in shared[start : start + width] for p in group] for start in range(0, len(shared), width)]


class _Pass:
    """The train values that some needs read, and the answers from them."""

    def __init__(self, needs: Sequence[Need], train: Rows) -> None:
        reads = {_identity(expr): expr for need in needs for expr in _reads(need)}
        self._needs = needs
        self._train = train
        self._names = {identity: f"c{number}" for number, identity in enumerate(reads)}
        self._table = train.collect({self._name(expr): expr for expr in reads.values()}) if reads else None

    def answers(self) -> list[Any]:
        stats = [need for need in self._needs if isinstance(need, Stat) and need.of and not _is_plain_median(need)]
        row = self._aggregate({}, {str(n): stat for n, stat in enumerate(stats)}).to_pylist()[0] if stats else {}
        known = dict(zip(stats, row.values(), strict=True))
        return [known[need] if isinstance(need, Stat) and need in known else self._answer(need) for need in self._needs]

    def _answer(self, need: Need) -> Any:
        match need:
            case Stat(of=None):
                return len(self._train)
            case Stat(of=Expr() as of):
                return found[0] if (found := _quantiles(self._numbers(of), [0.5])) else None
            case Quantiles():
                return _quantiles(self._numbers(need.of), need.at)
            case Grouped():
                return self._aggregate(need.keys, need.stats, need.most)
            case Sample():
                return _sample(self._select([*need.columns.values(), DRAW]), need)
            case Moments():
                return _moments(self._select(need.of))

    def _name(self, expr: Expr) -> str:
        return self._names[_identity(expr)]

    def _select(self, exprs: Iterable[Expr]) -> pa.Table:
        assert self._table is not None
        return self._table.select([self._name(expr) for expr in exprs])

    def _numbers(self, expr: Expr) -> NDArray[np.float64]:
        chunks = self._select([expr])[0].drop_null().chunks
        return np.concatenate([np.empty(0), *(chunk.to_numpy(zero_copy_only=False) for chunk in chunks)])

    def _aggregate(self, keys: dict[str, Expr], stats: dict[str, Stat], most: int | None = None) -> pa.Table:
        items = {self._name(key) for key in keys.values() if key.type == "list"}
        unnested = ", ".join(f"unnest(list_distinct({name})) AS {name}" for name in items)
        source = f"(SELECT * REPLACE ({unnested}) FROM train)" if items else "train"
        groups = ", ".join(self._name(key) for key in keys.values())
        query = f"SELECT {', '.join(filter(None, [groups, *map(self._sql, stats.values())]))} FROM {source}"
        query += f" GROUP BY {groups} ORDER BY {groups}" if keys else ""
        query += f" LIMIT {most + 1}" if most is not None else ""
        cursor = self._train.resources.cursor
        try:
            result = cursor.register("train", self._table).sql(query).to_arrow_table()
        except duckdb.OutOfRangeException:
            raise DataError(
                "the train values are too large for their variance to be a number. Take a log first."
            ) from None
        finally:
            cursor.unregister("train")
        types = [*("string" if key.type == "list" else key.type for key in keys.values()), *map(_type, stats.values())]
        assert result is not None
        columns = [conform(column, type) for column, type in zip(result.columns, types, strict=True)]
        return pa.table(columns, names=[*keys, *stats])

    def _sql(self, stat: Stat) -> str:
        if stat.of is None:
            return "count(*)"
        value = self._name(stat.of)
        if stat.of.type == "bool" and stat.agg not in ("min", "max"):
            value += "::INTEGER"
        sql = _SQL.get(stat.agg, stat.agg + "({})").format(value)
        return f"TRY_CAST({sql} AS BIGINT)" if _type(stat) == "int" else sql


def _is_plain_median(stat: Stat) -> bool:
    """NumPy selects a median of numbers several times faster than DuckDB."""
    return stat.agg == "median" and _type(stat) == "float"


def _type(stat: Stat) -> Type:
    if stat.of is None or stat.agg in ("count", "count_distinct"):
        return "int"
    if stat.agg in ("min", "max"):
        return stat.of.type
    if stat.of.type in ("date", "timestamp"):
        return "timestamp"
    return "int" if stat.agg == "sum" and stat.of.type != "float" else "float"


def _quantiles(values: NDArray[np.float64], at: Sequence[float]) -> list[float] | None:
    """As `np.quantile`, which is several times slower because it selects many ranks without SIMD."""
    if not len(values):
        return None
    position = np.asarray(at) * (len(values) - 1)
    below = position.astype(np.intp)
    if len(at) == 1:
        values.partition(below[0])
        rest = values[below[0] + 1 :]
        low, high = values[below], rest.min(keepdims=True) if len(rest) else values[below]
    else:
        values.sort()
        low, high = values[below], values[np.minimum(below + 1, len(values) - 1)]
    share, step = position - below, high - low
    return [float(q) for q in np.where(share < 0.5, low + step * share, high - step * (1 - share))]


def _sample(table: pa.Table, need: Sample) -> pa.Table:
    table = table.rename_columns([*need.columns, DRAW.id]).drop_null()
    if table.num_rows > need.most:
        draws = table[DRAW.id].to_numpy()
        table = table.filter(draws <= np.partition(draws, need.most - 1)[need.most - 1]).slice(0, need.most)
    return table.drop_columns(DRAW.id)


def _moments(table: pa.Table) -> tuple[int, NDArray[np.float64], NDArray[np.float64]]:
    """Merges each batch's centred products, which keeps the digits that a sum of squares would lose."""
    count, mean, products = 0, np.zeros(table.num_columns), np.zeros((table.num_columns,) * 2)
    for batch in table.to_batches(max(_VALUES_PER_PASS // table.num_columns, 1)):
        if not (batch := batch.drop_null()).num_rows:
            continue
        values = np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns], dtype=np.float64)
        # Measured from the first row, a constant column is exactly zero.
        origin = values[:, 0].copy()
        values -= origin[:, None]
        offset = values.mean(axis=1)
        values -= offset[:, None]
        shift, total = origin + offset - mean, count + batch.num_rows
        products += values @ values.T + np.outer(shift, shift) * (count * batch.num_rows / total)
        mean += shift * (batch.num_rows / total)
        count = total
    return count, mean, products / max(count - 1, 1)
