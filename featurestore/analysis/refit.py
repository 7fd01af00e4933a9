"""Fitting a set's features on the caller's rows, and applying that fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.analysis.examples import as_frame, fit_references, raw_inputs
from featurestore.analysis.recipe import Recipe
from featurestore.build import drops
from featurestore.build.apply import read_as_trained
from featurestore.build.fitter import Fitter
from featurestore.build.job import Job, events_of
from featurestore.build.splits import RowHashes
from featurestore.definitions.binder import Binder
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.review import review_set
from featurestore.definitions.steps import Steps
from featurestore.engine.frame import Frame
from featurestore.engine.local import OUT, LocalEngine
from featurestore.errors import DataError, about, counted
from featurestore.expr.arrow import conform, type_from_arrow
from featurestore.expr.nodes import DRAW, Column, column
from featurestore.expr.plan import ROW, SPLIT, Plan, RawColumn, upstream

# The label as the caller gives it, rather than as the set computes it.
_GIVEN = "#y"


class Refit:
    """Every row of `frame` is a train row, and `y` stands for the label. `plan` is the result.

    With `row_steps`, outliers are dropped first if the set says so, and `xy` can be called.
    """

    def __init__(self, recipe: Recipe, job: Job, frame: Frame, y: Any, *, row_steps: bool = False) -> None:
        snapshot_of, layout = recipe.snapshots.__getitem__, SetLayout(job.graph, recipe.key)
        references = fit_references(layout, outliers=row_steps)
        self._y = y
        self._layout, self._settings = layout, layout.settings
        self._binder = Binder(job.graph, snapshot_of, layout.source)
        self._steps = Steps(self._binder, job.backend.settings.engine)
        self._local = LocalEngine(frame, self._binder.definitions, events_of(job, recipe.sources), job.resources)
        self._fitter = Fitter(self._steps, self._local)
        needs_label = self._uses_label(references) or (row_steps and layout.settings.resample)
        self._label = self._take_label(y) if needs_label else {}
        self._cut_folds()
        if row_steps:
            self._drop_outliers()
        self.plan = self._fit()

    def values(self) -> pa.Table:
        """The features of the train rows, cross-fitted where they learn from the label."""
        return self._local.train(self.plan.features.values()).collect(self.plan.features)

    def xy(self) -> tuple[pd.DataFrame, Any]:
        """The features and the label of the train rows, after the set's `resample`."""
        table = self._balanced()
        X = as_frame(table.select(list(self.plan.features)))
        if self.plan.label:
            return X, as_frame(table.select(list(self.plan.label))).squeeze("columns")
        if self._y is None:
            return X, None
        return X, pd.DataFrame(self._y)[self._local.splits != OUT].reset_index(drop=True).squeeze("columns")

    def _balanced(self) -> pa.Table:
        columns = {**self.plan.features, **self.plan.label}
        table = self._local.train(columns.values()).collect(columns)
        if not self._settings.resample:
            return table
        from featurestore.build.resampling import resample

        table = table.append_column(SPLIT, pa.repeat("train", len(table))).append_column(ROW, [np.arange(len(table))])
        return resample(self._settings.resample, self.plan, table).select(list(columns))

    def _uses_label(self, references: list[str]) -> bool:
        graph, select = self._binder.graph, self._settings.select
        features = [key for key in graph.closure(self._layout.keys(references)) if key.kind == "feature"]
        learns = any(graph.feature(key).transform.uses_label for key in features)
        return learns or bool(select and select.method != "redundancy")

    def _take_label(self, y: Any) -> dict[str, Column]:
        assert self._settings.label
        values = _label_values(y, len(self._local.frame))
        label = column(_GIVEN, type_from_arrow(values.type))
        self._local.frame = self._local.frame.attach(pa.table({_GIVEN: conform(values, label.type)}))
        self._binder.origin[_GIVEN] = self._layout.source
        self._binder.set_label(self._settings.label, label)
        return {self._settings.label: label}

    def _columns(self, references: tuple[str, ...]) -> list[tuple[str, Column]]:
        self._fitter.fit(self._layout.keys(references))
        named = self._layout.columns(self._binder, references)
        self._steps.look_up_other_sources([each for _, each in named])
        return named

    def _cut_folds(self) -> None:
        split, local = self._layout.split, self._local
        by = [each for _, each in self._columns(split.by)]
        self._draws = RowHashes(split, by, local, np.ones(len(local.frame), bool)).draws
        local.divide(local.splits, self._draws)

    def _drop_outliers(self) -> None:
        if not (rule := self._settings.drop.outliers):
            return
        local, columns = self._local, self._columns(rule.columns or self._settings.features)
        is_outlier, _ = drops.find_outliers(rule, columns, self._steps, local)
        if (leaves := local.collect([is_outlier])[0].fill_null(False).to_numpy()).all():
            raise DataError("`drop.outliers` removes every row.")
        local.divide(np.where(leaves, np.int8(OUT), local.splits), self._draws)
        self._steps.forget_fits("without outliers")

    def _fit(self) -> Plan:
        self._columns(self._settings.features)
        for key in self._binder.outputs:
            self._fitter.probe(key)
        self._layout.settings = self._settings.model_copy(update={"keep": (), "label": None})
        plan = replace(self._steps.plan(self._layout), label=self._label)
        if not self._settings.select:
            return plan
        from featurestore.build.selection import choose_features

        train = self._local.train([DRAW, *plan.features.values()])
        chosen = choose_features(self._settings.select, plan, train)["columns"]
        return replace(plan, features={name: plan.features[name] for name in chosen})


