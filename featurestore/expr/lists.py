"""Reading a list of numbers as columns. A list holds each number as the shortest text that gives it back exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.errors import DataError, counted
from featurestore.expr.arrow import ARROW_TYPES, Floats, flags, whole
from featurestore.expr.nodes import Vector
from featurestore.expr.vectors import as_elements


class Numbers:
    """The vectorizer of `unpack`."""

    def __init__(self, node: Vector) -> None:
        self._width = node.width

    def batch(self, *columns: pa.ChunkedArray) -> Floats:
        lists = whole(columns[0])
        if odd := set(lists.value_lengths().unique().to_pylist()) - {None, self._width}:
            raise DataError(
                f"a list holds {counted(min(odd), 'item')}, and `unpack` learned lists of {self._width:,}. "
                "Correct it, or give NULL in its place."
            )
        try:
            numbers = lists.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"`unpack` needs lists of numbers: {error!s:.100}. For categories, use multi_hot."
            ) from None
        found = np.full((len(lists), self._width), np.nan)
        found[flags(lists.is_valid())] = numbers.reshape(-1, self._width)
        return found

    def row(self, *values: Any) -> Sequence[float | None]:
        return as_elements(self.batch(pa.chunked_array([values], ARROW_TYPES["list"]))[0])
