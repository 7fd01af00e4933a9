"""A set's rows before any feature is computed, and fits of its features on some of them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.build.fit import GivenRows, fit, fit_features
from featurestore.build.fitting import Fit
from featurestore.build.job import Job
from featurestore.build.ranking.columns import undictionary
from featurestore.build.reuse import Earlier
from featurestore.definitions.joins import look_up_other_sources
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.review import bind_weight
from featurestore.definitions.sketch import sketch_all
from featurestore.engine.frame import Frame
from featurestore.engine.local import OUT
from featurestore.engine.model_frames import Levels, find_levels, for_models, model_names
from featurestore.engine.tables import to_pandas
from featurestore.errors import DataError, NotFoundError, counted, suggest
from featurestore.expr.arrow import Mask, conform, type_from_arrow
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW, SPLIT, SPLITS, RawColumn


@dataclass(frozen=True)
class Examples:
    """The rows of a set, chosen and split as a build does it."""

    fitted: Fit

    @classmethod
    def of(cls, job: Job, layout: SetLayout) -> Self:
        return cls(fit(job, layout, earlier=Earlier(job.backend), until=fit_features))

    @property
    def label(self) -> dict[str, Column]:
        return self.fitted.plan.label

    def split(self, name: str | None) -> Mask:
        """Which of the source's rows are in one split or, with None, in any."""
        splits = self.fitted.local.splits
        found = {each: mask for code, each in enumerate(SPLITS) if (mask := splits == code).any()}
        if name is not None and name not in found:
            raise NotFoundError(f"it has no {name} rows.{suggest(name, found)}")
        return np.asarray(splits != OUT if name is None else found[name])

    def values(self, columns: dict[str, Column], rows: Mask) -> pa.Table:
        return self.fitted.local.rows(columns.values(), rows).collect(columns)

    def inputs(self) -> dict[str, RawColumn]:
        """The raw columns that a fit reads, by id."""
        job = self.fitted.job
        return raw_inputs(job, SetLayout(job.graph, self.fitted.layout.key), drop_outliers=True)

    def xy(self, rows: Mask) -> tuple[pd.DataFrame, Any]:
        """The raw columns that the features read, and the label. The index is each row's position in its source."""
        columns = self.fitted.job.snapshot_of(self.fitted.layout.source).columns
        by_name = {raw.name: raw.column for raw in self.inputs().values()}
        # In the source's order, and then any that only a pinned version of it has.
        ordered = {name: by_name[name] for name in columns if name in by_name} | by_name
        index = pd.Index(np.flatnonzero(rows), name=ROW)
        X = as_frame(self.values(ordered, rows)).set_axis(index)
        return X, as_frame(self.values(self.label, rows)).set_axis(index).squeeze("columns") if self.label else None


def raw_inputs(job: Job, layout: SetLayout, *, drop_outliers: bool) -> dict[str, RawColumn]:
    """By id, the columns that given rows must hold to be fitted on."""
    rule, binder = layout.settings.drop.outliers, layout.binder(job.graph, job.snapshot_of)
    references = [*layout.settings.features, *layout.split.by, layout.fit_weight]
    references += rule.columns if rule and drop_outliers else ()
    fold_by = job.review(layout).fold_by
    bind_weight(binder, layout)
    sketch_all(binder, [*layout.keys(references), *(link.key for link in fold_by)])
    columns = [
        *(column for _, column in layout.columns(binder, references)),
        *(binder.single("", link) for link in fold_by),
    ]
    look_up_other_sources(binder, columns)
    return {id: binder.raw[id] for id in binder.upstream(columns) if binder.is_own(id)}


def fit_on(job: Job, layout: SetLayout, rows: Frame, y: Any, *, change_rows: bool = False) -> Fit:
    """Fit a set's features on `rows`, whose label is `y`. With `change_rows`, `drop.outliers` applies."""
    settings, features = layout.settings, (key for key in job.graph.closure([layout.key]) if key.kind == "feature")
    needs_label = (
        any(job.graph.feature(key).transform.uses_label for key in features)
        or (settings.select and settings.select.method != "redundancy")
        or (settings.resample and change_rows)
    )
    return fit(job, layout, GivenRows(rows, _label_values(y, len(rows)) if needs_label else None, change_rows))


def train_xy(fitted: Fit, y: Any) -> tuple[pd.DataFrame, Any]:
    """The features and the label of the rows that `fit_on` kept, after the set's `resample`."""
    plan = fitted.plan
    table = fitted.local.train((columns := {**plan.features, **plan.label}).values()).collect(columns)
    if settings := fitted.layout.settings.resample:
        from featurestore.build.resampling import resample

        table = table.append_column(SPLIT, pa.repeat("train", len(table))).append_column(ROW, [np.arange(len(table))])
        table = resample(settings, plan, table)
    X = as_features(table.select(list(plan.features)), fitted_levels(fitted))
    if plan.label:
        return X, as_frame(table.select(list(plan.label))).squeeze("columns")
    if y is None:
        return X, None
    return X, pd.DataFrame(y)[fitted.local.splits != OUT].reset_index(drop=True).squeeze("columns")


def fitted_levels(fitted: Fit) -> Levels:
    """The values that each feature of text has in the rows that were fitted on."""
    texts = {name: each for name, each in fitted.plan.features.items() if each.type == "string"}
    return find_levels([fitted.local.train(texts.values()).collect(texts)]) if texts else {}


def as_features(table: pa.Table, levels: Levels) -> pd.DataFrame:
    """A table of features as `xy` gives them."""
    return for_models(as_frame(table), model_names(table.column_names), levels)


def as_frame(table: pa.Table) -> pd.DataFrame:
    """A table as estimators take it."""
    return to_pandas(undictionary(table))


def _label_values(y: Any, rows: int) -> pa.ChunkedArray:
    if y is None:
        raise DataError("it learns from the label, so it needs `y` to be fitted.")
    if (array := np.asarray(y)).shape not in ((rows,), (rows, 1)):
        raise DataError(f"y must have one value for each of {counted(rows, 'row')}, but its shape is {array.shape}.")
    try:
        values = pa.chunked_array([pa.array(pd.Series(array.ravel()), from_pandas=True)])
    except pa.ArrowException:
        raise DataError("y mixes values of different types. Give it one type.") from None
    if (values := conform(values, type_from_arrow(values.type))).null_count:
        raise DataError(f"y is missing in {counted(values.null_count, 'row')}. Leave those rows out.")
    return values
