"""A build's fitted plan, ready for new rows: what it takes, how it runs, and how it is undone."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from featurestore.deployment.bundle import Bundle
from featurestore.display import fields_html
from featurestore.engine.model_frames import for_models, model_names
from featurestore.engine.tables import like
from featurestore.errors import DataError, UnsuitableError, counted, listed
from featurestore.expr import call
from featurestore.expr.batch import BatchProgram, output_type
from featurestore.expr.history import History
from featurestore.expr.nodes import Call, Column, Expr, Fill, Invoke, Type, bottom_up, column
from featurestore.expr.plan import Plan, upstream
from featurestore.expr.scalar import RowProgram, Run
from featurestore.names import ColumnNames, fold
from featurestore.sources.fields import Field, Fields, columns_of, names_of
from featurestore.sources.values import Rule

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Up to so many rows, one at a time is quicker than setting up a query.
_FEW_ROWS = 400
_BATCH_ROWS = 2**18
# These transforms lose some of their input, so any other way back is better.
_LOSSY = ("pca", "quantile_scale")


class Pipeline:
    """Computes a build's features for new rows. Get one from `FeatureStore.pipeline` or `Pipeline.load`.

    It has no history: the values of `lookup` and `aggregate` features are among its `inputs`. Threads may share it.
    Its one argument is the `bundle` that holds the build's plan.

        pipeline = store.pipeline("churn")
        pipeline.transform_row({"age": 41, "plan": "plus", "spend_30d": 80.0})
        pipeline.save("churn-pipeline")
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._plan, self.needs = bundle.plan, PipelineInputs(bundle)
        self._forward = Program(self.needs.fields, self._plan.features, self.needs.definitions)
        self._backward = lru_cache(maxsize=16)(self._plan_backward)

    def __repr__(self) -> str:
        return f"<Pipeline of {self.bundle.index.set}, build {self.build}>"

    def _repr_html_(self) -> str:
        about = {"build": self.build, "inputs": self.inputs, "features": self.features}
        return fields_html(f"Pipeline of {self.bundle.index.set}", about)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load the pipeline that `save` wrote in `folder`. It needs no store."""
        return cls(Bundle.load(Path(folder)))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the plan and its parameters in `folder`, as JSON and Parquet."""
        self.bundle.save(Path(folder))

    @property
    def build(self) -> str:
        """The id of the build whose plan this is."""
        return self.bundle.index.build

    @property
    def inputs(self) -> dict[str, Type]:
        """The fields that a row must have, with their types."""
        return dict(self._forward.fields.types)

    @property
    def features(self) -> dict[str, Type]:
        """The columns that it computes, in order, with their types."""
        return {name: column.type for name, column in self._plan.features.items()}

    @property
    def compute(self) -> Run:
        """Gives the features, from values by id that have already been checked."""
        return self._forward.rows.run

    def transform_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The features of one `row`, which maps each of `inputs` to its value."""
        return self._forward.row(row)

    def transform(self, frame: Any) -> Any:
        """The features of a pandas, Polars or Arrow frame, as one of the same kind. In pandas, as `xy` has them."""
        features = like(frame, self._forward.table(*columns_of(frame)))
        return for_models(features, self._model_names, self.bundle.levels) if hasattr(features, "iloc") else features

    def inverse_row(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """What some features were computed from, as far back as their transforms have inverses."""
        return self._backward(tuple(names_of(features))).row(features)

    def inverse(self, frame: Any) -> Any:
        """`inverse_row` for a frame."""
        given, rows = columns_of(frame)
        own_names = {new: name for name, new in self._model_names.items() if name not in given}
        columns = {own_names.get(name, name): column for name, column in given.items()}
        return like(frame, self._backward(tuple(columns)).table(columns, rows))

    def inverse_label(self, predictions: Any) -> Any:
        """Predictions of the label in its original form: an array, or a frame if that form has several columns.

        A label with several columns takes a matrix. One number gives one value. With no inverse, nothing changes.
        A label that the file wrote as two words, such as `Yes` and `No`, comes back as those words.
        """
        if self._label is None and not self._label_words:
            return predictions
        if np.isscalar(predictions):
            return self.inverse_label([predictions]).tolist()[0]
        values = self._undo_label(self._label, predictions) if self._label else predictions
        if not self._label_words or np.asarray(values).dtype.kind == "f":  # floats are probabilities, and no words
            return values
        return np.vectorize(dict(enumerate(self._label_words)).get, otypes=[object])(values)

    def _undo_label(self, program: Program, predictions: Any) -> Any:
        names = list(self._plan.label)
        if set(names) <= set(getattr(predictions, "columns", ())):
            predictions = predictions[names]
        matrix = np.asarray(predictions)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or matrix.shape[1] != len(names):
            raise DataError(
                f"the label has {counted(len(names), 'column')} ({listed(names)}), but the predictions have the shape "
                f"{matrix.shape}. Give one value for each row and column."
            )
        table: pa.Table = program.table(dict(zip(names, matrix.T, strict=True)), len(matrix))
        return np.asarray(table[0]) if table.num_columns == 1 else like(None, table)

    @cached_property
    def _model_names(self) -> dict[str, str]:
        return model_names(self._plan.features)

    @cached_property
    def _label_words(self) -> tuple[str, str] | None:
        """How the file wrote false and true, if the label's first form is one column of such words."""
        ids = [*invert(self._plan, self._plan.label).outputs] or [each.id for each in self._plan.label.values()]
        return self.bundle.index.flags.get(ids[0]) if len(ids) == 1 else None

    @cached_property
    def _label(self) -> Program | None:
        inverse = invert(self._plan, self._plan.label)
        return Program(inverse.fields, self._named(inverse.outputs), {}) if inverse.outputs else None

    def _plan_backward(self, names: Iterable[str]) -> Program:
        present = ColumnNames(names, "the features")
        given = {name: column for name, column in self._plan.features.items() if name in present}
        inverse = invert(self._plan, given)
        # A feature that is itself an input is already in its first form.
        same = {field.id: field for field in self.needs.fields}
        kept = {column.id: column for column in given.values() if column.id in same}
        if not (outputs := inverse.outputs | kept):
            usable = invert(self._plan, self._plan.features).fields
            way = f"Give some of {listed(field.name for field in usable)}." if usable else "No feature of this set has."
            raise UnsuitableError(f"nothing among {listed(names) or 'no columns'} has an inverse. {way}")
        return Program([*inverse.fields, *(same[id] for id in kept)], self._named(outputs), {})

    def _named(self, outputs: Mapping[str, Expr]) -> dict[str, Expr]:
        uses = Counter(map(self.needs.name_of, outputs))
        return {name if uses[name := self.needs.name_of(id)] == 1 else id: expr for id, expr in outputs.items()}


