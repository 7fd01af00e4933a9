"""Decides how each column of a source is read, from the facts of all its files. It reads no data.

Facts add up over batches and files, so an unchanged file is never read twice. A fact is `topic` or `topic:detail`:

    int, float, bool, date, timestamp, list, string   values of that type
    typed:int       values that the format itself gave that type
    bits:32         floats of that width
    word:yes        a word for true or false
    long, padded    digits that a number would not keep: too many for 64 bits, or with a leading zero
    respelled       text such as 007 or +47, which pandas would read as a number
    wide            a number with more whole digits than a float keeps
    power, pair     12E3, which may be a code, and 1,4, which may be two choices
    decimal:,       a number that needs this decimal mark
    either:,        a number such as 1,234, whose one mark may be decimal or may part thousands
    currency:$      a number with this sign, which may be %
    decimals:2      in JSON or a workbook, text such as 3.14 with so many decimals; zeros:2 if the last is a zero
    order:dmy mdy   a date that can be read in just these orders
    nanoseconds     a time that is finer than a microsecond
    marker:NA       a usual marker of a missing value
    code            two capital letters, like the marker NA
    categories:[..] the order of an ordered category, as JSON
    numbers         lists of numbers
    items:text      lists that hold text
    odd             values that no type can hold
    unsaved         a formula whose result the workbook does not hold
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any, NamedTuple, Self, cast

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import about
from featurestore.expr.nodes import TEMPORAL, Type
from featurestore.expr.values import FLAG_PAIRS, as_json
from featurestore.names import ColumnNames
from featurestore.sources.values import MICROSECONDS, Rule, UnreadableError, read_value

_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_NUMBER_LISTS = Rule("list", accepts="numbers")
_TYPES: tuple[Type, ...] = ("int", "float", "bool", "date", "timestamp", "list", "string")
_NUMBERS = ("int", "float")
_PANDAS_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "NaN", "nan")


class Sighting(NamedTuple):
    """How often a fact was seen, and the first value that showed it."""

    times: int
    value: str = ""
    place: str = ""  # such as `line 12`, and later `a.csv, line 12`

    @classmethod
    def of(cls, value: str, place: str, times: int = 1) -> Self:
        # It is kept in the registry, and PostgreSQL cannot hold a NUL.
        return cls(times, value[:100].replace("\0", "\N{SYMBOL FOR NULL}"), place)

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


def _details(facts: Facts, topic: str) -> Facts:
    """The facts on one topic, by their detail."""
    return {name.partition(":")[2]: seen for name, seen in facts.items() if name.startswith(f"{topic}:")}


def _times(facts: Facts, *names: str) -> int:
    return sum(facts[name].times for name in names if name in facts)


@dataclass
class FileFacts:
    """All that one file, or a pack of them, shows about how it should be read."""

    columns: dict[str, Facts]
    layout: dict[str, Any] = field(default_factory=dict)
    unnamed: list[str] = field(default_factory=list)
    nested: list[str] = field(default_factory=list)  # the fields of objects, which other files need not have
    is_text: bool = False
    left_out: list[str] = field(default_factory=list)  # by `columns` or `exclude`
    rows: int = 0
    empty_rows: int = 0

    def to_json(self) -> dict[str, Any]:
        # Pairs, because a memo need not keep the order of an object's keys.
        columns = [[name, [[fact, *seen] for fact, seen in facts.items()]] for name, facts in self.columns.items()]
        return {**vars(self), "columns": columns}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        columns = {name: {fact: Sighting(*seen) for fact, *seen in facts} for name, facts in fields["columns"]}
        return cls(**{**fields, "columns": columns})

    def located(self, file: str, *, with_examples: bool) -> Self:
        """These facts, with `file` named in each place that names none yet. An example may be from an erased row."""

        def at(fact: str, seen: Sighting) -> Sighting:
            place = seen.place if ", " in seen.place else f"{file}, {seen.place}"
            return Sighting(seen.times, seen.value if with_examples or fact == "odd" else "...", place)

        columns = {name: {fact: at(fact, seen) for fact, seen in facts.items()} for name, facts in self.columns.items()}
        return replace(self, columns=columns)

    @property
    def names(self) -> list[str]:
        """The columns that every file must have. Trailing separators make some with neither a name nor a value."""
        optional = {*self.nested, *(name for name in self.unnamed if not self.columns[name])}
        return [name for name in self.columns if name not in optional]


# For each column of a copy: its name in the user's file, and its rule.
FileRules = dict[str, tuple[str, Rule]]


@dataclass
class Inference:
    """How a source is read. A column in doubt is kept as text, and refused to any definition that uses it."""

    rules: dict[str, Rule] = field(default_factory=dict)
    by_file: dict[str, FileRules] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    # Why a column is text, for the message of a transform that needs numbers.
    notes: dict[str, str] = field(default_factory=dict)
    # The categories of each ordered column, from first to last.
    orders: dict[str, list[Any]] = field(default_factory=dict)
    # The columns of times that were all written as bare dates.
    dates: list[str] = field(default_factory=list)
    # For each column of times that were cut to the microsecond, one that was finer.
    nanoseconds: dict[str, str] = field(default_factory=dict)
    # For each column of words such as `No` and `Yes`, how it first wrote false and true.
    flags: dict[str, list[str]] = field(default_factory=dict)


class _Doubt(Exception):
    """The column can be read in more than one way."""


def given_rules(names: Sequence[str], options: ReadOptions) -> dict[str, Rule]:
    """What the user's settings say about each column."""
    everywhere = () if isinstance(options.nulls, dict) else options.nulls
    base = Rule(decimal=options.decimal, date_order=options.date_order, timezone=options.timezone, nulls=everywhere)
    rules, columns = dict.fromkeys(names, base), ColumnNames(names, "the data")
    with about("`types`"):
        for written, type in options.types.items():
            if written in columns:
                name, epoch = columns.find(written), type if type in MICROSECONDS else None
                rules[name] = replace(rules[name], type="timestamp" if epoch else cast(Type, type), epoch=epoch)
    with about("`nulls`"):
        for written, markers in options.nulls.items() if isinstance(options.nulls, dict) else ():
            if written in columns:
                name = columns.find(written)
                rules[name] = replace(rules[name], nulls=markers, only_nulls=True)
    return rules


def refuse_unknown_columns(files: Iterable[FileFacts], options: ReadOptions) -> None:
    """Refuse a setting that names a column which no file has. A misspelt `exclude` would let the column in."""
    by_column = options.nulls if isinstance(options.nulls, dict) else ()
    named = {"columns": options.columns or (), "exclude": options.exclude, "types": options.types, "nulls": by_column}
    names = dict.fromkeys(name for found in files for name in (*found.names, *found.nested, *found.left_out))
    for setting, written in named.items():
        if written:
            with about(f"`{setting}`"):
                columns = ColumnNames(names, "the data")
                for name in filterfalse(columns.__contains__, written):
                    columns.find(name)


def infer(files: Mapping[str, FileFacts], options: ReadOptions) -> Inference:
    """The rules for a source, given the facts of each of its files or packs, by its first name."""
    names: dict[str, None] = {}
    spellings = {file: _spellings(found.names, names) for file, found in files.items()}
    nested = dict.fromkeys(name for found in files.values() for name in found.nested if name not in names)
    places = {name: place for place, name in enumerate(names)}
    given = given_rules([*names, *sorted(nested, key=lambda name: places.get(name.split(".")[0], 0))], options)
    for file, found in files.items():
        spellings[file] |= {name: name for name in found.nested}
    own = {
        name: {file: files[file].columns[each[name]] for file, each in spellings.items() if name in each}
        for name in given
    }
    columns = {name: merge(each.values()) for name, each in own.items()}
    for name in {name.rpartition(".")[0] for name in nested} & columns.keys():
        if columns[name].keys() <= {"odd", "typed:None"}:  # an object, whose fields are the columns
            del columns[name]
    separators = {found.layout["separator"] for found in files.values() if "separator" in found.layout}
    result = _decide(columns, given, _Habits.of(columns, separators))
    for file, each in spellings.items():
        result.by_file[file] = {
            name: (each[name], _for_file(rule, given[name], own[name][file], name in result.doubts))
            for name, rule in result.rules.items()
            if name in each
        }
    optional = ColumnNames(options.optional, "")
    for name in filter(columns.__contains__, names):
        if len(own[name]) < len(files) and name not in optional:
            having, lacking = next(iter(own[name])), next(file for file in files if file not in own[name])
            result.doubts[name] = (
                f"column '{name}' is in {having}, but not in {lacking}. Set `optional: [{name}]` if it is NULL "
                "in files that lack it, or choose files with a pattern such as *.csv."
            )
    return result


def _spellings(own: Sequence[str], names: dict[str, None]) -> dict[str, str]:
    """A file's own name for each of the source's columns that it has. Those that are new are added to `names`."""
    if not names or names.keys() >= set(own):
        names |= dict.fromkeys(own)
        return {name: name for name in own}
    known, ours, spellings = ColumnNames(names, ""), ColumnNames(own, ""), {}
    for name in own:
        is_respelled = name in known and not known.has_twin(name) and not ours.has_twin(name)
        spellings[known.find(name) if is_respelled else name] = name
    names |= dict.fromkeys(spellings)
    return spellings


def _for_file(rule: Rule, given: Rule, facts: Facts, in_doubt: bool) -> Rule:
    """The part of a rule that matters to a file with these facts, so that other files seldom affect its copy."""
    if facts and rule == _NUMBER_LISTS:
        return rule
    nulls = tuple(marker for marker in rule.nulls if marker in given.nulls or f"marker:{marker}" in facts)
    if not facts or (in_doubt and not facts.keys().isdisjoint(("odd", "numbers", "typed:float", "typed:list"))):
        return Rule(nulls=nulls)  # no values, or none that are sure to have a spelling
    type, seen = rule.type, facts.keys() - {"typed:int", "typed:date", "respelled"}
    if type == "float" and seen == {"int"}:
        type = "int"
    elif type == "timestamp" and seen == {"date"} and rule.timezone == "UTC":
        type = "date"

    topics = {fact.partition(":")[0] for fact in facts}
    return Rule(
        type,
        decimal=rule.decimal if topics & {"string", "decimal", "either"} else None,
        currency=rule.currency if topics & {"string", "currency"} else None,
        date_order=rule.date_order if topics & {"string", "order"} else None,
        timezone=rule.timezone,
        epoch=rule.epoch,
        bits=_bits(facts) if type == "float" and "bits" in topics else None,
        nulls=nulls,
    )


@dataclass(frozen=True)
class _Habits:
    """How the source writes numbers and dates, where its columns agree. They settle a column that gives no clue."""

    decimal: str | None
    date_order: str | None
    separators: set[str]

    @classmethod
    def of(cls, columns: Mapping[str, Facts], separators: set[str]) -> Self:
        clean = [facts for facts in columns.values() if "string" not in facts and "padded" not in facts]
        marks = {mark for facts in clean if not _may_be_choices(facts) for mark in _details(facts, "decimal")}
        orders = {fitting[0] for facts in clean if len(fitting := _fitting_orders(facts)) == 1}
        return cls(marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None, separators)


def _decide(columns: Mapping[str, Facts], given: Mapping[str, Rule], habits: _Habits) -> Inference:
    result, alike = Inference(), dict[object, Rule]()
    for name, facts in columns.items():
        # A rule follows from which facts were seen and in what proportions, and a wide table has few such patterns.
        total = _times(facts, *facts) or 1
        pattern = (given[name], *((fact, seen.times / total) for fact, seen in facts.items()))
        try:
            rule = alike.get(pattern) or alike.setdefault(pattern, _rule(name, facts, given[name], habits))
            if order := _order(facts, rule):
                result.orders[name] = order
        except _Doubt as doubt:
            result.doubts[name], rule = f"column '{name}' {doubt}", _text_rule(facts, given[name])
            if "numbers" in facts and facts.keys() <= {"numbers", "typed:None", "list", "typed:list"}:
                rule = _NUMBER_LISTS
        result.rules[name] = rule
        if rule.type == "string" and name not in result.doubts and not given[name].type and (why := _why_text(facts)):
            result.notes[name] = f"Column '{name}' was read as text because {why}"
        if rule.type == "timestamp" and "date" in facts and "timestamp" not in facts and not rule.epoch:
            result.dates.append(name)
        if rule.type == "timestamp" and "nanoseconds" in facts:
            result.nanoseconds[name] = str(facts["nanoseconds"])
        if rule.type == "bool" and (words := _flag_words(facts)):
            result.flags[name] = words
    _share_markers(columns, result)
    return result


def _rule(name: str, facts: Facts, given: Rule, habits: _Habits) -> Rule:
    if seen := facts.get("unsaved"):
        raise _Doubt(f"holds a formula with no saved result ({seen.place}). Open the workbook and save it again.")
    if (seen := facts.get("odd")) and not given.type:
        as_list = f", or set `types: {{{name}: list}}` if its items are categories" if "list" in seen.value else ""
        raise _Doubt(f"holds {seen.value}, which no feature can read. Leave it out with `exclude: [{name}]`{as_list}.")
    if "numbers" in facts and not given.type:
        raise _Doubt(
            f"holds lists of numbers. Read them with `unpack`, or set `types: {{{name}: list}}` if they are categories."
        )
    type = given.type or _type(name, facts)
    if type == "string":
        return _text_rule(facts, given)
    rule = Rule(type, nulls=given.nulls)
    if type in TEMPORAL:
        order = given.date_order or _date_order(facts, habits)
        return replace(rule, date_order=order, timezone=given.timezone, epoch=given.epoch)
    if type not in _NUMBERS:
        return rule
    decimal = given.decimal or _decimal(name, facts, habits, given)
    if not given.type:
        type = "float" if decimal in _details(facts, "either") else type
        _doubt_numbers(name, facts, type)
    currency = next(iter(_details(facts, "currency")), None)
    return replace(rule, type=type, decimal=decimal, currency=currency, bits=_bits(facts) if type == "float" else None)


def _text_rule(facts: Facts, given: Rule) -> Rule:
    rule, typed = Rule("string", nulls=given.nulls, only_nulls=given.only_nulls), _details(facts, "typed").keys()
    if typed - {"int"}:
        return rule
    return replace(rule, accepts="text" if not typed and ("respelled" in facts or "float" in facts) else "integers")


def _bits(facts: Facts) -> int | None:
    """The width of a column's floats, if all its numbers have the same narrow one."""
    widths = _details(facts, "bits")
    return next((int(bits) for bits, seen in widths.items() if seen.times == _times(facts, *_NUMBERS)), None)


def _type(name: str, facts: Facts) -> Type:
    """The narrowest type that holds every value."""
    seen = {fact: facts[fact] for fact in (*_TYPES, "long", "padded") if fact in facts}
    families: dict[Type, set[str]] = {
        "int": {"int"},
        "float": {"int", "float", "long"} if "float" in seen else set(),
        "bool": {"bool"} if _words_are_flags(facts) else set(),
        "date": {"date"},
        "timestamp": {"date", "timestamp"},
        "list": {"list"},
    }
    for type, members in families.items():
        if seen and seen.keys() <= members:
            return type
    if "list" in seen:
        raise _Doubt(f"holds both lists and other values. Write each as a list, or set `types: {{{name}: list}}`.")
    if _times(seen, *seen) and "padded" not in seen and "long" not in seen:
        for noun, types in (("number", _NUMBERS), ("date", TEMPORAL)):
            if 2 * _times(seen, *types) >= _times(seen, *seen):
                stray = next(each for fact, each in seen.items() if fact not in types)
                raise _Doubt(
                    f"holds {stray}, which is not a {noun} as most of its values are. Correct it, list it under "
                    f"`nulls` if it means missing, or set `types: {{{name}: string}}` if the column is text."
                )
    return "string"


def _words_are_flags(facts: Facts) -> bool:
    """`NO` may be Norway and `F` female, unless their opposites are there too."""
    words = _details(facts, "word").keys()
    pairs = [{true, false} for true, false in FLAG_PAIRS.items() if {true, false} <= words]
    return words <= {"true", "false"}.union(*pairs)


def _flag_words(facts: Facts) -> list[str]:
    """The column's spellings of false and true, if it has one pair. `true` and `false` themselves need no record."""
    words = _details(facts, "word")
    pairs = ((false, true) for true, false in FLAG_PAIRS.items() if true != "true" and words.keys() == {true, false})
    return [words[word].value.strip() for word in next(pairs, ())]


def _why_text(facts: Facts) -> str | None:
    if not facts:
        return "it holds no values. Name its type under `types`."
    if (digits := facts.get("padded") or facts.get("long")) and "string" not in facts:
        return f"{digits} looks like an identifier. If it is a number, name its type under `types`."
    return None


def _doubt_numbers(name: str, facts: Facts, type: Type) -> None:
    """Raise if reading the column as numbers could merge distinct values, or put unlike amounts side by side."""
    choose = f"Set `types: {{{name}: float}}` if they are numbers, or `types: {{{name}: string}}` if they are codes."
    signs = _details(facts, "currency")
    if len(signs) > 1:
        first, second, *_ = signs.values()
        raise _Doubt(f"holds {first} and {second}, which are in different currencies or units. Convert them to one.")
    if "%" in signs and signs["%"].times < _times(facts, *_NUMBERS):
        raise _Doubt(f"holds {signs['%']} beside numbers with no percent sign. Write them in one way.")
    if type == "float" and "wide" in facts:
        raise _Doubt(f"holds {facts['wide']}, which has more digits than a float keeps, beside fractions. {choose}")
    if "power" in facts and facts["power"].times == _times(facts, "float"):
        raise _Doubt(f"holds values such as {facts['power']}, which may be powers of ten. {choose}")
    shortest = min(map(int, _details(facts, "decimals")), default=0)
    if seen := next((seen for length, seen in _details(facts, "zeros").items() if int(length) > shortest), None):
        raise _Doubt(f"holds text such as {seen}, whose last zero a number would not keep. {choose}")


