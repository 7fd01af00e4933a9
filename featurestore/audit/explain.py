"""How one value came about: from the raw cells, through each step, to the table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.audit.source_rows import SourceRows, place_of, plain_value
from featurestore.build.apply import Placement, apply
from featurestore.build.replay import Replay, replaying
from featurestore.engine.fill import fill
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine
from featurestore.engine.streams import differing
from featurestore.errors import DefinitionError, NotFoundError, counted, suggest
from featurestore.expr.history import History
from featurestore.expr.matching import LookupIndex
from featurestore.expr.nodes import DRAW, Call, Column, Expr, Fill, Lookup, ParamTable, bottom_up
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC, Output, Step, upstream
from featurestore.expr.serial import describe
from featurestore.names import fold
from featurestore.results import Explanation
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry


def explain(backend: Backend, entry: BuildEntry, feature: str, row: int) -> Explanation:
    """Compute one row's value again from the build's snapshots, and record what each step read and gave."""
    with replaying(backend, backend.open(entry)) as replay:
        columns = _find(replay, feature)
        names = {each.id: each.name for each in replay.manifest.columns if each.id in {c.id for c in columns}}
        stored = _stored_row(replay, row, [*replay.manifest.names("bookkeeping"), *replay.plan.keep, *names.values()])
        found = {
            "build": entry.id,
            "set": str(replay.manifest.set),
            "feature": feature,
            "row": row,
            "split": plain_value(stored[SPLIT]),
            "keep": {name: plain_value(stored[name]) for name in replay.plan.keep},
            "source_row": (position := plain_value(stored[ROW])),
            "synthetic": SYNTHETIC in stored.column_names and plain_value(stored[SYNTHETIC]),
            "values": {replay.plan.name_of(id): plain_value(stored[name]) for id, name in names.items()},
        }
        if position is None:
            return Explanation(found, reproduced=None, cells=[], steps=[])
        trace = _Trace(replay, position)
        fresh = {each.id: values for each in columns if (values := trace.attempt(each)) is not None}
        agrees = not any(differing(fresh[id], stored[name])[0] for id, name in names.items() if id in fresh)
        computed = {replay.plan.name_of(id): plain_value(values) for id, values in fresh.items()}
        found["values"] = computed | found["values"]
        return Explanation(
            found,
            reproduced=agrees if len(fresh) == len(columns) else None,
            cells=list(trace.cells(columns)),
            steps=list(trace.steps(columns)),
        )


def _find(replay: Replay, name: str) -> list[Column]:
    """The columns of a feature, or the one that a name in the table or in the plan stands for."""
    plan = replay.plan
    options = {plan.name_of(id): [raw.column] for id, raw in plan.raw.items()}
    for step in (step for step in plan.steps if step.kind == "feature"):
        options |= {output.name: [output.column] for output in step.outputs}
    # A name stands for the version in the table, where another version is pinned further up.
    in_table = plan.keep | plan.features | plan.label
    ids = {each.id for each in in_table.values()}
    for step in sorted(plan.steps, key=lambda step: any(output.id in ids for output in step.outputs)):
        if step.kind == "feature":
            options[step.name] = options[f"{step.name}@{step.version}"] = [output.column for output in step.outputs]
    options |= {text: [each] for text, each in in_table.items()}
    if not (found := options.get(name) or {fold(text): each for text, each in options.items()}.get(fold(name))):
        hint = suggest(name, (text for text in options if "@" in name or "@" not in text))
        raise NotFoundError(f"build {replay.build.id} has no feature '{name}'.{hint}")
    if not replay.has(found):
        raise NotFoundError(f"'{name}' has values only for another source's rows. Explain the feature that reads it.")
    return found


def _stored_row(replay: Replay, row: int, names: list[str]) -> pa.Table:
    count, start = sum(replay.manifest.rows.values()), 0
    for batch in replay.table.batches(columns=list(dict.fromkeys(names))) if 0 <= row < count else ():
        if row < start + batch.num_rows:
            return pa.table(batch.slice(row - start, 1))
        start += batch.num_rows
    raise NotFoundError(f"build {replay.build.id} has no row {row}. Its {counted(count, 'row')} count from 0.")


class _Trace:
    """Evaluates expressions for one row of the source."""

    def __init__(self, replay: Replay, position: int) -> None:
        self._replay, self._plan, self._position = replay, replay.plan, position
        self._source_rows = SourceRows(replay)
        self._mask = np.arange(replay.manifest.source_rows) == position
        frame = Frame.of_table(pa.table({ROW: [position]}))
        self._row = apply(replay.job, replay.plan, frame, Placement(replay.splits[self._mask], self._draw))

    def values(self, expr: Expr) -> pa.ChunkedArray:
        """The row's value of `expr`. Only a fill is computed over all the rows: history is read for this one alone."""
        definitions = self._replay.definitions
        reads = [each for id, each in upstream([expr], definitions).items() if id not in self._row.frame]
        if given := [
            each for each in reads if each.id != DRAW.id and isinstance(definitions.get(each.id), Fill | None)
        ]:
            table = self._replay.local.collect(given, self._mask)
            self._row.frame = self._row.frame.attach(table.rename_columns([each.id for each in given]))
        return self._row.collect([expr])[0]

    def _draw(self, _: LocalEngine) -> NDArray[np.int32]:
        return np.asarray(self._replay.local.collect([DRAW], self._mask)[0].fill_null(0).to_numpy(), np.int32)

    def attempt(self, expr: Expr) -> pa.ChunkedArray | None:
        """As `values`, but None if `expr` needs a user's function that has changed since the build."""
        try:
            return self.values(expr)
        except DefinitionError:
            return None

    def cells(self, columns: Iterable[Column]) -> Iterator[dict[str, Any]]:
        for each in self._in_order(columns):
            if (raw := self._plan.raw.get(each.id)) and each.id not in self._plan.outputs:
                read = self._replay.manifest.sources[raw.source]
                cell = {"source": str(read.source), "column": raw.name, "value": plain_value(self.values(each))}
                yield cell | place_of(read.snapshot.origins(self._replay.build.locate), self._position)

    def steps(self, columns: Iterable[Column]) -> Iterator[dict[str, Any]]:
        for each in self._in_order(columns):
            if each.id in self._plan.outputs:
                step, output = self._plan.outputs[each.id]
                values = self.attempt(each)
                evidence = {} if values is None else {"result": plain_value(values), **self._evidence(output.expr)}
                yield {
                    **{field: getattr(step, field) for field in ("kind", "name", "version", "hash", "transform")},
                    "column": self._plan.name_of(each.id),
                    "formula": self._formula(output.expr),
                    "parameters": _own_parameters(
                        step, output, {row["column"] for row in evidence.get("fitted_rows", [])}
                    ),
                    "computed": values is not None,
                    **evidence,
                }

    def _in_order(self, columns: Iterable[Column]) -> list[Column]:
        definitions = self._replay.definitions
        nodes = bottom_up(columns, lambda node: _below(node, definitions))
        return list({node.id: node for node in nodes if isinstance(node, Column)}.values())

    def _formula(self, expr: Expr) -> str:
        def name(each: Column) -> str:
            # A column that is worked out for the source's rows has that source in front of its id.
            is_derived = isinstance(expr, History) and each.id in expr.derived
            return self._plan.name_of(each.id.partition("/")[2] if is_derived else each.id).removeprefix("#")

        if not isinstance(expr, History):
            return describe(expr, name)
        condition = f" where {describe(expr.where, name)}" if expr.where else ""
        return f"{expr.agg}({describe(expr.value, name)}{condition})"

    def _evidence(self, expr: Expr) -> dict[str, Any]:
        if isinstance(expr, History):
            return {"history": self._source_rows.rows_behind(expr, [self.values(arg) for arg in expr.args])}
        if isinstance(expr, Fill):
            return {"filled_from": list(self._neighbours(expr))}
        found: dict[str, Any] = {}
        for node in expr.walk():
            if isinstance(node, Lookup):
                found.setdefault("fitted_rows", []).append(self._fitted_row(node))
            elif isinstance(node, Call) and node.op == "mod" and getattr(node.args[0], "id", None) == DRAW.id:
                found["fold"] = plain_value(self.values(node))
        return found

    def _fitted_row(self, node: Lookup) -> dict[str, Any]:
        keys, pick = [self.values(arg) for arg in node.args[: len(node.keys)]], node.args[len(node.keys) :]
        return {
            "key": dict(zip(node.keys, map(plain_value, keys), strict=True)),
            "seen": plain_value(LookupIndex(node).find(keys)) < node.table.rows.num_rows,
            "column": node.values[plain_value(self.values(pick[0])) or 0 if pick else 0],
            "value": plain_value(self.values(node)),
        }

    def _neighbours(self, node: Fill) -> Iterator[dict[str, Any]]:
        """The rows that a gap was filled from. They are found by filling the rows' positions in place of values."""
        local = self._replay.local
        arguments = local.collect(node.args)
        positions = pa.array(np.arange(arguments.num_rows), mask=arguments[0].is_null().to_numpy())
        numbered = arguments.set_column(0, "position", positions)
        for method in ("forward", "backward"):
            if node.method in (method, "interpolate"):
                filled = fill(replace(node, type="int", method=method), numbered, local.splits)
                if (source := filled[self._position].as_py()) not in (None, self._position):
                    place = place_of(self._replay.snapshot.origins(self._replay.build.locate), source)
                    yield place | {"value": plain_value(arguments[0][source:][:1])}


def _below(node: Expr, definitions: Mapping[str, Expr]) -> tuple[Expr, ...]:
    return (definitions[node.id],) if isinstance(node, Column) and node.id in definitions else node.args


def _own_parameters(step: Step, output: Output, used: set[str]) -> dict[str, Any]:
    """A step's parameters for this one input, and for the `used` columns of its fitted table, which is left out."""
    params, suffix = step.params, f"{output.name.removeprefix(step.name)}_"
    if runs := [name for name, value in params.items() if isinstance(value, dict) and suffix.startswith(f"_{name}_")]:
        params = params[max(runs, key=len)]
    return {
        name: {key: value[key] for key in value if key in used} or value if isinstance(value, dict) else value
        for name, value in params.items()
        if not _holds_table(value)
    }


def _holds_table(value: Any) -> bool:
    return any(map(_holds_table, value.values())) if isinstance(value, dict) else isinstance(value, ParamTable)
