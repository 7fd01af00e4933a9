"""Takes an erased entity's own entries out of a fitted plan. Everything else that was learned stays as it is.

An entry is the entity's own if some row looked it up before the erasure, and none does after. That finds the key, an
e-mail address, and whatever a formula made of them, without knowing what any transform means.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.errors import FeatureStoreError
from featurestore.expr.arrow import Mask, conform, python_values
from featurestore.expr.nodes import Call, Constant, Element, Expr, Lookup, ParamTable, Vector, bottom_up, identity
from featurestore.expr.plan import Output, Plan, Step
from featurestore.expr.terms import Analyzer
from featurestore.expr.values import as_json
from featurestore.storage.build import StoredTable
from featurestore.storage.erasures import spelling
from featurestore.storage.files import Staging, StoredFile
from featurestore.transforms.values import suffix

# Gives the values of some expressions, in all the rows that count.
Evaluate = Callable[[Sequence[Expr]], pa.Table]
# The operations in which a fit can leave one of its input's values as a constant.
_TESTS, _CHOICES = ("same", "list_contains"), ("coalesce", "case")
# Transforms that can learn a value of a column which their expression does not read, such as a group's commonest.
_COPYING = ("group", "impute")
_BYTES = (pa.binary(), pa.large_binary())


@dataclass(frozen=True)
class EntityKey:
    """The key in the clear, which only the running `erase` has."""

    parts: tuple[Any, ...]

    def is_in(self, value: Any) -> bool:
        """Whether the text of a value has a part of the key as a whole word."""
        return any(word(spelling(part)).search(spelling(value)) for part in self.parts)

    @property
    def text(self) -> str | None:
        """The key, if it is one piece of text."""
        return self.parts[0] if len(self.parts) == 1 and isinstance(self.parts[0], str) else None


def word(text: str) -> re.Pattern[str]:
    """Finds `text` where it is not part of a longer word or number, whatever its case."""
    return re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", re.IGNORECASE)


class PlanEraser:
    """Rewrites one plan. `before` and `after` evaluate it with and without the entity's rows.

    Where a column is named after the key, `stand_in` takes the key's place, so that a model keeps its number of inputs.
    """

    def __init__(self, key: EntityKey, stand_in: str, before: Evaluate, after: Evaluate, staging: Staging) -> None:
        self._key, self._stand_in, self._before, self._after, self._staging = key, stand_in, before, after, staging
        self._stand_ins: dict[str, str] = {}
        self._tables: dict[StoredFile, None] = {}
        self._gone: dict[Hashable, set[Any]] = {}
        # By the old id of each renamed column, the entity's values that its name held.
        self._named_after: dict[str, list[Any]] = {}
        # The new id or name of each column that was named after the key, by the old.
        self.renamed: dict[str, str] = {}
        # The ids of the columns that may now give other rows other values.
        self.changed: set[str] = set()
        self.entries = 0
        self.not_reached: list[str] = []

    def run(self, plan: Plan) -> tuple[StoredFile, tuple[StoredFile, ...]]:
        """The new plan's file, and the files of its fitted tables."""
        steps = [self._step(step) for step in plan.steps]
        data = replaced(plan.to_json(lambda _: None) | {"steps": steps}, self.renamed)
        return self._staging.add_json("plans", json.dumps(data, allow_nan=False)), tuple(self._tables)

    def _step(self, step: Step) -> dict[str, Any]:
        nodes = list(bottom_up(output.expr for output in step.outputs)) if step.fitted else []
        try:
            own = [*dict.fromkeys(self._own_values(step, nodes))]
            tables = self._new_tables(step, nodes, own)
        except FeatureStoreError as error:
            own, tables = [], {}
            self.not_reached.append(f"the fit of feature {step.name}, which cannot be computed here: {error}")
        files = {table: self._store(rows) for table, rows in tables.items()}

        def save(table: ParamTable) -> dict[str, Any]:
            assert isinstance(table, StoredTable)
            self._tables[file := files.get(table, table.file)] = None
            return file.model_dump()

        data = step.to_json(save)
        if own or (step.transform != "tfidf" and any(len(new) == len(old.rows) for old, new in tables.items())):
            self.changed |= {output.id for output in step.outputs}
        if own:
            self._remove_values(data, own)
        self._rename(step, data, [] if step.transform in _COPYING else own, tables)
        if any(map(_is_estimator, nodes)):
            self.not_reached.append(f"what the estimator of feature {step.name} has learned, which can be whole rows")
        return data

    def _own_values(self, step: Step, nodes: Sequence[Expr]) -> Iterator[Any]:
        """The step's learned constants that are the entity's: its key, and any text that was a category of it alone."""
        learned = {each for each in _leaves(step.params) if isinstance(each, Hashable)}
        for node in nodes:
            if isinstance(node, Call) and node.op in (*_TESTS, "coalesce") and isinstance(node.args[-1], Constant):
                value = as_json(node.args[-1].value)
                is_personal = isinstance(value, str) or (not isinstance(value, list) and self._key.is_in(value))
                if is_personal and value in learned and value in self._vanished(node.args[0]):
                    self.entries += 1
                    yield value
        texts = {arg for node in nodes if _is_estimator(node) for arg in node.args if arg.type == "string"}
        if self._key.text and any(self._key.text in self._vanished(each) for each in texts):
            yield self._key.text
        if step.transform in _COPYING and self._key.text and self._key.text in learned:
            yield self._key.text

    def _vanished(self, expr: Expr) -> set[Any]:
        """The values, or the items of lists, that no row has any more."""

        def distinct(evaluate: Evaluate) -> set[Any]:
            (values,) = evaluate([expr]).columns
            if expr.type == "list":
                return set(pc.list_flatten(values).to_pylist())
            return set(map(as_json, python_values(pa.chunked_array([values.unique()]), expr.type)))

        if (which := identity(expr)) not in self._gone:
            self._gone[which] = distinct(self._before) - distinct(self._after)
        return self._gone[which]

    def _own_terms(self, node: Vector) -> list[str]:
        """The terms of a vocabulary that no text holds any more."""
        assert node.table
        analyzer, terms = Analyzer(node.options["analyzer"], *node.options["ngrams"]), node.table.rows["term"]
        numbers = {term: number for number, term in enumerate(terms.to_pylist())}

        def held(evaluate: Evaluate) -> Any:
            texts = pa.chunked_array([evaluate(node.args)[0].unique().drop_null()])
            return analyzer.count(texts, lambda found: [numbers[t] for t in found if t in numbers], len(terms)).indices

        own: list[str] = terms.take(np.setdiff1d(held(self._before), held(self._after))).to_pylist()
        self.entries += len(own)
        return own

    def _new_tables(self, step: Step, nodes: Sequence[Expr], own: Sequence[Any]) -> dict[ParamTable, pa.Table]:
        """The step's tables that change: without the entity's rows, and with no cell that is its key."""
        found: dict[ParamTable, pa.Table] = {}
        for table, node in {node.table: node for node in nodes if isinstance(node, Lookup | Vector)}.items():
            if not table:
                continue
            rows = table.rows
            if isinstance(node, Lookup):
                rows = rows.filter(~self._own_rows(node))
                self.entries += len(table.rows) - len(rows)
                if step.transform in _COPYING and (text := self._key.text):
                    for name in node.values:
                        rows = _with_cells(rows, name, {text: None})
                    self.changed |= {output.id for output in step.outputs} if node.type == "string" else set()
            elif node.method == "tfidf":
                rows = _with_cells(rows, "term", {term: self._stand_in_for(term) for term in self._own_terms(node)})
            elif own:
                rows = _with_estimators_renaming(rows, own[0], self._stand_in_for(own[0]))
            if not rows.equals(table.rows):
                found[table] = rows
        return found

    def _own_rows(self, node: Lookup) -> Mask:
        keys, rows = node.args[: len(node.keys)], node.table.rows
        if not len(rows) or any(isinstance(key, Call) and key.op == "bucket" for key in keys):  # a bin is nobody's
            return np.zeros(len(rows), bool)
        tables = [rows.select(node.keys), _distinct(self._before(keys)), _distinct(self._after(keys))]
        columns = [
            pa.chunked_array([chunk for table in tables for chunk in conform(table[at], key.type).chunks])
            for at, key in enumerate(keys)
        ]
        entries, before, after = np.split(group_numbers(columns), np.cumsum([len(table) for table in tables[:2]]))
        has_value = np.logical_or.reduce([each.is_valid().to_numpy() for each in tables[0].columns])
        return np.asarray(np.isin(entries, np.setdiff1d(before, after)) & has_value)

    def _remove_values(self, step: dict[str, Any], own: Sequence[Any]) -> None:
        """Take values out of a step's JSON. A test for one is false from now on, and a choice of one gives NULL."""

        def is_own(value: Any) -> bool:
            return any(type(value) is type(each) and value == each for each in own)

        for expr in (*(output["expr"] for output in step["outputs"]), *step["inverse"].values()):
            for at, node in enumerate(expr):
                constants = [arg for arg in node.get("args", ()) if isinstance(arg, dict) and is_own(arg.get("value"))]
                for constant in constants if node.get("op") in (*_TESTS, *_CHOICES) else ():
                    if node["op"] == "same":
                        expr[at] = {"value": False, "type": "bool"}
                    constant["value"] = self._stand_in_for(constant["value"]) if node["op"] in _TESTS else None
                if "defaults" in node:
                    node["defaults"] = [None if is_own(each) else each for each in node["defaults"]]

        def listed(item: Any) -> Any:
            """A category, or the name that an estimator gives its column."""
            if is_own(item):
                return self._stand_in_for(item)
            return self._without(own, item) if step["transform"] == "sklearn" and isinstance(item, str) else item

        def without(params: Any) -> Any:
            if isinstance(params, dict):
                return params if params.get("kind") == "table" else {k: without(v) for k, v in params.items()}
            if isinstance(params, list):
                return list(map(listed, params))
            return None if is_own(params) else params

        step["params"] = without(step["params"])

    def _rename(
        self, step: Step, data: dict[str, Any], own: Sequence[Any], tables: Mapping[ParamTable, pa.Table]
    ) -> None:
        """Rename the columns that stand for one of `own` or for an erased term, and those named after such a column."""
        for output in step.outputs:
            feature, _, ending = output.id.partition(":")
            reads = () if ending.isdecimal() else output.expr.columns()  # a component is named by its number
            inherited = [value for read in reads for value in self._named_after.get(read.id, ())]
            values = [*inherited, *_stands_for(output, own, tables)]
            if (new := self._without(values, ending)) != ending:
                self._named_after[output.id] = values
                self.renamed |= {output.id: f"{feature}:{new}", output.name: f"{step.name}_{new}"}
                # A transform that ran on each of its inputs keeps its parameters by their names.
                for name in [name for name in data["params"] if inherited and ending.startswith(name)]:
                    data["params"][self._without(inherited, name)] = data["params"].pop(name)

    def _without(self, values: Collection[Any], text: str) -> str:
        """The text with a stand-in for each of `values`."""
        for value in sorted(values, key=lambda value: -len(suffix(value))):
            text = word(suffix(value)).sub(self._stand_in_for(value), text)
        return text

    def _stand_in_for(self, value: Any) -> str:
        count = len(self._stand_ins)
        return self._stand_ins.setdefault(suffix(value), self._stand_in + (f"x{count + 1}" if count else ""))

    def _store(self, rows: pa.Table) -> StoredFile:
        pq.write_table(rows, path := self._staging.new_path(), use_dictionary=False)
        return self._staging.add("parameters", path)


