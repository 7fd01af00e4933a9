"""Running the checks of sources and features."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from featurestore.compute.groups import group_numbers
from featurestore.definitions.checks import Checks
from featurestore.errors import about, counted, listed
from featurestore.expr import call
from featurestore.expr.nodes import Column, Expr
from featurestore.offline.rows import Mask, Rows


def failures(name: str, column: Column, checks: Checks, rows: Rows) -> Iterator[str]:
    """A sentence for each check that the column fails, with the count and the first rows at fault, from 0."""
    with about(f"the checks on {name}"):
        conditions = _conditions(column, checks)
    table = rows.collect({"value": column, **conditions})
    values = table["value"]
    faults: dict[str, Mask] = {what: table[what].fill_null(False).to_numpy() for what in conditions}
    missing = values.is_null().to_numpy()
    if checks.not_null:
        faults["is missing"] = missing
    elif checks.max_missing is not None and missing.sum() > checks.max_missing * len(values):
        faults[f"may lack {checks.max_missing:.1%} of its values, but is missing"] = missing
    if checks.unique:
        numbers = group_numbers([values])
        faults["is not unique"] = (np.bincount(numbers)[numbers] > 1) & ~missing
    for what, is_fault in faults.items():
        if count := int(np.count_nonzero(is_fault)):
            share = f"{counted(count, 'row')} of {len(values):,} ({count / len(values):.1%})"
            yield f"{name} {what} in {share}: {_samples(values, np.flatnonzero(is_fault)[:3], rows.mask)}."


def _conditions(column: Column, checks: Checks) -> dict[str, Expr]:
    conditions = {}
    if checks.min is not None:
        conditions[f"is below {checks.min}"] = call("lt", column, checks.min)
    if checks.max is not None:
        conditions[f"is above {checks.max}"] = call("gt", column, checks.max)
    if checks.allowed is not None:
        values = [str(value) if column.type == "string" else value for value in checks.allowed]
        conditions[f"is none of {listed(values, most=8)}"] = call("not", call("in", column, values=values))
    return conditions


def _samples(values: pa.ChunkedArray, at: np.ndarray, mask: Mask | None) -> str:
    positions = at if mask is None else np.flatnonzero(mask)[at]
    shown = [repr(value) if isinstance(value, str) else value for value in values.take(at).to_pylist()]
    return listed(
        f"row {row}" if value is None else f"row {row} has {value}" for row, value in zip(positions, shown, strict=True)
    )
