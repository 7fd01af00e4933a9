"""Answers transforms' needs on Spark, by merging what the local engine finds in each partition."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.sql import DataFrame

from featurestore.engine.aggregates import Aggregation, is_mergeable
from featurestore.engine.answers import answer_in_shares, as_answer, as_grouped, partial_covariance, reads_of
from featurestore.engine.keys import ordinals
from featurestore.engine.local import TRAIN, LocalEngine, Work
from featurestore.engine.spark.shuffle import Block, Received, route, task_of
from featurestore.engine.spark.tasks import Task, Tasks, reply
from featurestore.engine.statistics import Covariance, interpolate
from featurestore.expr.arrow import ARROW_TYPES, LOWEST, Ints, conform, slots, whole
from featurestore.expr.nodes import DRAW, TEMPORAL, Expr, Type, identity
from featurestore.threads import ThreadBudget
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

T = TypeVar("T")


class Partitioned(Protocol):
    """Rows that are spread over a cluster, as `SparkEngine` gives them to the queries here."""

    tasks: Tasks
    sizes: list[int]
    partitions: int

    def __len__(self) -> int: ...

    def each(self, work: Work[T], reads: Iterable[Expr]) -> list[T]: ...

    def send(self, work: Work[Iterable[Block]], reads: Iterable[Expr]) -> DataFrame: ...

    def by_group(
        self, keys: Sequence[Expr], work: Callable[[Task, LocalEngine], Iterable[Block]], reads: Sequence[Expr]
    ) -> DataFrame: ...


# Answers some needs of one kind.
_Query = Callable[[Sequence[Any], Partitioned], list[Any]]
_NEEDS_PER_QUERY = 64
# Their threads only wait for the cluster.
_QUERIES_AT_ONCE = 8


def answer(needs: Sequence[Need], engine: Partitioned) -> list[Any]:
    """The answer to each need, in order. Needs that can share a query do, and the queries run side by side."""
    sharing: dict[tuple[_Query, Hashable], list[int]] = defaultdict(list)
    for position, need in enumerate(needs):
        sharing[_query_for(need, position)].append(position)
    queries = [
        (query, positions[start : start + _NEEDS_PER_QUERY])
        for (query, _), positions in sharing.items()
        for start in range(0, len(positions), _NEEDS_PER_QUERY)
    ]
    with ThreadBudget(_QUERIES_AT_ONCE) as waiting:
        return answer_in_shares(needs, queries, engine, waiting.map)


def _query_for(need: Need, position: int) -> tuple[_Query, Hashable]:
    """The kind of query, and what needs must agree in to share one."""
    match need:
        case Stat(of=None):
            return _row_counts, None
        case Quantiles() | Stat(agg="median"):
            return _quantiles, None
        case Stat():
            return (_aggregates, None) if is_mergeable(need) else (_distinct_counts, position)
        case Grouped():
            query = _aggregates if all(map(is_mergeable, need.stats.values())) else _whole_groups
            return query, (*map(identity, need.keys.values()), need.most)
        case Sample():
            return _samples, None
        case Moments():
            return _covariances, None


def _row_counts(needs: Sequence[Stat], engine: Partitioned) -> list[int]:
    return [engine.sizes[TRAIN]] * len(needs)


def _aggregates(needs: Sequence[Any], engine: Partitioned) -> list[Any]:
    """Each partition's partial result is shuffled by key and merged, so the driver receives each group once."""
    aggregation = Aggregation([*map(as_grouped, needs)])
    reads, keys = list(aggregation.columns.values()), len(aggregation.needs[0].keys)
    count = engine.tasks.enough_for(len(engine)) if keys else 1

    def send(local: LocalEngine) -> Iterator[Block]:
        (groups,) = aggregation.partial(local.train(reads))
        return route(groups, task_of(groups.columns[:keys], len(groups), count, local.resources))

    def merge(task: Task, received: Received) -> list[Block]:
        return [reply(task, aggregation.merge([[received["rows"]]]))]

    merged = engine.tasks.results(engine.tasks.shuffle(engine.send(send, reads), count, merge))
    no_rows = pa.schema({name: ARROW_TYPES[expr.type] for name, expr in aggregation.columns.items()}).empty_table()
    return [*map(as_answer, needs, aggregation.finish(aggregation.merge(merged or [aggregation.partial_of(no_rows)])))]


def _covariances(needs: Sequence[Moments], engine: Partitioned) -> list[Any]:
    reads = [expr for need in needs for expr in need.of]
    found = engine.each(lambda local: [partial_covariance(need, local.train(need.of)) for need in needs], reads)
    return [Covariance.merge(parts).finish() for parts in zip(*found, strict=True)]


