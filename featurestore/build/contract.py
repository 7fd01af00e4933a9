"""For authors of transforms: a check, on rows in memory, that one keeps the contract."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.definitions.binder import distinct_suffixes
from featurestore.engine.frame import Frame
from featurestore.engine.local import TEST, TRAIN, LocalEngine, nameless
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, FeatureStoreError
from featurestore.expr import DRAW, Expr, Fill, Lookup, ParamTable, Vector, column
from featurestore.expr.arrow import ARROW_TYPES, conform, python_values, type_from_arrow
from featurestore.expr.plan import map_tables
from featurestore.expr.scalar import RowProgram
from featurestore.names import ColumnNames
from featurestore.transforms.base import Input, Inputs, Params, Several, Transform
from featurestore.transforms.categories import OneHot, Ordinal

_SAMPLE_ROWS = 1_000
# By chance, a correlation on a thousand rows stays within about 0.1.
_LEAKING_CORRELATION = 0.2


def check_transform(transform: Transform, data: Any, *, label: str | None = None) -> None:
    """Raise `AssertionError` unless the transform keeps the contract that a build relies on.

    `data` is a pandas or Arrow table, of some hundreds of rows, whose columns the transform's references name. Every
    fifth row is held out. The checks run again with NULLs added, with constant columns and with empty ones, where a
    transform may refuse with a `DataError` but may not fail in any other way.

    A transform that learns from `label` is also fitted on random labels. No train row's value may change with its own
    label, or follow it, alone or under the encoders that a build allows on top.

    Example:
        check_transform(MyTransform(input="price"), frame, label="sold")
    """
    rows = engine_rows(data, np.arange(len(data)) % 5 != 4)
    with scratch_resources() as resources:
        for each in _one_input_each(transform):
            trial = Trial(each, rows, label, resources)
            _check_settings(trial)
            _check_all(trial, "on the given rows")
            for situation, awkward in _awkward(trial):
                with suppress(DataError):
                    _check_all(replace(trial, rows=awkward), situation)
            if each.uses_label and not each.leak:
                _check_random_labels(trial)


def _check_settings(trial: Trial) -> None:
    transform = trial.transform
    stored = json.dumps(transform.model_dump(mode="json", by_alias=True, exclude_defaults=True))
    references = {text: text for texts in transform.references().values() for text in texts}
    identities = [each.identity(references) for each in (transform, transform.model_validate_json(stored))]
    _expect(identities[0] == identities[1], "its settings change when they are stored as JSON")


def _check_all(trial: Trial, situation: str) -> None:
    try:
        params = trial.fit()
        for check in (_check_parameters, _check_types, _check_held_out_rows, _check_rows_alone, _check_inverse):
            check(trial, params)
    except FeatureStoreError:
        raise
    except AssertionError as error:
        raise AssertionError(f"{trial.transform.name}: {error} ({situation}).") from error
    except Exception as error:
        raise AssertionError(f"{trial.transform.name}: it raised {error!r} ({situation}).") from error


def _check_parameters(trial: Trial, params: Params) -> None:
    tables = {name: value for name, value in params.items() if isinstance(value, ParamTable)}
    try:
        restored = json.loads(json.dumps({name: params[name] for name in params.keys() - tables}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise AssertionError(f"its parameters are not plain JSON: {error}") from error
    for name, table in tables.items():
        pq.write_table(table.rows, file := pa.BufferOutputStream())
        restored[name] = ParamTable.of(pq.read_table(pa.BufferReader(file.getvalue())))
    _expect_same(trial.apply(restored), trial.apply(params), "stored parameters give other values")
    nodes = (node for expr in trial.exprs(params).values() for node in expr.walk())
    looked_up = {node.table for node in nodes if isinstance(node, Lookup | Vector) and node.table}
    _expect(looked_up <= set(tables.values()), "it looks values up in a table that is not among its parameters")


def _check_types(trial: Trial, params: Params) -> None:
    promised, outputs = trial.transform.check(trial.inputs), trial.transform.apply(trial.inputs, params)
    suffixes = None if isinstance(outputs, Expr) else tuple(suffix for suffix, _ in outputs)
    if isinstance(promised, Several):
        _expect(promised.suffixes in (None, suffixes), f"`check` promises {promised.suffixes}, not {suffixes}")
        promised = promised.type
    else:
        _expect(suffixes is None, "`check` promises one column, but `apply` gives several")
    found = {expr.type for expr in trial.exprs(params).values()}
    _expect(found == {promised}, f"`check` promises {promised}, but `apply` gives {', '.join(sorted(found))}")


def _check_held_out_rows(trial: Trial, params: Params) -> None:
    held_out = trial.rows[DRAW.id].is_null()
    alone = replace(trial, rows=trial.rows.filter(pc.invert(held_out)))
    fault = "a second fit, without the held-out rows, gives other parameters"
    refitted, fitted = (map_tables(each, lambda table: table.rows) for each in (alone.fit(), params))
    _expect_same(refitted, fitted, fault, 1e-6)
    if label := trial.inputs.label:
        new = trial.rows.filter(held_out)
        unlabelled = _with(new, label.name, pa.nulls(len(new), new[label.name].type))
        _expect_same(trial.apply(params, unlabelled), trial.apply(params, new), "a new row's value needs its label")


def _check_rows_alone(trial: Trial, params: Params) -> None:
    exprs, rows = trial.exprs(params), trial.rows
    if any(isinstance(expr, Fill) for expr in exprs.values()):
        return
    whole, shuffled = trial.apply(params), np.random.default_rng(0).permutation(len(rows))
    for chosen in (shuffled, shuffled[: len(rows) // 3], shuffled[:0]):
        fault = "a row's value depends on the order or the choice of the other rows"
        _expect_same(trial.apply(params, rows.take(chosen)), whole.take(chosen), fault)
    program, few = RowProgram(exprs), shuffled[:50]
    values = {read.id: python_values(rows[read.id].take(few), read.type) for read in program.inputs}
    singly = [program.run({id: each[row] for id, each in values.items()}) for row in range(len(few))]
    _expect_same(pa.Table.from_pylist(singly, whole.schema), whole.take(few), "one row and a batch disagree")


def _check_inverse(trial: Trial, params: Params) -> None:
    """Check that the inverse gives some input with the same output. It need not be the original: detail may be lost."""
    columns, rows = trial.apply(params), trial.rows
    if (inverted := trial.invert(params, columns)) is None:
        return
    for name in inverted.column_names:
        rows = _with(rows, name, inverted[name])
    recovered, present = _complete(inverted), _complete(columns) & _complete(trial.rows.select(inverted.column_names))
    _expect(recovered.any() or not present.any(), "its inverse gives only NULL")
    again = trial.apply(params, rows.filter(recovered))
    _expect_same(again, columns.filter(recovered), "its inverse does not lead back to the same values", 1e-6)


def _check_random_labels(trial: Trial) -> None:
    """Check that no value follows a random label. With two rows to a category, any leak follows it closely."""
    assert trial.inputs.label
    label = trial.inputs.label.name
    rows = trial.rows.drop_columns(DRAW.id).take(np.arange(_SAMPLE_ROWS) % len(trial.rows))
    for name in trial.reads:
        if rows[name].type in (pa.string(), pa.int64(), pa.float64()):
            rows = _with(rows, name, pa.array(np.arange(len(rows)) // 2 + 1).cast(rows[name].type))
    known, random = rows[label].drop_null().unique(), np.random.default_rng(1)
    labels, redrawn = (known.take(random.integers(len(known), size=len(rows))) for _ in range(2))
    noisy = replace(trial, rows=engine_rows(_with(rows, label, labels), None))
    for way, values in _under_each_encoder(noisy):
        ranks = [pc.rank_quantile(each).to_numpy() for each in (values, labels)]
        correlation = np.corrcoef(ranks)[0, 1] if np.ptp(ranks, axis=1).all() else 0
        _expect(
            abs(correlation) < _LEAKING_CORRELATION, f"it leaks {way}: random labels correlate at {correlation:.2f}."
        )
    _check_own_labels(noisy, label, redrawn)


def _under_each_encoder(trial: Trial) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Each column that the transform gives, and each that a build would let an encoder make from it."""
    for values in trial.apply(trial.fit()).columns:
        yield "alone", values
        rows = pa.table({"learned": values, DRAW.id: trial.rows[DRAW.id]})
        for encoder in (OneHot(input="learned", max_categories=32), Ordinal(input="learned")):
            on_top = Trial(encoder, rows, None, trial.resources)
            yield from ((f"under {encoder.name}", encoded) for encoded in on_top.apply(on_top.fit()).columns)


