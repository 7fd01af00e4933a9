"""Helpers for a transform's `needs` and `fit`: asking for rows, checking the answers, and running an estimator."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr.arrow import Floats, Mask
from featurestore.expr.nodes import Expr
from featurestore.transforms.needs import Grouped, Sample, Stat
from featurestore.transforms.values import number, unless_null

T = TypeVar("T")

# The most rows, and the most values, that a fit hands to scikit-learn or SciPy. Past either, it takes a seeded sample.
SAMPLE_ROWS = 1_000_000
SAMPLE_VALUES = 20_000_000


def sample(*columns: Expr) -> Sample:
    """Ask for the train rows in which none of `columns` is NULL, or as many of them as an estimator can take."""
    most = min(SAMPLE_ROWS, SAMPLE_VALUES // len(columns))
    return Sample({str(position): column for position, column in enumerate(columns)}, most)


def counts(x: Expr, most: int | None = None) -> Grouped:
    """Ask for a table of each `category` of `x`, with its `count` of train rows."""
    return Grouped({"category": x}, {"count": Stat("count")}, most)


def weighted_sums(x: Expr, weight: Expr) -> dict[str, Stat]:
    """Ask for the `weight` of the rows in which `x` is not NULL, and the `weighted` sum of `x`."""
    return {"weight": Stat("sum", unless_null(x, number(weight))), "weighted": Stat("sum", number(weight) * number(x))}


def weighted_means(sums: pa.Table) -> pa.ChunkedArray:
    """The mean in each row of an answer to `weighted_sums`. It is NULL where nothing has weight."""
    return pc.divide(sums["weighted"], pc.if_else(pc.equal(sums["weight"], 0), None, sums["weight"]))


def known(table: pa.Table, column: str = "category") -> pa.Table:
    """The rows in which `column` is not NULL."""
    return table.filter(pc.is_valid(table[column]))


def learned(answer: T | None) -> T:
    """The answer to a need. Refuses None, which means that the train rows held nothing to learn from."""
    if answer is None:
        raise DataError("there are no values in the train rows to learn from. Check the column, or impute a constant.")
    return answer


def floats(column: pa.ChunkedArray) -> Floats:
    """A sampled column as a NumPy array of floats. Refuses an empty one."""
    return np.asarray(learned(column if len(column) else None).to_numpy(), dtype=np.float64)


def finite(*numbers: Any) -> None:
    """Refuse a fit whose arithmetic overflowed."""
    if not all(number is not None and np.isfinite(number).all() for number in numbers):
        raise DataError("the train values are too large to compute with. Take a log first.")


def limit_width(columns: Sized, what: str, instead: str) -> None:
    """Refuse to make a column for each of too many things."""
    if len(columns) > limits.FEATURE_COLUMNS:
        raise DataError(
            f"the train rows hold over {limits.FEATURE_COLUMNS:,} {what}, the most columns that one input may give. "
            + instead
        )


def rounding(size: Any) -> Any:
    """How far rounding alone can plausibly have moved a computed number of this size, or each of an array of them.

    It is the last two of a float's sixteen digits, but never so much as would merge large counts or sums of money.
    """
    return np.minimum(np.abs(size) * 2.0**-45, 0.001)


def is_constant(low: float, high: float) -> bool:
    """Whether the least and the greatest of some values differ by no more than rounding."""
    return bool(high - low <= rounding(max(abs(low), abs(high))))


def starts_of_runs(ordered: Floats) -> Mask:
    """True for each of some sorted values that is above the one before by more than rounding."""
    with np.errstate(over="ignore"):
        return np.append(True, np.diff(ordered) > rounding(ordered[1:]))


class _Inside:
    """A switch that is true only in the threads that are inside one of its `with` blocks.

    Python's warning filters and MLflow's autologging each have one setting for the whole process. While any thread is
    inside, `install` puts a switch there, so that the other threads see no change.
    """

    def __init__(self, install: Callable[["_Inside"], AbstractContextManager[None]]) -> None:
        self._install = install
        self._here = ContextVar("inside", default=False)
        self._lock, self._blocks, self._installed = Lock(), 0, ExitStack()

    def __bool__(self) -> bool:
        return self._here.get()

    @contextmanager
    def block(self) -> Iterator[None]:
        with self._lock:
            if not self._blocks:
                self._installed.enter_context(self._install(self))
            self._blocks += 1
        token = self._here.set(True)
        try:
            yield
        finally:
            self._here.reset(token)
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._installed.close()


@contextmanager
def _pause_autologging(inside: _Inside) -> Iterator[None]:
    """Each function that MLflow has patched tests this flag. Its own `disable_autologging` sets it for all threads."""
    flag = "_AUTOLOGGING_GLOBALLY_DISABLED"
    state = getattr(sys.modules.get("mlflow.utils.autologging_utils"), "__dict__", {})
    if state.get(flag) is False:
        state[flag] = inside
    yield
    if state.get(flag) is inside:
        state[flag] = False


class _AnyWhenQuiet(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return bool(_QUIET)


class _QuietWarning(Warning, metaclass=_AnyWhenQuiet):
    """In a filter, it stands for every warning that is raised inside `quietly`."""


@contextmanager
def _ignore_warnings(inside: _Inside) -> Iterator[None]:
    warnings.simplefilter("ignore", _QuietWarning)
    filters = cast(list[Any], warnings.filters)
    yield
    filters[:] = [each for each in filters if each[2] is not _QuietWarning]


_UNLOGGED, _QUIET = _Inside(_pause_autologging), _Inside(_ignore_warnings)


def without_autologging() -> AbstractContextManager[None]:
    """Keep the fits that this thread makes out of `mlflow.autolog()`. It does not import MLflow."""
    return _UNLOGGED.block()


@contextmanager
def quietly() -> Iterator[None]:
    """Run an estimator whose result we check ourselves: this thread's warnings are ignored, and nothing is autologged.

    Example:
        with quietly():
            model = KMeans(3).fit(points)
    """
    with _QUIET.block(), without_autologging(), np.errstate(all="ignore"):
        yield
