"""Running a user's pandas function, provided that its module still has the text that was registered."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

import pyarrow as pa

from featurestore.errors import DataError, DefinitionError, counted, suggest
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.nodes import Invoke


def module_digest(function: str) -> str:
    """The SHA-256 of the text of the module that holds `function` (`module:name`)."""
    return _digest(_source(function))


def load(node: Invoke) -> Callable[..., Any]:
    """The function, from exactly the text that has the node's digest."""
    module_name, _, name = node.function.partition(":")
    source = _source(node.function)
    if _digest(source) != node.digest:
        raise DefinitionError(
            f"The module of {node.function} has changed since it was registered. "
            "Restore it, or register the feature again to make a new version."
        )
    try:
        module = _import(module_name, source)
    except Exception as error:
        raise DefinitionError(f"Importing the module of {node.function} raised {error!r}.") from error
    if not callable(function := getattr(module, name, None)):
        names = (key for key, value in vars(module).items() if callable(value))
        raise DefinitionError(f"The module '{module_name}' has no function '{name}'.{suggest(name, names)}")
    return cast(Callable[..., Any], function)


def invoke(node: Invoke, function: Callable[..., Any], columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """The function's result for these columns, in the Arrow form of the node's type."""
    import pandas as pd

    # Nullable types keep integers exact, and give a column the same dtype whether or not this batch has a NULL.
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    plain = (column.cast(ARROW_TYPES[arg.type]) for arg, column in zip(node.args, columns, strict=True))
    series = [column.to_pandas(types_mapper=nullable.get).copy() for column in plain]
    index = pd.RangeIndex(len(columns[0]))
    try:
        result = function(*series)
    except Exception as error:
        raise DataError(f"{node.function} raised {error!r}.") from error
    try:
        if isinstance(result, pd.Series) and not result.index.equals(index):
            result = _realign(result, index)
        values = pa.chunked_array([pa.array(result, from_pandas=True)])
        values = conform(values, node.type).cast(ARROW_TYPES[node.type])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{node.function} must return a Series of {node.type} values: {error}") from error
    if len(values) != len(columns[0]):
        raise DataError(
            f"{node.function} returned {counted(len(values), 'value')} for {counted(len(columns[0]), 'row')}."
        )
    return values


def _realign(result: Any, index: Any) -> Any:
    """A Series that was sorted goes back to the order of the rows."""
    return result.sort_index() if result.index.sort_values().equals(index) else result


def _source(function: str) -> str:
    name = function.partition(":")[0]
    try:
        spec = importlib.util.find_spec(name)
        source = cast(InspectLoader, spec.loader).get_source(name) if spec else None
    except Exception as error:  # Finding a module runs the packages above it.
        raise DefinitionError(f"The module of {function} cannot be read: {error!r}.") from error
    if source is None:
        raise DefinitionError(f"The source of {function} was not found. Install its module, or put it on PYTHONPATH.")
    return source


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()  # Loaders give every line ending as \n.


@cache
def _import(name: str, source: str) -> ModuleType:
    """A module run from `source` itself: neither an earlier import nor cached bytecode is sure to match the file."""
    spec = cast(ModuleSpec, importlib.util.find_spec(name))
    module = importlib.util.module_from_spec(spec)
    is_borrowed = sys.modules.setdefault(name, module) is module  # A dataclass looks its module up by name.
    try:
        exec(compile(source, spec.origin or name, "exec", dont_inherit=True), vars(module))
    finally:
        if is_borrowed:  # Another project in this process may have a module of the same name.
            del sys.modules[name]
    return module
