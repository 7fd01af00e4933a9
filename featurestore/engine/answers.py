"""Answers transforms' needs from the train rows. Needs that read the same columns share one pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.aggregates import Aggregator, Measure
from featurestore.engine.frame import Part
from featurestore.engine.numbers import answer_numbers, is_about_numbers
from featurestore.engine.rows import Rows
from featurestore.engine.totals import Totals, adds_up
from featurestore.expr.arrow import slots, take, whole
from featurestore.expr.nodes import DRAW, Expr, identity
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

# The names of some key columns, and the most groups to return. Needs that agree in both share a query.
_Grouping = tuple[tuple[str, ...], int | None]
_VALUES_PER_PASS = 2_000_000


def answer(needs: Sequence[Need], train: Rows) -> list[Any]:
    """The answer to each need, in order."""
    answers: dict[int, Any] = {}

    def run(positions: list[int]) -> None:
        found = _answer_together([needs[position] for position in positions], train)
        answers.update(zip(positions, found, strict=True))

    train.resources.map(run, _passes(needs, len(train)))
    return [answers[position] for position in range(len(needs))]


def _answer_together(needs: Sequence[Need], train: Rows) -> list[Any]:
    if is_about_numbers(needs[0]):
        return answer_numbers(needs, train)
    stretches = train.stretches(len({identity(expr) for need in needs for expr in reads_of(need)}))
    totals = [Totals(need, train.resources) for need in needs if adds_up(need)]
    if len(stretches) == 1 or len(totals) < len(needs):
        return _Pass(needs, train).answers()
    for parts in stretches:
        for total, found in zip(totals, _Pass([each.partial for each in totals], train, parts).answers(), strict=True):
            total.add(found)
    return [total.answer() for total in totals]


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
    by_column: dict[tuple[bool, Hashable], list[int]] = defaultdict(list)
    for position, need in enumerate(needs):
        by_column[is_about_numbers(need), next(map(identity, reads_of(need)), None)].append(position)
    width, passes = min(max(_VALUES_PER_PASS // max(rows, 1), 1), 128), list[list[int]]()
    for kind in (False, True):
        groups = [group for (about_numbers, _), group in by_column.items() if about_numbers == kind]
        # The widest go first, so that no thread is left with one at the end.
        groups.sort(key=lambda group: -sum(len(reads_of(needs[position])) for position in group))
        passes += ([*chain(*groups[start : start + width])] for start in range(0, len(groups), width))
    return passes


class _Pass:
    """The train values that some needs read, and the answers from them."""

    def __init__(self, needs: Sequence[Need], train: Rows, parts: Sequence[Part] = ()) -> None:
        reads = {identity(expr): expr for need in needs for expr in reads_of(need)}
        self._needs = needs
        self._train = train
        self._names = {identity: f"c{number}" for number, identity in enumerate(reads)}
        outputs = {self._name(expr): expr for expr in reads.values()}
        table = train.collect(outputs, parts, encoded=True) if reads else pa.table({})
        self._aggregator = Aggregator(table, {name: expr.type for name, expr in outputs.items()})

    def answers(self) -> list[Any]:
        measures: dict[_Grouping, dict[Measure, None]] = defaultdict(dict)
        for need in self._needs:
            if isinstance(need, Grouped):
                measures[self._grouping(need)] |= dict.fromkeys(map(self._measure, need.stats.values()))
            elif isinstance(need, Stat) and need.of:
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
            case Stat():
                return found[(), None][self._measure(need)][0].as_py()
            case Grouped():
                columns = found[self._grouping(need)]
                keys = {name: columns[self._name(key)] for name, key in need.keys.items()}
                return pa.table(keys | {name: columns[self._measure(stat)] for name, stat in need.stats.items()})
            case Sample():
                return _sample(self._select([*need.columns.values(), DRAW]), need)
            case Moments():
                return _moments(self._select(need.of))
        raise TypeError(need)

    def _name(self, expr: Expr) -> str:
        return self._names[identity(expr)]

    def _measure(self, stat: Stat) -> Measure:
        return Measure(stat.agg, self._name(stat.of) if stat.of else None)

    def _grouping(self, need: Grouped) -> _Grouping:
        return tuple(map(self._name, need.keys.values())), None if need.most is None else need.most + 1

    def _select(self, exprs: Iterable[Expr]) -> pa.Table:
        names = [self._name(expr) for expr in exprs]
        return pa.table([*map(self._aggregator.column, names)], names=names)


def _sample(table: pa.Table, need: Sample) -> pa.Table:
    """The complete rows with the lowest draws, which are the table's last column."""
    *columns, draws = table.drop_null().columns
    if len(draws) > need.most:
        numbers = np.concatenate([slots(chunk) for chunk in draws.chunks], dtype=np.int32)
        chosen = np.flatnonzero(numbers <= np.partition(numbers, need.most - 1)[need.most - 1])[: need.most]
        columns = [take(whole(column), chosen) for column in columns]
    return pa.table(columns, names=list(need.columns))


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
