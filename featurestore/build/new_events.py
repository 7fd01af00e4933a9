"""New rows as events. If a set reads history of its own source, they see each other as they would in a build."""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import Frame
from featurestore.engine.history.read import EventsOf, SortCache
from featurestore.engine.history.timing import instants, newest
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.expr.arrow import ARROW_TYPES, Mask
from featurestore.expr.history import History
from featurestore.expr.nodes import Expr
from featurestore.expr.plan import Plan, upstream

# Marks a source's name as standing for its events with the new rows added, or with only those that have a label.
_WITH_NEW, _WITH_LABELLED = "+new", "+labelled"


def event_inputs(plan: Plan) -> set[str]:
    """The ids of the columns that new rows are read for, where they have them, so as to be history for each other."""
    reads = _read_as_history(plan)
    return reads | label if reads & (label := _label_inputs(plan)) else reads


class NewEvents:
    """An `EventsOf` that also knows the sources to which `seen_by` redirects joins.

    The rows that it adds are written to `folder`, by default the job's own.
    """

    def __init__(
        self, plan: Plan, rows: Frame, events_of: EventsOf, resources: Resources, folder: Path | None = None
    ) -> None:
        self._plan, self._rows, self._resources = plan, rows, resources
        self._folder = folder or resources.scratch
        self._events_of = events_of
        self._label = _label_inputs(plan)
        self._joins: dict[str, History] = {}
        self._extended = cache(self._extend)

    def __call__(self, source: str) -> tuple[Frame, SortCache]:
        return self._extended(source) if source in self._joins else self._events_of(source)

    def seen_by(self, expr: Expr) -> Expr:
        """`expr`, reading the new rows too if it is history of their source and they hold all that it reads."""
        return expr if isinstance(expr, History) and expr.outcome else self._redirected(expr)

    def _redirected(self, expr: Expr) -> Expr:
        """An outcome comes here only as history of earlier rows, whose windows the new rows may fall in."""
        if not isinstance(expr, History):
            return expr
        expr = replace(expr, derived={id: self._redirected(each) for id, each in expr.derived.items()})
        optional = {each.id for each in (expr.deleted, expr.valid_to) if each}
        reads = {read.id for read in expr.stored_columns()} - optional
        reads_label = bool(reads & self._label - {each.id for each in (*expr.keys, expr.time) if each})
        if not _is_own(self._plan, expr) or not all(
            id in self._rows for id in (*reads, *(self._label if reads_label else ()))
        ):
            return expr
        self._joins[source := expr.source + (_WITH_LABELLED if reads_label else _WITH_NEW)] = expr
        return replace(expr, source=source)

    def _extend(self, source: str) -> tuple[Frame, SortCache]:
        join = self._joins[source]
        events, sort_cache = self._events_of(join.source)
        needed = [each.id for each in (*join.id, join.time, join.available) if each]
        needed += self._label if source.endswith(_WITH_LABELLED) else ()
        facts = self._read(needed)
        adds = np.logical_and.reduce([facts[id].is_valid().to_numpy() for id in needed]) & _are_new(join, facts, events)
        if not adds.any():
            return events, sort_cache
        # A column that no join reads is left NULL: new rows may hold it in a wider type than the source does.
        given = {id for id in _read_as_history(self._plan) if id in self._rows}
        names = {name: id for id, (name, _) in sorted(events.stored.items(), key=lambda each: each[0] in given)}
        schema = pa.schema({name: ARROW_TYPES[events.stored[id][1]] for name, id in names.items()})
        with pq.ParquetWriter(path := self._folder / uuid.uuid4().hex, schema) as writer:
            for batch in self._batches([id for id in names.values() if id in given], adds):
                values = [batch[id] if id in given else pa.nulls(len(batch)) for id in names.values()]
                writer.write_table(pa.table(values, names=schema.names).cast(schema))
        paths = dict.fromkeys(part.path for part in events.parts if part.path)
        return Frame.of_files([*paths, path], events.stored), SortCache(None, uuid.uuid4().hex)

    def _read(self, ids: Collection[str]) -> pa.Table:
        return Rows(self._rows, {}, self._resources).collect({id: self._plan.raw[id].column for id in ids})

    def _batches(self, ids: Collection[str], chosen: Mask) -> Iterator[pa.Table]:
        rows = Rows(self._rows, {}, self._resources, chosen)
        return rows.batches(rows.program({id: self._plan.raw[id].column for id in ids}))


def _are_new(join: History, rows: pa.Table, events: Frame) -> Mask:
    """The rows that the source lacks: by their id or, if it has none, by being later than its newest event."""
    assert join.time
    if not join.id:
        return instants(rows[join.time.id], join.clock.zone) > newest(join, events)[0]
    schema = pa.schema({each.id: ARROW_TYPES[each.type] for each in join.id})
    ids = rows.select(schema.names).cast(schema).append_column("#position", [np.arange(len(rows))])
    for _, batch in events.scan(schema.names, at_least=len(rows)):
        ids = ids.join(batch.cast(schema), schema.names, join_type="left anti", use_threads=False)
    are_new = np.zeros(len(rows), bool)
    are_new[ids["#position"].to_numpy()] = True
    return are_new


def _read_as_history(plan: Plan) -> set[str]:
    """The ids of the columns of the rows' own source that its history reads."""
    joins = [output.expr for _, output in plan.outputs.values() if isinstance(output.expr, History)]
    hops = [hop for join in joins if not join.outcome for hop in join.hops()]
    return {read.id for hop in hops if _is_own(plan, hop) for read in hop.stored_columns()}


def _is_own(plan: Plan, join: History) -> bool:
    return bool(join.time and join.source.partition("@")[0] == plan.source)


def _label_inputs(plan: Plan) -> set[str]:
    """The row's own columns that the label is made from. A join's keys and time only say where to look."""
    formulas = {id: output.expr for id, (_, output) in plan.outputs.items() if not isinstance(output.expr, History)}
    reads = (plan.raw.get(id) for id in upstream(plan.label.values(), formulas))
    return {raw.id for raw in reads if raw and raw.source_name == plan.source}
