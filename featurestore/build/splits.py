"""Splitting a set's rows into train, validation and test, on any engine."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.build.draws import RowHashes, shares
from featurestore.definitions.training_set import Split
from featurestore.durations import microseconds
from featurestore.engine.keys import first_of_each, group_numbers, rank_words
from featurestore.engine.local import OUT, TEST, TRAIN, VALIDATION, Splits, Workspace
from featurestore.engine.protocol import Engine
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrays import Mask
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import Column, Expr
from featurestore.storage.manifest import SPLITS

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# The split of a row whose column names none.
_UNKNOWN = len(SPLITS)


class Splitter:
    """Every row of the set must be in train when it starts."""

    def __init__(self, split: Split, by: list[Column], engine: Engine) -> None:
        self._split = split
        self._by = by
        self._engine = engine
        self._hashes = _LastHashes(split, by)

    def run(self, decider: Expr | None) -> dict[str, Any]:
        """Returns what was decided. `decider` is the split's column, the time, or the label to stratify by."""
        hashes, method = self._hashes, self._split.method
        self._engine.draw_with(lambda workspace: hashes(workspace).draws(), self._by)
        boundaries = {}
        if decider is None:
            if method == "random":
                self._engine.assign(lambda workspace: hashes(workspace).at_random(), self._by)
        elif method == "time":
            boundaries = self._by_time(decider)
        elif method == "column":
            self._by_column(decider)
        elif sum(self._engine.sizes):
            self._stratified(decider)
        return {"method": method, **boundaries}

    def _by_time(self, time: Expr) -> dict[str, str]:
        engine, total, boundaries = self._engine, sum(self._engine.sizes), {}
        gap = microseconds(self._split.gap) if self._split.gap else 0
        for split, bound in ((TEST, self._split.test), (VALIDATION, self._split.validation)):
            if isinstance(bound, datetime):
                start = (bound - _EPOCH) // _MICROSECOND
            elif count := min(round(bound * total), free := engine.sizes[TRAIN]):
                start = engine.nth(partial(_train_times, time), [time], free - count)
            else:
                continue
            boundaries[SPLITS[split]] = (_EPOCH + start * _MICROSECOND).isoformat()
            engine.assign(partial(_cut, time, start, gap, split), [time])
        return boundaries

    def _by_column(self, column: Expr) -> None:
        engine, total = self._engine, sum(self._engine.sizes)
        engine.assign(partial(_named_by, column), [column])
        if count := total - sum(engine.sizes):
            others = dict.fromkeys(word for each in engine.each(partial(_others, column), [column]) for word in each)
            raise DataError(
                f"the split's column '{self._split.column}' must hold train, validation or test, "
                f"but has {listed(map(repr, others))} in {counted(count, 'row')}."
            )

    def _stratified(self, label: Expr) -> None:
        """Rows or groups are lined up by class, at random within each, and every n-th is held out."""
        engine, by, hashes = self._engine, self._by, self._hashes
        kind = self._mean_class(label) if by else label

        def order(workspace: Workspace) -> pa.Table:
            is_out, fractions = workspace.splits == OUT, hashes(workspace).fractions().astype(np.int64)
            return pa.table({"out": is_out.view(np.int8), "class": _labels(kind, workspace), "fraction": fractions})

        place = engine.line_up(order, ["int", "string" if kind.type == "list" else kind.type, "int"], [kind, *by])
        if by:
            place = engine.together(by, partial(_of_first, by, place), "int", [place])
        engine.assign(partial(_every_nth, place, *shares(self._split)), [place])

    def _mean_class(self, label: Expr) -> Column:
        """For the first row of each group, the mean of the numbers of its rows' classes. NULL for the others."""
        by, reads = self._by, label.columns()
        found = self._engine.each(lambda each: _labels(label, each, each.splits != OUT).unique(), [label])
        classes = pa.chunked_array(found).unique().sort()

        def mean(workspace: Workspace) -> pa.Array:
            members, groups = _groups(by, workspace)
            numbers = pc.index_in(_labels(label, workspace, members), classes).to_numpy() + 1
            means = np.full(len(workspace), np.nan)
            means[np.flatnonzero(members)[first_of_each(groups)]] = np.bincount(groups, numbers) / np.bincount(groups)
            return pa.array(means, from_pandas=True)

        return self._engine.together(by, mean, "float", reads)


class _LastHashes:
    """Keeps the last workspace's, so that its split and its folds come from one pass of the hash."""

    def __init__(self, split: Split, by: list[Column]) -> None:
        self._new = partial(RowHashes, split, by)
        self._last: RowHashes | None = None

    def __call__(self, workspace: Workspace) -> RowHashes:
        if not self._last or self._last.workspace is not workspace:
            self._last = self._new(workspace, workspace.splits != OUT)
        return self._last


def _train_times(time: Expr, workspace: Workspace) -> NDArray[np.int64]:
    times = conform(workspace.collect([time], workspace.splits == TRAIN)[0], "timestamp")
    return np.asarray(times.cast(pa.int64()).to_numpy())


def _cut(time: Expr, start: int, gap: int, split: int, workspace: Workspace) -> Splits:
    times, splits = _train_times(time, workspace), workspace.splits.copy()
    sides = np.zeros(len(times), np.int8)
    sides[times >= start - gap] = OUT
    sides[times >= start] = split
    splits[splits == TRAIN] = sides
    return splits


def _words(column: Expr, workspace: Workspace, rows: Mask) -> pa.ChunkedArray:
    (values,) = workspace.rows([column], rows).collect({"": column}, encoded=True).columns
    if column.type == "string":
        return values
    return pc.binary_join(values, ",") if column.type == "list" else values.cast(pa.string())


def _named_by(column: Expr, workspace: Workspace) -> Splits:
    members, splits = workspace.splits != OUT, workspace.splits.copy()
    codes, words = rank_words(pc.dictionary_encode(_words(column, workspace, members)))
    sides = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(words)), pa.array(SPLITS)).cast(pa.int8())
    splits[members] = sides.take(codes).fill_null(_UNKNOWN).to_numpy()
    return splits


def _others(column: Expr, workspace: Workspace) -> list[str | None]:
    words = _words(column, workspace, workspace.splits == _UNKNOWN)
    return list(words.slice(0, 1000).cast(pa.string()).unique().to_pylist())


def _labels(label: Expr, workspace: Workspace, rows: Mask | None = None) -> pa.ChunkedArray:
    (labels,) = workspace.collect([label], rows).columns
    return pc.binary_join(labels, "\0") if label.type == "list" else labels


def _groups(by: Sequence[Column], workspace: Workspace) -> tuple[Mask, NDArray[np.int64]]:
    """The rows of the set, and the number of each one's group."""
    members = workspace.splits != OUT
    return members, group_numbers(workspace.collect(by, members).columns)


def _of_first(by: Sequence[Column], place: Column, workspace: Workspace) -> pa.Array:
    """For each row of the set, the place of the first row of its group."""
    (members, groups), places = _groups(by, workspace), workspace.collect([place])[0].to_numpy().copy()
    places[members] = places[members][first_of_each(groups)][groups]
    return pa.array(places)


def _every_nth(place: Column, test: float, validation: float, workspace: Workspace) -> Splits:
    places, splits = workspace.collect([place])[0].to_numpy(), workspace.splits.copy()
    for split, share in ((TEST, test), (VALIDATION, validation / (1 - test))):
        chosen_before = np.floor(places * share + 0.5)
        splits[(splits == TRAIN) & (np.floor((places + 1) * share + 0.5) > chosen_before)] = split
        places = places - chosen_before
    return splits
