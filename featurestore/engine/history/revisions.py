"""Revised events. Rows that share an `id` are states of one event, and each is current until the next is available."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa

from featurestore.engine.blanks import are_blank
from featurestore.engine.frame import Frame, Part
from featurestore.engine.history.keys import bucket_of, key_table, may_be_among, shown
from featurestore.engine.history.order import stable_order
from featurestore.engine.history.spill import Buckets
from featurestore.engine.history.timing import availability
from featurestore.engine.keys import group_numbers
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, listed
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, Mask, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import column
from featurestore.expr.plan import ROW

# The id of the column that says when each state stops being current.
REPLACED = "#replaced"
_BUCKET_STATES = 2**18
_BYTES_PER_STATE = 150


def replaced_at(node: History, events: Frame, resources: Resources) -> Ints:
    """For each row of the source, when the next state of its event is available, or the highest integer if never."""
    found: Ints = np.zeros(len(events), np.int64)
    if found.nbytes > resources.thread_memory:
        found.tofile(path := resources.new_path())  # not a sparse file, with which a full disk would kill the process
        found = np.memmap(path, np.int64, "r+")

    # The states are dealt by id into buckets that fit in a thread's memory.
    count = 1 + len(events) // min(_BUCKET_STATES, max(resources.thread_memory // _BYTES_PER_STATE, 1))

    def deal(part: Part) -> None:
        for start, batch in events.scan(state_columns(node, events), part):
            states = states_of(node, batch, start, resources)
            buckets.add(states, bucket_of(states.select(range(len(node.id))), count, resources), rank=start)

    def keep(bucket: int) -> None:
        states = pa.concat_tables(buckets.read(buckets.slices(bucket)))
        found[states[ROW].to_numpy()] = replacements(node, states)

    with Buckets(count, resources) as buckets:
        resources.map(deal, events.parts)
        resources.map(keep, filter(buckets.rows, range(count)))
    return found


def sharing_ids(node: History, events: Frame, others: pa.Table, resources: Resources) -> Mask:
    """All the states of the events whose ids are the columns of `others`, and perhaps all those of some more."""
    ids = key_table(others.rename_columns([each.id for each in node.id]), node.id, node.id)

    def find(part: Part) -> list[Mask]:
        batches = events.scan([each.id for each in node.id], part)
        return [may_be_among(key_table(batch, node.id, node.id), ids) for _, batch in batches]

    return np.concatenate([*chain.from_iterable(resources.map(find, events.parts))])


def replaced_anew(node: History, events: Frame, start: int, resources: Resources) -> tuple[Ints, Ints]:
    """The positions of the states that are from `start` on, or share an id with one, and `replaced_at` for those."""
    ids = Rows(events.between(start, len(events)), {}, resources).collect({each.id: each for each in node.id})
    chosen = sharing_ids(node, events, ids, resources)
    columns = {id: column(id, events.stored[id][1]) for id in state_columns(node, events)}
    states = Frame.of_table(Rows(events, {}, resources, chosen).collect(columns))
    return np.flatnonzero(chosen), replaced_at(node, states, resources)


def state_columns(node: History, events: Frame) -> list[str]:
    """The ids of the columns that `states_of` reads. With no `available`, whole rows are compared."""
    if node.available:
        return list(dict.fromkeys(column.id for column in (*node.id, node.available)))
    return list(dict.fromkeys([*events.stored, *events.attached]))


def states_of(node: History, batch: pa.Table, start: int, resources: Resources) -> pa.Table:
    """Each row's id; then when it is available or else a hash of the row; then its position, counted from `start`."""
    stamp = availability(node, batch) if node.available else _row_hashes(batch, resources)
    if batch[node.id[0].id].null_count:
        stamp = np.where(are_blank(batch), LOWEST, stamp)
    states = key_table(batch, node.id, node.id).append_column("stamp", [stamp])
    return states.append_column(ROW, [np.arange(start, start + len(batch))])


def replacements(node: History, states: pa.Table) -> Ints:
    """When each state is replaced. `states` has all those of its events, in the source's order.

    A state that is replaced as soon as it is available is never seen, and neither is any but the last of exact repeats.
    """
    earlier, later = _successions(node, states)
    found = np.full(len(states), HIGHEST)
    found[earlier] = states["stamp"].to_numpy()[later] if node.available else LOWEST
    return found


def are_first(node: History, states: pa.Table) -> Mask:
    """Which of `states`, which are as for `replacements`, is the first of its event that is ever current."""
    (earlier, later), stamp = _successions(node, states), states["stamp"].to_numpy()
    is_current = np.ones(len(states), bool)
    is_current[earlier] = stamp[later] > stamp[earlier]
    event = _event_numbers(node, states)
    first_stamp = np.full(len(states), HIGHEST)
    np.minimum.at(first_stamp, event, stamp)
    first: Mask = is_current & (stamp == first_stamp[event])
    return first


def _successions(node: History, states: pa.Table) -> tuple[Ints, Ints]:
    """The position of each state that has a next one, and that of the next."""
    event, stamp = _event_numbers(node, states), states["stamp"].to_numpy()
    revised = np.flatnonzero(np.bincount(event)[event] > 1)
    order = revised[stable_order(event[revised], stamp[revised])]
    follows = event[order[1:]] == event[order[:-1]]
    earlier, later = order[:-1][follows], order[1:][follows]
    if not node.available and len(differing := earlier[stamp[earlier] != stamp[later]]):
        ids = dict.fromkeys(shown(states.select(range(len(node.id))).take(differing[:100])))
        raise DataError(
            f"source '{node.source}' has differing rows with the same `id`, such as {listed([*ids][:3])}, and no "
            "`available` to say when each took effect. Set `available`, or correct the rows."
        )
    return earlier, later


def _event_numbers(node: History, states: pa.Table) -> Ints:
    ids = states.columns[: len(node.id)]
    if any(id.null_count for id in ids):  # a row that was erased has no stamp either, and is never seen
        refuse_null_ids(node, states.filter(states["stamp"].to_numpy() != LOWEST).columns[: len(ids)])
    return group_numbers(ids)


def refuse_null_ids(node: History, ids: Iterable[pa.ChunkedArray]) -> None:
    if any(id.null_count for id in ids):
        raise DataError(
            f"source '{node.source}' has rows whose `id` is NULL. Fill it in, or remove those rows from the source."
        )


def _row_hashes(batch: pa.Table, resources: Resources) -> Ints:
    rows = pa.table({f"c{number}": whole(column) for number, column in enumerate(batch.columns)})
    hashes = resources.cursor.from_arrow(rows).project(f"hash({', '.join(rows.column_names)})").to_arrow_table()[0]
    found: Ints = hashes.to_numpy().view(np.int64)
    return found
