"""A build's fitted plan, ready for new rows."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from featurestore.deployment.bundle import Bundle
from featurestore.deployment.inputs import Inputs
from featurestore.deployment.inverse import invert
from featurestore.deployment.program import Program
from featurestore.engine.tables import like
from featurestore.errors import DataError, UnsuitableError, counted, listed
from featurestore.expr.nodes import Expr, Type
from featurestore.names import ColumnNames
from featurestore.sources.fields import names_of
from featurestore.sources.request_frames import columns_of


class Pipeline:
    """Computes a build's features for new rows. Get one from `FeatureStore.pipeline` or `Pipeline.load`.

    It has no history: the values of `lookup` and `aggregate` features are among its `inputs`. Threads may share it.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._plan, self.needs = bundle.plan, Inputs(bundle)
        self._forward = Program(self.needs.fields, self._plan.features, self.needs.definitions)
        # The features, from values by id that have already been checked.
        self.compute = self._forward.compute
        self._backward = lru_cache(maxsize=16)(self._plan_backward)

    def __repr__(self) -> str:
        return f"<Pipeline of {self.bundle.index.set}, build {self.build}>"

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """A pipeline that `save` wrote. It needs no store."""
        return cls(Bundle.load(Path(folder)))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the plan and its parameters, as JSON and Parquet."""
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

    def transform_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The features of one row."""
        return self._forward.row(row)

    def transform(self, frame: Any) -> Any:
        """The features of a pandas, Polars or Arrow frame, as one of the same kind."""
        return self._forward.frame(frame)

    def inverse_row(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """What some features were computed from, as far back as their transforms have inverses."""
        return self._backward(tuple(names_of(features))).row(features)

    def inverse(self, frame: Any) -> Any:
        """`inverse_row` for a frame."""
        columns, rows = columns_of(frame)
        return like(frame, self._backward(tuple(columns)).table(columns, rows))

    def inverse_label(self, predictions: Any) -> Any:
        """Predictions of the label in its original form: an array, or a frame if that form has several columns.

        A label with several columns takes a matrix. One number gives one value. With no inverse, nothing changes.
        """
        if (program := self._label) is None:
            return predictions
        if np.isscalar(predictions):
            return self.inverse_label([predictions]).tolist()[0]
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
