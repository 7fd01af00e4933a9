"""Answers transforms' needs from the train rows. Needs that read the same columns share one pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.aggregates import Aggregator, Measure, result_type
from featurestore.engine.rows import Rows
from featurestore.expr.nodes import DRAW, Column, Expr
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

# The names of some key columns, and the most groups to return. Needs that agree in both share a query.
_Grouping = tuple[tuple[str, ...], int | None]
_VALUES_PER_PASS = 2_000_000


def answer(needs: Sequence[Need], train: Rows) -> list[Any]:
    """The answer to each need, in order."""
    answers: dict[int, Any] = {}

    def run(positions: list[int]) -> None:
        found = _Pass([needs[position] for position in positions], train).answers()
        answers.update(zip(positions, found, strict=True))

    train.resources.map(run, _passes(needs, len(train)))
    return [answers[position] for position in range(len(needs))]


def identity(expr: Expr | None) -> Hashable:
    """Equal for two reads of one column."""
    return expr.id if isinstance(expr, Column) else expr


def reads_of(need: Need) -> list[Expr]:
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
        by_column[next(map(identity, reads_of(need)), None)].append(position)
    # The widest go first, so that no thread is left with one at the end.
    shared = sorted(by_column.values(), key=lambda group: -sum(len(reads_of(needs[position])) for position in group))
    width = min(max(_VALUES_PER_PASS // max(rows, 1), 1), 128)
    return [[p for group in shared[start : start + width] for p in group] for start in range(0, len(shared), width)]


class _Pass:
    """The train values that some needs read, and the answers from them."""

    def __init__(self, needs: Sequence[Need], train: Rows) -> None:
        reads = {identity(expr): expr for need in needs for expr in reads_of(need)}
        self._needs = needs
        self._train = train
        self._names = {identity: f"c{number}" for number, identity in enumerate(reads)}
        outputs = {self._name(expr): expr for expr in reads.values()}
        table = train.collect(outputs, encoded=True) if reads else pa.table({})
        self._aggregator = Aggregator(table, {name: expr.type for name, expr in outputs.items()})

    def answers(self) -> list[Any]:
        measures: dict[_Grouping, dict[Measure, None]] = defaultdict(dict)
        for need in self._needs:
            if isinstance(need, Grouped):
                measures[self._grouping(need)] |= dict.fromkeys(map(self._measure, need.stats.values()))
            elif isinstance(need, Stat) and need.of and not _is_plain_median(need):
                measures[(), None][self._measure(need)] = None
        found = {}
        for (keys, most), each in measures.items():
            columns = self._aggregator.aggregate(keys, list(each), most, self._train.resources)
            found[keys, most] = dict(zip([*keys, *each], columns, strict=True))
        return [self._answer(need, found) for need in self._needs]

    def _answer(self, need: Need, found: Mapping[_Grouping, Mapping[Any, pa.ChunkedArray]]) -> Any:
        match need:
            case Stat(of=None):
                return len(self._train)
            case Stat(of=Expr() as of) if _is_plain_median(need):
                return middle[0] if (middle := _quantiles(self._numbers(of), [0.5])) else None
            case Stat():
                return found[(), None][self._measure(need)][0].as_py()
            case Quantiles():
                return _quantiles(self._numbers(need.of), need.at)
            case Grouped():
                columns = found[self._grouping(need)]
                keys = {name: columns[self._name(key)] for name, key in need.keys.items()}
                return pa.table(keys | {name: columns[self._measure(stat)] for name, stat in need.stats.items()})
            case Sample():
                return _sample(self._select([*need.columns.values(), DRAW]), need)
            case Moments():
                return _moments(self._select(need.of))

    def _name(self, expr: Expr) -> str:
        return self._names[identity(expr)]

    def _measure(self, stat: Stat) -> Measure:
        return Measure(stat.agg, self._name(stat.of) if stat.of else None)

    def _grouping(self, need: Grouped) -> _Grouping:
        return tuple(map(self._name, need.keys.values())), None if need.most is None else need.most + 1

    def _select(self, exprs: Iterable[Expr]) -> pa.Table:
        names = [self._name(expr) for expr in exprs]
        return pa.table([*map(self._aggregator.column, names)], names=names)

    def _numbers(self, expr: Expr) -> NDArray[np.float64]:
        chunks = self._aggregator.column(self._name(expr)).drop_null().chunks
        return np.concatenate([np.empty(0), *(chunk.to_numpy(zero_copy_only=False) for chunk in chunks)])


def _is_plain_median(stat: Stat) -> bool:
    """NumPy selects a median of numbers several times faster than DuckDB."""
    return stat.agg == "median" and result_type(stat.agg, stat.of.type if stat.of else None) == "float"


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