def _by_group(engine: Partitioned, keys: Sequence[Expr], needs: Sequence[Need]) -> list[Any]:
    """For each need, the answers of the tasks that hold whole groups."""
    reads = [expr for need in needs for expr in reads_of(need)]
    replies = engine.by_group(keys, lambda task, local: [reply(task, local.answer(needs, reads))], reads)
    return list(zip(*engine.tasks.results(replies), strict=True))


def _distinct_counts(needs: Sequence[Stat], engine: Partitioned) -> list[int]:
    return [sum(counts) for counts in _by_group(engine, reads_of(needs[0]), needs)]


def _whole_groups(needs: Sequence[Grouped], engine: Partitioned) -> list[pa.Table]:
    # The items of a list are keys, so it cannot say where its row goes.
    found = _by_group(engine, [key for key in needs[0].keys.values() if key.type != "list"], needs)
    answers = []
    for need, tables in zip(needs, found, strict=True):
        table = pa.concat_tables(tables)
        table = table.sort_by([(key, "ascending") for key in need.keys]) if need.keys else table
        answers.append(table if need.most is None else table[: need.most + 1])
    return answers


# The values that a partition gives the driver: fewer, if there are very many partitions.
_MARKS_PER_PARTITION = 2048
_MARKS_PER_COLUMN = 2**20


class Ranking(NamedTuple):
    """Integers above the lowest there is, and which ranks are wanted once their count is known."""

    values: Work[Ints]
    reads: Sequence[Expr]
    ranks: Callable[[int], Sequence[int]]


class Ranked(NamedTuple):
    """For each rank, the value there and the next, or the same again if it is the last."""

    total: int
    values: list[tuple[int, int]]


class _Bracket(NamedTuple):
    """The values at two neighbouring `ranks` are from `low` to `high`."""

    ranking: int
    ranks: tuple[int, int]
    low: int
    high: int


def _quantiles(needs: Sequence[Any], engine: Partitioned) -> list[Any]:
    shares = [np.array(need.at if isinstance(need, Quantiles) else [0.5]) for need in needs]
    rankings = [
        Ranking(partial(_ordinals, need.of), [need.of], partial(_ranks, at))
        for need, at in zip(needs, shares, strict=True)
    ]
    found = zip(needs, shares, select(engine, rankings), strict=True)
    return [_interpolate(need, at, ranked) if ranked.total else None for need, at, ranked in found]


def _sorted_as(expr: Expr) -> Type:
    return "timestamp" if expr.type in TEMPORAL else "float"


def _ordinals(expr: Expr, local: LocalEngine) -> Ints:
    values = local.collect([expr], local.splits == TRAIN)[0].drop_null()
    return ordinals(whole(conform(values, _sorted_as(expr))))[0]


def _ranks(at: NDArray[np.float64], total: int) -> list[int]:
    return [int(position) for position in at * (total - 1)]


