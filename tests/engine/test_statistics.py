"""Statistics of whole columns and of groups, against NumPy, DuckDB and exact fractions."""

import statistics
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from featurestore.engine.answers import answer
from featurestore.engine.frame import Frame
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, type_from_arrow
from featurestore.expr.nodes import column
from featurestore.transforms.needs import Grouped, Moments, Quantiles, Stat

X = column("x", "float")
REFERENCES = {
    "count": len,
    "count_distinct": lambda values: len(set(values)),
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "median": np.median,
    "var": lambda values: np.var(values, ddof=1),
    "var_pop": np.var,
}


def answers(needs, values, resources, mask=None):
    return answer(needs, Rows(Frame.of_table(pa.table({"x": values})), {}, resources, mask))


@pytest.mark.parametrize("thread_memory", [0, 10**9])
@pytest.mark.parametrize("shares", [(0.5,), (0, 1), (0.25, 0.5, 0.75), tuple(np.linspace(0, 1, 1000))])
def test_batches_and_parts_add_up_to_the_whole_column(resources, monkeypatch, shares, thread_memory):
    monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 7_000)
    monkeypatch.setattr("featurestore.engine.frame.BATCH_ROWS", 3_000)
    monkeypatch.setattr(resources, "thread_memory", thread_memory)
    random = np.random.default_rng(0)
    # Far from zero, where a sum of squares would lose the variance, and with ties.
    values = 1e9 + np.linspace(0, 5, 30_000) + random.integers(900, size=30_000) / 100
    is_null, is_train = random.random(30_000) < 0.1, random.random(30_000) < 0.8
    is_train[7_000:14_000] = False
    needs = [Quantiles(X, shares), *(Stat(agg, X) for agg in REFERENCES)]
    quantiles, *stats = answers(needs, pa.array(values, mask=is_null), resources, is_train)
    seen = values[is_train & ~is_null]
    assert quantiles == np.quantile(seen, shares).tolist()
    assert stats == pytest.approx([reference(seen) for reference in REFERENCES.values()], rel=1e-7)


def test_the_extremes_of_integers_are_exact_and_their_mean_does_not_wrap(resources):
    needs = [Stat(agg, column("x", "int")) for agg in ("min", "max", "mean", "count_distinct")]
    assert answers(needs, [2**63 - 1, None, 2**63 - 3], resources) == [2**63 - 3, 2**63 - 1, 2.0**63, 2]


def test_too_few_values_give_no_statistic(resources):
    needs = [Stat(agg, X) for agg in REFERENCES]
    assert answers(needs, pa.array([None], pa.float64()), resources) == [0, 0, *[None] * 6]
    assert answers(needs, [2.0], resources) == [1, 1, 2, 2, 2, 2, None, 0]


def test_a_variance_that_overflows_is_refused(resources):
    with pytest.raises(DataError, match="too large"):
        answers([Stat("var", X)], [1e200, -1e200], resources)


@pytest.fixture(params=["in one run", "in many runs"])
def by_group(request, resources, monkeypatch):
    """Aggregates of the column `x` by some keys, as a dict of lists."""
    if request.param == "in many runs":
        monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 97)
        monkeypatch.setattr("featurestore.expr.arrow._BLOCK_ROWS", 40)
        resources.thread_memory = 50

    def aggregate(table, keys, aggs, most=None):
        columns = {field.name: column(field.name, type_from_arrow(field.type)) for field in table.schema}
        need = Grouped({key: columns[key] for key in keys}, {agg: Stat(agg, columns["x"]) for agg in aggs}, most)
        return answer([need], Rows(Frame.of_table(table), {}, resources))[0].to_pydict()

    return aggregate


SQL = {"count_distinct": "count(DISTINCT x)", "mean": "avg(x)", "var": "var_samp(x)"}
OF_ANY_TYPE = ["count", "count_distinct", "min", "max"]


@pytest.mark.parametrize("keys", [[], ["word"], ["word", "small", "large"], ["flag", "day"]], ids=" ".join)
@pytest.mark.parametrize("type", ["float", "int", "timestamp", "string"])
def test_aggregates_equal_duckdbs(by_group, resources, keys, type):
    random = np.random.default_rng(0)

    def drawn(*values):
        return pa.array(random.choice(values, 300), mask=random.random(300) < 0.3)

    table = pa.table(
        {
            "word": drawn(*"dbcäa").dictionary_encode(),
            "small": drawn(*range(-3, 6)),
            "large": drawn(-(2**63), 5, 2**63 - 1),
            "flag": drawn(True, False),
            "day": drawn(*np.arange(3).astype("M8[D]")),
            "x": drawn(*range(-40 * 5040, 40 * 5040, 5040)).cast(ARROW_TYPES[type]),
        }
    )
    more = {"string": [], "timestamp": ["mean", "median"]}.get(type, ["sum", "mean", "median", "var", "var_pop"])
    aggs = [*OF_ANY_TYPE, *more]
    outputs = ", ".join([*keys, *(f'{SQL.get(agg, f"{agg}(x)")} AS "{agg}"' for agg in aggs)])
    query = f"SELECT {outputs} FROM rows GROUP BY ALL ORDER BY ALL LIMIT 41"
    with resources.new_cursor() as database:
        expected = database.register("rows", table).sql(query).to_arrow_table().to_pydict()
    for name, values in by_group(table, keys, aggs, most=40).items():
        if type == "timestamp" and name == "mean":  # DuckDB rounds half a microsecond another way
            assert all(a == b or abs(a - b).microseconds == 1 for a, b in zip(values, expected[name], strict=True))
        else:
            assert values == (pytest.approx(expected[name]) if name in ("mean", "var", "var_pop") else expected[name])