def _check_own_labels(trial: Trial, label: str, redrawn: pa.Array) -> None:
    """Rows with one draw are in one fold, however folds are cut. So their labels must not move their values."""
    is_chosen = np.arange(len(trial.rows)) % 5 == 0
    rows = _with(trial.rows, DRAW.id, pc.if_else(is_chosen, 0, trial.rows[DRAW.id]))
    relabelled = _with(rows, label, pc.if_else(is_chosen, redrawn, rows[label]))
    before, after = (each.apply(each.fit()) for each in (replace(trial, rows=rows), replace(trial, rows=relabelled)))
    for name in set(before.column_names) & set(after.column_names):  # A rare class may have come or gone.
        fault = "it leaks: a train row's value changes with its own label."
        _expect_same(after[name].filter(is_chosen), before[name].filter(is_chosen), fault)


def _awkward(trial: Trial) -> Iterator[tuple[str, pa.Table]]:
    size, random = len(trial.rows), np.random.default_rng(2)
    positions: dict[str, Callable[[], pa.Array]] = {
        "with NULLs added": lambda: pa.array(np.arange(size), mask=random.random(size) < 0.2),
        "with constant columns": lambda: pa.array(np.zeros(size, np.int64)),
        "with nothing but NULLs": lambda: pa.nulls(size, pa.int64()),
    }
    for situation, choose in positions.items():
        rows = trial.rows
        for name in trial.reads:
            rows = _with(rows, name, rows[name].take(choose()))
        yield situation, rows


