import importlib
import sys
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore.errors import DataError, DefinitionError
from featurestore.expr import Invoke, ParamTable, call, column, const, lookup, pick_lookup
from featurestore.expr.batch import BatchProgram
from featurestore.expr.modules import find_code
from featurestore.expr.scalar import RowProgram

X, N, S = column("x", "float"), column("n", "int"), column("s", "string")
TABLE = ParamTable.of(pa.table({"k": ["a", None, "b"], "v": [1.5, 2.5, None], "w": [10.0, 20.0, 30.0]}))


def test_columns_constants_and_lookups_need_no_cursor():
    program = BatchProgram({"s": S, "n": N, "one": const(1), "v": lookup(TABLE, {"k": S}, "v", 0)})
    result = program.run(pa.table({"s": pa.array(["a"]).dictionary_encode(), "n": pa.array([1], pa.int8())}), None)
    assert result.equals(pa.table({"s": ["a"], "n": [1], "one": [1], "v": [1.5]}))


def test_a_flag_is_narrow_only_as_an_output(cursor):
    flag = column("flag", "int")
    program = BatchProgram({"flag": flag, "big": flag * 1000, "n": N * N}, {"flag": call("flag", call("gt", N, 0))})
    result = program.run(pa.table({"n": pa.array([100, None], pa.int8())}), lambda: cursor)
    assert result.equals(pa.table({"flag": pa.array([1, 0], pa.int8()), "big": [1000, 0], "n": [10_000, None]}))
    assert [each.id for each in program.inputs] == ["n"]


@pytest.mark.parametrize("rows", [0, 3])
def test_a_table_with_no_columns_keeps_its_rows(rows, cursor):
    table = pa.table({"unused": pa.nulls(rows)}).select([])
    result = BatchProgram({"two": const(1) + 1}).run(table, lambda: cursor)
    assert result.equals(pa.table({"two": pa.array([2] * rows, pa.int64())}))
    assert BatchProgram({}).run(table, lambda: cursor).num_rows == rows


def test_rows_keep_their_order_across_chunks_and_threads(resources):
    program, numbers = BatchProgram({"y": call("mod", N * 3, 1001)}), np.arange(300_000)

    def run(start):
        table = pa.table({"n": pa.chunked_array(np.array_split(numbers + start, 37))})
        return np.array_equal(program.run(table, lambda: resources.cursor)["y"], (numbers + start) * 3 % 1001)

    assert resources.map(run, range(4)) == [True] * 4


def test_a_deep_chain_that_reads_each_link_thrice_is_computed(evaluate):
    definitions, link = {}, N
    for depth in range(100):
        definitions[f"f{depth}"] = call("case", call("gt", link, 0), link + 1, link)
        link = column(f"f{depth}", "int")
    assert evaluate(link, {"n": [1, -1, None]}, definitions) == [101, -1, None]


def test_a_thousand_outputs_are_computed(cursor):
    result = BatchProgram({f"o{i}": N + i for i in range(1000)}).run(pa.table({"n": [5]}), lambda: cursor)
    assert list(result.to_pylist()[0].values()) == list(range(5, 1005))


def test_names_and_text_stay_data(cursor):
    odd = "\"'); {0} \0 \\\n"
    outputs = {
        odd: call("concat", column(odd, "string"), odd),
        "A": column("A", "int") + 1,
        "a": column("a", "int") + 1,
    }
    row, expected = {odd: "x", "A": 1, "a": 2}, {odd: f"x{odd}", "A": 2, "a": 3}
    assert BatchProgram(outputs).run(pa.Table.from_pylist([row]), lambda: cursor).to_pylist() == [expected]
    assert RowProgram(outputs).run(row) == expected


def test_a_lookup_matches_null_and_defaults_only_for_absent_keys(evaluate):
    assert evaluate(lookup(TABLE, {"k": S}, "v", -1), {"s": ["a", None, "b", "c"]}) == [1.5, 2.5, None, -1]


def test_a_pick_chooses_the_column_and_its_default(evaluate):
    expr = pick_lookup(TABLE, {"k": S}, ["v", "w"], [-1, -2], N)
    columns = {"s": ["a", "a", "a", "c", "c", "a", "a"], "n": [None, 0, 1, 0, 1, 2, -1]}
    assert evaluate(expr, columns) == [1.5, 1.5, 10, -1, -2, None, None]


KEYS = st.tuples(
    st.sampled_from([None, "", "a", "a,"]),
    st.sampled_from([None, 0.0, -0.0, 1.5]),
    st.sampled_from([None, datetime(2024, 1, 1, tzinfo=UTC)]),
)


