"""Answers transforms' needs from the train rows. Needs of one kind that read the same columns share one pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.aggregates import Aggregation, finish_moments
from featurestore.engine.frame import Part
from featurestore.engine.rows import Rows
from featurestore.engine.statistics import Covariance, MomentSums, ValueBuffer, quantiles
from featurestore.errors import DataError
from featurestore.expr.arrow import Mask, known_numbers, slots, sort_and_count, take, whole
from featurestore.expr.nodes import DRAW, Expr, identity
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

T = TypeVar("T")
# Answers some needs of one kind from the rows.
_Pass = Callable[[Sequence[Any], Rows], list[Any]]
_VALUES_PER_PASS = 2_000_000
_MOST_COLUMNS_PER_PASS = 128
_FROM_MOMENTS = ("mean", "var", "var_pop")


def answer(needs: Sequence[Need], train: Rows) -> list[Any]:
    """The answer to each need, in order."""
    return answer_in_shares(needs, _passes(needs, len(train)), train, train.resources.map)


def answer_in_shares(
    needs: Sequence[Need],
    shares: Sequence[tuple[Callable[[Sequence[Any], T], list[Any]], list[int]]],
    rows: T,
    map_: Callable[[Callable[[Any], Any], Any], list[Any]],
) -> list[Any]:
    """The answers in order. Each share is a function, and the positions of the needs that it answers from `rows`."""
    found = map_(lambda share: share[0]([needs[position] for position in share[1]], rows), shares)
    answers = dict(zip(chain(*(positions for _, positions in shares)), chain(*found), strict=True))
    return [answers[position] for position in range(len(needs))]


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


def columns_per_pass(rows: int) -> int:
    """On few rows a pass costs more than its columns do, so one takes many."""
    return min(max(_VALUES_PER_PASS // max(rows, 1), 1), _MOST_COLUMNS_PER_PASS)


def _pass_for(need: Need) -> _Pass:
    match need:
        case Stat(of=None):
            return _row_counts
        case Stat(of=Expr(type="int" | "float")) if need.agg != "sum":
            return _of_numbers
        case Quantiles():
            return _of_numbers
        case Sample():
            return _samples
        case Moments():
            return _covariances
    return _aggregates


def _passes(needs: Sequence[Need], rows: int) -> list[tuple[_Pass, list[int]]]:
    """Each pass, with the positions of its needs."""
    by_kind: dict[_Pass, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, need in enumerate(needs):
        by_kind[_pass_for(need)][next(map(identity, reads_of(need)), None)].append(position)
    width, passes = columns_per_pass(rows), list[tuple[_Pass, list[int]]]()
    # The slowest kinds and the widest passes go first, so that no thread is left with one at the end.
    for kind in (_covariances, _aggregates, _samples, _of_numbers, _row_counts):
        groups = sorted(by_kind[kind].values(), key=lambda group: -sum(len(reads_of(needs[at])) for at in group))
        passes += [(kind, [*chain(*groups[start : start + width])]) for start in range(0, len(groups), width)]
    return passes


def _row_counts(needs: Sequence[Stat], train: Rows) -> list[int]:
    return [len(train)] * len(needs)


def _aggregates(needs: Sequence[Stat | Grouped], train: Rows) -> list[Any]:
    aggregation = Aggregation([*map(as_grouped, needs)])
    return [*map(as_answer, needs, aggregation.finish(aggregation.partial(train), train))]


def as_grouped(need: Stat | Grouped) -> Grouped:
    """An aggregate of all the rows is that of one group, with no keys."""
    return need if isinstance(need, Grouped) else Grouped({}, {"value": need, "count": Stat("count", need.of)})


def as_answer(need: Stat | Grouped, table: pa.Table) -> Any:
    """The answer to a need, from the answer to its `as_grouped` form."""
    if isinstance(need, Grouped):
        return table
    return _in_range(need, table["value"][0].as_py(), table["count"][0].as_py())


def _samples(needs: Sequence[Sample], train: Rows) -> list[pa.Table]:
    reads = {identity(expr): expr for need in needs for expr in reads_of(need)}
    table = train.collect({str(number): expr for number, expr in enumerate(reads.values())})
    places = {key: number for number, key in enumerate(reads)}
    return [_sample(table.select([places[identity(expr)] for expr in reads_of(need)]), need) for need in needs]


def _sample(table: pa.Table, need: Sample) -> pa.Table:
    """The complete rows with the lowest draws, which are the table's last column."""
    *columns, draws = table.drop_null().columns
    if len(draws) > need.most:
        numbers = np.concatenate([slots(chunk) for chunk in draws.chunks], dtype=np.int32)
        chosen = np.flatnonzero(numbers <= np.partition(numbers, need.most - 1)[need.most - 1])[: need.most]
        columns = [take(whole(column), chosen) for column in columns]
    return pa.table(columns, names=list(need.columns))