class PipelineInputs:
    """What a plan's features are computed from, once history is left to the caller.

    `fields` is what a caller gives: the row's `raw` columns, then the `history` values that features read.
    A plan that needs other rows of a batch is refused, with UnsuitableError.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._plan, self._index = bundle.plan.for_new_rows, bundle.index
        every = self._plan.definitions(new_rows=True)
        read = upstream(self._plan.features.values(), every)
        for id in read:
            if isinstance(every.get(id), Fill):
                raise UnsuitableError(
                    f"set {bundle.index.set} cannot be served: feature '{self._plan.outputs[id][0].name}' fills gaps "
                    "from other rows of a batch. Use `impute` or `lookup` in its place, or run `transform` on a batch."
                )
        self.history = {id: node for id, node in every.items() if id in read and isinstance(node, History)}
        self.definitions: dict[str, Expr] = {id: node for id, node in every.items() if not isinstance(node, History)}
        self._names = self._name(id for id in read if id not in self.definitions)
        direct = upstream(self._plan.features.values(), self.definitions)
        self.raw = [self.field(id) for id in self._plan.raw if id in direct and id not in every]
        self.fields = [*self.raw, *(self.field(id) for id in self.history if id in direct)]

    def field(self, id: str) -> Field:
        """The reader of one raw column or history value."""
        if node := self.history.get(id):
            return Field(self._names[id], id, node.type)
        raw = self._plan.raw[id]
        return Field(raw.name, id, raw.type, Rule.from_json(self._index.reading[id]))

    def is_raw(self, id: str) -> bool:
        """Whether a column is one of the row's own."""
        return id in self._index.reading

    def holds_dates(self, id: str) -> bool:
        """Whether a raw column had no times of day in training."""
        return self._plan.raw[id].type == "date" or id in self._index.dates

    def name_of(self, id: str) -> str:
        """The name by which a caller knows a column."""
        return self._names.get(id) or self._own_name(id)

    def _own_name(self, id: str) -> str:
        return self._plan.outputs[id][1].name if id in self._plan.outputs else self._plan.raw[id].name

    def _name(self, ids: Iterable[str]) -> dict[str, str]:
        """Name the inputs. History whose name is taken becomes `source.column` or `feature@2`, or else its id."""
        names = {id: self._own_name(id) for id in ids}
        for longer in (self._qualified, str):
            uses = Counter(map(fold, names.values()))
            names |= {id: longer(id) for id in self.history if uses[fold(names[id])] > 1}
        return names

    def _qualified(self, id: str) -> str:
        step, output = self._plan.outputs[id]
        return f"{step.name}.{output.name}" if step.kind == "source" else f"{output.name}@{step.version}"


