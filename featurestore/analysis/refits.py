"""A set's train rows in folds, with its features refitted inside each: what `compare` and `rank` give a model.

A store remembers the fits and the columns of recent folds, so scoring one more feature refits only that feature.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.analysis.examples import as_features, as_frame, fit_on, fitted_levels, train_xy
from featurestore.analysis.folds import Folding, whole_set
from featurestore.analysis.recipe import Recipe
from featurestore.analysis.result import sample_note
from featurestore.build.apply import apply
from featurestore.build.dataset import TrainingData
from featurestore.build.fitting import Fit, Fold
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, codes, floats, sample, undictionary
from featurestore.build.reuse import Earlier
from featurestore.definitions.layout import SetLayout
from featurestore.engine.frame import Frame
from featurestore.engine.rows import Rows
from featurestore.errors import UnsuitableError
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Column, ParamTable
from featurestore.expr.plan import ROW, Plan, Step, map_tables
from featurestore.storage.backend import Backend
from featurestore.storage.erasures import Erasures

_LABEL, _WEIGHT = "#label", "#weight"
# The share of `memory_limit` that remembered folds may take.
_MEMORY_SHARE = 16
# Roughly what the expression of one fitted column takes.
_BYTES_PER_OUTPUT = 2_000


class Part(NamedTuple):
    """The rows of a fold that a model is fitted on, or those that it is scored on."""

    X: pd.DataFrame
    y: Any
    weights: Floats | None


@dataclass(frozen=True)
class TrainRows:
    """The raw train rows of one build, or a sample of them."""

    data: TrainingData
    recipe: Recipe
    # The raw columns by id, and each row's position in its source.
    raw: pa.Table
    label: pa.ChunkedArray
    y: Any
    weights: Floats | None
    folding: Folding
    notes: list[str]
    memory: "_Memory"

    @classmethod
    def of(cls, backend: Backend, data: TrainingData, most: int, width: int, seed: int) -> Self:
        """At most `most` rows, or fewer if `width` features would make them too many values."""
        recipe = Recipe.of_build(backend, data.stored.manifest)
        with recipe.job() as job:
            if (count := len(data.labels)) != 1:
                raise UnsuitableError(f"a model needs a `label` of one column, but it has {count or 'none'}.")
            whole = whole_set(job, recipe.key)
            rows = sample(train := whole.split("train"), most, width, seed)
            columns = {id: raw.column for id, raw in whole.inputs().items()} | {_LABEL: whole.label[data.labels[0]]}
            columns |= dict(zip([_WEIGHT], whole.weight.values(), strict=False))
            raw = undictionary(whole.values(columns, rows)).append_column(ROW, [np.flatnonzero(rows)])
            folding = Folding.of(whole, rows)
        y = as_frame(pa.table({data.labels[0]: raw[_LABEL]})).squeeze("columns")
        weights = floats(raw[_WEIGHT]) if _WEIGHT in columns else None
        notes = sample_note(len(raw), int(train.sum()), f"{data.stored.manifest.set} is scored", seed)
        return cls(data, recipe, raw, raw[_LABEL], y, weights, folding, notes, _memory_of(backend))

    @property
    def name(self) -> str:
        return str(self.data.stored.manifest.set)

    @property
    def positions(self) -> Codes:
        """Each row's position in its source."""
        return np.asarray(self.raw[ROW].to_numpy())

    def folds(self, count: int, seed: int | None, *, stratify: bool) -> list[Fold]:
        return self.folding.cut(codes(self.label) if stratify else None, count, seed)

    def refit(self, job: Job, fold: Fold) -> tuple[Plan, Part, Part]:
        """The plan that is fitted on a fold's first part, and what it makes of both parts."""
        layout, y = SetLayout(job.graph, self.recipe.key), self.y.iloc[fold.train]
        remembered = _RememberedFold(self.memory, self._key_of(fold, job, layout))
        rows = Frame.of_table(self.raw.take(fold.train))
        fitted = fit_on(job, layout, rows, y, change_rows=True, earlier=remembered)
        remembered.keep(fitted.plan.steps)

        def train(columns: Mapping[str, Column]) -> Rows:
            return fitted.local.train(columns.values())

        def held_out(columns: Mapping[str, Column]) -> Rows:
            new_rows = Frame.of_table(self.raw.take(fold.test))
            return apply(job, fitted.plan, new_rows, independent=True).rows(columns.values())

        keys = {name: fitted.planner.column_key(column) for name, column in fitted.plan.features.items()}
        X, y, kept = train_xy(fitted, y, remembered.features(fitted, keys, fitted.members_key, train))
        held_X = as_features(remembered.features(fitted, keys, "held out", held_out), fitted_levels(fitted))
        weights = (None, None) if self.weights is None else (self.weights[fold.train][kept], self.weights[fold.test])
        return fitted.plan, Part(X, y, weights[0]), Part(held_X, self.y.iloc[fold.test], weights[1])

    def _key_of(self, fold: Fold, job: Job, layout: SetLayout) -> Hashable:
        """What decides a fold's fits beside their own keys, which know the source but not the rows or the label."""
        labels = pd.util.hash_array(np.asarray(self.y)[fold.train], categorize=False)
        arrays = self.positions[fold.train], self.positions[fold.test], labels
        digests = (hashlib.sha256(each.data).digest() for each in arrays)
        return (*digests, str(self.label.type), layout.settings.settle, job.graph.as_of)


