"""The models that `compare` knows by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import dummy, ensemble, linear_model, neighbors, tree
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr.arrow import Floats

NAMES = ("linear", "knn", "tree", "forest", "boosting")
_TAKE_NULLS = ("tree", "forest", "boosting")


def candidates(model: Any, ks: Sequence[int], has_classes: bool, seed: int) -> dict[str, Any]:
    """The estimators to score, by what the table calls them. k-NN has one for each k."""

    def either(classifier: Any, regressor: Any, **settings: Any) -> Any:
        return (classifier if has_classes else regressor)(**settings)

    match model:
        case "linear":
            found = linear_model.LogisticRegression(max_iter=1000) if has_classes else linear_model.LinearRegression()
        case "knn":
            kinds = neighbors.KNeighborsClassifier, neighbors.KNeighborsRegressor
            return {f"knn, k={k}": either(*kinds, n_neighbors=k) for k in ks}
        case "tree":
            found = either(tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, random_state=seed)
        case "forest":
            found = either(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor, random_state=seed)
        case "boosting":
            kinds = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
            found = either(*kinds, random_state=seed)
        case _:
            return {describe(model): clone(model)}
    return {model: found}


def baseline(has_classes: bool, y: Any, weights: Floats | None) -> Any:
    """A fitted model that ignores the features: it knows the shares of the classes, or the mean."""
    model = dummy.DummyClassifier() if has_classes else dummy.DummyRegressor()
    return model.fit(np.zeros((len(y), 1)), y, sample_weight=weights)


def fit(model: Any, estimator: Any, X: pd.DataFrame, y: Any, weights: Floats | None, threads: int) -> Any:
    """A fitted copy of one of the model's candidates."""
    weighing = {} if weights is None else dict.fromkeys(_weight_parameters(estimator), weights)
    if model != "forest":
        return clone(estimator).fit(X, y, **weighing)
    # Threads grow the same trees, but would add up their predictions in any order.
    return clone(estimator).set_params(n_jobs=threads).fit(X, y, **weighing).set_params(n_jobs=None)


def as_input(estimator: Any, X: pd.DataFrame) -> pd.DataFrame | Floats:
    """X as an array if the estimator would only make one of it, which scikit-learn does slowly and at every call.

    That holds for numbers, and one of its own estimators with no setting that could name a column or hold another.
    """
    settings = estimator.get_params(deep=False).values()
    is_plain = type(estimator).__module__.startswith("sklearn.") and all(
        each is None or np.isscalar(each) for each in settings
    )
    is_numeric = all(map(pd.api.types.is_numeric_dtype, set(X.dtypes)))
    return X.to_numpy(np.float64, copy=True, na_value=np.nan) if is_plain and is_numeric else X


def weight_notes(estimators: Mapping[str, Any]) -> list[str]:
    """What to say of the estimators that cannot be fitted with weights."""
    names = (name for name, estimator in estimators.items() if not _weight_parameters(estimator))
    return [f"{name} takes no `sample_weight`, so only its scores are weighted." for name in names]


def _weight_parameters(estimator: Any) -> list[str]:
    """The arguments by which an estimator's `fit` takes weights. A pipeline has one for each step that does."""
    if isinstance(estimator, Pipeline):
        return [f"{name}__{each}" for name, step in estimator.steps for each in _weight_parameters(step)]
    return ["sample_weight"] if has_fit_parameter(estimator, "sample_weight") else []


def describe(model: Any) -> str:
    return model if isinstance(model, str) else " ".join(repr(model).split())


def check_input(model: Any, X: pd.DataFrame) -> None:
    """Refuse what a named model cannot take. An estimator of the caller's may take anything."""
    if not isinstance(model, str):
        return
    for name, dtype in X.dtypes.items():
        if not (pd.api.types.is_numeric_dtype(dtype) or (model == "boosting" and dtype == "category")):
            raise UnsuitableError(f"{model} needs numbers, but '{name}' holds none. Encode it, or move it to `keep`.")
    if model not in _TAKE_NULLS and (gapped := X.isna().any()).any():
        count = int(X[name := gapped.idxmax()].isna().sum())
        raise DataError(
            f"{model} cannot take NULLs, but '{name}' has them in {counted(count, 'row')} of a fold. "
            "Impute it, or use the model forest or boosting."
        )
