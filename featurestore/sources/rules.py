"""Decides how each column is read, from the facts of the whole source. It reads no data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from featurestore.expr.nodes import TEMPORAL, Type
from featurestore.sources.facts import TRUE_FALSE, Facts, Sighting, details

_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_TYPES: tuple[Type, ...] = ("int", "float", "bool", "date", "timestamp", "list", "string")
_NUMBERS = ("int", "float")


@dataclass(frozen=True)
class Rule:
    """How one column's cells become values. What is None is open: neither set by the user nor shown by the data."""

    type: Type | None = None
    decimal: str | None = None
    currency: str | None = None
    date_order: str | None = None
    timezone: str = "UTC"
    nulls: tuple[str, ...] = ()
    # Whether `nulls` is all that a text column treats as missing, whatever the rest of the source does.
    only_nulls: bool = False

    def to_json(self) -> dict[str, Any]:
        changed = {name: value for name, value in vars(self).items() if value != getattr(_OPEN, name)}
        return {name: list(value) if name == "nulls" else value for name, value in changed.items()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Rule":
        return cls(**{**fields, "nulls": tuple(fields.get("nulls", ()))})

    def within(self, facts: Facts) -> "Rule":
        """The part of this rule that matters to a file with these facts, so that other files seldom affect its copy."""
        if not facts:
            return Rule(nulls=self.nulls)
        type = self.type
        if type == "float" and facts.keys() == {"int"}:
            type = "int"
        elif type == "timestamp" and facts.keys() == {"date"} and self.timezone == "UTC":
            type = "date"
        has_marks = details(facts, "decimal") or details(facts, "either") or "string" in facts
        return Rule(
            type,
            decimal=self.decimal if has_marks else None,
            currency=self.currency if details(facts, "currency") or "string" in facts else None,
            date_order=self.date_order if details(facts, "order") or "string" in facts else None,
            timezone=self.timezone,
            nulls=self.nulls,
        )


_OPEN = Rule()


@dataclass
class Verdict:
    """The rule for each column. A column in doubt is kept as text, and refused to whoever reads it."""

    rules: dict[str, Rule] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    # The noted columns that would be numbers or dates but for some of their values.
    strays: list[str] = field(default_factory=list)


class _Doubt(Exception):
    """The column can be read in more than one way."""


class _Mixed(Exception):
    """The column's values do not share one type."""


class _Stray(_Mixed):
    """Most of the column's values are numbers or dates."""


def decide(columns: Mapping[str, Facts], given: Mapping[str, Rule], separators: set[str]) -> Verdict:
    """Close what the `given` rules leave open. `separators` are those of the source's text files."""
    habits = _Habits.of(columns, separators)
    verdict = Verdict()
    for name, facts in columns.items():
        text = Rule("string", nulls=given[name].nulls, only_nulls=given[name].only_nulls)
        try:
            rule = _rule(facts, given[name], habits)
        except _Mixed as reason:
            verdict.notes[name] = f"Column '{name}' was read as text because {reason}"
            if isinstance(reason, _Stray):
                verdict.strays.append(name)
            rule = text
        except _Doubt as reason:
            verdict.doubts[name] = f"column '{name}' {reason}"
            rule = text
        verdict.rules[name] = text if rule.type == "string" else rule
    _share_markers(columns, verdict)
    return verdict


@dataclass(frozen=True)
class _Habits:
    """How the source writes numbers and dates, where its columns agree. They settle a column that gives no clue."""

    decimal: str | None
    date_order: str | None
    separators: set[str]

    @classmethod
    def of(cls, columns: Mapping[str, Facts], separators: set[str]) -> "_Habits":
        clean = [facts for facts in columns.values() if "string" not in facts and "padded" not in facts]
        marks = {mark for facts in clean for mark in details(facts, "decimal")}
        orders = {fitting[0] for facts in clean if len(fitting := _fitting_orders(facts)) == 1}
        return cls(marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None, separators)


def _rule(facts: Facts, given: Rule, habits: _Habits) -> Rule:
    if "odd" in facts and not given.type:
        raise _Doubt(f"holds {facts['odd'].value}, which no feature can read. Save it as numbers or text.")
    type = given.type or _type(facts)
    rule = Rule(type, nulls=given.nulls)
    if type in _NUMBERS:
        decimal = given.decimal or _decimal(facts, habits, strict=not given.type)
        if not given.type and decimal in details(facts, "either"):
            rule = replace(rule, type="float")
        return replace(rule, decimal=decimal, currency=given.currency or _currency(facts, strict=not given.type))
    if type in TEMPORAL:
        order = given.date_order or _date_order(facts, habits)
        return replace(rule, date_order=order, timezone=given.timezone)
    return rule


def _type(facts: Facts) -> Type:
    """The narrowest type that holds every value."""
    seen = {name: facts[name] for name in (*_TYPES, "long", "padded") if name in facts}
    if not seen:
        if details(facts, "marker"):
            return "string"
        raise _Mixed("it holds no values. Name its type under `types`.")
    families: dict[Type, set[str]] = {
        "int": {"int"},
        "float": {"int", "float", "long"} if "float" in seen else set(),
        "bool": {"bool"} if _words_are_flags(facts) else set(),
        "date": {"date"},
        "timestamp": {"date", "timestamp"},
        "list": {"list"},
    }
    for type, members in families.items():
        if seen.keys() <= members:
            return type
    _explain_text(seen)
    return "string"


def _words_are_flags(facts: Facts) -> bool:
    """`NO` may be Norway and `F` female, unless their opposites are there too."""
    words = details(facts, "word").keys()
    pairs = [{true, false} for true, false in TRUE_FALSE.items() if {true, false} <= words]
    return words <= {"true", "false"}.union(*pairs)


def _explain_text(seen: Facts) -> None:
    """Say why a column that looks like numbers or dates is not."""
    total = sum(sighting.times for sighting in seen.values())
    if digits := seen.get("padded") or seen.get("long"):
        if "string" not in seen:
            raise _Mixed(f"{digits} looks like an identifier. If it is a number, name its type under `types`.")
        return
    for noun, members in (("number", _NUMBERS), ("date", TEMPORAL)):
        others = [sighting for name, sighting in seen.items() if name not in members]
        if 2 * sum(sighting.times for sighting in others) <= total:
            raise _Stray(f"{others[0]} is not a {noun}. Correct it, or list it under `nulls` if it means missing.")


def _decimal(facts: Facts, habits: _Habits, strict: bool) -> str | None:
    marks, either = details(facts, "decimal"), details(facts, "either")
    if len(marks) > 1 and strict:
        raise _Stray(f"{marks['.']} and {marks[',']} have different decimal marks. Write them in one way.")
    if decimal := next(iter(marks), habits.decimal):
        return decimal
    # Commas between cells go with decimal points. Semicolons often, but not always, go with decimal commas.
    unsure = [seen for mark, seen in either.items() if ";" in habits.separators or mark == ","]
    if unsure and habits.separators != {","}:
        raise _Doubt(f"holds {unsure[0]}, whose mark may be decimal or part thousands. Set `decimal` to '.' or ','.")
    return "." if either else None


def _currency(facts: Facts, strict: bool) -> str | None:
    signs = details(facts, "currency")
    if len(signs) > 1 and strict:
        first, second, *_ = signs.values()
        raise _Stray(f"{first} and {second} are in different currencies. Convert them to one.")
    return next(iter(signs), None)


def _fitting_orders(facts: Facts) -> list[str]:
    fittings = details(facts, "order")
    return [order for order in _ORDERS if all(order in fitting for fitting in fittings)]


def _date_order(facts: Facts, habits: _Habits) -> str | None:
    sightings, orders = details(facts, "order"), _fitting_orders(facts)
    if len(orders) == 1:
        return orders[0]
    if not sightings or habits.date_order in orders:
        return habits.date_order
    first, *rest = (sightings[fitting] for fitting in sorted(sightings, key=len))
    if not orders:
        raise _Doubt(f"holds {first} and {rest[0]}, which order day and month differently. Write them in one way.")
    ways, settings = " or ".join(_ORDERS[order] for order in orders), " or ".join(orders)
    raise _Doubt(f"holds dates such as {first}, which may be {ways}. Set `date_order` to {settings}.")


def _share_markers(columns: Mapping[str, Facts], verdict: Verdict) -> None:
    """A marker that stands for a missing number or date stands for missing text too."""
    used: dict[str, Sighting] = {}
    for name, rule in verdict.rules.items():
        if rule.type in (*_NUMBERS, *TEMPORAL):
            used = details(columns[name], "marker") | used
    shared = {marker for marker in used if "inf" not in marker.lower()}
    for name, rule in verdict.rules.items():
        if rule.type != "string" or rule.only_nulls:
            continue
        facts, markers = columns[name], shared - set(rule.nulls)
        if "NA" in markers and "code" in facts:
            markers.remove("NA")
            if seen := facts.get("marker:NA"):
                verdict.doubts[name] = (
                    f"column '{name}' holds {seen} among codes such as {facts['code'].value!r}, but elsewhere NA "
                    f"marks a missing value. Set `nulls: {{{name}: []}}` if it is a code, or `nulls: [NA]` if not."
                )
        verdict.rules[name] = replace(rule, nulls=(*rule.nulls, *sorted(markers)))
