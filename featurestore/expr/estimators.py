"""Scikit-learn estimators in a plan: which classes may be imported, storing them with skops, and running them.

Definitions and stored files may come from other people. So a class is imported only if it is scikit-learn's own, or if
the user's `trusted` setting lists it. Importing this module imports neither scikit-learn nor skops.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from featurestore.errors import DataError, DefinitionError, listed, missing_package, suggest
from featurestore.expr.arrow import ARROW_TYPES, Floats
from featurestore.expr.nodes import ParamTable, Vector
from featurestore.expr.vectors import as_elements
from featurestore.settings import Settings

# None stands for the setting of the environment and the working folder, as when a saved pipeline has no store.
Trusted = tuple[str, ...] | None

# Scikit-learn's modules, but for its tests, its scripts and the libraries that it carries.
_OWN_MODULE = re.compile(r"sklearn(\.(?!tests\b|conftest\b|externals\b|experimental\b|_build_utils\b|__)\w+)+")
# The only functions that a stored estimator may hold are scores and solvers: others can read and delete files.
_FUNCTION_MODULES = ("sklearn.cluster.", "sklearn.feature_selection.", "sklearn.metrics.")
# Data that fitted estimators hold, which skops loads only by name.
_PLAIN_DATA = {
    "builtins.object", "collections.OrderedDict", "collections.defaultdict", "numpy.dtype", "numpy.mean",
    "scipy.interpolate._bsplines.BSpline", "scipy._lib.array_api_compat.numpy._aliases.asarray",
}  # fmt: skip


def find_class(name: str, trusted: Trusted) -> Any:
    """The class with this full name. Nothing is imported unless it is scikit-learn's or among `trusted`."""
    if name in _listed(trusted):
        found = _import(name)
    elif _OWN_MODULE.fullmatch(name.rpartition(".")[0]):
        found = _import(name)
        if not _is_own(found):  # something that one of its modules imports
            raise _untrusted([name])
    else:
        raise _untrusted([name])
    if not isinstance(found, type):
        raise DefinitionError(f"{name} is not a class. Name one such as sklearn.decomposition.KernelPCA.")
    return found


def _listed(trusted: Trusted) -> tuple[str, ...]:
    return Settings.load().trusted if trusted is None else trusted


def _import(name: str) -> Any:
    module_name, _, member = name.rpartition(".")
    if member == "IterativeImputer":
        import_module("sklearn.experimental.enable_iterative_imputer")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name and "." not in error.name:
            raise missing_package(name, error.name) from None
        raise DefinitionError(f"there is no module {module_name}. Check the spelling of {name}.") from None
    if not hasattr(module, member):
        raise DefinitionError(f"{module_name} has no '{member}'.{suggest(member, getattr(module, '__all__', ()))}")
    return getattr(module, member)


def _is_own(found: Any) -> bool:
    module = str(getattr(found, "__module__", ""))
    return bool(_OWN_MODULE.fullmatch(module)) and (isinstance(found, type) or module.startswith(_FUNCTION_MODULES))


def _untrusted(names: Sequence[str]) -> DefinitionError:
    return DefinitionError(
        f"it needs {listed(names, 10)}, and only scikit-learn's own classes are imported unasked. If you trust that "
        "code, list each name under `trusted` in featurestore.toml or in FEATURESTORE_TRUSTED."
    )


def dump_estimator(estimator: Any, trusted: Trusted) -> bytes:
    """A fitted estimator in skops's format. It is refused now if it could not be loaded later."""
    import skops.io

    try:
        data: bytes = skops.io.dumps(estimator)
    except (TypeError, RecursionError) as error:
        raise DefinitionError(f"skops cannot store a fitted {type(estimator).__name__}: {error!s:.300}") from None
    _types_to_load(data, trusted)
    return data


def load_estimator(data: bytes, trusted: Trusted) -> Any:
    import skops.io

    return skops.io.loads(data, trusted=_types_to_load(data, trusted))


def _types_to_load(data: bytes, trusted: Trusted) -> list[str]:
    """What a stored estimator holds beyond what skops itself trusts. Refuses any that may not be loaded."""
    import skops.io

    names: list[str] = skops.io.get_untrusted_types(data=data)
    if refused := [name for name in names if not _may_load(name, trusted)]:
        raise _untrusted(refused)
    return names


