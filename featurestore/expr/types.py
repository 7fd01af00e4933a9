"""The types that a column can have."""

from typing import Literal

Type = Literal["string", "int", "float", "bool", "date", "timestamp", "list"]

NUMERIC: tuple[Type, ...] = ("int", "float", "bool")
TEMPORAL: tuple[Type, ...] = ("date", "timestamp")
