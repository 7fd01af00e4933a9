"""Dividing a set's rows into train, validation and test."""

from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.artifacts.manifest import SPLITS
from featurestore.compute.frame import BATCH_ROWS
from featurestore.compute.groups import first_of_each, group_numbers, rank_words
from featurestore.definitions.training_set import Split
from featurestore.durations import microseconds
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import Column, Expr
from featurestore.offline import draws
from featurestore.offline.rows import Mask
from featurestore.offline.workspace import OUT, TEST, TRAIN, VALIDATION, Splits, Workspace

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class Splitter:
    """Each method gives a split to every row that `members` chooses, in order."""

    def __init__(self, split: Split, by: list[Column], workspace: Workspace, members: Mask) -> None:
        self._split = split
        self._by = by
        self._workspace = workspace
        self._members = members
        # What was decided, for the manifest.
        self.choices: dict[str, Any] = {"method": split.method}

    def draws(self) -> NDArray[np.int32]:
        """For every row of the source, the number that its fold is cut from."""
        return self._hashes[1]

    def at_random(self) -> Splits:
        test, validation = self._shares()
        fractions = self._hashes[0]
        splits = (fractions < int(test * 2**32)).view(np.int8) + (fractions < int((test + validation) * 2**32))
        return splits[self._members]

    def stratified(self, label: Expr) -> Splits:
        """Groups are lined up by class, at random within each, and every n-th is held out."""
        (labels,) = self._workspace.collect([label], self._members).columns
        labels = pc.binary_join(labels, "\0") if label.type == "list" else labels
        classes = pc.rank(labels, tiebreaker="dense").to_numpy()
        fractions, groups = self._hashes[0][self._members], None
        if self._by:
            groups = group_numbers(self._workspace.collect(self._by, self._members).columns)
            classes, fractions = np.bincount(groups, classes) / np.bincount(groups), fractions[first_of_each(groups)]
        order, splits = np.lexsort((fractions, classes)), np.zeros(len(classes), np.int8)
        test, validation = self._shares()
        for split, share in ((TEST, test), (VALIDATION, validation / (1 - test))):
            chosen = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
            splits[order[chosen]], order = split, order[~chosen]
        return splits if groups is None else splits[groups]

    def by_time(self, time: Column) -> Splits:
        times = conform(self._workspace.collect([time], self._members)[0], "timestamp").cast(pa.int64()).to_numpy()
        gap = microseconds(self._split.gap) if self._split.gap else 0
        splits, earlier = np.zeros(len(times), np.int8), times
        for split, bound in ((TEST, self._split.test), (VALIDATION, self._split.validation)):
            if isinstance(bound, datetime):
                start = (bound - _EPOCH) // _MICROSECOND
            elif count := min(round(bound * len(times)), len(earlier)):
                start = int(np.partition(earlier, -count)[-count])
            else:
                continue
            self.choices[SPLITS[split]] = (_EPOCH + start * _MICROSECOND).isoformat()
            is_free = splits == TRAIN
            splits[is_free & (times >= start - gap)] = OUT
            splits[is_free & (times >= start)] = split
            earlier = times[splits == TRAIN]
        return splits

    def by_column(self, column: Column) -> Splits:
        rows = self._workspace.rows([column], self._members)
        (values,) = rows.collect({"": column}, encoded=True).columns
        if column.type != "string":
            values = pc.binary_join(values, ",") if column.type == "list" else values.cast(pa.string())
        codes, words = rank_words(pc.dictionary_encode(values))
        splits = (
            pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(words)), pa.array(SPLITS)).cast(pa.int8()).take(codes)
        )
        if splits.null_count:
            others = listed(
                map(repr, values.filter(splits.is_null()).slice(0, 1000).cast(pa.string()).unique().to_pylist())
            )
            raise DataError(
                f"the split's column '{self._split.column}' must hold train, validation or test, "
                f"but has {others} in {counted(splits.null_count, 'row')}."
            )
        found: Splits = splits.to_numpy()
        return found

    def _shares(self) -> tuple[float, float]:
        test, validation = self._split.test, self._split.validation
        assert isinstance(test, float) and isinstance(validation, float)
        return test, validation

    @cached_property
    def _hashes(self) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        workspace, seed, count = self._workspace, self._split.seed, len(self._members)
        groups = workspace.collect(self._by) if self._by else None
        fractions, folds = np.empty(count, np.uint32), np.empty(count, np.int32)
        size = BATCH_ROWS * 4 if groups else BATCH_ROWS // 8  # few lookups of each value, or arrays that fit the cache

        def hash_from(start: int) -> None:
            stop = min(start + size, count)
            hashes = draws.hash_values(groups[start:stop], seed) if groups else draws.hash_positions(start, stop, seed)
            fractions[start:stop], folds[start:stop] = draws.fractions(hashes), draws.draws(hashes)

        workspace.resources.map(hash_from, range(0, count, size))
        return fractions, folds
