"""Splitting a set's rows into train, validation and test on any engine, and the seeded hash behind random splits."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.definitions.training_set import Split
from featurestore.durations import microseconds
from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.keys import SortedCodes, first_of_each, group_numbers
from featurestore.engine.local import OUT, TEST, TRAIN, VALIDATION, LocalEngine, Splits
from featurestore.engine.protocol import Engine
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrow import Mask, conform, mix
from featurestore.expr.keys import comparable
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import ROW, SPLITS

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# The split of a row whose column names none.
_UNKNOWN = len(SPLITS)


class Splitter:
    """Gives each row of a set its split, keeping together those that agree in `by`. All must be in train at first."""

    def __init__(self, split: Split, by: list[Column], engine: Engine) -> None:
        self._split = split
        self._by = by
        self._engine = engine
        self._hashes = _LastHashes(split, by)

    def run(self, decider: Expr | None) -> dict[str, Any]:
        """Split the rows, and return the method and its boundaries.

        `decider` is the split's column, the time, or the label to stratify by.
        """
        hashes, method = self._hashes, self._split.method
        self._engine.set_draws(lambda local: hashes(local).draws(), self._by)
        boundaries = {}
        if decider is None:
            if method == "random":
                self._engine.assign(lambda local: hashes(local).at_random(), self._by)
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
                start = engine.nth_smallest(partial(_train_times, time), [time], free - count)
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

        def order(local: LocalEngine) -> pa.Table:
            is_out, fractions = local.splits == OUT, hashes(local).fractions().astype(np.int64)
            return pa.table({"out": is_out.view(np.int8), "class": _labels(kind, local), "fraction": fractions})

        place = engine.row_numbers(order, ["int", "string" if kind.type == "list" else kind.type, "int"], [kind, *by])
        if by:
            place = engine.by_key(by, partial(_of_first, by, place), "int", [place])
        engine.assign(partial(_every_nth, place, *shares(self._split)), [place])

    def _mean_class(self, label: Expr) -> Column:
        """For the first row of each group, the mean of the numbers of its rows' classes. NULL for the others."""
        by, reads = self._by, label.columns()
        found = self._engine.each(lambda each: _labels(label, each, each.splits != OUT).unique(), [label])
        classes = pa.chunked_array(found).unique().sort()

        def mean(local: LocalEngine) -> pa.Array:
            members, groups = _groups(by, local)
            numbers = pc.index_in(_labels(label, local, members), classes).to_numpy() + 1
            means = np.full(len(local), np.nan)
            means[np.flatnonzero(members)[first_of_each(groups)]] = np.bincount(groups, numbers) / np.bincount(groups)
            return pa.array(means, from_pandas=True)

        return self._engine.by_key(by, mean, "float", reads)


class _LastHashes:
    """Remembers the `RowHashes` of the last rows seen, so that their splits and folds take one pass of the hash."""

    def __init__(self, split: Split, by: list[Column]) -> None:
        self._new = partial(RowHashes, split, by)
        self._last: RowHashes | None = None

    def __call__(self, local: LocalEngine) -> RowHashes:
        if not self._last or self._last.local is not local:
            self._last = self._new(local, local.splits != OUT)
        return self._last


def _train_times(time: Expr, local: LocalEngine) -> NDArray[np.int64]:
    times = conform(local.collect([time], local.splits == TRAIN)[0], "timestamp")
    return np.asarray(times.cast(pa.int64()).to_numpy())


def _cut(time: Expr, start: int, gap: int, split: int, local: LocalEngine) -> Splits:
    times, splits = _train_times(time, local), local.splits.copy()
    sides = np.zeros(len(times), np.int8)
    sides[times >= start - gap] = OUT
    sides[times >= start] = split
    splits[splits == TRAIN] = sides
    return splits


def _words(column: Expr, local: LocalEngine, rows: Mask) -> pa.ChunkedArray:
    (values,) = local.rows([column], rows).collect({"": column}, encoded=True).columns
    if column.type == "string":
        return values
    return pc.binary_join(values, ",") if column.type == "list" else values.cast(pa.string())


def _named_by(column: Expr, local: LocalEngine) -> Splits:
    members, splits = local.splits != OUT, local.splits.copy()
    codes, words = SortedCodes.of(_words(column, local, members))
    sides = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(words)), pa.array(SPLITS)).cast(pa.int8())
    splits[members] = sides.fill_null(_UNKNOWN).to_numpy()[codes]
    return splits


def _others(column: Expr, local: LocalEngine) -> list[str | None]:
    words = _words(column, local, local.splits == _UNKNOWN)
    return list(words.slice(0, 1000).cast(pa.string()).unique().to_pylist())


def _labels(label: Expr, local: LocalEngine, rows: Mask | None = None) -> pa.ChunkedArray:
    return comparable(local.collect([label], rows)[0])