def _interpolate(need: Any, at: NDArray[np.float64], ranked: Ranked) -> Any:
    restore = ordinals(pa.array([], ARROW_TYPES[type := _sorted_as(need.of)]))[1]
    low, high = (slots(restore(np.array(ends))) for ends in zip(*ranked.values, strict=True))
    if type == "timestamp":
        return pa.array(low if ranked.total % 2 else low + (high - low + 1) // 2, ARROW_TYPES[type])[0].as_py()
    found = interpolate(low, high, at * (ranked.total - 1) % 1).tolist()
    return found if isinstance(need, Quantiles) else found[0]


def _samples(needs: Sequence[Sample], engine: Partitioned) -> list[pa.Table]:
    """Finds the highest draw in each sample, and then takes the rows that are no higher."""
    reads = [DRAW, *(expr for need in needs for expr in need.columns.values())]
    rankings = [Ranking(partial(_draws, need), reads, partial(_last_rank, need.most)) for need in needs]
    highest = [2**31] * len(needs)
    if any(need.most < engine.sizes[TRAIN] for need in needs):
        highest = [ranked.values[0][0] if ranked.total else 0 for ranked in select(engine, rankings)]

    def take(local: LocalEngine) -> list[pa.Table]:
        tables = zip(needs, (_complete(need, local) for need in needs), highest, strict=True)
        return [table.take(np.flatnonzero(table[-1].to_numpy() <= top)[: need.most]) for need, table, top in tables]

    return [
        pa.concat_tables(tables).slice(0, need.most).select(range(len(need.columns))).rename_columns(list(need.columns))
        for need, tables in zip(needs, zip(*engine.each(take, reads), strict=True), strict=True)
    ]


def _complete(need: Sample, local: LocalEngine) -> pa.Table:
    """The train rows with no NULL, and last their draws."""
    return local.collect([*need.columns.values(), DRAW], local.splits == TRAIN).drop_null()


def _draws(need: Sample, local: LocalEngine) -> Ints:
    return np.asarray(_complete(need, local)[-1].to_numpy(), np.int64)


def _last_rank(most: int, total: int) -> list[int]:
    return [min(most, total) - 1]


def select(engine: Partitioned, rankings: Sequence[Ranking]) -> list[Ranked]:
    """Exact order statistics in two passes, with no column ever whole in one place.

    The first pass takes evenly spaced values from each sorted partition, which bracket any rank closely. The second
    counts what is below each bracket, and sends only what is inside it to a task that finds the rank there.
    """
    works, reads = [each.values for each in rankings], [read for each in rankings for read in each.reads]
    most = min(max(_MARKS_PER_COLUMN // engine.partitions, 16), _MARKS_PER_PARTITION)
    marks = engine.each(lambda local: [_marks(work(local), most) for work in works], reads)
    totals, brackets, found = [], list[_Bracket](), dict[_Bracket, tuple[int, int]]()
    for number, (ranking, own) in enumerate(zip(rankings, zip(*marks, strict=True), strict=True)):
        values, weights = map(np.concatenate, zip(*own, strict=True))
        order = np.argsort(values)
        values, through = values[order], np.cumsum(weights[order])
        # At most this many values are below a mark without being counted by the marks before it.
        slack = sum(int(each.max(initial=1)) - 1 for _, each in own)
        totals.append(total := int(weights.sum()))
        for rank in ranking.ranks(total) if total else ():
            ranks = rank, min(rank + 1, total - 1)
            low = values[np.searchsorted(through, rank - slack, "right")] if rank >= slack else LOWEST
            high = values[np.searchsorted(through, ranks[1], "right")]
            brackets.append(bracket := _Bracket(number, ranks, int(low), int(high)))
            if not slack or low == high:
                found[bracket] = bracket.low, bracket.high
    if open_ := [bracket for bracket in dict.fromkeys(brackets) if bracket not in found]:
        found |= _search(engine, works, reads, open_)
    return [Ranked(total, [found[b] for b in brackets if b.ranking == number]) for number, total in enumerate(totals)]


def _marks(values: Ints, most: int) -> tuple[Ints, Ints]:
    """Evenly spaced values that end with the highest, and how many values each stands for."""
    ends = np.unique(np.linspace(0, len(values), most + 1).astype(np.int64))
    return np.sort(values)[ends[1:] - 1], np.diff(ends)


def _search(
    engine: Partitioned, works: Sequence[Work[Ints]], reads: Sequence[Expr], brackets: Sequence[_Bracket]
) -> dict[_Bracket, tuple[int, int]]:
    count = min(engine.tasks.enough_for(len(engine)), len(brackets))

    def send(local: LocalEngine) -> Iterator[Block]:
        for ranking in dict.fromkeys(bracket.ranking for bracket in brackets):
            values = np.sort(works[ranking](local))
            numbers = np.array([number for number, each in enumerate(brackets) if each.ranking == ranking])
            starts = np.searchsorted(values, [brackets[number].low for number in numbers], "right")
            stops = np.searchsorted(values, [brackets[number].high for number in numbers], "left")
            inside = pa.array([values[a:b] for a, b in zip(starts, stops, strict=True)], pa.large_list(pa.int64()))
            yield from route(pa.table({"bracket": numbers, "below": starts, "inside": inside}), numbers % count)

    def find(task: Task, received: Received) -> list[Block]:
        found, rows = {}, received["rows"]
        for number in rows["bracket"].unique().to_pylist():
            bracket, own = brackets[number], rows.filter(pc.equal(rows["bracket"], number))
            line = np.concatenate([[bracket.low], np.sort(pc.list_flatten(own["inside"]).to_numpy()), [bracket.high]])
            low, high = line.take(np.array(bracket.ranks) - pc.sum(own["below"]).as_py() + 1, mode="clip")
            found[bracket] = int(low), int(high)
        return [reply(task, found)]

    replies = engine.tasks.results(engine.tasks.shuffle(engine.send(send, reads), count, find))
    return {bracket: values for found in replies for bracket, values in found.items()}