@pytest.fixture(params=["arrow", "join"])
def either_search(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "join":
            patch.setattr("featurestore.expr.matching.MANY_KEYS", 0)
        yield


@given(st.lists(KEYS, unique=True, max_size=20), st.lists(KEYS, min_size=1, max_size=20))
def test_a_compound_lookup_acts_like_a_dict(evaluate, either_search, known, asked):
    def columns(rows):
        return {name: [row[position] for row in rows] for position, name in enumerate("sxt")}

    table = ParamTable.of(pa.table(columns(known) | {"v": pa.array(range(len(known)), pa.int64())}))
    expr = lookup(table, {"s": S, "x": X, "t": column("t", "timestamp")}, "v", -1)
    assert evaluate(expr, columns(asked)) == [known.index(key) if key in known else -1 for key in asked]


def test_dictionary_encoding_changes_no_result(cursor):
    chunks = [(["b", "a"], [0, None, 1]), ([], [None]), (["a", None, "c", "a"], [3, 1, 2, 0]), (["z", "a"], [])]
    encoded = pa.chunked_array(
        pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), pa.array(words, pa.string()))
        for words, codes in chunks
    )
    outputs = {op: call(op, S, "a") for op in ("eq", "same", "lt", "coalesce")} | {
        "lookup": lookup(TABLE, {"k": S}, "w", 0),
        "in": call("in", S, values=["a"]),
        "is_null": call("is_null", S),
    }
    program, plain = BatchProgram(outputs), pa.table({"s": ["b", None, "a", None, "a", None, "c", "a"]})
    assert (
        program.run(pa.table({"s": encoded}), lambda: cursor).to_pydict()
        == program.run(plain, lambda: cursor).to_pydict()
    )


@pytest.fixture
def user_function(tmp_path, monkeypatch):
    """Writes a module with one function of `n`, and gives the node that invokes it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(result, type="int", newline="\n"):
        (tmp_path / "own_code.py").write_text(f"def f(n):\n    return {result}\n", newline=newline)
        importlib.invalidate_caches()
        return Invoke(type, (N,), "own_code:f", find_code("own_code:f").digest)

    yield write
    sys.modules.pop("own_code", None)


def test_a_function_sees_exact_integers_and_its_result_is_conformed(user_function, evaluate):
    assert evaluate(user_function("n + 1"), {"n": [2**53, None]}) == [2**53 + 1, None]
    assert evaluate(user_function("1 / n", "float"), {"n": [0, 2]}) == [None, 0.5]
    assert evaluate(user_function("n.sort_values()"), {"n": [3, 1, 2]}) == [3, 1, 2]


def test_a_function_runs_only_as_it_was_registered(user_function, evaluate):
    old = user_function("n + 1")
    assert user_function("n + 1", newline="\r\n").digest == old.digest
    assert evaluate(old, {"n": [1]}) == [2]
    assert evaluate(user_function("n + 2"), {"n": [1]}) == [3]
    with pytest.raises(DefinitionError, match="own_code:f has changed"):
        evaluate(old, {"n": [1]})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("n.nope", "raised AttributeError"),
        ("n[:1]", "returned 1 value for 2 rows"),
        ("n / 2", "must return"),
        ("7", "must return"),
    ],
)
def test_a_faulty_function_is_named(result, message, user_function, evaluate):
    with pytest.raises(DataError, match=f"own_code:f {message}"):
        evaluate(user_function(result), {"n": [1, 2]})


def test_a_missing_module_is_refused():
    with pytest.raises(DefinitionError, match="PYTHONPATH"):
        find_code("no_such_module:f")


@pytest.mark.parametrize(
    "grow", [lambda text: call("replace", text, "é", "é" * 10), lambda text: call("concat", *[text] * 10)]
)
def test_text_that_would_grow_without_bound_is_refused_alike_in_a_batch_and_a_row(grow, evaluate, cursor):
    lengths, text = [], column("s", "string")
    for _ in range(10):
        lengths.append(call("length", text := grow(text)) + 1)
    assert evaluate(lengths[4], {"s": ["é", None]}) == [100_001, None]
    with pytest.raises(DataError, match="over 100,000 characters"):
        BatchProgram({"n": lengths[-1]}).run(pa.table({"s": ["é", "b"]}), lambda: cursor)
    with pytest.raises(DataError, match="over 100,000 characters"):
        RowProgram({"n": lengths[-1]}).run({"s": "é"})


def test_a_long_text_may_grow_a_little(evaluate):
    edited = call("concat", call("replace", column("s", "string"), "b", "bbb"), "!")
    assert evaluate(call("length", edited), {"s": ["a" * 500_000 + "b"]}) == [500_004]
