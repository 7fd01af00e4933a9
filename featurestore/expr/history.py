"""The expression that reads a source's rows, as they were known at a row's time.

The rows of the source are called events, and the rows that ask about them are just rows. Every length is in
microseconds. `engine/history/timing.py` turns the settings here into the bounds of what a row sees.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from featurestore.expr.nodes import Column, Expr


@dataclass(frozen=True)
class Clock:
    """How a row's time becomes the moment as of which it reads the source."""

    # The time zones of the source and of the rows.
    zone: str = "UTC"
    row_zone: str = "UTC"
    # Whether both sides hold dates, so that lengths count calendar days.
    calendar: bool = False
    delay: int = 0
    # The as-of moment is rounded down to a multiple of this on the source's clocks.
    refresh: int | None = None
    # Whether an event, which has only a date, is unknown until the next midnight.
    known_at_end: bool = False


@dataclass(frozen=True)
class Outcome:
    """Makes history look forward from the row's time, and so become a label."""

    # How long to wait, after the window has ended, for late events and corrections.
    settle: int = 0
    # Whether events at exactly the row's time are left out, as they are when the source holds the rows themselves.
    strictly_later: bool = False
    # The value is NULL if it is known later than this time. By default, that is when the source's newest event was.
    complete_until: int | None = None


@dataclass(frozen=True, eq=False)
class History(Expr):
    """What a `source` held for the row's key at the row's time. Programs receive it as an input.

    The arguments are columns of the row: one for each of `keys`; then, if the row is itself an event of the source,
    one for each of `id`; then its time, if the source has one. Every other expression is evaluated on the events.

    With an `outcome`, an aggregate covers `[t, t + window)` as it stood at `t + known_after`, and a lookup gives the
    key's newest event at that moment, whatever its time.
    """

    source: str
    keys: tuple[Column, ...]
    time: Column | None
    available: Column | None
    value: Expr
    where: Expr | None
    agg: str  # "lookup", or the name of an aggregate
    window: int | None  # for a lookup, its max_age
    q: float | None
    offset: int = 0
    half_life: int | None = None
    nth: int = 1
    id: tuple[Column, ...] = ()
    deleted: Column | None = None
    valid_to: Column | None = None
    clock: Clock = Clock()
    outcome: Outcome | None = None
    # The columns that `keys`, `value` and `where` read and the source lacks, by id, each after those that it reads.
    # Each is history whose rows are the events, which makes a join of joins, or a formula that serves as a key.
    derived: Mapping[str, Expr] = field(default_factory=dict)

    @property
    def row_columns(self) -> list[Column]:
        """The arguments, each of which is a column."""
        return [arg for arg in self.args if isinstance(arg, Column)]

    @property
    def row_keys(self) -> list[Column]:
        return self.row_columns[: len(self.keys)]

    @property
    def row_id(self) -> list[Column]:
        """The columns that name the event which the row must not see, since that is the row itself."""
        return self.row_columns[len(self.keys) : -1 if self.time else None]

    @property
    def row_time(self) -> Column | None:
        return self.row_columns[-1] if self.time else None

    @property
    def known_after(self) -> int:
        """How long after the row's time the value is known. It is 0 for all but outcomes."""
        return (self.window or 0) + self.outcome.settle if self.outcome else 0

    @property
    def outcomes_read(self) -> list[History]:
        """The outcomes that are worked out for each event. An event is unknown until they all are."""
        return [node for node in self.derived.values() if isinstance(node, History) and node.outcome]

    def event_columns(self) -> list[Column]:
        """Every column of the events that the join reads, whether it is stored or derived."""
        clocks = (self.time, self.available, *self.id, self.deleted, self.valid_to)
        parts = (*self.keys, *clocks, self.value, self.where, *self.derived.values())
        return list({read.id: read for part in parts if part for read in part.columns()}.values())

    def stored_columns(self) -> list[Column]:
        """Every column of `source` that the join reads. Other sources' columns are those of the later `hops`."""
        return [read for read in self.event_columns() if read.id not in self.derived]

    def hops(self) -> Iterator[History]:
        """This join, and then each join that is worked out for its events, however deep."""
        yield self
        for node in self.derived.values():
            if isinstance(node, History):
                yield from node.hops()
