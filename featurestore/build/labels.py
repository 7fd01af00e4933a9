"""The steps of a fit that a label's timing calls for: which rows have a label yet, and which would give it away."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build import drops
from featurestore.build.fitting import Fit
from featurestore.definitions.joins import settled_value, time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.leaks import Hops
from featurestore.definitions.review import Review
from featurestore.definitions.steps import Steps
from featurestore.durations import microseconds
from featurestore.engine.history.order import stable_order
from featurestore.engine.history.revisions import are_first, refuse_null_ids, states_of
from featurestore.engine.history.timing import complete_until, instants, label_known, label_window_end
from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.engine.local import OUT, TRAIN, VALIDATION, LocalEngine, Splits, nameless
from featurestore.engine.protocol import Engine
from featurestore.errors import DataError, LeakError, counted
from featurestore.expr import call, const
from featurestore.expr.history import Clock, History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import Output
from featurestore.names import fold

# What a row of a source with an `id` is to the set.
_LATER_STATE, _FIRST_STATE, _LABEL_REVISED = 0, 1, 2


def settle_label(planner: Steps, layout: SetLayout, review: Review) -> None:
    """Under a set's `settle`, make the label's raw columns mean those of the event's state at that later time."""
    if not layout.settings.settle:
        return
    binder, source = planner.binder, planner.binder.graph.source(layout.source)
    # These say which row it is, so they are always those of its first state.
    own = {fold(name) for name in (*source.id, *source.key, source.time, source.available) if name}
    for link in review.label_inputs:
        if link.part and fold(link.part) not in own:
            raw = binder.single("", link)
            later = settled_value(binder, raw, microseconds(layout.settings.settle))
            planner.define_source_column(link.key, Output(raw.id, link.part.strip(), later))


def keep_first_states(state: Fit) -> Fit:
    """If the set's source revises its events, keep one row for each event: its first state."""
    source, binder = state.layout.source, state.binder
    settings = state.job.graph.source(source)
    if not settings.id or state.is_given:
        return state
    id = tuple(binder.source_column(source, name) for name in settings.id)
    available = time_column(binder, source, "available")
    node = History(
        id[0].type, (), source.short, id, time_column(binder, source), available, id[0], None, "lookup", None, None
    )
    deleted = binder.source_column(source, settings.deleted) if settings.deleted else None
    node = replace(node, id=id, deleted=deleted, clock=Clock(settings.timezone, known_at_end=settings.known == "end"))
    label = [] if state.layout.settings.settle else [binder.single("", link) for link in state.review.label_inputs]
    # With no `available`, whole rows are compared.
    whole = [binder.raw_column(source, name) for name in state.job.snapshot_of(source).columns if not available]
    reads = [*id, *filter(None, [available, deleted]), *label, *whole]
    kind = state.engine.by_key(id, partial(_kinds_of_state, node, label, reads), "int", reads)
    if count := state.count(call("eq", kind, _LABEL_REVISED)):
        raise DataError(
            f"the label '{state.layout.settings.label}' changes between the states of {counted(count, 'event')}, so "
            "an event's first state does not hold it. Say how long a label takes to become final, as in `settle: 30d`."
        )
    return state.narrowed("revisions", list(id), partial(drops.keep_where, call("eq", kind, _FIRST_STATE)))


def drop_immature(state: Fit) -> Fit:
    """Leave out the rows whose label is known later than its source is complete. They are not negatives."""
    for label, node in state.outcomes():
        until = complete_until(node, state.job.events_of(node.source)[0])
        mature = partial(_known_by, node, {TRAIN: until})
        state = state.narrowed("immature", [label], partial(_assign, mature, node))
    return state


def purge(state: Fit) -> Fit:
    """Keep the splits' labels apart. By time, leave out the rows whose label is known after the next split starts."""
    split, starts = state.layout.split, state.choices["split"]
    for label, node in state.outcomes() if split.method != "none" else ():
        if split.method != "time":
            _refuse_overlaps(state, node)
            continue
        test, validation = (_instant(starts.get(name)) for name in ("test", "validation"))
        nexts = {TRAIN: test if validation is None else validation, VALIDATION: test}
        earlier = partial(_known_by, node, {side: start for side, start in nexts.items() if start is not None})
        state = state.dropped("purged", [label], partial(_assign, earlier, node), by_split=True)
    return state