def _may_be_choices(facts: Facts) -> bool:
    """Whether it holds only whole numbers and the like of `1,4`, as the answers to a multiple-choice question do."""
    return "pair" in facts and "int" in facts and facts["pair"].times == _times(facts, "float")


def _decimal(name: str, facts: Facts, habits: _Habits, given: Rule) -> str | None:
    marks, either = _details(facts, "decimal"), _details(facts, "either")
    if len(marks) > 1 and not given.type:
        raise _Doubt(f"holds {marks['.']} and {marks[',']}, which have different decimal marks. Write them in one way.")
    if _may_be_choices(facts) and not given.type and habits.decimal != "," and habits.separators != {";"}:
        raise _Doubt(
            f"holds {facts['pair']}, which may be one number or two choices. "
            f"Set `decimal` to ',', or set `types: {{{name}: string}}`."
        )
    if marks:
        return next(iter(marks))
    # Commas between cells go with decimal points. Semicolons often, but not always, go with decimal commas.
    if habits.separators == {","}:
        unsure = [*either.values()] if habits.decimal == "," else []
    elif habits.decimal:
        unsure = []
    else:
        unsure = [seen for mark, seen in either.items() if ";" in habits.separators or mark == ","]
    if unsure:
        raise _Doubt(f"holds {unsure[0]}, whose mark may be decimal or part thousands. Set `decimal` to '.' or ','.")
    return habits.decimal or ("." if either else None)


def _fitting_orders(facts: Facts) -> list[str]:
    fittings = _details(facts, "order")
    return [order for order in _ORDERS if all(order in fitting for fitting in fittings)]


def _date_order(facts: Facts, habits: _Habits) -> str | None:
    sightings, orders = _details(facts, "order"), _fitting_orders(facts)
    if len(orders) == 1:
        return orders[0]
    if not sightings or habits.date_order in orders:
        return habits.date_order
    first, *rest = (sightings[fitting] for fitting in sorted(sightings, key=len))
    if not orders:
        raise _Doubt(f"holds {first} and {rest[0]}, which order day and month differently. Write them in one way.")
    ways, settings = " or ".join(_ORDERS[order] for order in orders), " or ".join(orders)
    raise _Doubt(f"holds dates such as {first}, which may be {ways}. Set `date_order` to {settings}.")


def _order(facts: Facts, rule: Rule) -> list[Any]:
    """The categories of an ordered column, as JSON forms of its type."""
    orders = [json.loads(listing) for listing in _details(facts, "categories")]
    longest: list[Any] = max(orders, key=len, default=[])
    if any([*filter(set(order).__contains__, longest)] != order for order in orders):
        raise _Doubt("is an ordered category whose files disagree on the order. Save them with the same categories.")
    try:
        values = (read_value(category, replace(rule, accepts="anything")) for category in longest)
        return list(dict.fromkeys(as_json(value) for value in values if value is not None))
    except (UnreadableError, TypeError):
        raise _Doubt(f"has a category that is not {rule.wanted}. Remove it, or change `types`.") from None


def _share_markers(columns: Mapping[str, Facts], result: Inference) -> None:
    """A marker that stands for a missing number or date stands for missing text too. Any other is a category."""
    typed = [columns[name] for name, rule in result.rules.items() if rule.type in (*_NUMBERS, *TEMPORAL)]
    shared = {marker for facts in typed for marker in _details(facts, "marker") if "inf" not in marker.lower()}
    for name, rule in result.rules.items():
        if rule.type != "string":
            continue
        facts, markers = columns[name], set() if rule.only_nulls else shared - set(rule.nulls)
        if "NA" in markers and "code" in facts:
            markers.remove("NA")
            if seen := facts.get("marker:NA"):
                result.doubts[name] = (
                    f"column '{name}' holds {seen} among codes such as {facts['code'].value!r}, but elsewhere NA "
                    f"marks a missing value. Set `nulls: {{{name}: []}}` if it is a code, or `nulls: [NA]` if not."
                )
        words = tuple(word for word in _PANDAS_MARKERS if f"marker:{word}" in facts and word not in markers)
        result.rules[name] = replace(rule, nulls=(*rule.nulls, *sorted(markers)), words=words)