def apply(recipe: Recipe, job: Job, plan: Plan, frame: Frame) -> pa.Table:
    """The features of rows that are new to the plan."""
    local = LocalEngine(frame, plan.definitions(new_rows=True), events_of(job, recipe.sources), job.resources)
    return local.rows(plan.features.values()).collect(plan.features)


def read_to_fit(recipe: Recipe, job: Job, X: Any, *, row_steps: bool) -> Frame:
    """The caller's rows, for a `Refit`. The job's definitions are reviewed first, since parameters may change them."""
    snapshot_of, layout = recipe.snapshots.__getitem__, SetLayout(job.graph, recipe.key)
    review_set(job.graph, layout, snapshot_of)
    references = fit_references(layout, outliers=row_steps)
    frame = _read(recipe, job, X, raw_inputs(Binder(job.graph, snapshot_of, layout.source), layout, references))
    if not len(frame):
        raise DataError("X has no rows to fit on.")
    return frame


def read_to_apply(recipe: Recipe, job: Job, X: Any, plan: Plan) -> Frame:
    """The caller's rows, for `apply`."""
    definitions = plan.definitions(new_rows=True)
    reads = upstream(plan.features.values(), definitions)
    return _read(recipe, job, X, {id: plan.raw[id] for id in reads if id not in definitions})


def _read(recipe: Recipe, job: Job, X: Any, inputs: Mapping[str, RawColumn]) -> Frame:
    own = recipe.layout().source.name
    snapshots = {key.short: recipe.snapshots[key] for key in recipe.sources if key.name == own}
    with about("X"):
        return read_as_trained(X, snapshots, inputs, (), job.staging, job.resources)


def _label_values(y: Any, rows: int) -> pa.ChunkedArray:
    if y is None:
        raise DataError("it learns from the label, so it needs `y` to be fitted.")
    if (array := np.asarray(y)).shape not in ((rows,), (rows, 1)):
        raise DataError(f"y must have one value for each of {counted(rows, 'row')}, but its shape is {array.shape}.")
    try:
        values = pa.chunked_array([pa.array(pd.Series(array.ravel()), from_pandas=True)])
    except pa.ArrowException:
        raise DataError("y mixes values of different types. Give it one type.") from None
    if missing := conform(values, type_from_arrow(values.type)).null_count:
        raise DataError(f"y is missing in {counted(missing, 'row')}. Leave those rows out.")
    return values