def refuse_label_leaks(state: Fit) -> Fit:
    """The leak rules that only the rows can decide. The rest were applied at registration."""
    if state.is_given:
        return state
    label = state.layout.settings.label
    for join in state.review.suspects.own_label_lookups:
        is_early = call("le", join.available, join.time)
        if count := sum(state.engine.each(partial(_count_all, is_early), [is_early])):
            raise LeakError(
                f"the label of {counted(count, 'row')} is `available` by the row's own time, so a lookup of it "
                "would find the row itself. Use `aggregate` with `agg: last`."
            )
    for feature, lookup in state.review.suspects.lookups_of_counterparts:
        if count := _count_found_at_row_time(state, (lookup,), lookup):
            raise LeakError(
                f"in {counted(count, 'row')}, '{feature}' finds an event at exactly the row's time, which under "
                f"`acts_as` is the row itself, with its label '{label}'. Use `aggregate` with `agg: last`."
            )
    for feature, lookups, outcome in state.review.suspects.lookups_beside_outcomes:
        if count := _count_found_at_row_time(state, lookups, outcome):
            raise LeakError(
                f"in {counted(count, 'row')}, '{feature}' finds an event at exactly the row's time, which the label "
                f"'{label}' counts. Use `aggregate` with `agg: last`, which ends where the label begins."
            )
    for feature, source, joined in state.review.suspects.joins_beside_label:
        if count := sum(state.engine_for([joined]).each(partial(_count_unmatched, joined), [joined])):
            raise LeakError(
                f"the label '{label}' comes from '{source}', which has nothing for {counted(count, 'row')}, so "
                f"'{feature}' gives it away merely by finding a row there. Remove the feature, or give the source a "
                "`time` and make the label an `outcome`."
            )
    return state


def refuse_constant_label(state: Fit) -> Fit:
    """A constant label is nearly always one that looked for its events before they had happened."""
    if state.outcomes() or len(labels := state.plain_label()) != 1 or state.rows["train"] < 2:
        return state
    ((name, label),) = labels
    if state.pending_split and state.earlier.columns([state.key_of_column(label)]):
        return state  # a build with this label and this split has passed
    found = [value for each in state.split_engine().each(partial(_first_two_values, label), [label]) for value in each]
    if all(value == found[0] for value in found):
        raise DataError(
            f"the label '{name}' is {found[0]!r} on every train row, so there is nothing to learn. Check `where` and "
            "`split`. If it is about what happens after the row's time, define it with `outcome`."
        )
    return state


def _kinds_of_state(node: History, label: Sequence[Column], reads: Sequence[Column], local: LocalEngine) -> pa.Array:
    by_id = {read.id: read for read in reads}
    rows = local.rows(reads).collect(by_id)
    refuse_null_ids(node, (rows[id.id].filter(local.splits != OUT) for id in node.id if rows[id.id].null_count))
    is_first = are_first(node, states_of(node, rows, 0, local.resources))
    if not node.available:  # the states are exact repeats, and a file that is delivered again must move no row
        is_first = first_of_each(group_numbers(rows[each.id] for each in node.id))
    exists = np.ones(len(rows), bool)
    if node.deleted:
        exists = ~rows[node.deleted.id].cast(pa.bool_()).fill_null(False).to_numpy()
    kinds = np.where(is_first & exists, _FIRST_STATE, _LATER_STATE)
    if label and exists.any():
        live = rows.filter(exists)
        events = group_numbers(live[each.id] for each in node.id)
        labels = np.bincount(events, first_of_each(group_numbers(live[each.id] for each in (*node.id, *label))))
        kinds[np.flatnonzero(exists)[first_of_each(events) & (labels[events] > 1)]] = _LABEL_REVISED
    return pa.array(kinds, pa.int64())


def _row_times(node: History, local: LocalEngine) -> pa.ChunkedArray:
    assert node.row_time
    return local.collect([node.row_time])[0]


def _known_by(node: History, deadlines: Mapping[int, int], local: LocalEngine) -> Splits:
    """The rows' splits, without the rows whose label is known later than their split's deadline."""
    known, splits = label_known(node, _row_times(node, local)), local.splits.copy()
    for side, deadline in deadlines.items():
        splits[(local.splits == side) & (known > deadline)] = OUT
    return splits


def _assign(work: Callable[[LocalEngine], Splits], node: History, engine: Engine) -> None:
    engine.assign(work, node.args[-1:])