def _stands_for(output: Output, own: Sequence[Any], tables: Mapping[ParamTable, pa.Table]) -> list[Any]:
    """The erased term, or those of `own`, that a column stands for. `tables` has the new rows of those that change."""
    if not isinstance(expr := output.expr, Element):
        constants = [as_json(node.value) for node in expr.walk() if isinstance(node, Constant)] if own else []
        return [value for value in own if value in constants]
    vector = expr.args[0]
    if not (isinstance(vector, Vector) and vector.method == "tfidf"):
        return [value for value in own if output.id.endswith((f":{suffix(value)}", f"_{suffix(value)}"))]
    if not vector.table or vector.table not in tables or "loadings" in tables[vector.table].column_names:
        return []
    old, new = (rows["term"][expr.position].as_py() for rows in (vector.table.rows, tables[vector.table]))
    return [] if old == new else [old]


def replaced(data: Any, new: Mapping[str, str]) -> Any:
    """JSON data in which each string that is a key of `new`, whether it is a value or a name, has been replaced."""
    if isinstance(data, dict):
        return {new.get(name, name): replaced(value, new) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [replaced(each, new) for each in data]
    return new.get(data, data) if isinstance(data, str) else data


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _leaves(each)
    else:
        yield data


def texts_in(data: Any) -> Iterator[str]:
    """The strings among the values of some JSON data."""
    return (each for each in _leaves(data) if isinstance(each, str))


def _is_estimator(node: Expr) -> bool:
    return isinstance(node, Vector) and node.method == "sklearn"


def _with_estimators_renaming(table: pa.Table, old: str, new: str) -> pa.Table:
    """A table of skops archives, in which one category is renamed. Their JSON holds each text as JSON in turn."""
    before, after = (json.dumps(json.dumps(each)).encode() for each in (old, new))

    def renamed(archive: bytes) -> bytes:
        with ZipFile(io.BytesIO(archive)) as source, ZipFile(result := io.BytesIO(), "w") as target:
            for member in source.infolist():
                content = source.read(member)
                if member.filename.endswith(".json"):
                    content = content.replace(before, after)
                target.writestr(member, content)
        return result.getvalue()

    columns = [
        pa.array([cell and renamed(cell) for cell in each.to_pylist()], each.type) if each.type in _BYTES else each
        for each in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def _distinct(table: pa.Table) -> pa.Table:
    return table.filter(first_of_each(group_numbers(table.columns))) if len(table) else table


def _with_cells(table: pa.Table, name: str, new: Mapping[str, str | None]) -> pa.Table:
    """The table with some values of a column of text replaced."""
    if not new or (values := table[name]).type not in (pa.string(), pa.large_string()):
        return table
    places = pc.index_in(values, pa.array(list(new), values.type))
    values = pc.if_else(places.is_valid(), pa.array(list(new.values()), values.type).take(places), values)
    return table.set_column(table.column_names.index(name), name, values)
