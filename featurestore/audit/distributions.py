"""Comparing two columns whose rows need not correspond. DuckDB does the sorting, so every row counts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection
from scipy import special

from featurestore.audit.streams import spool
from featurestore.compute.resources import Resources
from featurestore.expr.arrow import conform, type_from_arrow
from featurestore.expr.nodes import Column
from featurestore.expr.types import TEMPORAL

_BINS, _CATEGORIES, _EXAMPLES = 10, 20, 5
# The usual stand-in for the share of an empty bin, whose logarithm would be infinite.
_LEAST_SHARE = 1e-4

_TALLY = """
CREATE OR REPLACE TEMP TABLE tally AS
SELECT value, count(*) FILTER (side = 0) AS a, count(*) FILTER (side = 1) AS b
FROM (SELECT 0 AS side, {0} AS value FROM read_parquet($1) UNION ALL SELECT 1, {0} FROM read_parquet($2))
GROUP BY value"""
_TOTALS = """
SELECT coalesce(sum(a), 0), coalesce(sum(b), 0),
    coalesce(sum(a) FILTER (value IS NULL), 0), coalesce(sum(b) FILTER (value IS NULL), 0)
FROM tally"""
# A value's bin comes from the middle of its rank, so a very common value has a bin to itself.
_BY_RANK = f"""
SELECT sum(a), sum(b), max(abs(a_so_far - b_so_far)), sum(a / $1 * value), sum(b / $2 * value)
FROM (
    SELECT *, sum(a) OVER so_far AS rank, rank / $1 AS a_so_far, sum(b) OVER so_far / $2 AS b_so_far
    FROM tally WHERE value IS NOT NULL WINDOW so_far AS (ORDER BY value)
)
GROUP BY least(floor((rank - a / 2) * {_BINS} / $1), {_BINS - 1})"""
_COMMONEST = f"SELECT a, b FROM tally WHERE value IS NOT NULL AND a > 1 ORDER BY a DESC, value LIMIT {_CATEGORIES}"
_NOVELTY = """
SELECT count(*) FILTER (a = 0), coalesce(sum(b) FILTER (a = 0), 0), count(*) FILTER (a = 1)
FROM tally WHERE value IS NOT NULL"""
_UNSEEN = f"SELECT value FROM tally WHERE value IS NOT NULL AND a = 0 ORDER BY b DESC, value LIMIT {_EXAMPLES}"


def is_categorical(*columns: Column) -> bool:
    """Whether these forms of one column can be compared only as text."""
    return not any(all(each.type in ordered for each in columns) for ordered in (("int", "float"), TEMPORAL))


def compare_distributions(
    before: Iterable[pa.Table], after: Iterable[pa.Table], categorical: Mapping[str, bool], resources: Resources
) -> dict[str, dict[str, Any]]:
    """For each column that `categorical` names. Both sides must have some rows."""
    with _spooled((before, after), categorical, resources) as files, resources.new_cursor() as cursor:
        found = {}
        for number, (name, is_categorical) in enumerate(categorical.items()):
            cursor.execute(_TALLY.format(f"c{number}"), files)
            found[name] = _compare(cursor, is_categorical)
        return found


@contextmanager
def _spooled(
    sides: Iterable[Iterable[pa.Table]], categorical: Mapping[str, bool], resources: Resources
) -> Iterator[list[str]]:
    def numbered(table: pa.Table) -> pa.Table:
        columns = (as_text(table[name]) if text else as_number(table[name]) for name, text in categorical.items())
        return pa.table({f"c{number}": values for number, values in enumerate(columns)})

    paths = [spool(map(numbered, side), resources) for side in sides]
    yield list(map(str, paths))
    for path in paths:
        path.unlink()


def as_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(values, ", ") if pa.types.is_list(values.type) else values.cast(pa.string())


def as_number(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Times become seconds since 1970."""
    if type_from_arrow(values.type) in TEMPORAL:
        return pc.divide(conform(conform(values, "timestamp").cast(pa.int64()), "float"), 1e6)
    return conform(values, "float")


def _compare(cursor: DuckDBPyConnection, is_categorical: bool) -> dict[str, Any]:
    ((rows_a, rows_b, missing_a, missing_b),) = cursor.execute(_TOTALS).fetchall()
    known = rows_a - missing_a, rows_b - missing_b
    bins, found = (_by_category if is_categorical else _by_rank)(cursor, *known)
    counts = np.array([each for each in [*bins, (missing_a, missing_b)] if any(each)], float)
    statistic, p_value = _chi_square(counts)
    a, b = np.maximum(counts / counts.sum(axis=0), _LEAST_SHARE).T
    return {
        "psi": float(np.sum((b - a) * np.log(b / a))),
        "test": "chi_square",
        "statistic": statistic,
        "p_value": p_value,
        "psi_p_value": p_value,
        "missing": {"before": missing_a / rows_a, "after": missing_b / rows_b},
        "mean": None,
        "unseen": None,
    } | found


def _by_rank(cursor: DuckDBPyConnection, a: int, b: int) -> tuple[Sequence[Sequence[float]], dict[str, Any]]:
    if not a or not b:
        return [(a, b)], {}
    rows = np.array(cursor.execute(_BY_RANK, [a, b]).fetchall(), float)
    distance, (mean_a, mean_b) = float(rows[:, 2].max()), rows[:, 3:].sum(axis=0).tolist()
    p_value = float(special.kolmogorov(distance * np.sqrt(a * b / (a + b))))
    test = {"test": "ks", "statistic": distance, "p_value": p_value}
    return rows[:, :2].tolist(), test | {"mean": {"before": mean_a, "after": mean_b}}


def _by_category(cursor: DuckDBPyConnection, a: int, b: int) -> tuple[Sequence[Sequence[float]], dict[str, Any]]:
    common = cursor.execute(_COMMONEST).fetchall()
    ((categories, unseen, seen_once),) = cursor.execute(_NOVELTY).fetchall()
    # The share of categories seen once is the share of new ones to expect (Good-Turing), so identifiers do not drift.
    surprising = max(unseen - b * seen_once / max(a, 1), 0)
    others = a - sum(each[0] for each in common), b - sum(each[1] for each in common) - surprising
    examples = [value for (value,) in cursor.execute(_UNSEEN).fetchall()] if unseen else []
    novelty = {"categories": categories, "rows": unseen, "examples": examples}
    return [*common, others, (0, surprising)], {"unseen": novelty if unseen else None}


def _chi_square(counts: Any) -> tuple[float, float]:
    """Pearson's test that two columns of counts have the same shares."""
    if len(counts) < 2:
        return 0.0, 1.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = float(np.sum((counts - expected) ** 2 / expected))
    return statistic, float(special.chdtrc(len(counts) - 1, statistic))
