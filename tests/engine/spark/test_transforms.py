"""Every transform and every time rule gives on Spark what it gives locally. Builds are slow, so each has many."""

import pyarrow.parquet as pq
import pytest

from examples.flights.data import write_data
from featurestore import FeatureStore
from featurestore.errors import FeatureStoreError

pytestmark = pytest.mark.slow


def on(transform, input="rows.x", **settings):
    return {"transform": transform, "input": input, **settings}


def each(transform, setting, values, input="rows.x", **settings):
    name = f"{transform}_{input.removeprefix('rows.').removeprefix('events.')}_{'by_' if 'by' in settings else ''}"
    return {name + value: on(transform, input, **{setting: value}, **settings) for value in values.split()}


NUMBERS = ["rows.x", "rows.z", "rows.n"]
SCALERS = ["standardize", "min_max", "max_abs", "robust_scale", "mean_normalize", "quantile_scale", "yeo_johnson"]
CATALOGUE = {
    **{name: on(name) for name in [*SCALERS, "log", "box_cox", "missing_flag"]},
    "far_from_zero": on("standardize", "rows.z"),
    "constant": on("standardize", "rows.flat"),
    "formula": {"transform": "formula", "expr": "rows.x / rows.n + standardize"},
    "power": on("power", exponent=0.5),
    "polynomial": on("polynomial", ["rows.x", "rows.n"]),
    "normalize": on("normalize", NUMBERS, axis="columns"),
    **each("impute", "strategy", "mean median mode min max"),
    **each("impute", "strategy", "mean median", "rows.n", by="rows.city"),
    **each("impute", "strategy", "mode", "rows.city"),
    **each("impute", "strategy", "mode", "rows.day"),
    **each("fill", "method", "forward interpolate", by="rows.user", order="rows.at", allow_leak=True),
    "fill_all": on("fill", "rows.city", method="backward", allow_leak=True),
    **each("clip", "method", "iqr std percentile"),
    "outlier_flag": on("outlier_flag"),
    **each("bin", "method", "width quantile kmeans tree"),
    "ties": on("bin", "rows.n", method="quantile", bins=7),
    "one_hot": on("one_hot", "rows.city"),
    "multi_hot": on("multi_hot", "rows.tags"),
    "ordinal": on("ordinal", "rows.city"),
    "count_encode": on("count_encode", "rows.flag"),
    "rare": on("rare", "rows.code", min_count=130),
    "map": on("map", "rows.city", mapping={"oslo": "Oslo"}),
    **each("target_encode", "method", "cross_fit", "rows.code"),
    "left_out": on("target_encode", "rows.code", method="leave_one_out", allow_leak=True),
    **each("group", "agg", "mean median range sum count std count_distinct", by=["rows.city", "rows.flag"]),
    **each("group", "agg", "std", "rows.flat", by="rows.city"),
    "count_true": on("count_true", ["rows.flag", "missing_flag"]),
    "split_text": on("split_text", "rows.code", separator="-", part=1),
    "extract": on("extract", "rows.code", pattern=r"(\d)"),
    "join_text": on("join_text", ["rows.city", "rows.code"]),
    "date_parts": on("date_parts", "rows.at", parts=["hour", "day_of_week"], timezone="Asia/Tokyo"),
    "cyclical": on("cyclical", "rows.n", period=12),
    "pca": on("pca", NUMBERS, components=2),
    "kmeans": on("kmeans", NUMBERS, clusters=3),
    "python": on("python", function="spark_test_functions:doubled", type="float"),
}
AGGREGATES = ["count", "sum", "mean", "min", "max", "range", "std", "var", "median", "count_distinct", "first", "last"]
HISTORY = {
    "newest": on("lookup", ["events.amount", "events.shop"]),
    "fresh": on("lookup", "events.amount", max_age="48h"),
    "spent": on("aggregate", "events.amount", agg=AGGREGATES, window=["1d", "30d"]),
    "high": on("aggregate", "events.amount", agg="quantile", q=0.9),
    "north": on("aggregate", "events.amount", agg="sum", where="shop = 'north'"),
    "own": on("aggregate", "rows.x", by=["city", "flag"], agg="mean", window="6h"),
    "age": {"transform": "formula", "expr": "2026 - cities.founded"},
    "fresh_z": on("standardize", "fresh"),
    "carried": on("fill", "fresh", method="forward", by="rows.user"),
}
OUTCOME = on("outcome", "events.amount", agg="count", within="3d", settle="2d")


def test_every_transform_agrees_and_the_build_is_verified_without_spark(engines, tmp_path, monkeypatch):
    (tmp_path / "spark_test_functions.py").write_text("def doubled(x):\n    return x * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    engines.define(CATALOGUE, label="y", keep=["id", "tags"], split={"method": "random", "validation": 0.1})
    data = engines.agree()

    alone = FeatureStore(engines.spark.path)
    report = alone.verify(data.build)
    assert (report["problems"], report["not_checked"]) == ([], [])
    assert alone.explain(data.build, "standardize", row=3)
    engines.assert_same(data.to_spark().toArrow().drop_columns("tags"), data.to_arrow().drop_columns("tags"))
    assert [row.id for row in data.to_spark("test", ["id"]).collect()] == data.to_arrow("test")["id"].to_pylist()


def test_the_time_rules_agree_in_builds_and_on_dataframes(engines, spark, data):
    engines.define(HISTORY, label="y", keep="id", split={"method": "time", "validation": 0.1, "gap": "2d"})
    built = engines.agree()

    rows = pq.read_table(data / "rows" / "part-0.parquet").take(list(range(2_999, -1, -1)))
    result = engines.spark.transform(built.build, spark.createDataFrame(rows))
    engines.assert_same(result.toArrow(), engines.local.transform("t", rows))


def test_a_dataframe_is_read_as_the_training_rows_were(engines, spark):
    engines.define({"z": on("standardize"), "is": on("one_hot", "rows.kind")}, keep="id")
    engines.local.build("t")
    given = spark.createDataFrame([(2, "b", "?"), (None, "new", "?")], "` X` int, kind string, `a.b` string")
    want = engines.local.transform("t", given.toArrow())
    engines.assert_same(engines.local.transform("t", given).toArrow(), want)
    with pytest.raises(FeatureStoreError, match="kind"):
        engines.local.transform("t", given.drop("kind"))


def test_the_flights_example_agrees(engines, tmp_path, request):
    (tmp_path / "data").mkdir()
    write_data(tmp_path / "data")
    (tmp_path / "features.yaml").write_bytes((request.config.rootpath / "examples/flights/features.yaml").read_bytes())
    for store in (engines.local, engines.spark):
        store.register(tmp_path / "features.yaml")
    assert sum(engines.agree("late_arrivals").rows.values()) > 300_000


def test_a_label_from_the_future_agrees(engines):
    settings = {"label": "soon", "split": {"method": "time"}}
    engines.define({"soon": OUTCOME}, features=["rows.x"], **settings)
    engines.agree()
