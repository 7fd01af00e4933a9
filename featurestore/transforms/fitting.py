"""What several fits share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Expr
from featurestore.transforms.needs import Grouped, Sample, Stat

T = TypeVar("T")

# The most rows, and the most values, that a fit hands to scikit-learn or SciPy. Past either, it takes a seeded sample.
SAMPLE_ROWS = 1_000_000
SAMPLE_VALUES = 20_000_000


def sample(*columns: Expr) -> Sample:
    """The complete rows of `columns`, for an estimator."""
    most = min(SAMPLE_ROWS, SAMPLE_VALUES // len(columns))
    return Sample({str(position): column for position, column in enumerate(columns)}, most)


def counts(x: Expr, most: int | None = None) -> Grouped:
    """Each `category` of `x`, with its `count` of rows."""
    return Grouped({"category": x}, {"count": Stat("count")}, most)


def known(table: pa.Table, column: str = "category") -> pa.Table:
    """The rows in which `column` is not NULL."""
    return table.filter(pc.is_valid(table[column]))


def learned(answer: T | None) -> T:
    """The answer to a need, which is None if there was nothing to learn from."""
    if answer is None:
        raise DataError("there are no values in the train rows to learn from. Check the column, or impute a constant.")
    return answer


def floats(column: pa.ChunkedArray) -> Floats:
    """A sampled column, which must hold something."""
    return np.asarray(learned(column if len(column) else None).to_numpy(), dtype=np.float64)


def finite(*numbers: Any) -> None:
    """Refuse a fit whose arithmetic overflowed."""
    if not all(number is not None and np.isfinite(number).all() for number in numbers):
        raise DataError("the train values are too large to compute with. Take a log first.")


def limit_width(columns: Sequence[Any], what: str, instead: str) -> None:
    """Refuse to make a column for each of too many things."""
    if len(columns) > limits.FEATURE_COLUMNS:
        raise DataError(
            f"the train rows hold over {limits.FEATURE_COLUMNS:,} {what}, the most columns that one input may give. "
            + instead
        )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence an estimator's warnings, where we check its result ourselves."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield
