"""The features to propose for a table's columns. Columns of one kind are treated together."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

from featurestore.analysis.starter.measures import (
    FEW_CATEGORIES,
    FEW_VALUES,
    MOST_ITEMS,
    Measures,
    is_category,
    is_free_text,
    is_identifier,
    is_misread,
    varying_parts,
    words,
)
from featurestore.analysis.starter.relations import Table
from featurestore.errors import counted
from featurestore.expr import TEMPORAL
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC
from featurestore.names import fold

IDENTIFIER = "an identifier."
# Shares of gaps from which they are worth a feature in a constant column, and from which they are all that is used.
_NOTABLE_GAPS, _MOSTLY_GAPS = 0.05, 0.8
# Past this, the squares in a variance could overflow.
_HUGE = 1e100
_MOST_ONE_HOT = 40
# Boosting can tell so many codes apart. Below that, a mean label adds little but the noise of its folds.
_TREE_BINS = 255
_MOST_TERMS, _MOST_TOPICS, _ROWS_PER_TOPIC = 20_000, 100, 20
# With more words than this in all, their pairs are too many to count.
_WORDS_FOR_PAIRS = 2_000_000
_CYCLES = ("month", "day_of_week", "hour")
_FAMILIES = {"int": "number", "float": "number", "string": "string", "bool": "bool"}
_WINDOW_DAYS = (1, 7, 30, 365)


class Names:
    """Names that clash with nothing. A feature is `{source}_{suffix}`, where the suffix is one word."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._columns = [*map(fold, columns)]
        # A feature's outputs extend its name, so no other name may start with it.
        self._taken = {start for name in self._columns for start in accumulate(name.split("_"), "{}_{}".format)}
        self._sources: set[str] = set()

    def source(self, file: str) -> str:
        def is_taken(name: str) -> bool:
            return name in self._sources or any(column.startswith(f"{name}.") for column in self._columns)

        stem = re.sub(r"[\W_]+", "_", file.casefold())[:60].strip("_") or "data"
        self._sources.add(name := _first_free(stem, is_taken))
        self._taken.update(accumulate(name.split("_"), "{}_{}".format))
        return name

    def feature(self, source: str, suffix: str) -> str:
        self._taken.add(name := _first_free(f"{source}_{suffix}", self._taken.__contains__))
        return name


def _first_free(name: str, is_taken: Callable[[str], bool]) -> str:
    if not is_taken(name):
        return name
    return next(numbered for number in count(2) if not is_taken(numbered := f"{name}{number}"))


def is_reserved(column: Measures) -> bool:
    return fold(column.name) in (SPLIT, ROW, SYNTHETIC)


def objection(column: Measures) -> str | None:
    """Why the column should be left out, if it should."""
    if is_reserved(column):
        return "a fetched table has a column of its own by this name."
    if column.doubt:
        return f"unreadable as it is: {column.doubt}"
    if not column.known or not column.distinct:
        return "empty."
    if column.type != "list" and column.distinct == 1 and column.gaps < _NOTABLE_GAPS * column.rows:
        return "constant."
    if is_misread(column):
        return f"unreadable as it is: {column.note}"
    return IDENTIFIER if column.type != "list" and not is_free_text(column) and is_identifier(column) else None


def has_classes(label: Measures) -> bool:
    """Whether the label is one of a few classes. A whole number of more than two values may be an amount."""
    return label.distinct <= FEW_CATEGORIES if is_category(label) else label.type == "int" and label.distinct == 2


def _is_amount(column: Measures) -> bool:
    return column.type in ("int", "float") and not is_category(column) and max(-column.least, column.greatest) < _HUGE


@dataclass
class Section:
    """Some features that belong together, the comment above them, and what the set takes of them."""

    comment: str
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)