def _may_load(name: str, trusted: Trusted) -> bool:
    if name in _PLAIN_DATA:
        return True
    module, _, member = name.rpartition(".")
    if _OWN_MODULE.fullmatch(module):
        with suppress(DefinitionError):
            return _is_own(_import(name))
    # A user lists a class by its public name, and skops names the module that defines it.
    namesakes = (each for each in _listed(trusted) if each.rpartition(".")[2] == member)
    return any(each == name or _import(each).__module__ == module for each in namesakes)


def as_matrix(columns: Sequence[pa.ChunkedArray]) -> np.ndarray:
    """Columns of floats and of text as an estimator takes them, with NaN for NULL."""
    arrays = [column.to_numpy() for column in columns]
    matrix = np.column_stack(arrays)
    for position, column in enumerate(columns):
        if column.null_count and matrix.dtype == object:
            matrix[column.is_null().to_numpy(), position] = np.nan
    return matrix


def given_to(matrix: np.ndarray, options: dict[str, Any]) -> Any:
    """What an estimator is given: a copy of the matrix or, if it reads texts, a list in which NULL is empty."""
    return [text if isinstance(text, str) else "" for text in matrix[:, 0]] if options["texts"] else matrix.copy()


def outputs_of(estimator: Any, matrix: np.ndarray, options: dict[str, Any]) -> Floats:
    """What the estimator's `method` gives for some rows, as a matrix of floats."""
    method, classes = options["method"], options.get("classes")
    try:
        found = getattr(estimator, method)(given_to(matrix, options))
        found = np.asarray(found.toarray() if hasattr(found, "toarray") else found)
        if classes and method == "predict":
            found = np.searchsorted(classes, found)
        found = found.astype(np.float64).reshape(len(matrix), -1)
    except Exception as error:
        raise DataError(f"{type(estimator).__name__}.{method} raised {error!r:.400}.") from error
    if not classes or method != "predict_proba":
        return np.asarray(found)
    every = np.zeros((len(matrix), len(classes)))  # A fold's rows may lack a class.
    every[:, np.searchsorted(classes, estimator.classes_)] = found
    return every[:, 1:] if len(classes) == 2 else every


# By what the user trusted, so that what one store has loaded is never run for another that would refuse it.
_LOADED: WeakKeyDictionary[ParamTable, dict[tuple[int, Trusted], Any]] = WeakKeyDictionary()


class Estimators:
    """The vectorizer of `sklearn`. Its table holds an estimator fitted on all of train, then one without each fold.

    The last argument says which a row is given to: a position from 0, where NULL means 0.
    """

    def __init__(self, node: Vector) -> None:
        assert node.table
        self._node, self._table, self._options = node, node.table, node.options
        self._types = [ARROW_TYPES[arg.type] for arg in node.args]
        self._estimator(0)

    def _estimator(self, position: int) -> Any:
        loaded, key = _LOADED.setdefault(self._table, {}), (position, self._node.trusted)
        if key not in loaded:
            data, trusted = self._table.rows["skops"][position].as_py(), self._node.trusted
            try:
                loaded[key] = load_estimator(data, trusted)
            except DefinitionError as error:
                raise DefinitionError(f"the stored {self._options['name']} cannot be loaded: {error}") from None
        return loaded[key]

    def batch(self, *columns: pa.ChunkedArray) -> Floats:
        *inputs, picks = (column.cast(type) for column, type in zip(columns, self._types, strict=True))
        matrix, picks = as_matrix(inputs), picks.fill_null(0).to_numpy()
        if not self._options["takes_null"]:
            picks = np.where(np.all([each.is_valid().to_numpy() for each in inputs], axis=0), picks, -1)
        found = np.full((len(matrix), self._node.width), np.nan)
        for pick in np.unique(picks[picks >= 0]).tolist():
            rows = np.flatnonzero(picks == pick)
            for some in rows[:, None] if self._options["row_by_row"] else [rows]:
                found[some] = outputs_of(self._estimator(pick), matrix[some], self._options)
            found[rows] *= self._table.rows["signs"][pick].as_py()
        return found

    def row(self, *values: Any) -> Sequence[float | None]:
        columns = (pa.chunked_array([[value]], type) for value, type in zip(values, self._types, strict=True))
        return as_elements(self.batch(*columns)[0])