@pytest.mark.parametrize("shifts", [[0] * 4, [1e15] * 4, [-(2.0**49), 0, 1e9, 1e15]], ids=str)
def test_shifting_a_column_shifts_its_means_and_keeps_its_variances(by_group, resources, shifts):
    random = np.random.default_rng(0)
    group = random.integers(4, size=3_000)
    small = random.integers(-5, 10, size=3_000)
    x = small + np.array(shifts, float)[group]
    members = [small[group == each].tolist() for each in range(4)]
    means = [float(Fraction(sum(each), len(each)) + int(shift)) for each, shift in zip(members, shifts, strict=True)]
    variances = [statistics.variance(each) for each in members]
    found = by_group(pa.table({"group": group, "x": x}), ["group"], ["mean", "var"])
    assert found["mean"] == means and found["var"] == pytest.approx(variances, rel=1e-9)
    mean, variance, moments = answers([Stat("mean", X), Stat("var", X), Moments((X,))], x, resources, group == 3)
    assert mean == moments[1][0] == means[3]
    assert [variance, moments[2][0, 0]] == pytest.approx([variances[3]] * 2, rel=1e-9)


def test_rounding_alone_is_no_spread(by_group, resources):
    net = np.random.default_rng(0).integers(1, 10**5, 500) / 100
    ratio = np.round(net * 1.1, 3) / net
    assert len(set(ratio)) > 1
    assert by_group(pa.table({"group": np.arange(500) % 2, "x": ratio}), ["group"], ["var"])["var"] == [0, 0]
    variance, moments = answers([Stat("var", X), Moments((X,))], ratio, resources)
    assert variance == moments[2][0, 0] == 0
    assert answers([Stat("var_pop", X)], [1e-300, 1e-100], resources) == [pytest.approx(2.5e-201, abs=0)]


def test_a_sum_is_exact_or_null(by_group):
    group, most = [0, 1, 2] * 100, 2**63 - 1
    integers = [most, most, -most] + [0, 0, 0] * 97 + [most, 1, -1] + [-most, 0, 0]
    assert by_group(pa.table({"g": group, "x": integers}), ["g"], ["sum"])["sum"] == [most, None, -(2**63)]
    floats = [1e308, 1.0, None] * 2 + [1.0, 1.0, None] * 98
    assert by_group(pa.table({"g": group, "x": floats}), ["g"], ["sum"])["sum"] == [None, 100, None]


def test_each_distinct_item_of_a_list_is_a_key(by_group):
    table = pa.table({"tags": [["b", "a", "b"], None, [], [None, "b"]], "x": [1.0, 2.0, 4.0, 8.0]})
    assert by_group(table, ["tags"], ["sum", "median"]) == {"tags": ["a", "b"], "sum": [1, 9], "median": [1, 4.5]}


@pytest.mark.slow
def test_grouped_medians_and_variances_of_four_million_rows_fit_in_200_megabytes(tmp_path):
    group = np.arange(4_000_000) % 1_000
    frame = Frame.of_table(pa.table({"group": group, "x": np.arange(4_000_000.0)}))
    need = Grouped(
        {"group": column("group", "int")}, {agg: Stat(agg, X) for agg in ("median", "var", "count_distinct")}
    )
    with Resources(tmp_path, 2, 200 * 10**6) as resources:
        (found,) = answer([need], Rows(frame, {}, resources))
    assert found["median"].to_pylist() == [each + 1_999_500 for each in range(1_000)]
    assert found["var"].to_pylist() == pytest.approx([1e6 * 4_000 * 4_001 / 12] * 1_000)
    assert set(found["count_distinct"].to_pylist()) == {4_000}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_quantile_on_a_full_disk_raises_an_error(resources, monkeypatch, tmp_path):
    (full := tmp_path / "full").symlink_to("/dev/full")
    monkeypatch.setattr(resources, "new_path", lambda: full)
    resources.thread_memory = 0
    with pytest.raises(OSError, match="No space left"):
        answers([Quantiles(X, (0.5,))], np.arange(1000.0), resources)
