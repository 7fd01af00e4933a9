"""A set's rows before any feature is computed, and fits of its features on some of them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.build.fit import GivenRows, drop_outliers, fit
from featurestore.build.fitting import Fit
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, undictionary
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
        return cls(fit(job, layout, earlier=Earlier(job.backend), until=drop_outliers))

    @property
    def label(self) -> dict[str, Column]:
        return self._columns(self.fitted.layout.settings.label)

    @property
    def weight(self) -> dict[str, Column]:
        return self._columns(self.fitted.layout.settings.weight)

    def _columns(self, reference: str | None) -> dict[str, Column]:
        return dict(self.fitted.columns([reference] if reference else []))

    def split(self, name: str | None) -> Mask:
        """Which of the source's rows are in one split or, with None, in any."""
        splits = self.fitted.local.splits
        found = {each: mask for code, each in enumerate(SPLITS) if (mask := splits == code).any()}
        if name is not None and name not in found:
            raise NotFoundError(f"it has no {name} rows.{suggest(name, found)}")
        return np.asarray(splits != OUT if name is None else found[name])

    def values(self, columns: dict[str, Column], rows: Mask) -> pa.Table:
        self.fitted.planner.look_up_other_sources(list(columns.values()))
        return self.fitted.local.rows(columns.values(), rows).collect(columns)

    def inputs(self) -> dict[str, RawColumn]:
        """The raw columns that a fit reads, by id."""
        job = self.fitted.job
        return raw_inputs(job, SetLayout(job.graph, self.fitted.layout.key), drop_outliers=True)

    def xy(self, rows: Mask) -> tuple[pd.DataFrame, Any]:
        """The raw columns that the features read, and the label."""
        columns = self.fitted.job.snapshot_of(self.fitted.layout.source).columns
        by_name = {raw.name: raw.column for raw in self.inputs().values()}
        # In the source's order, and then any that only a pinned version of it has.
        ordered = {name: by_name[name] for name in columns if name in by_name} | by_name
        return self.frame(ordered, rows), self.frame(self.label, rows).squeeze("columns") if self.label else None

    def frame(self, columns: dict[str, Column], rows: Mask) -> pd.DataFrame:
        """As `values`, with each row's position in its source as the index."""
        return as_frame(self.values(columns, rows)).set_axis(pd.Index(np.flatnonzero(rows), name=ROW))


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


def fit_on(
    job: Job, layout: SetLayout, rows: Frame, y: Any, *, change_rows: bool = False, earlier: Earlier | None = None
) -> Fit:
    """Fit a set's features on `rows`, whose label is `y`. With `change_rows`, `drop.outliers` applies."""
    settings, features = layout.settings, (key for key in job.graph.closure([layout.key]) if key.kind == "feature")
    needs_label = (
        any(job.graph.feature(key).transform.uses_label for key in features)
        or (settings.select and settings.select.method != "redundancy")
        or (settings.resample and change_rows)
    )
    given = GivenRows(rows, label_values(y, len(rows)) if needs_label else None, change_rows)
    return fit(job, layout, given, earlier=earlier)


def train_xy(fitted: Fit, y: Any, features: pa.Table | None = None) -> tuple[pd.DataFrame, Any, Codes]:
    """The features and the label of the rows that `fit_on` kept, after the set's `resample`, and their positions.

    A row that was made up has the position -1. `features` are those of the rows before `resample`, if they are known.
    """
    plan, local = fitted.plan, fitted.local
    table = local.train(plan.features.values()).collect(plan.features) if features is None else features
    kept = np.flatnonzero(local.splits != OUT)
    if settings := fitted.layout.settings.resample:
        from featurestore.build.resampling import resample

        ((name, label),) = plan.label.items()
        table = table.append_column(name, local.collect([label], local.splits != OUT)[0])
        table = table.append_column(SPLIT, pa.repeat("train", len(table))).append_column(ROW, [kept])
        table = resample(settings, plan, table)
        y, kept = as_frame(table.select([name])).squeeze("columns"), table[ROW].fill_null(-1).to_numpy()
    elif y is not None:
        y = pd.DataFrame(y).iloc[kept].reset_index(drop=True).squeeze("columns")
    return as_features(table.select(list(plan.features)), fitted_levels(fitted)), y, kept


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


def source_positions(X: Any) -> Codes | None:
    """Each row's position in its source, if X still has the index that `xy` gave it."""
    is_ours = isinstance(X, pd.DataFrame) and X.index.name == ROW and pd.api.types.is_integer_dtype(X.index)
    return X.index.to_numpy(np.int64) if is_ours else None


def label_values(y: Any, rows: int) -> pa.ChunkedArray:
    """A caller's `y` as a column."""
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
