"""Passes over a table's rows: surveying them, and writing their Parquet copy."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from featurestore.definitions.reading import ReadOptions
from featurestore.engine.resources import Resources
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.names import ColumnNames
from featurestore.sources.convert import convert, without
from featurestore.sources.facts import Facts, merge
from featurestore.sources.rules import Rule
from featurestore.sources.survey import survey
from featurestore.sources.tables import Batch, RawTable
from featurestore.sources.verdicts import FileRules, TableFacts, given_rules, judge_source
from featurestore.sources.writing import Writer

T = TypeVar("T")
_ROWS_WORTH_THREADS = 10_000


@dataclass
class TableReader:
    """A table, with the values in its folders' names as more columns."""

    table: RawTable
    partition: Mapping[str, str | None]
    resources: Resources

    def __post_init__(self) -> None:
        own = ColumnNames(self.table.names, "")
        self.partition = {name: value for name, value in self.partition.items() if name not in own}
        self.names = [*self.table.names, *self.partition]

    def batches(self) -> Iterator[Batch]:
        for batch in self.table.batches():
            constants = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in self.partition.values()]
            yield Batch([*batch.columns, *constants], batch.numbers)

    def new_survey(self) -> TableFacts:
        table = self.table
        return TableFacts({name: {} for name in self.names}, table.layout, table.unnamed, table.is_text)

    def add_facts(self, found: TableFacts, batch: Batch, given: Mapping[str, Rule]) -> None:
        """Add the facts of the `given` columns in one batch."""
        columns = dict(zip(self.names, batch.columns, strict=True))

        def facts_of(name: str) -> Facts:
            is_text = self.table.is_text or name in self.partition or given[name].type not in (None, "string")
            keep = partial(batch.floats.__setitem__, name)
            return survey(without(columns[name], given[name].nulls), is_text, self._place(batch), keep)

        for name, facts in zip(given, self._map(facts_of, given, batch), strict=True):
            found.columns[name] = merge([found.columns[name], facts])
        found.rows += len(batch)

    def converted(self, batch: Batch, rules: FileRules) -> pa.Table:
        columns = dict(zip(self.names, batch.columns, strict=True))

        def values_of(name: str) -> pa.Array:
            own, rule = rules[name]
            if own in batch.floats and rule.type == "float" and rule.decimal in (None, "."):
                return batch.floats[own]
            return convert(own, columns[own], rule, self._place(batch))

        return pa.table(self._map(values_of, rules, batch), list(rules))

    def _map(self, work: Callable[[str], T], names: Iterable[str], batch: Batch) -> list[T]:
        return self.resources.map(work, names) if len(batch) >= _ROWS_WORTH_THREADS else list(map(work, names))

    def _place(self, batch: Batch) -> Callable[[int], str]:
        return lambda row: f"{self.table.unit} {batch.numbers[row]}"


def survey_and_write(rows: TableReader, options: ReadOptions, path: Path) -> tuple[TableFacts, FileRules | None]:
    """Survey every row, while writing a copy by the rules that the first batch suggests.

    They are returned if every value fitted them. They are nearly always final, which saves a second pass.
    """
    given, found = given_rules(rows.names, options), rows.new_survey()
    guess: FileRules | None = None
    judged = 0
    with Writer(path) as writer:
        for number, batch in enumerate(rows.batches()):
            rows.add_facts(found, batch, given)
            earlier, guess = guess, None
            if number and not earlier:
                continue
            with suppress(DataError):  # if the fault is real, the final rules meet it again
                # Rules follow from which facts were seen, and not from how often.
                seen = sum(map(len, found.columns.values()))
                latest = earlier if earlier and seen == judged else judge_source({"": found}, options)[1][""]
                if latest and (not earlier or _extends(latest, earlier)):
                    writer.write(rows.converted(batch, latest))
                    guess, judged = latest, seen
    found.empty_rows = rows.table.empty_rows
    return found, guess


def _extends(rules: FileRules, earlier: FileRules) -> bool:
    """Whether `rules` give the same values as `earlier` did, for the rows that `earlier` was made from."""

    def agrees(new: Rule, old: Rule) -> bool:
        settings = ("decimal", "currency", "date_order")
        same_settings = all(getattr(old, name) in (None, getattr(new, name)) for name in settings)
        return new.type == old.type and new.nulls == old.nulls and same_settings

    return rules.keys() == earlier.keys() and all(agrees(rules[name][1], earlier[name][1]) for name in rules)


def write(rows: TableReader, rules: FileRules, path: Path, *, trim: bool = False) -> None:
    with Writer(path) as writer:
        types = {name: ARROW_TYPES[rule.type] if rule.type else pa.null() for name, (_, rule) in rules.items()}
        writer.write(pa.schema(types).empty_table())
        for batch in rows.batches():
            writer.write(rows.converted(batch.trimmed() if trim else batch, rules))