def _instant(text: str | None) -> int | None:
    return None if text is None else int(pa.scalar(datetime.fromisoformat(text), pa.timestamp("us", "UTC")).value)


def _refuse_overlaps(state: Fit, node: History) -> None:
    if node.agg == "lookup":  # one state of the row's own event, which no other row shares
        return
    state.engine_for(node.args)
    overlaps = state.split_engine().by_key(
        node.row_keys, partial(_overlaps_another_split, node), "bool", node.row_columns
    )
    if count := state.count(overlaps):
        raise LeakError(
            f"the label windows of {counted(count, 'row')} overlap those of the same key in another split, so the "
            "splits would share events. Split by time, or `by` the key."
        )


def _overlaps_another_split(node: History, local: LocalEngine) -> pa.Array:
    """If any two of a key's windows overlap across splits, then two that are next to each other in time do."""
    keys, times = local.collect(node.row_keys).columns, _row_times(node, local)
    is_member = (local.splits != OUT) & np.logical_and.reduce([key.is_valid().to_numpy() for key in keys])
    group, starts, ends = group_numbers(keys), instants(times, node.clock.row_zone), label_window_end(node, times)
    members = np.flatnonzero(is_member)
    order = members[stable_order(group[members], starts[members])]
    before, after = order[:-1], order[1:]
    found = np.zeros(len(local), bool)
    found[after] = (
        (group[before] == group[after]) & (starts[after] < ends[before]) & (local.splits[before] != local.splits[after])
    )
    return pa.array(found)


def _count_found_at_row_time(state: Fit, lookups: Hops, other: History) -> int:
    """The rows for which the last of `lookups` finds an event at the row's own time, and one that `other` reads."""
    *outer, last = lookups
    assert last.time
    when: Expr = last.time
    keys = []
    if last.source == other.source:
        is_read = call("not", call("is_null", other.value))
        is_read = call("and", is_read, other.where) if other.where else is_read
        when = call("case", is_read, when, const(None, when.type))
        last = replace(last, derived={**last.derived, **other.derived})
        # A lookup `by` something else can find another key's event.
        keys = [(key, own) for key, own in zip(other.keys, other.row_keys, strict=True) if key.type == own.type]
    with ExitStack() as stack:

        def found(value: Expr) -> Column:
            return stack.enter_context(state.defining(_reading((*outer, last), value)))

        time, same_keys = found(when), [call("eq", found(key), own) for key, own in keys]
        reads = [time, *same_keys, *other.args]
        return sum(state.engine_for(reads).each(partial(_count_at_row_time, time, same_keys, other), reads))


def _reading(lookups: Hops, value: Expr) -> History:
    """The first of `lookups`, changed to give `value` of the event that the last finds."""
    first, rest = replace(lookups[0], type=value.type), lookups[1:]
    if not rest:
        return replace(first, value=value)
    inner = nameless(value.type)
    return replace(first, value=inner, derived={**first.derived, inner.id: _reading(rest, value)})


def _count_at_row_time(found: Column, same_keys: Sequence[Expr], other: History, local: LocalEngine) -> int:
    event = instants(values := local.collect([found])[0], other.clock.zone)
    row = instants(_row_times(other, local), other.clock.row_zone)
    is_found = (event >= row) & values.is_valid().to_numpy() & (local.splits != OUT)
    return int(np.count_nonzero(np.logical_and.reduce([is_found, *map(local.holds, same_keys)])))


def _count_unmatched(join: Column, local: LocalEngine) -> int:
    local.rows([join])
    return int(np.count_nonzero(local.found_nothing[join.id] & (local.splits != OUT)))


def _count_all(condition: Expr, local: LocalEngine) -> int:
    return int(np.count_nonzero(local.collect([condition])[0].fill_null(False).to_numpy()))


def _first_two_values(label: Column, local: LocalEngine) -> list[Any]:
    """The first train row's label, and the first that differs from it, if any does. Reading stops there."""
    rows, seen = local.train([label]), list[Any]()
    for batch in rows.batches(rows.program({"": label})):
        values = batch[0].to_pylist() if label.type == "list" else pc.unique(batch[0])[:2].to_pylist()
        seen = seen or values[:1]
        if others := [value for value in values if value != seen[0]]:
            return [*seen, others[0]]
    return seen