class Program:
    """Computes `outputs` from a caller's `fields`, for one row or for a frame. Threads may share it."""

    def __init__(self, fields: Iterable[Field], outputs: Mapping[str, Expr], definitions: Mapping[str, Expr]) -> None:
        self.fields = Fields(fields)
        self.rows = RowProgram(outputs, definitions)
        self._outputs, self._definitions = outputs, definitions
        graph = self.rows.graph
        self._schema = pa.schema({name: output_type(node) for name, node in graph.outputs.items()})
        # A user's pandas function, or an estimator, takes as long for one row as for many.
        is_slow = (isinstance(node, Invoke) or getattr(node, "method", None) == "sklearn" for node in graph.nodes)
        self._few_rows = 1 if any(is_slow) else _FEW_ROWS

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if type(row) is dict:
            try:
                return self._read_and_run(row)
            except KeyError:  # a field is missing, or is spelled another way
                pass
        return self._read_and_run({name: row[given] for name, given in self.fields.find(names_of(row)).items()})

    def table(self, columns: Mapping[str, Any], rows: int) -> pa.Table:
        found = self.fields.find(columns)
        given = {field: columns[found[field.name]] for field in self.fields.all}
        return self._row_by_row(given, rows) if rows <= self._few_rows or not given else self._in_batches(given, rows)

    def _row_by_row(self, given: Mapping[Field, Any], rows: int) -> pa.Table:
        values = {field.id: field.read_values(column) for field, column in given.items()}
        results = [self.rows.run({id: column[row] for id, column in values.items()}) for row in range(rows)]
        return pa.Table.from_pylist(results, self._schema)

    def _in_batches(self, given: Mapping[Field, Any], rows: int) -> pa.Table:
        table = pa.table({field.id: field.read_column(column) for field, column in given.items()})
        with self._database.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            starts = range(0, rows, _BATCH_ROWS)
            return pa.concat_tables(
                [self._batch.run(table.slice(start, _BATCH_ROWS), lambda: cursor) for start in starts]
            )

    @cached_property
    def _read_and_run(self) -> Run:
        return self.rows.reading({field.id: (field.name, field.read) for field in self.fields.all})

    @cached_property
    def _batch(self) -> BatchProgram:
        return BatchProgram(self._outputs, self._definitions)

    @cached_property
    def _database(self) -> DuckDBPyConnection:
        import duckdb

        return duckdb.connect(
            config={"TimeZone": "UTC", "autoinstall_known_extensions": False, "python_enable_replacements": False}
        )


class _Way(NamedTuple):
    """How to recover a column, and how many lossy transforms that undoes."""

    expr: Expr
    losses: int = 0


@dataclass(frozen=True)
class Inverse:
    """`outputs`, by id, are the columns furthest back that can be computed from `fields`."""

    fields: list[Field]
    outputs: dict[str, Expr]


def invert(plan: Plan, given: Mapping[str, Column]) -> Inverse:
    """Undo as many transforms as the `given` columns allow. A column with no inverse is left out."""
    # A model's estimate of a code or a flag need not be whole.
    loose = {read.id: column(read.id, "float" if read.type == "int" else read.type) for read in given.values()}
    ways = {id: _Way(read) for id, read in loose.items()}
    passed: set[str] = set()
    for step in reversed(plan.steps):
        for id, expr in step.inverse.items():
            reads = {read.id for read in expr.columns()}
            if reads <= ways.keys() and id not in loose:
                way = _Way(_bind(expr, ways), (step.transform in _LOSSY) + sum(ways[read].losses for read in reads))
                ways[id] = min(ways.get(id, way), way, key=lambda each: each.losses)
                passed |= reads
    outputs = {id: way.expr for id, way in reversed(ways.items()) if id not in passed and id not in loose}
    needed = {read.id for expr in outputs.values() for read in expr.columns()}
    fields = [Field(name, read.id, loose[read.id].type) for name, read in given.items() if read.id in needed]
    return Inverse(fields, outputs)


def _bind(expr: Expr, ways: Mapping[str, _Way]) -> Expr:
    """Rewrite `expr` to read recovered values. A float is rounded only where an integer code is needed."""
    done: dict[Expr, Expr] = {}
    for node in bottom_up([expr]):
        match node:
            case Column():
                done[node] = call("cast", ways[node.id].expr, to=node.type)
            case Call(op="cast", args=[Column() as read]):
                done[node] = call("cast", ways[read.id].expr, to=node.type)
            case _:
                done[node] = replace(node, args=tuple(done[arg] for arg in node.args))
    return done[expr]
