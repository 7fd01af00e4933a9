"""Running the checks of sources and features."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.definitions.source import Checks
from featurestore.engine.keys import group_numbers
from featurestore.engine.local import OUT, LocalEngine
from featurestore.engine.protocol import Engine
from featurestore.errors import about, counted, listed
from featurestore.expr import call
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.values import local_times

_SHOWN = 3
# How many rows are at fault, and the positions and values of the first.
_Faults = tuple[int, list[tuple[int, Any]]]


def failures(name: str, column: Column, checks: Checks, engine: Engine, zone: str) -> Iterator[str]:
    """A sentence for each check that the column fails, with the count and the first rows at fault, from 0."""
    with about(f"the checks on {name}"), local_times(zone):
        conditions = conditions_of(column, checks)
    if not (total := sum(engine.sizes)):
        return
    tolerated = {}
    if checks.not_null:
        conditions["is missing"] = call("is_null", column)
    elif checks.max_missing is not None:
        what = f"may lack {checks.max_missing:.1%} of its values, but is missing"
        conditions[what], tolerated[what] = call("is_null", column), checks.max_missing * total
    if checks.unique:
        conditions["is not unique"] = engine.by_key([column], partial(_is_repeated, column), "bool")
    found = engine.each(partial(_find, column, conditions), [column, *conditions.values()])
    for what in conditions:
        if (count := sum(each[what][0] for each in found)) > tolerated.get(what, 0):
            first = [_shown(*row) for each in found for row in each[what][1]][:_SHOWN]
            yield f"{name} {what} in {counted(count, 'row')} of {total:,} ({count / total:.1%}): {listed(first)}."


def conditions_of(column: Column, checks: Checks) -> dict[str, Expr]:
    """For each check that one value can fail, what is wrong with it and the condition under which it is."""
    conditions = {}
    if checks.min is not None:
        conditions[f"is below {checks.min}"] = call("lt", column, checks.min)
    if checks.max is not None:
        conditions[f"is above {checks.max}"] = call("gt", column, checks.max)
    if checks.allowed is not None:
        values = [str(value) if column.type == "string" else value for value in checks.allowed]
        conditions[f"is none of {listed(values, most=8)}"] = call("not", call("in", column, values=values))
    return conditions


def _is_repeated(column: Column, local: LocalEngine) -> pa.Array:
    (values,) = local.collect([column]).columns
    numbers = group_numbers([values])
    return pa.array((np.bincount(numbers, local.splits != OUT)[numbers] > 1) & values.is_valid().to_numpy())


def _find(column: Column, conditions: Mapping[str, Expr], local: LocalEngine) -> dict[str, _Faults]:
    (positions,) = np.nonzero(members := local.splits != OUT)
    values, *tests = local.collect([column, *conditions.values()], members).columns
    found = {}
    for what, test in zip(conditions, tests, strict=True):
        (at,) = np.nonzero(test.fill_null(False).to_numpy())
        rows = (positions[at[:_SHOWN]] + local.start).tolist()
        found[what] = len(at), list(zip(rows, values.take(at[:_SHOWN]).to_pylist(), strict=True))
    return found


def _shown(row: int, value: Any) -> str:
    return f"row {row}" if value is None else f"row {row} has {repr(value) if isinstance(value, str) else value}"
