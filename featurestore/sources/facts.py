"""What was seen in a column. Facts add up over batches and files, so an unchanged file is never surveyed twice.

A fact is named `topic` or `topic:detail`:

    int, float, bool, date, timestamp, list, string   values of that type
    word:yes      a word for true or false
    long, padded  digits that a number would not keep: too many, or with a leading zero
    decimal:,     a number that needs this decimal mark
    either:,      a number such as 1,234, whose one mark may be decimal or may part thousands
    currency:$    a number with this sign
    order:dmy mdy a date that can be read in just these orders
    marker:NA     a usual marker of a missing value
    code          two capital letters, like the marker NA
    odd           values that no type can hold
"""

from collections.abc import Iterable
from typing import NamedTuple

MARKERS = (
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "Null", "None", "NaN", "nan", "NaT", "\\N"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),
    *("inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"),
)
TRUE_FALSE = {"true": "false", "yes": "no", "t": "f", "y": "n"}


class Sighting(NamedTuple):
    """How often a fact was seen, and the first value that showed it."""

    times: int
    value: str = ""
    place: str = ""  # such as `line 12`

    def __str__(self) -> str:
        value = self.value if len(self.value) <= 60 else f"{self.value[:60]}..."
        return f"{value!r} ({self.place})"


Facts = dict[str, Sighting]


def merge(all_facts: Iterable[Facts]) -> Facts:
    """The facts of consecutive runs of rows, as one."""
    merged: Facts = {}
    for facts in all_facts:
        for name, seen in facts.items():
            first = merged.get(name)
            merged[name] = Sighting(first.times + seen.times, first.value, first.place) if first else seen
    return merged


def details(facts: Facts, topic: str) -> Facts:
    """The facts on one topic, by their detail."""
    return {name.partition(":")[2]: seen for name, seen in facts.items() if name.startswith(f"{topic}:")}
