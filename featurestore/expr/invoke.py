"""Running a user's pandas function, provided that its module still has the text that was registered."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import pyarrow as pa

from featurestore.errors import DataError, DefinitionError, counted, suggest
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.modules import import_module, module_digest
from featurestore.expr.nodes import Invoke


def load(node: Invoke) -> Callable[..., Any]:
    """The function, from exactly the text that has the node's digest."""
    module_name, _, name = node.function.partition(":")
    if module_digest(node.function) != node.digest:
        raise DefinitionError(
            f"The module of {node.function} has changed since it was registered. "
            "Restore it, or register the feature again to make a new version."
        )
    try:
        module = import_module(node.function, node.digest)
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
