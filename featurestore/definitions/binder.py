"""Binding references to typed columns, and naming the columns that features give."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from featurestore.definitions.graph import Graph
from featurestore.definitions.version import Key, Link
from featurestore.errors import DataError, DefinitionError, FeatureStoreError, UnsuitableError, listed, suggest
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Type, column
from featurestore.expr.plan import LABEL_ID, Output, RawColumn, upstream
from featurestore.names import ColumnNames
from featurestore.transforms.base import Input, Inputs, Outputs, Transform

# In a suffix, stands for whatever the data will decide. It is half a surrogate pair, so no real name can hold it.
UNKNOWN = "\ud800"


class Schema(Protocol):
    """What planning needs to know about a snapshot of a source."""

    @property
    def id(self) -> str: ...

    @property
    def columns(self) -> Mapping[str, Type]: ...

    @property
    def reading(self) -> Mapping[str, Any]:
        """How its text became values, and which columns were doubtful."""

    @property
    def contents(self) -> str:
        """Equal for snapshots of the same files, however those were read."""


@dataclass(frozen=True)
class Run:
    """One call of a transform. `name` is its input's, if the transform runs on each of several."""

    name: str | None
    inputs: Inputs


class Binder:
    """Finds the typed column behind each reference, among the sources' columns and the features defined so far.

    `own` is the source whose rows are being described, if there is one. `acts_as` names another source, whose columns
    stand for those of `own` that have the same names.
    """

    def __init__(
        self, graph: Graph, snapshot_of: Callable[[Key], Schema], own: Key | None = None, acts_as: str | None = None
    ) -> None:
        self.graph = graph
        self.snapshot_of = snapshot_of
        self.own = own
        self.acts_as = acts_as
        self.label: Input | None = None
        # The rows' weights, for the transforms that have a weighted form.
        self.weight: tuple[Input, ...] = ()
        self.raw: dict[str, RawColumn] = {}
        self.definitions: dict[str, Expr] = {}
        # Each feature's columns by suffix, which is None for a feature of one column.
        self.outputs: dict[Key, dict[str | None, Output]] = {}
        # The source or the feature that each id belongs to.
        self.origin: dict[str, Key] = {}
        # The features whose own values depend on which rows are in train.
        self.fitted: set[Key] = set()
        # The features that have one column here, but that a set's label may give several.
        self.elastic: set[Key] = set()
        # The features that history works out for the rows of a source, each with that source.
        self.feeding: dict[Key, Key] = {}
        # Why a feature's history cannot be joined to the rows of `own`. That matters only if the rows read it.
        self.unjoinable: dict[Key, FeatureStoreError] = {}
        self._sources: dict[str, Key] = {}
        self._raw_columns: dict[tuple[Key, str], Column] = {}
        self._zones: dict[Key, frozenset[str]] = {}
        self._names: dict[Key, ColumnNames] = {}

    def names(self, source: Key) -> ColumnNames:
        if source not in self._names:
            self._names[source] = ColumnNames(self.snapshot_of(source).columns, f"source '{source.name}'")
        return self._names[source]

    def source_column(self, source: Key, name: str, *, number_lists: bool = False) -> Column:
        """A source's column. One in doubt is refused, but with `number_lists` a list of numbers is taken as that."""
        snapshot, spelling = self.snapshot_of(source), self.names(source).find(name)
        doubt = snapshot.reading.get("doubts", {}).get(spelling)
        if doubt and not (number_lists and snapshot.columns[spelling] == "list"):
            raise DataError(f"source '{source.name}': {doubt}")
        return self.raw_column(source, spelling)

    def raw_column(self, source: Key, spelling: str) -> Column:
        if not (found := self._raw_columns.get((source, spelling))):
            raw = RawColumn(source.short, spelling, self.snapshot_of(source).columns[spelling])
            found = self._raw_columns[source, spelling] = raw.column
            self.raw[found.id], self.origin[found.id], self._sources[raw.source] = raw, source, source
        return found

    def source_of(self, join: History) -> Key:
        return self._sources[join.source]

    def link_to(self, id: str) -> Link:
        """The link by which any binder of this graph finds a column."""
        key = self.origin[id]
        if id in self.raw:
            return Link(key, self.raw[id].name)
        return Link(key, None if id == key.short else id.removeprefix(f"{key.short}:"))

    def is_own(self, id: str) -> bool:
        """Whether `id` is a raw column of the row itself."""
        return self.own is not None and id in self.raw and self.origin[id].name == self.own.name

    def contents(self, source: Key) -> str:
        """Equal for sources that read the same files, whatever their names and settings."""
        return self.snapshot_of(source).contents

    def holds_own_rows(self, source: Key) -> bool:
        return self.own is not None and self.contents(source) == self.contents(self.own)

    def zone(self, key: Key) -> str:
        """The zone of a time that a definition writes with no offset: that of its sources, if they agree."""
        zones = self._zones_of(key)
        return next(iter(zones)) if len(zones) == 1 else "UTC"

    def _zones_of(self, key: Key) -> frozenset[str]:
        if key not in self._zones:
            own = [self.graph.source(key).timezone] if key.kind == "source" else []
            self._zones[key] = frozenset(own).union(*map(self._zones_of, self.graph.inputs(key)))
        return self._zones[key]

    def columns(self, reference: str, link: Link, *, number_lists: bool = False) -> tuple[Input, ...]:
        """What a reference stands for: one column, or all of a feature's."""
        if link.key.kind == "source":
            assert link.part is not None
            read = self.source_column(link.key, link.part, number_lists=number_lists)
            order = self.snapshot_of(link.key).reading.get("orders", {}).get(self.raw[read.id].name)
            return (Input(reference, link.part.strip(), read, order=tuple(order) if order else None),)
        outputs = self.outputs[link.key]
        if link.part is None:
            return tuple(
                Input(reference if None in outputs else o.name.replace(UNKNOWN, "*"), o.name, o.column)
                for o in outputs.values()
            )
        name = f"{link.key.name}_{link.part}"
        if not (output := outputs.get(link.part) or self._stand_in(link.key, link.part)):
            known = [output.name.replace(UNKNOWN, "*") for output in outputs.values()]
            raise DefinitionError(f"feature '{link.key.name}' gives no column '{name}'.{suggest(name, known)}")
        return (Input(reference, name, output.column),)

    def _stand_in(self, key: Key, part: str) -> Output | None:
        """The column that stands for one whose name the data has yet to decide."""
        outputs = self.outputs[key]
        undecided = [suffix for suffix in outputs if key in self.elastic or (suffix and UNKNOWN in suffix)]
        fitting = (suffix for suffix in undecided if part.startswith((suffix or "").partition(UNKNOWN)[0]))
        return next((outputs[suffix] for suffix in fitting), None)

    def is_several(self, link: Link) -> bool:
        return link.key.kind == "feature" and link.part is None and None not in self.outputs[link.key]

    def single(self, reference: str, link: Link) -> Column:
        """The column behind a reference that must give exactly one."""
        found = self.columns(reference, link)
        if self.is_several(link):
            names = listed(each.reference for each in found)
            raise DefinitionError(f"'{reference}' can give several columns ({names}). Name one of them.")
        assert isinstance(found[0].expr, Column)
        return found[0].expr

    def inputs(self, transform: Transform, links: Mapping[str, Link]) -> Inputs:
        settings = {
            setting: tuple(
                found
                for text in texts
                for found in self.columns(text, links[text], number_lists=transform.reads_number_lists)
            )
            for setting, texts in transform.references().items()
        }
        settings |= {"weight": self.weight} if self.weight and transform.uses_weight else {}
        return Inputs(
            settings, self.label if transform.uses_label else None, self._time() if transform.uses_time else None
        )

    def _time(self) -> Input | None:
        name = self.own and self.graph.source(self.own).time
        return Input(name, name, self.source_column(self.own, name)) if self.own and name else None

    def runs(self, key: Key) -> list[Run]:
        transform, links = self.graph.feature(key).transform, self.graph[key].links
        inputs, given = self.inputs(transform, links), getattr(transform, "input", None)
        if not transform.per_column or not given:
            return [Run(None, inputs)]
        if isinstance(given, str) and not self.is_several(links[given]):
            return [Run(None, inputs)]
        is_short = self.graph.feature(key).guards.short_names
        names = distinct_suffixes([self._suffix(each) if is_short else each.name for each in inputs["input"]])
        return [
            Run(name, replace(inputs, settings={**inputs.settings, "input": (each,)}))
            for name, each in zip(names, inputs["input"], strict=True)
        ]

    def _suffix(self, given: Input) -> str:
        """An input's name, without that of the feature whose column it is."""
        assert isinstance(given.expr, Column)
        origin = self.origin[given.expr.id]
        return given.name.removeprefix(f"{origin.name}_") if origin.kind == "feature" else given.name

    def define(self, key: Key, results: Sequence[tuple[Run, Outputs]]) -> list[list[Output]]:
        """Name the columns that each run of a feature gave, and make them known. Returns them by run."""
        given = [
            (position, _join(run.name, suffix), expr)
            for position, (run, outputs) in enumerate(results)
            for suffix, expr in ([(None, outputs)] if isinstance(outputs, Expr) else outputs)
        ]
        if not given:
            raise DataError("it gives no columns on these train rows.")
        is_single = given[0][1] is None
        suffixes: Sequence[str | None] = (
            [None] if is_single else distinct_suffixes([str(suffix) for _, suffix, _ in given])
        )
        by_run: list[list[Output]] = [[] for _ in results]
        self.outputs[key] = {}
        for (position, _, expr), suffix in zip(given, suffixes, strict=True):
            id = key.short if suffix is None else f"{key.short}:{suffix}"
            by_run[position].append(output := Output(id, str(_join(key.name, suffix)), expr))
            self.adopt(key, output)
        return by_run

    def adopt(self, key: Key, output: Output) -> None:
        self.definitions[output.id], self.origin[output.id] = output.expr, key
        self.outputs.setdefault(key, {})[self.link_to(output.id).part] = output

    def set_label(self, reference: str, label: Column) -> None:
        self.definitions[LABEL_ID] = label
        self.label = Input(reference, reference, column(LABEL_ID, label.type))

    def upstream(self, exprs: Iterable[Expr]) -> dict[str, Column]:
        return upstream(exprs, self.definitions)

    @contextmanager
    def explaining_types(self, links: Mapping[str, Link]) -> Iterator[None]:
        """When a column does not suit, add why it was read as text."""
        try:
            yield
        except UnsuitableError as error:
            for source, name in links.values():
                if source.kind == "source" and name:
                    notes = self.snapshot_of(source).reading.get("notes", {})
                    if note := notes.get(self.names(source).find(name)):
                        raise UnsuitableError(f"{error} {note}") from None
            raise


def _join(first: str | None, second: str | None) -> str | None:
    return first if second is None else second if first is None else f"{first}_{second}"


def distinct_suffixes(suffixes: Sequence[str]) -> list[str]:
    """Of suffixes that clash, ignoring case, all but the first get `_2`, `_3`..., skipping any that are in use."""
    reserved, last_number, result = {suffix.casefold() for suffix in suffixes}, {}, []
    for suffix in suffixes:
        if (folded := suffix.casefold()) not in last_number:
            last_number[folded] = 1
            result.append(suffix)
            continue
        number = last_number[folded] + 1
        while f"{folded}_{number}" in reserved:
            number += 1
        last_number[folded] = number
        reserved.add(f"{folded}_{number}")
        result.append(f"{suffix}_{number}")
    return result
