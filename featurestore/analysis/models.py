"""The models that `compare` knows by name."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from sklearn import ensemble, linear_model, neighbors, tree
from sklearn.base import clone

from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.transforms.fitting import without_autologging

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


def fit(model: Any, estimator: Any, X: pd.DataFrame, y: Any, threads: int) -> Any:
    """A fitted copy of one of the model's candidates."""
    with without_autologging():
        if model != "forest":
            return clone(estimator).fit(X, y)
        # Threads grow the same trees, but would add up their predictions in any order.
        return clone(estimator).set_params(n_jobs=threads).fit(X, y).set_params(n_jobs=None)


def describe(model: Any) -> str:
    return model if isinstance(model, str) else " ".join(repr(model).split())


def check_input(model: Any, X: pd.DataFrame) -> None:
    """Refuse what a named model cannot take. An estimator of the caller's may take anything."""
    if not isinstance(model, str):
        return
    for name, dtype in X.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise UnsuitableError(f"{model} needs numbers, but '{name}' holds none. Encode it, or move it to `keep`.")
    if model not in _TAKE_NULLS and (gapped := X.isna().any()).any():
        count = int(X[name := gapped.idxmax()].isna().sum())
        raise DataError(
            f"{model} cannot take NULLs, but '{name}' has them in {counted(count, 'row')} of a fold. "
            "Impute it, or use the model forest or boosting."
        )