class _Memory:
    """Values by key, within some bytes. The one that was used longest ago is forgotten first."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._held: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._held:
                return None
            self._held.move_to_end(key)
            return self._held[key][0]

    def add(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if key not in self._held:
                self._held[key] = value, size
                self._room -= size
            while self._room < 0:
                self._room += self._held.popitem(last=False)[1][1]


# Each store's memory, with the number of erasures that there had been when it began.
_MEMORIES: WeakKeyDictionary[Backend, tuple[int, _Memory]] = WeakKeyDictionary()


def _memory_of(backend: Backend) -> _Memory:
    """An erasure changes values without changing their keys, so all that was remembered before it is forgotten."""
    erasures = len(Erasures(backend).events)
    if backend not in _MEMORIES or _MEMORIES[backend][0] != erasures:
        _MEMORIES[backend] = erasures, _Memory(backend.settings.memory_limit // _MEMORY_SHARE)
    return _MEMORIES[backend][1]


class _RememberedFold(Earlier):
    """The fits and the columns that other sets have had on one fold. A build's are of no use: they saw all of train."""

    def __init__(self, memory: _Memory, key: Hashable) -> None:
        super().__init__(None)
        self._memory, self._key = memory, key

    def steps(self, keys: Sequence[str]) -> dict[str, Step]:
        return {key: step for key in keys if (step := self._memory.get((self._key, key)))}

    def keep(self, steps: Sequence[Step]) -> None:
        for step in (step for step in steps if step.fitted):
            tables: list[ParamTable] = []
            map_tables(step.params, tables.append)
            size = _BYTES_PER_OUTPUT * len(step.outputs) + sum(table.rows.nbytes for table in tables)
            self._memory.add((self._key, step.key), step, size)

    def features(
        self, fitted: Fit, keys: Mapping[str, str], part: str, rows: Callable[[Mapping[str, Column]], Rows]
    ) -> pa.Table:
        """The features of one `part`, of which only those that are not remembered are computed, on `rows`."""
        found = {name: self._memory.get((self._key, part, key)) for name, key in keys.items()}
        if missing := {name: column for name, column in fitted.plan.features.items() if found[name] is None}:
            for name, values in zip(missing, rows(missing).collect(missing).columns, strict=True):
                found[name] = values
                self._memory.add((self._key, part, keys[name]), values, values.get_total_buffer_size())
        return pa.table(found)
