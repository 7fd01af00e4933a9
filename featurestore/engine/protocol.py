"""What a build asks of an engine.

Work that looks at one row at a time is written once, against a `LocalEngine`, and an engine decides where it runs.
The rest of the protocol is the few things that need rows to meet.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

    from featurestore.engine.local import Splits, Work
    from featurestore.engine.resources import Resources
    from featurestore.engine.rows import Rows
    from featurestore.expr.nodes import Column, Expr, Type
    from featurestore.transforms.needs import Need

T = TypeVar("T")


class Engine(Protocol):
    """A source's rows, each in a split or left out. At first they are all in train."""

    @property
    def definitions(self) -> Mapping[str, Expr]: ...

    @property
    def resources(self) -> Resources:
        """The threads and the memory of this process."""

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each split."""

    def __len__(self) -> int:
        """The number of rows in the source."""

    def each(self, work: Work[T], reads: Iterable[Expr]) -> list[T]:
        """A small result for each partition of the rows, in order."""

    def assign(self, work: Work[Splits], reads: Iterable[Expr]) -> None:
        """Give each row a new split."""

    def set_draws(self, work: Work[NDArray[np.int32]], reads: Iterable[Expr]) -> None:
        """Say how to find each row's `DRAW`."""

    def by_key(self, keys: Sequence[Column], work: Work[pa.Array], type: Type, reads: Sequence[Column] = ()) -> Column:
        """A new column, from work that sees at once, and in order, all the rows that agree in `keys`."""

    def row_numbers(self, work: Work[pa.Table], types: Sequence[Type], reads: Iterable[Expr]) -> Column:
        """A new column: each row's place when sorted by the work's columns, with NULL last, and then by position."""

    def nth_smallest(self, work: Work[NDArray[np.int64]], reads: Iterable[Expr], rank: int) -> int:
        """The number that has `rank` others before it, when all that the work gives are sorted."""

    def answer(self, needs: Sequence[Need], reads: Iterable[Expr]) -> list[Any]:
        """The answer to each need, from the train rows."""

    def gather(self, step: str, columns: Sequence[Column]) -> Rows:
        """The train rows, for a step that runs in this process."""

    def check_fits_on_driver(self, step: str, values: int) -> None:
        """Refuse if `step` would bring more than the limit of values into this process."""