def _covariances(needs: Sequence[Moments], train: Rows) -> list[Any]:
    return [partial_covariance(need, train).finish() for need in needs]


def partial_covariance(need: Moments, train: Rows) -> Covariance:
    found = Covariance.partial(np.empty((len(need.of), 0)))
    for table in train.batches(train.program({str(number): expr for number, expr in enumerate(need.of)})):
        for batch in table.drop_null().to_batches(max(_VALUES_PER_PASS // table.num_columns, 1)):
            values = np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns], dtype=np.float64)
            found = Covariance.merge([found, Covariance.partial(values)])
    return found


def _of_numbers(needs: Sequence[Any], train: Rows) -> list[Any]:
    """Statistics of whole columns of numbers. Each batch is summarized while it is in the processor's cache."""
    columns = {identity(need.of): _Numbers(need.of) for need in needs}
    for need in needs:
        columns[identity(need.of)].prepare_for(need, train)
    program = train.program({str(number): each.expr for number, each in enumerate(columns.values())})

    summed = [each for each in columns.values() if each.needs_moments]

    def numbers_in(batch: pa.Table, wanted: Mask | None) -> Iterator[NDArray[Any]]:
        for each, values in zip(columns.values(), batch.columns, strict=True):
            each.read(numbers := known_numbers(whole(values), wanted))
            if each.needs_moments:
                yield numbers

    def read(part: Part) -> list[MomentSums]:
        return [MomentSums.partial(numbers_in(*batch), order=2) for batch in train.marked_batches(program, part)]

    # Merged in the order of the rows, so that the last digits do not depend on which thread was first.
    found = [*chain(*train.resources.map(read, train.frame.parts))]
    if summed:
        moments = MomentSums.merge(found)
        for agg in _FROM_MOMENTS:
            for column, value in zip(summed, finish_moments(agg, moments).tolist(), strict=True):
                column.from_moments[agg] = value
    return [columns[identity(need.of)].answer(need) for need in needs]


def _in_range(stat: Stat, value: Any, count: int) -> Any:
    """The answer to `stat` of a whole column of `count` values. Refuses a mean or a variance that overflowed."""
    if stat.agg not in _FROM_MOMENTS or not isinstance(value, float | None):
        return value
    if count <= (stat.agg == "var"):
        return None
    if value is None or not math.isfinite(value):
        raise DataError("the train values are too large for their mean or variance to be found. Take a log first.")
    return value


class _Numbers:
    """What some needs ask of one column of numbers. Threads may share it."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.from_moments: dict[str, float] = {}
        self._aggs: set[str] = set()
        self._counts: list[int] = []
        self._ends: list[Any] = []
        # Only quantiles and distinct counts need all the values at once.
        self._buffer: ValueBuffer | None = None

    def prepare_for(self, need: Stat | Quantiles, train: Rows) -> None:
        if isinstance(need, Stat) and need.agg not in ("median", "count_distinct"):
            self._aggs.add(need.agg)
        elif not self._buffer:
            dtype, resources = "f8" if self.expr.type == "float" else "i8", train.resources
            self._buffer = ValueBuffer(len(train), dtype, resources.thread_memory, resources)

    @property
    def needs_moments(self) -> bool:
        return not self._aggs.isdisjoint(_FROM_MOMENTS)

    def read(self, values: NDArray[Any]) -> None:
        self._counts.append(len(values))
        if self._buffer:
            self._buffer.add(values)
        if len(values) and self._aggs & {"min", "max"}:
            self._ends.extend([values.min().item(), values.max().item()])

    def answer(self, need: Stat | Quantiles) -> Any:
        match need:
            case Stat(agg="count"):
                return sum(self._counts)
            case Stat(agg="min" | "max"):
                return (min if need.agg == "min" else max)(self._ends, default=None)
            case Stat() if need.agg in _FROM_MOMENTS:
                return _in_range(need, self.from_moments[need.agg], sum(self._counts))
        assert self._buffer
        values = self._buffer.values()
        if isinstance(need, Quantiles):
            return quantiles(values, need.at) if len(values) else None
        if need.agg == "count_distinct":
            return sort_and_count(values)
        return quantiles(values, [0.5])[0] if len(values) else None
