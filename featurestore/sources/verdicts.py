"""From the surveys of a source's files to the rules for reading them all. It reads no data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, about, listed
from featurestore.names import ColumnNames, fold
from featurestore.sources.facts import Facts, Sighting, merge
from featurestore.sources.rules import Rule, Verdict, decide


@dataclass
class TableFacts:
    """All that one file shows about how it should be read."""

    columns: dict[str, Facts]
    layout: dict[str, Any] = field(default_factory=dict)
    unnamed: list[str] = field(default_factory=list)
    is_text: bool = False
    rows: int = 0
    empty_rows: int = 0

    def to_json(self) -> dict[str, Any]:
        # Pairs, because a memo need not keep the order of an object's keys.
        columns = [[name, [[fact, *seen] for fact, seen in facts.items()]] for name, facts in self.columns.items()]
        return {**vars(self), "columns": columns}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "TableFacts":
        columns = {name: {fact: Sighting(*seen) for fact, *seen in facts} for name, facts in fields["columns"]}
        return cls(**{**fields, "columns": columns})

    @property
    def names(self) -> list[str]:
        """Its columns, but for those with neither a name nor a value, which trailing separators make."""
        return [name for name, facts in self.columns.items() if facts or name not in self.unnamed]


# For each column of a copy: its name in the user's file, and its rule.
FileRules = dict[str, tuple[str, Rule]]


def given_rules(names: Sequence[str], options: ReadOptions) -> dict[str, Rule]:
    """What the user's settings say about each column."""
    everywhere = () if isinstance(options.nulls, dict) else options.nulls
    base = Rule(decimal=options.decimal, date_order=options.date_order, timezone=options.timezone, nulls=everywhere)
    rules, columns = dict.fromkeys(names, base), ColumnNames(names, "the data")
    with about("`types`"):
        for written, type in options.types.items():
            name = columns.find(written)
            rules[name] = replace(rules[name], type=type)
    with about("`nulls`"):
        for written, markers in options.nulls.items() if isinstance(options.nulls, dict) else ():
            name = columns.find(written)
            rules[name] = replace(rules[name], nulls=markers, only_nulls=True)
    return rules


def judge(
    surveys: Mapping[str, TableFacts], given: Mapping[str, Rule], spellings: Mapping[str, Mapping[str, str]]
) -> Verdict:
    """The rules for the `given` columns over all files. `spellings` has each file's own names for them."""

    def located(facts: Facts, file: str) -> Facts:
        return {fact: Sighting(times, value, f"{file}, {place}") for fact, (times, value, place) in facts.items()}

    columns = {
        name: merge(
            located(survey.columns[spellings[file][name]], file)
            for file, survey in surveys.items()
            if name in spellings[file]
        )
        for name in given
    }
    separators = {survey.layout["separator"] for survey in surveys.values() if "separator" in survey.layout}
    return decide(columns, given, separators)


def judge_source(surveys: Mapping[str, TableFacts], options: ReadOptions) -> tuple[Verdict, dict[str, FileRules]]:
    """The rules for a source, and what they mean for each of its files."""
    (first, model), *_ = surveys.items()
    spellings = {file: _spellings(model.names, first, survey.names, file) for file, survey in surveys.items()}
    given = given_rules(model.names, options)
    verdict = judge(surveys, given, spellings)
    rules_by_file = {
        file: {
            name: (own, _for_file(verdict.rules[name], given[name], survey.columns[own]))
            for name, own in spellings[file].items()
        }
        for file, survey in surveys.items()
    }
    return verdict, rules_by_file


def _for_file(rule: Rule, given: Rule, facts: Facts) -> Rule:
    if "odd" in facts and not given.type:
        return Rule()
    nulls = tuple(marker for marker in rule.nulls if marker in given.nulls or f"marker:{marker}" in facts)
    return replace(rule, nulls=nulls).within(facts)


def _spellings(names: Sequence[str], first: str, own: Sequence[str], file: str) -> dict[str, str]:
    """A file's own name for each of the first file's columns."""
    if set(own) == set(names):
        return {name: name for name in names}
    if sorted(map(fold, own)) != sorted(map(fold, names)):
        odd = [
            name for name in (*names, *own) if (name in ColumnNames(own, file)) != (name in ColumnNames(names, first))
        ]
        raise DataError(
            f"{file} and {first} have different columns: only one has {listed(map(repr, odd or own))}. "
            "Give every file the same columns, or choose files with a pattern such as *.csv."
        )
    columns = ColumnNames(own, file)
    return {name: columns.find(name) for name in names}
