"""Types and values as DuckDB writes them."""

import re
from typing import Any

from featurestore.expr.nodes import Type

# Times have no zone inside DuckDB. They are all UTC, and a zone would send every function through ICU.
SQL_TYPES: dict[Type, str] = {
    "string": "VARCHAR",
    "int": "BIGINT",
    "float": "DOUBLE",
    "bool": "BOOLEAN",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "list": "VARCHAR[]",
}


def text(value: str) -> str:
    """A string literal. Text that could mean something to SQL or to a template is written in hexadecimal."""
    if re.fullmatch(r"[\w ,./:+-]*", value, re.ASCII):
        return f"'{value}'"
    return f"decode(from_hex('{value.encode().hex()}'))"


def literal(value: Any, type: Type) -> str:
    """A constant of exactly this type. Numbers are cast from text, since a bare `0.1` is a DECIMAL."""
    if value is None:
        return f"NULL::{SQL_TYPES[type]}"
    if type == "string":
        return text(value)
    if type == "list":
        return f"[{', '.join(literal(item, 'string') for item in value)}]::VARCHAR[]"
    return f"{text(str(value).removesuffix('+00:00'))}::{SQL_TYPES[type]}"


def finite(number: str) -> str:
    """NULL in place of NaN and the infinities."""
    return f"CASE WHEN isfinite({number}) THEN {number} END"