def _groups(by: Sequence[Column], local: LocalEngine) -> tuple[Mask, NDArray[np.int64]]:
    """The rows of the set, and the number of each one's group."""
    members = local.splits != OUT
    return members, group_numbers(local.collect(by, members).columns)


def _of_first(by: Sequence[Column], place: Column, local: LocalEngine) -> pa.Array:
    """For each row of the set, the place of the first row of its group."""
    (members, groups), places = _groups(by, local), local.collect([place])[0].to_numpy().copy()
    places[members] = places[members][first_of_each(groups)][groups]
    return pa.array(places)


def _every_nth(place: Column, test: float, validation: float, local: LocalEngine) -> Splits:
    places, splits = local.collect([place])[0].to_numpy(), local.splits.copy()
    for split, share in ((TEST, test), (VALIDATION, validation / (1 - test))):
        chosen_before = np.floor(places * share + 0.5)
        splits[(splits == TRAIN) & (np.floor((places + 1) * share + 0.5) > chosen_before)] = split
        places = places - chosen_before
    return splits


Hashes = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class RowHashes:
    """The seeded hash of each row of `local`: of its `by` columns, or else its position. Only `members` get a split."""

    def __init__(self, split: Split, by: list[Column], local: LocalEngine, members: Mask) -> None:
        self.local = local
        self._split = split
        self._by = by
        self._members = members

    def fractions(self) -> NDArray[np.uint32]:
        """The numbers that splits are cut from."""
        return self._hashes[0]

    def draws(self) -> NDArray[np.int32]:
        """The numbers that folds are cut from."""
        return self._hashes[1]

    def at_random(self) -> Splits:
        (test, validation), fractions = shares(self._split), self.fractions()
        splits = (fractions < int(test * 2**32)).view(np.int8) + (fractions < int((test + validation) * 2**32))
        return np.where(self._members, splits, np.int8(OUT))

    @cached_property
    def _hashes(self) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        local, seed, count = self.local, self._split.seed, len(self._members)
        groups = local.collect(self._by) if self._by else None
        fractions, folds = np.empty(count, np.uint32), np.empty(count, np.int32)
        size = BATCH_ROWS * 4 if groups else BATCH_ROWS // 8  # few lookups of each value, or arrays that fit the cache

        def hash_from(start: int) -> None:
            stop = min(start + size, count)
            if groups:
                hashes = hash_values(groups[start:stop], seed)
            elif ROW in local.frame.attached:  # rows that were taken from a source bring their positions in it
                hashes = _step(local.frame.attached[ROW][start:stop].to_numpy().astype(np.uint64), _start(seed))
            else:
                hashes = hash_positions(local.start + start, local.start + stop, seed)
            fractions[start:stop], folds[start:stop] = _fractions(hashes), _draws(hashes)

        local.resources.map(hash_from, range(0, count, size))
        return fractions, folds


def shares(split: Split) -> tuple[float, float]:
    """The shares of the rows that go to test and to validation."""
    assert isinstance(split.test, float) and isinstance(split.validation, float)
    return split.test, split.validation


def hash_positions(start: int, stop: int, seed: int) -> Hashes:
    return _step(np.arange(start, stop, dtype=np.uint64), _start(seed))


def hash_values(table: pa.Table, seed: int) -> Hashes:
    """A hash of each row's values, whatever its position."""
    hashes = _start(seed)
    for column in table.columns:
        hashes = _step(_numbers(column), hashes)
    return hashes


def _fractions(hashes: Hashes) -> NDArray[np.uint32]:
    """The half of each hash that decides its split, as a fraction of 2**32."""
    return (hashes >> np.uint64(32)).astype(np.uint32)


def _draws(hashes: Hashes) -> NDArray[np.int32]:
    """The other half, which decides its fold."""
    return (hashes & np.uint64(2**31 - 1)).astype(np.int32)


def _start(seed: int) -> Hashes:
    return _step(np.array([seed], np.uint64), np.zeros(1, np.uint64))


def _step(values: Hashes, state: Hashes) -> Hashes:
    """SplitMix64's output for the `values`-th step from `state`."""
    return mix((values + np.uint64(1)) * _GOLDEN + state)


def _numbers(column: pa.ChunkedArray) -> Hashes:
    """Values are hashed as text, so that a group stays on its side if its column turns from integers into text.

    Stored splits rest on this text, so it is not `comparable`'s. Distinct lists that share it only share a side.
    """
    text = pc.binary_join(column, "\0") if pa.types.is_list(column.type) else column.cast(pa.string())
    encoded = pc.dictionary_encode(text.cast(pa.binary()).combine_chunks())
    digests = b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in encoded.dictionary.to_pylist()])
    codes: NDArray[np.int32] = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    return np.frombuffer(digests + bytes(8), "<u8")[codes]
