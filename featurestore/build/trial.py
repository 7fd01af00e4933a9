"""Running a transform on rows in memory, without a store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.engine.answers import answer
from featurestore.engine.fill import fill
from featurestore.engine.frame import Frame
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr import DRAW, Expr, Fill, column
from featurestore.expr.arrow import ARROW_TYPES, conform, python_values, type_from_arrow
from featurestore.expr.batch import BatchProgram
from featurestore.names import ColumnNames
from featurestore.transforms.base import Input, Inputs, Params, Transform

SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class Fitted:
    """A transform's parameters, and its `columns` for the rows that it was given.

    Several columns are named by their suffixes, and a single one is `value`. The last field is None without an inverse.
    """

    params: Params
    columns: pa.Table
    inverted: pa.Table | None


def fit_transform(
    transform: Transform, data: Any, *, label: str | None = None, train: Sequence[bool] | None = None
) -> Fitted:
    """Fit on the rows that `train` marks (by default, all), and apply to every row.

    `data` is a pandas or Arrow table whose columns the transform's references name. A transform that runs on each of a
    list of inputs must be given one.
    """
    with scratch_resources() as resources:
        trial = Trial(transform, engine_rows(data, train), label, resources)
        params = trial.fit()
        columns = trial.apply(params)
        return Fitted(params, columns, trial.invert(params, columns))


@dataclass(frozen=True)
class Trial:
    """A transform on rows in memory, run by the engine's own parts."""

    transform: Transform
    rows: pa.Table
    label: str | None
    resources: Resources

    @property
    def inputs(self) -> Inputs:
        settings = {setting: (*map(self._input, texts),) for setting, texts in self.transform.references().items()}
        if not self.transform.uses_label:
            return Inputs(settings)
        if self.label is None:
            raise DataError(f"{self.transform.name} learns from a label. Name its column with `label`.")
        return Inputs(settings, self._input(self.label))

    @property
    def reads(self) -> list[str]:
        """The columns that the settings name."""
        return [*dict.fromkeys(each.name for columns in self.inputs.settings.values() for each in columns)]

    def _input(self, reference: str) -> Input:
        names = ColumnNames(self.rows.column_names, "the data")
        name = names.find(reference if reference in names else reference.split(".", 1)[-1])
        return Input(reference, name, column(name, type_from_arrow(self.rows[name].type)))

    def fit(self) -> Params:
        inputs, is_train = self.inputs, self.rows[DRAW.id].is_valid().to_numpy()
        train = Rows(Frame.of_table(self.rows), {}, self.resources, is_train)
        if self.transform.per_column and len(inputs["input"]) > 1:
            raise DataError(f"{self.transform.name} runs on one column at a time. Give it one `input`.")
        self.transform.check(inputs)
        sample = self.rows.filter(train.mask).slice(0, SAMPLE_ROWS)
        self.transform.probe(inputs, partial(self._probe, sample))
        if not (needs := self.transform.needs(inputs)):
            return {}
        return self.transform.fit(dict(zip(needs, answer(list(needs.values()), train), strict=True)))

    def _probe(self, sample: pa.Table, expr: Expr, positions: Sequence[int] | None) -> list[Any]:
        chosen = sample if positions is None else sample.take(positions)
        return python_values(self.run({"": expr}, chosen)[0], expr.type)

    def exprs(self, params: Params) -> dict[str, Expr]:
        outputs, named = self.transform.apply(self.inputs, params), dict[str, Expr]()
        for suffix, expr in [("value", outputs)] if isinstance(outputs, Expr) else outputs:
            names = (suffix if number == 1 else f"{suffix}_{number}" for number in range(1, len(named) + 2))
            named[next(name for name in names if name not in named)] = expr
        return named

    def apply(self, params: Params, rows: pa.Table | None = None) -> pa.Table:
        return self.run(self.exprs(params), self.rows if rows is None else rows)

    def run(self, exprs: dict[str, Expr], rows: pa.Table) -> pa.Table:
        if isinstance(node := next(iter(exprs.values())), Fill):
            arguments = self.run({str(position): arg for position, arg in enumerate(node.args)}, rows)
            splits = rows[DRAW.id].is_null().to_numpy().astype(np.int8)
            return pa.table([fill(node, arguments, splits)], names=list(exprs))
        return BatchProgram(exprs).run(rows, self.resources.cursor)

    def invert(self, params: Params, columns: pa.Table) -> pa.Table | None:
        outputs = [column(name, expr.type) for name, expr in self.exprs(params).items()]
        if (back := self.transform.invert(self.inputs, outputs, params)) is None:
            return None
        return self.run({each.name: expr for each, expr in zip(self.inputs["input"], back, strict=True)}, columns)


@contextmanager
def scratch_resources() -> Iterator[Resources]:
    with TemporaryDirectory() as scratch, Resources(Path(scratch), threads=1, memory_limit=2**31) as resources:
        yield resources


def engine_rows(data: Any, train: Any) -> pa.Table:
    """The data as the engine holds it, with a draw for each train row."""
    table = data if isinstance(data, pa.Table) else pa.Table.from_pandas(data, preserve_index=False)
    types = [type_from_arrow(field.type) for field in table.schema]
    columns = [conform(values, type).cast(ARROW_TYPES[type]) for values, type in zip(table.columns, types, strict=True)]
    draws = np.random.default_rng(0).integers(2**31, size=len(table))
    held_out = None if train is None else ~np.asarray(train, bool)
    return pa.table([*columns, pa.array(draws, mask=held_out)], names=[*table.column_names, DRAW.id])
