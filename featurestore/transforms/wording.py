"""Settings as words, for the sentence in which a transform says what it computes."""

from collections.abc import Iterable
from typing import Any

from featurestore.errors import counted

# What a sentence calls each statistic, as in "the maximum of x". Any other goes by its own name.
_STATISTICS = {
    "min": "minimum",
    "max": "maximum",
    "std": "standard deviation",
    "var": "variance",
    "mode": "commonest value",
    "count_distinct": "number of distinct values",
    "first": "first value",
    "last": "last value",
    "any": "presence (or for a flag, any true value)",
    "slope": "trend per day",
    "time_since_first": "age in seconds of the first value",
    "time_since_last": "age in seconds of the last value",
}
_UNITS = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week"}
_MOST_LISTED = 12


def joined(items: str | Iterable[str]) -> str:
    """`a`, `a and b`, `a, b and c`. A long list ends with how many more there are."""
    texts = [items] if isinstance(items, str) else list(items)
    if len(texts) > _MOST_LISTED:
        texts[_MOST_LISTED:] = [f"{len(texts) - _MOST_LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def each_of(items: str | Iterable[str]) -> str:
    """`a`, or `each of a and b`."""
    texts = [items] if isinstance(items, str) else list(items)
    return f"each of {joined(texts)}" if len(texts) > 1 else joined(texts)


def literal(value: Any) -> str:
    """A setting's value: text in quotes, 2.0 as 2, and None as NULL."""
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).lower()
    return repr(value) if isinstance(value, str) else str(value).removesuffix(".0")


def percent(share: float) -> str:
    return f"{share * 100:.10g}%"


def duration(text: str) -> str:
    """`30d` as `30 days`."""
    return counted(int(text[:-1]), _UNITS[text[-1]])


def ordinal(number: int) -> str:
    """`1st`, `12th`, `22nd`."""
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{ending}"


def statistic(agg: str) -> str:
    return _STATISTICS.get(agg, agg)


def one_line(formula: str) -> str:
    """A formula without its line breaks, unless a comment needs them to show where it ends."""
    return ("\n" if "--" in formula else " ").join(line.strip() for line in formula.strip().splitlines())


def sentence(*clauses: object) -> str:
    """The clauses that apply, with commas between them and a full stop. One that does not apply is None or false."""
    return ", ".join(str(clause) for clause in clauses if clause) + "."