def _one_input_each(transform: Transform) -> list[Transform]:
    references = transform.references().get("input") if transform.per_column else None
    return [transform.model_copy(update={"input": each}) for each in references] if references else [transform]


def _with(rows: pa.Table, name: str, values: Any) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values)


def _complete(table: pa.Table) -> Any:
    return np.all([values.is_valid().to_numpy() for values in table.columns], axis=0)


def _expect(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _expect_same(found: Any, wanted: Any, fault: str, tolerance: float = 1e-9) -> None:
    _expect(_same(found, wanted, tolerance), fault)


def _same(found: Any, wanted: Any, tolerance: float) -> bool:
    """Whether two tables or JSON values are equal, but for rounding."""
    match found, wanted:
        case pa.Table(), pa.Table():
            return found.column_names == wanted.column_names and _same(found.columns, wanted.columns, tolerance)
        case pa.ChunkedArray(), pa.ChunkedArray() if found.type == pa.float64():
            close = partial(np.allclose, rtol=tolerance, atol=tolerance, equal_nan=True)
            return len(found) == len(wanted) and close(found.to_numpy(), wanted.to_numpy())
        case pa.ChunkedArray(), pa.ChunkedArray() if pa.types.is_fixed_size_list(found.type):
            return _same(pc.list_flatten(found), pc.list_flatten(wanted), tolerance)
        case pa.ChunkedArray(), pa.ChunkedArray() if found.type == pa.large_binary():
            return len(found) == len(wanted)  # Equal estimators are stored as different bytes.
        case dict(), dict():
            return found.keys() == wanted.keys() and all(_same(found[key], wanted[key], tolerance) for key in found)
        case list(), list():
            return len(found) == len(wanted) and all(map(partial(_same, tolerance=tolerance), found, wanted))
        case float(), float():
            return math.isclose(found, wanted, rel_tol=tolerance, abs_tol=tolerance)
    return bool(found == wanted)


@dataclass(frozen=True)
class Trial:
    """A transform and some rows in memory, on the engine of a build. The train rows are those that have a draw.

    It is one step of `fit`, with no store around it, so that a check can choose the draws and change the parameters.
    """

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
        transform, inputs = self.transform, self.inputs
        if transform.per_column and len(inputs["input"]) > 1:
            raise DataError(f"{transform.name} runs on one column at a time. Give it one `input`.")
        transform.check(inputs)
        transform.probe(inputs, self._probe)
        needs = transform.needs(inputs)
        answers = self._engine(self.rows, {}).answer(list(needs.values()), ())
        return transform.fit(dict(zip(needs, answers, strict=True))) if needs else {}

    def _probe(self, expr: Expr, positions: Sequence[int] | None) -> list[Any]:
        sample = self.rows.filter(self.rows[DRAW.id].is_valid()).slice(0, _SAMPLE_ROWS)
        chosen = sample if positions is None else sample.take(positions)
        return python_values(self._run({"": expr}, chosen)[0], expr.type)

    def exprs(self, params: Params) -> dict[str, Expr]:
        if isinstance(outputs := self.transform.apply(self.inputs, params), Expr):
            return {"value": outputs}
        suffixes = distinct_suffixes([suffix for suffix, _ in outputs])
        return {suffix: expr for suffix, (_, expr) in zip(suffixes, outputs, strict=True)}

    def apply(self, params: Params, rows: pa.Table | None = None) -> pa.Table:
        return self._run(self.exprs(params), self.rows if rows is None else rows)

    def invert(self, params: Params, columns: pa.Table) -> pa.Table | None:
        outputs = [column(name, expr.type) for name, expr in self.exprs(params).items()]
        if (back := self.transform.invert(self.inputs, outputs, params)) is None:
            return None
        return self._run({each.name: expr for each, expr in zip(self.inputs["input"], back, strict=True)}, columns)

    def _run(self, exprs: dict[str, Expr], rows: pa.Table) -> pa.Table:
        outputs = {name: nameless(expr.type) for name, expr in exprs.items()}
        engine = self._engine(rows, {outputs[name].id: expr for name, expr in exprs.items()})
        return engine.rows(outputs.values()).collect(outputs)

    def _engine(self, rows: pa.Table, definitions: dict[str, Expr]) -> LocalEngine:
        engine = LocalEngine(Frame.of_table(rows), definitions, _no_events, self.resources)
        if DRAW.id in rows.column_names:
            engine.splits = np.where(rows[DRAW.id].is_valid(), TRAIN, TEST).astype(np.int8)
        return engine


def _no_events(*_: object) -> NoReturn:
    raise DataError("history needs a store with its sources.")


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
