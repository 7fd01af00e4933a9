from unittest import mock

import pyarrow as pa
import pytest

from featurestore.engine.resources import Resources
from featurestore.expr import Call
from featurestore.expr.arrow import ARROW_TYPES, python_values
from featurestore.expr.batch import BatchProgram
from featurestore.expr.ops import OPS
from featurestore.expr.scalar import RowProgram


@pytest.fixture(scope="session")
def cursor(tmp_path_factory):
    with Resources(tmp_path_factory.mktemp("expr"), threads=2, memory_limit=10**9) as resources:
        yield resources.cursor


@pytest.fixture(scope="session")
def evaluate(cursor):
    """The values of an expression for some columns, on which the batch and row programs must agree exactly."""

    def run(expr, columns, definitions=None):
        batch, row = (program({"out": expr}, definitions or {}) for program in (BatchProgram, RowProgram))
        types = {column.id: ARROW_TYPES[column.type] for column in batch.inputs}
        table = pa.table({id: pa.array(values, types.get(id)) for id, values in columns.items()})
        result = batch.run(table, lambda: cursor)["out"]
        if any(OPS[node.op].arrow(node) for node in expr.walk() if isinstance(node, Call)):
            with mock.patch("featurestore.expr.batch._arrow_form", return_value=None):
                assert BatchProgram({"out": expr}, definitions or {}).run(table, lambda: cursor)["out"].equals(result)
        assert result.type == (pa.int8() if getattr(expr, "op", None) == "flag" else ARROW_TYPES[expr.type])
        computed = python_values(result, expr.type)
        assert computed.count(None) == result.null_count, "NaN or an infinity got out"
        for values, expected in zip(zip(*columns.values(), strict=True), computed, strict=True):
            served = row.run(dict(zip(columns, values, strict=True)))["out"]
            assert (served, type(served)) == (expected, type(expected)), f"for {values}"
        return computed

    return run
