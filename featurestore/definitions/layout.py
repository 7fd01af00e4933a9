"""A training set's settings as columns and expressions."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Self

from featurestore.definitions.binder import Binder, Schema
from featurestore.definitions.graph import Graph
from featurestore.definitions.joins import condition
from featurestore.definitions.training_set import Drop, Split
from featurestore.definitions.version import Key, Link
from featurestore.errors import DefinitionError
from featurestore.expr.formula import Formula
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC
from featurestore.expr.values import local_times

# The name under which a set's version links to its source. No reference can be spelled like it.
SOURCE = "#source"


class SetLayout:
    """One version of a set, with its source and its split, and the columns that its references stand for.

    A method that takes a binder needs one that knows the features behind the references that it reads.
    """

    def __init__(self, graph: Graph, key: Key) -> None:
        self.key = key
        self.version = graph[key]
        self.settings = graph.training_set(key)
        self.source = self.version.links[SOURCE].key
        source = graph.source(self.source)
        self.split = (self.settings.split or self.settings.default_split(source)).in_zone(source.timezone)
        # The set's `weight`, if it reaches the fit of any feature.
        self.fit_weight = self.settings.weight if self._weighs_fits(graph) else None

    def _weighs_fits(self, graph: Graph) -> bool:
        """Weights that are made from the label would let each row's label into its own features."""
        weight, label = self.settings.weight, self.settings.label
        if not weight or (label and graph.columns_behind(self.link(weight)) & graph.columns_behind(self.link(label))):
            return False
        return any(
            graph.feature(key).transform.uses_weight for key in graph.closure([self.key]) if key.kind == "feature"
        )

    def of_given_rows(self, *, drop_outliers: bool) -> Self:
        """The set as it applies to rows that a caller has chosen: all are train rows, and the label comes with them."""
        layout, drop = copy(self), Drop(outliers=self.settings.drop.outliers if drop_outliers else None)
        changes = {"where": None, "keep": (), "label": None, "settle": None, "split": None, "drop": drop}
        layout.settings = self.settings.model_copy(update=changes | {"weight": self.fit_weight})
        layout.split = Split(method="none").model_copy(update={"by": self.split.by, "seed": self.split.seed})
        return layout

    def binder(self, graph: Graph, snapshot_of: Callable[[Key], Schema]) -> Binder:
        """A new binder for the set's rows."""
        return Binder(graph, snapshot_of, self.source, self.settings.acts_as)

    def weigh(self, binder: Binder) -> None:
        """Have the features that the binder defines from now on learn with the set's weights."""
        binder.weight = binder.columns(self.fit_weight, self.link(self.fit_weight)) if self.fit_weight else ()

    def link(self, reference: str) -> Link:
        return self.version.links[reference]

    def keys(self, references: Iterable[str | None]) -> list[Key]:
        return [self.link(reference).key for reference in references if reference]

    @property
    def row_references(self) -> list[str]:
        """What decides the rows and their splits, and so must be known before any fit."""
        where, duplicates = self.settings.where, self.settings.drop.duplicates
        column = [self.split.column] if self.split.column else []
        listed = () if isinstance(duplicates, bool) else duplicates
        return [*(Formula(where).references if where else ()), *column, *self.split.by, *listed]

    def single(self, binder: Binder, reference: str) -> Column:
        return binder.single(reference, self.link(reference))

    def columns(self, binder: Binder, references: Iterable[str | None]) -> list[tuple[str, Column]]:
        found = [each for text in references if text for each in binder.columns(text, self.link(text))]
        return [(each.name, each.expr) for each in found if isinstance(each.expr, Column)]

    def where(self, binder: Binder) -> Expr | None:
        text = self.settings.where
        with local_times(binder.zone(self.source)):
            return condition(Formula(text).bind(lambda name: self.single(binder, name))) if text else None

    def table(self, binder: Binder) -> tuple[dict[str, Column], dict[str, Column], dict[str, Column]]:
        """The kept, feature and label columns, by their names in a fetched table. The weight is kept."""
        settings = self.settings
        taken = dict.fromkeys((SPLIT, ROW, SYNTHETIC), "the store itself")
        raw_spellings: dict[str, set[str]] = {}

        def claim(references: Iterable[str | None]) -> dict[str, Column]:
            named = {}
            for reference in references:
                for name, column in self.columns(binder, [reference]):
                    folded = name.casefold()
                    # Raw columns that differ only by case are kept apart, as they are in their file.
                    apart = column.id in binder.raw and name not in raw_spellings.get(folded, {name})
                    if folded in taken and not apart:
                        raise DefinitionError(
                            f"'{reference}' and {taken[folded]} both give a column named '{name}'. "
                            "Leave one out, or give it another name with a feature."
                        )
                    if column.id in binder.raw:
                        raw_spellings.setdefault(folded, set()).add(name)
                    taken[folded], named[name] = f"'{reference}'", column
            return named

        kept = dict.fromkeys([*settings.keep, settings.weight])
        return claim(kept), claim(settings.features), claim([settings.label])
