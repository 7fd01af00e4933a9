"""What a method of ranking is given, and what it gives."""

from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from featurestore.build.ranking.columns import Codes, codes, floats, is_number
from featurestore.expr.arrow import Floats


@dataclass(frozen=True)
class Label:
    name: str
    values: pa.ChunkedArray
    has_classes: bool

    @cached_property
    def codes(self) -> Codes:
        return codes(self.values)

    @cached_property
    def numbers(self) -> Floats:
        """The values if they are numbers, and else their places in sorted order."""
        return floats(self.values) if is_number(self.values) else self.codes.astype(float)

    @property
    def distinct(self) -> int:
        return int(self.codes.max()) + 1


@dataclass(frozen=True)
class Score:
    """`value` is None if the data leaves it undefined, as for a constant, or if the column is `unsuited`."""

    column: str
    value: float | None
    details: dict[str, float | str | None] = field(default_factory=dict)
    # Why the method cannot judge the column.
    unsuited: str | None = None