class Treatments:
    """The `sections` of features for some of a table's columns.

    For a linear model, every feature is a number on a small scale, and has no gaps even where the rows at hand have
    none to fill. Trees need neither, so for them numbers stay as they are.
    """

    def __init__(
        self, table: Table, columns: Sequence[Measures], label: Measures | None, names: Names, *, for_trees: bool
    ) -> None:
        self._table, self._label, self._names, self._for_trees = table, label, names, for_trees
        self.sections: list[Section] = []
        if table.join and table.join.repeats:
            self._aggregate([column for column in columns if _is_amount(column)])
            return
        kinds = defaultdict(list)
        for column in columns:
            kinds[self._treatment_of(column)].append(column)
        for treat in (self._numbers, self._flags, self._rank, self._categories, self._texts, self._times, self._lists):
            if treat in kinds:
                treat(kinds[treat])
        filled = [*kinds[self._numbers], *kinds[self._flags], *kinds[self._rank], *kinds[self._times]]
        if gapped := [*kinds[None], *(column for column in filled if column.gaps and not for_trees)]:
            self._begin(f"Where the gaps are, in {counted(len(gapped), 'column')}.")
            self._output(self._add("missing", "missing_flag", self._input(gapped)))

    def _treatment_of(self, column: Measures) -> Callable[[list[Measures]], None] | None:
        """None means that only its gaps are used."""
        is_sparse = column.gaps > _MOSTLY_GAPS * column.rows
        if column.type == "list":
            return self._lists
        if column.distinct == 1 or (is_sparse and column.known < FEW_VALUES):
            return None
        if is_free_text(column):
            return self._texts
        if is_category(column):
            return self._categories
        if is_sparse and not self._for_trees:
            return None
        if column.type in TEMPORAL:
            return self._times
        if not _is_amount(column):
            return self._rank
        is_flag = column.distinct == 2 and (column.least, column.greatest) == (0, 1)
        return self._flags if is_flag and not self._for_trees else self._numbers

    def _numbers(self, columns: list[Measures]) -> None:
        about = f"{counted(len(columns), 'column')} of numbers"
        if self._for_trees:
            self._begin(f"{about}, unchanged but made floats, so that a column of whole numbers takes 34.5 later.")
            self._output(self._add("value", "power", self._input(columns), exponent=1))
            return
        self._begin(f"{about}: filled, capped and scaled. Their ranks let a linear model bend, and even out any skew.")
        self._scale(self._add("filled", "impute", self._input(columns), strategy="median"))

    def _scale(self, filled: str) -> None:
        self._output(self._add("z", "standardize", self._add("capped", "clip", filled, method="std", factor=4)))
        self._output(self._add("rank", "quantile_scale", filled))

    def _flags(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of 0 and 1.")
        self._output(self._add("flag", "impute", self._input(columns), strategy="median"))

    def _rank(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of numbers too large to scale, by rank.")
        filled = self._add("filled", "impute", self._input(columns), strategy="median")
        self._output(self._add("rank", "quantile_scale", filled))

    def _categories(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of categories.")
        if self._for_trees:
            self._output(self._add("code", "ordinal", self._input(columns)))
        else:
            most = {"max_categories": _MOST_ONE_HOT} if any(each.distinct > _MOST_ONE_HOT for each in columns) else {}
            self._output(self._add("is", "one_hot", self._input(columns), **most))
        many = [column for column in columns if column.distinct > FEW_CATEGORIES]
        has_mean = self._label is not None and (has_classes(self._label) or _is_amount(self._label))
        if many and (self._for_trees or not has_mean):
            self._begin(f"Those with over {FEW_CATEGORIES} categories also get the share of the rows that each has.")
            self._output(self._add("share", "count_encode", self._input(many), normalize=True))
        if has_mean:
            self._mean_label(columns, _TREE_BINS if self._for_trees else FEW_CATEGORIES)

    def _mean_label(self, columns: list[Measures], over: int) -> None:
        if not (label := self._label) or not (many := [column for column in columns if column.distinct > over]):
            return
        self._begin(f"Those with over {over} categories also get the mean label of each, learned from other rows.")
        by_class = {"classes": True} if label.type == "int" and is_category(label) and label.distinct > 2 else {}
        self._output(self._scaled("effect", self._add("target", "target_encode", self._input(many), **by_class)))

    def _texts(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of free text: what it is about, and how it is written.")
        texts = self._input(columns)
        topics = min(_MOST_TOPICS, max(min(column.known for column in columns) // _ROWS_PER_TOPIC, 2))
        pairs = {"ngrams": 2} if all(words(each) * each.known <= _WORDS_FOR_PAIRS for each in columns) else {}
        self._output(self._add("topic", "tfidf", texts, **pairs, max_terms=_MOST_TERMS, components=topics))
        style = self._add("style", "text_stats", texts)
        self._output(style if self._for_trees else self._add("manner", "quantile_scale", style))

    def _times(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of dates or times, by the parts that vary.")
        by_parts = defaultdict(list)
        for column in columns:
            by_parts[tuple(varying_parts(column))].append(column)
        for parts, alike in by_parts.items():
            times = self._input(alike)
            times = times if self._for_trees else self._add("dated", "impute", times, strategy="mode")
            self._output(self._scaled("when", self._add("part", "date_parts", times, parts=[*parts])))
            if not self._for_trees and (cycles := [part for part in parts if part in _CYCLES]):
                self._output(self._add("in", "one_hot", self._add("cycle", "date_parts", times, parts=cycles)))

    def _lists(self, columns: list[Measures]) -> None:
        self._begin(f"{counted(len(columns), 'column')} of lists.")
        most = {"max_categories": MOST_ITEMS} if any(column.distinct > MOST_ITEMS for column in columns) else {}
        items = self._add("item", "multi_hot", self._input(columns), **most)
        self._output(items if self._for_trees else self._add("has", "impute", items, strategy="constant", value=0))

    def _aggregate(self, amounts: list[Measures]) -> None:
        """Sum up the several rows that the table has for each of the set's."""
        table, join = self._table, self._table.join
        assert join
        by, found = self._by(), []
        if time := table.time:
            self._begin(f"The rows of {table.source} that came before each row's time.")
            days = [each for each in _WINDOW_DAYS if each < (time.greatest - time.least).days]
            windows = {"window": [f"{each}d" for each in days[-2:]]} if days else {}
            found.append(self._add("recency", "aggregate", table.reference(join.key), agg="time_since_last", **by))
        else:
            self._begin(f"All the rows of {table.source}. It has no times, so check that none of them comes too late.")
            windows = {}
        found.append(self._add("count", "aggregate", table.reference(join.key), agg="count", **windows, **by))
        if amounts:
            found.append(self._add("of", "aggregate", self._choose(amounts), agg=["mean", "sum"], **windows, **by))
        if self._for_trees:
            self._output(*found)
        else:
            self._scale(self._add("filled", "impute", found, strategy="median", value=0))

    def _begin(self, comment: str) -> None:
        joined = f"From {self._table.source}: " if self._table.join and not self._table.join.repeats else ""
        self.sections.append(Section(joined + comment))

    def _add(self, suffix: str, transform: str, input: Any, **settings: Any) -> str:
        name = self._names.feature(self._table.source, suffix)
        reads_feature = isinstance(input, str) and "." not in input
        short = {"short_names": True} if reads_feature else {}
        self.sections[-1].features[name] = {"transform": transform, "input": input, **settings, **short}
        return name

    def _output(self, *features: str) -> None:
        self.sections[-1].outputs += features

    def _scaled(self, suffix: str, feature: str) -> str:
        return feature if self._for_trees else self._add(suffix, "standardize", feature)

    def _by(self) -> dict[str, Any]:
        join = self._table.join
        return {"by": {join.key.name: join.row_key.name}} if join and join.key.name != join.row_key.name else {}

    def _input(self, columns: list[Measures]) -> Any:
        """What stands for some columns in the rows of the set."""
        chosen = self._choose(columns)
        return self._add("joined", "lookup", chosen, **self._by()) if self._table.join else chosen

    def _choose(self, columns: list[Measures]) -> Any:
        """A selector of the columns, if it is shorter than a list of them."""
        table, names = self._table, {column.name for column in columns}
        families = sorted({_FAMILIES[column.type] for column in columns if column.type in _FAMILIES})
        types = {type for type, family in _FAMILIES.items() if family in families}
        pickable = [each.name for each in table.columns if each.type in types and each not in (table.key, table.time)]
        excepted = [name for name in pickable if name not in names]
        if not names <= set(pickable) or len(excepted) + 2 >= len(names):
            return [table.reference(column) for column in table.columns if column.name in names]
        selector = {"source": table.source, "type": families if len(families) > 1 else families[0]}
        return selector | ({"except": excepted} if excepted else {})
