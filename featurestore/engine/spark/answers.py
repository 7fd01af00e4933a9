"""Answers transforms' needs on Spark. Needs that can share a query do, and the queries run side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.answers import answer as answer_locally
from featurestore.engine.frame import Frame
from featurestore.engine.history.order import ordinals
from featurestore.engine.local import TRAIN, LocalEngine
from featurestore.engine.rows import Rows
from featurestore.engine.spark.aggregates import aggregate, in_order, is_mergeable
from featurestore.engine.spark.ranks import Ranked, Ranking, select
from featurestore.engine.spark.tasks import reply
from featurestore.expr.arrow import ARROW_TYPES, Ints, conform, whole
from featurestore.expr.nodes import DRAW, TEMPORAL, Expr, Type, column, identity
from featurestore.transforms.needs import Grouped, Moments, Need, Quantiles, Sample, Stat

if TYPE_CHECKING:
    from featurestore.engine.spark.engine import SparkEngine

# Answers some needs of one kind.
_Query = Callable[["SparkEngine", Sequence[Any]], list[Any]]
_NEEDS_PER_QUERY = 64
_QUERIES_AT_ONCE = 8


def answer(needs: Sequence[Need], engine: SparkEngine) -> list[Any]:
    """The answer to each need, in order."""
    sharing: dict[tuple[_Query, Hashable], list[int]] = defaultdict(list)
    for position, need in enumerate(needs):
        sharing[_query_for(need, position)].append(position)
    queries = [
        (query, positions[start : start + _NEEDS_PER_QUERY])
        for (query, _), positions in sharing.items()
        for start in range(0, len(positions), _NEEDS_PER_QUERY)
    ]

    def run(query: tuple[_Query, list[int]]) -> dict[int, Any]:
        return dict(zip(query[1], query[0](engine, [needs[position] for position in query[1]]), strict=True))

    with ThreadPoolExecutor(_QUERIES_AT_ONCE) as pool:
        answers = {position: found for each in pool.map(run, queries) for position, found in each.items()}
    return [answers[position] for position in range(len(needs))]


def _query_for(need: Need, position: int) -> tuple[_Query, Hashable]:
    """The kind of query, and what needs must agree in to share one."""
    match need:
        case Stat(of=None):
            return _row_counts, None
        case Quantiles() | Stat(agg="median"):
            return _quantiles, None
        case Stat():
            return (_totals, None) if is_mergeable(need) else (_whole_totals, position)
        case Grouped():
            query = _groups if all(map(is_mergeable, need.stats.values())) else _whole_groups
            return query, (*map(identity, need.keys.values()), need.most)
        case Sample():
            return _samples, None
        case Moments():
            return _moments, None


def _row_counts(engine: SparkEngine, needs: Sequence[Stat]) -> list[int]:
    return [engine.sizes[TRAIN]] * len(needs)


def _totals(engine: SparkEngine, needs: Sequence[Stat]) -> list[Any]:
    return [values[0].as_py() for values in aggregate(engine, [], needs, None)]


def _groups(engine: SparkEngine, needs: Sequence[Grouped]) -> list[pa.Table]:
    keys, stats = list(needs[0].keys.values()), [stat for need in needs for stat in need.stats.values()]
    columns = aggregate(engine, keys, stats, needs[0].most)
    found = iter(columns[len(keys) :])
    return [
        pa.table(dict(zip(need.keys, columns, strict=False)) | {name: next(found) for name in need.stats})
        for need in needs
    ]


def _by_group(engine: SparkEngine, keys: Sequence[Expr], needs: Sequence[Need], reads: Sequence[Expr]) -> list[Any]:
    """For each need, the answers of the tasks that hold whole groups."""
    replies = engine.by_group(keys, lambda task, local: [reply(task, local.answer(needs, reads))], reads)
    return list(zip(*engine.tasks.results(replies), strict=True))


def _whole_totals(engine: SparkEngine, needs: Sequence[Stat]) -> list[Any]:
    (need,) = needs
    assert need.of
    if need.agg == "count_distinct":
        return [sum(_by_group(engine, [need.of], needs, [need.of])[0])]
    return list(_by_group(engine, [], needs, [need.of])[0])


def _whole_groups(engine: SparkEngine, needs: Sequence[Grouped]) -> list[pa.Table]:
    reads = [expr for need in needs for expr in (*need.keys.values(), *(s.of for s in need.stats.values())) if expr]
    # The items of a list are keys, so it cannot say where its row goes.
    found = _by_group(engine, [key for key in needs[0].keys.values() if key.type != "list"], needs, reads)
    return [
        in_order(pa.concat_tables(tables), list(need.keys)).slice(0, None if need.most is None else need.most + 1)
        for need, tables in zip(needs, found, strict=True)
    ]


def _quantiles(engine: SparkEngine, needs: Sequence[Any]) -> list[Any]:
    shares = [np.array(need.at if isinstance(need, Quantiles) else [0.5]) for need in needs]
    rankings = [
        Ranking(partial(_ordinals, need.of), [need.of], partial(_ranks, at))
        for need, at in zip(needs, shares, strict=True)
    ]
    found = zip(needs, shares, select(engine, rankings), strict=True)
    return [_interpolate(engine, need, at, ranked) if ranked.total else None for need, at, ranked in found]


def _sorted_as(expr: Expr) -> Type:
    return "timestamp" if expr.type in TEMPORAL else "float"


def _ordinals(expr: Expr, local: LocalEngine) -> Ints:
    values = local.collect([expr], local.splits == TRAIN)[0].drop_null()
    return ordinals(whole(conform(values, _sorted_as(expr))))[0]


def _ranks(at: NDArray[np.float64], total: int) -> list[int]:
    return [int(position) for position in at * (total - 1)]


def _interpolate(engine: SparkEngine, need: Any, at: NDArray[np.float64], ranked: Ranked) -> Any:
    restore = ordinals(pa.array([], ARROW_TYPES[type := _sorted_as(need.of)]))[1]
    pairs = [restore(np.array(pair)) for pair in ranked.values]
    if isinstance(need, Quantiles):
        return [float(np.quantile(pair, share)) for pair, share in zip(pairs, at * (ranked.total - 1) % 1, strict=True)]
    middle = Frame.of_table(pa.table({"middle": pairs[0][: 2 - ranked.total % 2]}))
    return answer_locally([Stat("median", column("middle", type))], Rows(middle, {}, engine.resources))[0]


def _samples(engine: SparkEngine, needs: Sequence[Sample]) -> list[pa.Table]:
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


def _moments(engine: SparkEngine, needs: Sequence[Moments]) -> list[Any]:
    reads = [expr for need in needs for expr in need.of]
    found = engine.each(lambda local: local.answer(needs, reads), reads)
    return [_merge_moments(parts) for parts in zip(*found, strict=True)]


def _merge_moments(parts: Sequence[Any]) -> Any:
    (count, mean, covariance), *rest = [part for part in parts if part[0]] or parts[:1]
    products = covariance * max(count - 1, 0)
    for more, its_mean, its_covariance in rest:
        shift, total = its_mean - mean, count + more
        products = products + its_covariance * (more - 1) + np.outer(shift, shift) * (count * more / total)
        mean, count = mean + shift * (more / total), total
    return count, mean, products / max(count - 1, 1)
