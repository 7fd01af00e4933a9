"""A set's rows as they are before any feature is computed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.build.earlier import Earlier
from featurestore.build.fit import Preparation
from featurestore.build.job import Job
from featurestore.build.ranking.columns import undictionary
from featurestore.definitions.binder import Binder
from featurestore.definitions.joins import look_up_other_sources
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.sketch import sketch_all
from featurestore.engine.local import OUT
from featurestore.engine.tables import to_pandas
from featurestore.errors import NotFoundError, suggest
from featurestore.expr.arrow import Mask
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW, SPLITS, RawColumn


def fit_references(layout: SetLayout, *, outliers: bool = True) -> list[str]:
    """What a fit must compute: the features, what folds are grouped by, and perhaps where outliers are looked for."""
    rule = layout.settings.drop.outliers
    return [*layout.settings.features, *layout.split.by, *(rule.columns if rule and outliers else ())]


def raw_inputs(binder: Binder, layout: SetLayout, references: Iterable[str]) -> dict[str, RawColumn]:
    """The columns of the set's own rows that some references read, by id. `binder` is used up."""
    references = list(references)
    sketch_all(binder, layout.keys(references))
    columns = [column for _, column in layout.columns(binder, references)]
    look_up_other_sources(binder, columns)
    return {id: binder.raw[id] for id in binder.upstream(columns) if binder.is_own(id)}


@dataclass(frozen=True)
class Examples:
    """The rows of a set, chosen and split as a build does it."""

    job: Job
    layout: SetLayout
    prepared: Preparation
    label: dict[str, Column]

    @classmethod
    def of(cls, job: Job, layout: SetLayout) -> "Examples":
        prepared = Preparation(job, layout, Earlier(job.backend).steps)
        prepared.choose_rows()
        layout.settings = layout.settings.model_copy(update={"select": None})  # only the label is wanted of the fit
        return cls(job, layout, prepared, prepared.fit().label)

    def split(self, name: str | None) -> Mask:
        splits = self.prepared.local.splits
        found = {each: mask for code, each in enumerate(SPLITS) if (mask := splits == code).any()}
        if name is not None and name not in found:
            raise NotFoundError(f"it has no {name} rows.{suggest(name, found)}")
        return np.asarray(splits != OUT if name is None else found[name])

    def values(self, columns: dict[str, Column], rows: Mask) -> pa.Table:
        return self.prepared.local.rows(columns.values(), rows).collect(columns)

    def inputs(self) -> dict[str, RawColumn]:
        """The raw columns that a fit reads, by id."""
        binder = Binder(self.job.graph, self.job.snapshot_of, self.layout.source)
        return raw_inputs(binder, self.layout, fit_references(SetLayout(self.job.graph, self.layout.key)))

    def xy(self, rows: Mask) -> tuple[pd.DataFrame, Any]:
        """The raw columns that the features read, and the label. The index is each row's position in its source."""
        source = self.layout.source
        by_name = {raw.name: raw.column for raw in self.inputs().values()}
        # In the source's order, and then any that only a pinned version of it has.
        ordered = {name: by_name[name] for name in self.job.snapshot_of(source).columns if name in by_name} | by_name
        index = pd.Index(np.flatnonzero(rows), name=ROW)
        X = as_frame(self.values(ordered, rows)).set_axis(index)
        return X, as_frame(self.values(self.label, rows)).set_axis(index).squeeze("columns") if self.label else None


def as_frame(table: pa.Table) -> pd.DataFrame:
    """As estimators take it."""
    return to_pandas(undictionary(table))
