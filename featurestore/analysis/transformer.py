"""A training set's features as a scikit-learn transformer."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from featurestore.analysis.examples import (
    Examples,
    as_features,
    fit_on,
    fitted_levels,
    raw_inputs,
    source_positions,
    train_xy,
)
from featurestore.analysis.folds import SetFolds, whole_set
from featurestore.analysis.recipe import Recipe
from featurestore.build.apply import RowReader, apply
from featurestore.build.fitting import Fit
from featurestore.build.job import Job
from featurestore.build.new_events import event_inputs
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.objects import Definition
from featurestore.engine.frame import Frame
from featurestore.engine.model_frames import model_names
from featurestore.errors import DataError, DefinitionError, suggest
from featurestore.expr.modules import with_folders
from featurestore.expr.nodes import Column, ParamTable
from featurestore.expr.plan import ROW, Plan, RawColumn


class UnknownParameterError(DefinitionError, ValueError):
    """scikit-learn's callers expect a ValueError."""


class SetTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fits a set's features, and its `select`, on whatever rows it is given. Get one from `store.transformer`.

    X is a frame of the source's raw columns, such as `xy` gives, and the result is a pandas frame. A feature's settings
    are parameters, named like `age_filled__strategy`. Changing one registers nothing, until the transformer is given to
    `store.register`.
    """

    def __init__(self, recipe: Recipe, changes: dict[str, Any] | None = None) -> None:
        self.recipe = recipe
        self.changes = changes

    def xy(self, split: str | None = "train") -> tuple[pd.DataFrame, pd.Series | pd.DataFrame | None]:
        """The raw columns that the features read, and the label, of the set's rows in one split or in all."""
        with self.recipe.job() as job:
            examples = Examples.of(job, SetLayout(job.graph, self.recipe.key))
            return examples.xy(examples.split(split))

    def weights(self, split: str | None = "train") -> pd.Series | None:
        """The `sample_weight` of each row that `xy` gives, or None if the set has no `weight`."""
        with self.recipe.job() as job:
            examples = Examples.of(job, SetLayout(job.graph, self.recipe.key))
            return (
                examples.frame(examples.weight, examples.split(split)).squeeze("columns") if examples.weight else None
            )

    def cv(self, n: int = 5, *, seed: int = 0) -> SetFolds:
        """A splitter into `n` folds that follows the set's groups or time, for `cv=` on the rows from `xy`.

        Example: `GridSearchCV(model, grid, cv=features.cv(5)).fit(*features.xy())`
        """
        with self.recipe.job() as job:
            return SetFolds(whole_set(job, self.recipe.key), n, seed)

    def fit(self, X: Any, y: Any = None) -> Self:
        with self.recipe.job(self.changes) as job:
            self._fit(job, X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> pd.DataFrame:
        """Unlike `fit` and then `transform`, it gives cross-fitted values, as a build does to its train rows.

        Rows from `xy` carry their positions in the source as their index, and so get the build's own folds.
        """
        with self.recipe.job(self.changes) as job:
            local, features = self._fit(job, X, y).local, self.plan_.features
            return self._frame(X, local.train(features.values()).collect(features))

    def fit_train(self, X: Any, y: Any) -> tuple[pd.DataFrame, Any]:
        """As `fit_transform`, with the steps that change train rows: `drop.outliers` and `resample`. Gives X and y."""
        with self.recipe.job(self.changes) as job:
            return train_xy(self._fit(job, X, y, change_rows=True), y)[:2]

    def transform(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        with self.recipe.job() as job:
            plan = with_folders(self.plan_.for_new_rows, lambda: list(job.graph.folders.values()), job.graph.trusted)
            rows = self._read(job, X, plan.features, plan.raw, plan)
            return self._frame(X, apply(job, plan, rows).rows(plan.features.values()).collect(plan.features))

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        check_is_fitted(self)
        return np.array(list(model_names(self.plan_.features).values()), dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        tunable = self.recipe.parameters | (self.changes or {}) if deep else {}
        return {"recipe": self.recipe, "changes": self.changes, **tunable}

    def set_params(self, **params: Any) -> Self:
        self.recipe, self.changes = params.pop("recipe", self.recipe), params.pop("changes", self.changes)
        known = self.recipe.parameters
        for name, value in params.items():
            if name not in known:
                raise UnknownParameterError(f"set {self.recipe} has no parameter '{name}'.{suggest(name, known)}")
            # A grid of NumPy's gives its own scalars.
            self.changes = (self.changes or {}) | {name: value.item() if isinstance(value, np.generic) else value}
        return self

    def definitions(self) -> list[Definition]:
        """The set and its features, with the parameters as they now are. `store.register(transformer)` uses them."""
        return self.recipe.definitions(self.changes or {})

    def __getstate__(self) -> dict[str, Any]:
        """A fit goes to another process as plain data."""
        state = dict(super().__getstate__())
        return state | ({"plan_": self.plan_.to_json(lambda table: table.rows)} if "plan_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        fitted = {"plan_": Plan.from_json(state["plan_"], ParamTable.of)} if "plan_" in state else {}
        super().__setstate__(state | fitted)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _fit(self, job: Job, X: Any, y: Any, *, change_rows: bool = False) -> Fit:
        job.review(layout := SetLayout(job.graph, self.recipe.key))
        raw = raw_inputs(job, layout, drop_outliers=change_rows)
        if not len(rows := self._read(job, X, {id: each.column for id, each in raw.items()}, raw)):
            raise DataError("X has no rows to fit on.")
        if (positions := source_positions(X)) is not None:
            rows = rows.attach(pa.table({ROW: positions}))
        fitted = fit_on(job, layout, rows, y, change_rows=change_rows)
        self.plan_, self.levels_ = fitted.plan, fitted_levels(fitted)
        if isinstance(X, pd.DataFrame):
            self.feature_names_in_, self.n_features_in_ = X.columns.to_numpy(object), X.shape[1]
        return fitted

    def _read(
        self,
        job: Job,
        X: Any,
        wanted: Mapping[str, Column],
        raw: Mapping[str, RawColumn],
        plan: Plan | None = None,
    ) -> Frame:
        versions = job.versions_of(self.recipe.key, self.recipe.layout().source)
        snapshots = {key.short: self.recipe.snapshots[key] for key in versions}
        definitions, as_events = (plan.definitions(new_rows=True), event_inputs(plan)) if plan else ({}, ())
        return RowReader(definitions, wanted, {}, raw, snapshots, "X", as_events).read(X, job.staging, job.resources)

    def _frame(self, X: Any, features: pa.Table) -> pd.DataFrame:
        frame = as_features(features, self.levels_)
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame
