"""A caller's frame as Arrow columns, with each value read just as it would be in a single row."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.sources.fields import Field, FieldError
from featurestore.sources.formatted import read_many


def columns_of(frame: Any) -> tuple[Mapping[str, Any], int]:
    """The columns of a pandas, Polars or Arrow frame, and its number of rows."""
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        named = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    else:
        try:
            frame = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
        except (pa.ArrowException, TypeError, ValueError):
            one = " For one row, use `transform_row` or `inverse_row`." if isinstance(frame, Mapping) else ""
            raise DataError(
                f"a {type(frame).__name__} cannot be read as rows. Pass a pandas, Polars or Arrow frame.{one}"
            ) from None
        named = list(zip(frame.column_names, frame.columns, strict=True))
    columns: dict[str, Any] = {}
    for name, column in named:
        columns[str(name)] = None if str(name) in columns else column
    return columns, len(frame)


def read_values(field: Field, column: Any) -> list[Any]:
    """The column in the Python form of the field's type."""
    if column is None:
        raise FieldError(f"field '{field.name}' is given twice. Keep one column of that name.", field.name)
    given, values = column.to_pylist() if hasattr(column, "to_pylist") else column.tolist(), []
    try:
        for value in given:
            values.append(field.quick(value))
    except FieldError as error:
        raise FieldError(f"row {len(values)}: {error}", field.name) from None
    return values


def read_column(field: Field, column: Any) -> pa.ChunkedArray:
    """The column in the Arrow form of the field's type."""
    # What Arrow cannot read in bulk is read value by value, which also finds the row at fault.
    if column is not None and getattr(column, "dtype", None) != "object":
        with suppress(pa.ArrowException, TypeError, FieldError):
            values = column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
            return _in_bulk(field, values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values]))
    return pa.chunked_array([pa.array(read_values(field, column), ARROW_TYPES[field.type])])


def _in_bulk(field: Field, values: pa.ChunkedArray) -> pa.ChunkedArray:
    if _has_its_form(field, values.type):
        return conform(values, field.type)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    distinct = pc.unique(values)
    return pa.chunked_array([_read_distinct(field, distinct)]).take(pc.index_in(values, distinct))


def _read_distinct(field: Field, values: pa.Array) -> pa.Array:
    if field.takes_formatted and values.type in (pa.string(), pa.large_string()):
        with suppress(DataError, ValueError):
            texts = values.cast(pa.string())
            return read_many(pc.utf8_trim_whitespace(texts) if field.trimmed else texts, field.rule)
    return pa.array(read_values(field, values), ARROW_TYPES[field.type])


def _has_its_form(field: Field, arrow: pa.DataType) -> bool:
    if field.type == "timestamp":
        return bool(pa.types.is_timestamp(arrow) and (arrow.tz or field.rule.timezone == "UTC"))
    if field.type in ("int", "float") and not field.null_numbers:
        return bool(pa.types.is_integer(arrow) or (field.type == "float" and pa.types.is_floating(arrow)))
    return field.type in ("bool", "date") and bool(arrow == ARROW_TYPES[field.type])
