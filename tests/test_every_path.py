"""Random definitions and random rows get the same values, or a refusal, on every path.

To add a transform or a setting, add a line to `RECIPES`. Each seed takes its share of the lines, so all are run, and
chains them at random. Set EVERY_PATH_SEEDS to try more seeds.
"""

import json
import math
import os
import random
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import get_args

import mlflow.pyfunc
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic_core import to_json
from starlette.testclient import TestClient

from featurestore import FeatureStore, Pipeline
from featurestore.deployment.online.server import create_app
from featurestore.deployment.pyfunc import save_model
from featurestore.engine.model_frames import model_names
from featurestore.errors import DataError, UnsuitableError
from featurestore.transforms.catalogue import all_transforms
from featurestore.transforms.history import Agg
from tests.engine.spark.conftest import spark  # noqa: F401
from tests.transforms.tiny_model import write_model


class OneOf(tuple):
    """A setting that is drawn from these values."""

    def __new__(cls, *values):
        return super().__new__(cls, values)


@dataclass
class Recipe:
    """A transform's settings. In them, `<kind>` stands for a column or an earlier feature of that kind.

    `gives` is the kind of its one column, if later features may read it. `only` names the paths that must refuse it:
    all that take one row at a time for "batch". A "label" is not a feature.
    """

    transform: str
    gives: str | None
    settings: dict
    only: str | None


def recipe(transform, gives=None, /, only=None, **settings):
    return Recipe(transform, gives, settings, only)


NUMBER, CATEGORY, TEXT, NUMBERS = "<number>", "<category>", "<text>", ["<number>", "rows.z"]
EITHER, WINDOW, VALUE = OneOf(True, False), OneOf("4d", "20d", None), "events.value"
STATISTICS = [agg for agg in get_args(Agg) if agg not in ("quantile", "time_since_first")]
RECIPES = [
    recipe("formula", "number", expr="case when rows.flag then <number> / rows.n else length(<text>) end"),
    recipe("formula", "number", expr=OneOf("coalesce(<number>, -1) * 2", "abs(<number>) - rows.n % 3")),
    recipe("formula", "number", expr="cities.people / 1000"),
    recipe("formula", "text", expr=OneOf("upper(<text>)", "concat(trim(<text>), '!')")),
    recipe("log", "number", input=NUMBER, offset=OneOf(0, 1), base=OneOf(2, 10)),
    recipe("power", "number", input=NUMBER, exponent=OneOf(0.5, 2, -1, 0.333333)),
    recipe("box_cox", "number", input="rows.x", shift=OneOf(2, 10)),
    recipe("yeo_johnson", "number", input=OneOf("rows.x", "rows.n", "rows.z")),
    recipe("polynomial", input=NUMBERS, degree=OneOf(2, 3), interaction_only=EITHER, bias=EITHER),
    recipe("standardize", "number", input=NUMBER),
    recipe("standardize", input=NUMBERS),
    recipe("min_max", "number", input=NUMBER, range=OneOf([0, 1], [-1, 5])),
    recipe("max_abs", "number", input=NUMBER),
    recipe("robust_scale", "number", input=NUMBER),
    recipe("mean_normalize", "number", input=NUMBER),
    recipe("quantile_scale", "number", input="<exact>", output=OneOf("uniform", "normal"), quantiles=OneOf(5, 1000)),
    recipe("normalize", input=NUMBERS, norm=OneOf("l1", "l2", "max"), axis=OneOf("rows", "columns")),
    recipe("impute", "number", input=NUMBER, strategy=OneOf("mean", "median", "min"), by=OneOf(None, CATEGORY)),
    recipe("impute", "text", input=TEXT, strategy=OneOf("mode", "constant"), value="none given"),
    recipe("missing_flag", "category", input=OneOf(NUMBER, TEXT)),
    recipe("fill", only="batch", input="rows.x", by=OneOf(None, "rows.id")),
    recipe("clip", "number", input=NUMBER, method=OneOf("iqr", "std", "percentile")),
    recipe("outlier_flag", "category", input="<exact>", method=OneOf("iqr", "std", "percentile")),
    recipe("bin", "category", input="<exact>", method=OneOf("width", "quantile", "kmeans"), bins=OneOf(2, 4)),
    recipe(
        "bin", "text", input="<exact>", edges=[None, 0, 2, 9], labels=["a", "b", "c"], closed=OneOf("left", "right")
    ),
    recipe("bin", input="rows.z", method="tree", bins=3),
    recipe("one_hot", input=CATEGORY, drop_first=EITHER, max_categories=OneOf(None, 3)),
    recipe("one_hot", input=TEXT, effect=EITHER),
    recipe("multi_hot", input="rows.tags"),
    recipe("multi_hot", input="rows.city", separator=" "),
    recipe("ordinal", "exact", input=OneOf(CATEGORY, "rows.small", "rows.born")),
    recipe("count_encode", "exact", input=CATEGORY, normalize=EITHER),
    recipe("rare", "text", input=TEXT, min_count=OneOf(2, 12)),
    recipe("map", "text", input="rows.city", mapping={"Oslo": "north", "Rome": None}),
    recipe("target_encode", input=CATEGORY, smoothing=OneOf("auto", 0, 5), folds=OneOf(2, 5), classes=EITHER),
    recipe("group", "number", input=NUMBER, by=CATEGORY, agg=OneOf("mean", "median", "max", "sum", "count", "std")),
    recipe("count_true", "exact", input=["rows.flag", "<exact>"]),
    recipe("split_text", "text", input=TEXT, separator=" ", part=OneOf(1, -1)),
    recipe("extract", "text", input=TEXT, pattern=OneOf("([a-z]+)", r"^\S")),
    recipe("join_text", "text", input=[TEXT, "rows.n"], separator=OneOf("-", "")),
    recipe("date_parts", input="rows.seen", parts=["week", "day", "hour"], timezone=OneOf("UTC", "Asia/Kolkata")),
    recipe("date_parts", input="rows.born"),
    recipe("cyclical", input=NUMBER, period=OneOf(7, 0.5)),
    recipe("pca", input=NUMBERS, components=OneOf(1, 2), standardize=EITHER),
    recipe("kmeans", input=["rows.x", "rows.z"], clusters=OneOf(2, 3), output=OneOf("label", "distances")),
    recipe("python", "number", input=NUMBER, function="own_functions:halve"),
    recipe("lookup", "exact", input=VALUE, max_age=OneOf(None, "6d")),
    recipe("lookup", "text", input="events.kind", where=OneOf(None, "value > 0"), max_age=OneOf(None, "9d")),
    recipe("lookup", input=OneOf("events.time", "events.day", "events.tags")),
    recipe("lookup", "exact", input=VALUE, offset="2d"),
    recipe("lookup", "exact", input="orders.total", max_age=OneOf(None, "9d")),
    recipe("aggregate", input=VALUE, agg=STATISTICS, window=["4d", "20d"]),
    recipe("aggregate", "number", input=VALUE, agg="quantile", q=OneOf(0, 0.3), window=WINDOW),
    recipe("aggregate", "number", input=VALUE, agg="time_since_last", where="kind = 'buy'", window=WINDOW),
    recipe("aggregate", "exact", input="events.id", agg="sum", by={"id": "id", "city": "city"}),
    recipe("aggregate", "exact", input=VALUE, agg="count", by=OneOf({"value": "n"}, {"day": "born"})),
    recipe("aggregate", "exact", input=VALUE, agg=OneOf("first", "last"), nth=2),
    recipe("aggregate", input=VALUE, agg="sum", per={"kind": ["buy", "look"]}, window=WINDOW),
    recipe("aggregate", "number", input="rows.x", agg="mean", window="10d"),
    recipe("aggregate", "number", input="orders.total", agg=OneOf("sum", "max", "count"), window=WINDOW),
    recipe("aggregate", "number", input=VALUE, agg="sum", where="people > 1000"),
    recipe("aggregate", "number", input=VALUE, agg="sum", by={"city": "shouted"}),
    recipe("aggregate", "number", input=VALUE, agg="sum", window="9d", offset="3d"),
    recipe("aggregate", "number", input=VALUE, agg=OneOf("count", "mean"), half_life="5d"),
    recipe("aggregate", "number", input=VALUE, agg="time_since_first"),
    recipe("aggregate", "number", input="nightly.value", agg="sum", window=WINDOW),
    recipe("aggregate", input="orders.total", agg=STATISTICS, window="9d", offset=OneOf(None, "2d")),
    recipe("aggregate", "number", input="orders.total", agg="mean", half_life="5d", where="total <> 0"),
    recipe("outcome", only="label", input="nightly.value", agg="any", within="3d", settle="2d"),
    recipe("tfidf", input=TEXT, analyzer="char_wb", ngrams=OneOf(1, [2, 3]), max_terms=6),
    recipe("tfidf", input="rows.city", components=2),
    recipe("text_stats", input=TEXT),
    recipe("text_embed", input=TEXT, model="tiny", pooling=OneOf("mean", "first")),
    recipe("unpack", input="rows.point"),
    recipe("sklearn", input=["rows.x", "rows.z"], estimator="sklearn.impute.KNNImputer"),
    recipe("sklearn", input=["rows.x", "rows.z"], estimator="sklearn.naive_bayes.GaussianNB", folds=2),
    recipe("multi_hot", input="rows.city", separator=" ", max_categories=3),
    recipe("group", input=NUMBER, by=CATEGORY, agg=["mean", "count", "max"]),
    recipe("formula", "text", expr=r"regexp_replace(<text>, '([a-z])o*', '\1-')"),
]
# Features that recipes name.
HELPERS = {
    "people": {"transform": "lookup", "input": "cities.people"},
    "shouted": {"transform": "formula", "expr": "replace(rows.city, 'Lima', 'Oslo')"},
}
SPLITS = [
    {"method": "random", "test": 0.3, "validation": 0.1},
    {"method": "random", "test": 0.3, "stratify": True},
    {"method": "random", "test": 0.3, "by": "id"},
    {"method": "time", "test": 0.3},
]
STEPS = [{}, {"select": {"method": "mutual_info", "k": 4}}, {"drop": {"duplicates": True, "missing": ["rows.n"]}}]
SOURCES = {
    "rows": {"key": "id", "time": "seen"},
    "events": {"key": "id", "time": "time", "available": "known"},
    "nightly": {"key": "id", "time": "time", "refresh": "1d", "delay": "2h"},
    "orders": {"key": "id", "time": "time", "available": "known", "id": "order", "deleted": "void", "refresh": "live"},
    "cities": {"key": "city"},
}
# Values that a caller might send, whether or not they suit the column. An exact column's values are not computed in
# floating point, so every path puts them on the same side of a bin's edge.
AWKWARD = {
    "x": [" 1.5 ", "1e3", "", "NA", "1,5", "much", True, 7, math.inf, math.nan, -0.0, 1e-320],
    "n": ["1e3", "007", "+2", 2.0, 2.5, "2.0", 2**63, False, "null"],
    "small": [0.1, "0.3", 0.30000001192092896],
    "flag": ["yes", "F", 1, 0.0, 2, "maybe"],
    "city": [" Oslo", "oslo", "", "None", 7, 7.5, "Sa\u0303o Paulo", True],
    "born": ["2024-01-05", 20240105, "05/01/2024", "2024-01-05T00:00:00", "2024-01-05T10:00", datetime(2024, 1, 5)],
    "id": [3.0, "3", "three"],
}
# What each kind of column can also stand for.
ALSO = {"exact": ["number"], "text": ["category"]}
START = datetime(2024, 1, 1, tzinfo=UTC)
PUBLISHED = START + timedelta(days=36)
SHARES = 6
SEEDS = range(int(os.environ.get("EVERY_PATH_SEEDS", SHARES)))


def draw_definitions(seed):
    """Features by name, the set's other settings, and the features that some paths must refuse, by the reason."""
    draw = random.Random(seed)
    columns = {"exact": ["rows.x", "rows.n"], "number": ["rows.x", "rows.n"], "text": ["rows.city"]}
    columns["category"] = ["rows.city", "rows.n", "rows.flag"]

    def fill_in(value):
        if isinstance(value, OneOf):
            return fill_in(draw.choice(value))
        if isinstance(value, list):
            return [fill_in(each) for each in value]
        if isinstance(value, str):  # the newest columns are the likeliest, which makes long chains
            return re.sub(r"<(\w+)>", lambda kind: draw.choice(columns[kind[1]] + columns[kind[1]][-1:] * 2), value)
        return value

    everywhere = [each for each in RECIPES if not each.only]
    chosen = RECIPES[seed % SHARES :: SHARES] + draw.sample(everywhere, 5)
    draw.shuffle(chosen)
    features, limited = {}, {"batch": [], "label": [], None: []}
    for number, each in enumerate(chosen):
        settings = {name: drawn for name, value in each.settings.items() if (drawn := fill_in(value)) is not None}
        features[name := f"f{number}_{each.transform}"] = {"transform": each.transform, **settings}
        limited[each.only].append(name)
        for kind in [each.gives, *ALSO.get(each.gives, ())] if each.gives and not each.only else ():
            columns[kind].append(name)
    label = next(iter(limited.pop("label")), "y")
    split = SPLITS[seed % len(SPLITS) if label == "y" else -1]
    return features, {"source": "rows", "label": label, "split": split, **STEPS[seed % len(STEPS)]}, limited


def draw_table(draw, count, **columns):
    """Each column is drawn from a list of values, or made by a function."""
    return {
        name: [each() if callable(each) else draw.choice(each) for _ in range(count)] for name, each in columns.items()
    }


def draw_rows(draw, count, unseen=()):
    made = draw_table(
        draw,
        count,
        id=[*range(12 + 3 * len(unseen)), None],
        seen=lambda: START + timedelta(hours=draw.randrange(24 * 35)),
        born=[date(2024, 1, 5), date(2024, 1, 5), date(1999, 12, 31), date(2024, 2, 29), None],
        x=lambda: draw.choice([None, 0.0, 2.0, *[draw.lognormvariate(1, 1) - 1] * 7, *[-50.0, 1e9][: len(unseen)]]),
        z=lambda: draw.gauss(100, 3),
        n=[0, 1, 2, 5, -3, None, *[99] * len(unseen)],
        small=[0.1, 0.2, 0.3, None],
        flag=[True, False, None],
        city=["Oslo", "São Paulo", "Rome", "Rome", 'it\'s "x", 1', "İß ǆ", None, *unseen],
        tags=[[], ["a"], ["b", "a"], ["b", *unseen], None],
        y=[0, 1],
        point=[[0.1, -2.0], [1e-300, None], [3.0, 1e17], None],
    )
    return pa.table(made | {"small": pa.array(made["small"], pa.float32())})


def draw_sources(seed):
    """Write each source's rows, and give the sources' definitions."""
    draw = random.Random(seed)
    events = draw_table(
        draw,
        200,
        id=[*range(14), None],
        time=lambda: START + timedelta(hours=draw.randrange(24 * 40)),
        city=["Oslo", "Rome", None],
        kind=["buy", "look", None],
        value=[-3.0, 0.0, 1.0, 2.5, 0.125, None],
        tags=[[], ["q", "r"], None],
    )
    events["day"] = [time.date() for time in events["time"]]
    events["known"] = [time + timedelta(days=row % 3) for row, time in enumerate(events["time"])]
    orders = {name: events[name] for name in ("id", "time", "known")} | {"total": events["value"]}
    orders |= draw_table(draw, 200, order=range(120), void=[False] * 5 + [True])
    rows = draw_rows(draw, 110)
    tables = {
        "rows": pa.concat_tables([rows, rows[:4]]),
        "events": events,
        "nightly": {name: values[:150] for name, values in events.items()},
        "orders": orders,
        "cities": {"city": ["Oslo", "Rome"], "people": [700_000, None]},
    }
    for name, table in tables.items():
        pq.write_table(pa.table(table), f"{name}.parquet")
    write_model("tiny")
    Path("own_functions.py").write_text("def halve(x):\n    return x / 2\n")
    return {name: {"path": f"{name}.parquet", **settings} for name, settings in SOURCES.items()}


def register(store, seed):
    """Register `every`, the set of the features that every path takes, and a set for each reason to refuse others."""
    features, settings, limited = draw_definitions(seed)
    sets = {"every": settings | {"features": limited.pop(None), "keep": ["id"]}}
    sets |= {only: {"source": "rows", "features": names, "split": "none"} for only, names in limited.items() if names}
    definitions = {"sources": draw_sources(seed), "features": HELPERS | features, "training_sets": sets}
    Path("features.yaml").write_text(text := json.dumps(definitions, indent=1))
    print(text)  # pytest shows it if the test fails
    store.register("features.yaml")
    return list(sets)


def as_rows(found):
    """Rows as dicts of Python values, with None for what is missing."""
    if isinstance(found, pd.DataFrame):
        found = as_table(found)
    return found.to_pylist() if isinstance(found, pa.Table) else found


def as_in(frame, found):
    """What a pandas `frame` must make of `found`: names for models, and a gap for text that is none of its levels."""
    if not isinstance(frame, pd.DataFrame) or isinstance(found, pd.DataFrame):
        return found
    levels = {name: set(frame[name].cat.categories) for name in frame.select_dtypes("category")}
    rows = (zip(model_names(row).values(), row.values(), strict=True) for row in as_rows(found))
    return [{name: None if name in levels and x not in levels[name] else x for name, x in row} for row in rows]


def assert_same(path, found, expected, tolerance=1e-9):
    found, expected = as_in(expected, found), as_in(found, expected)
    found, expected = as_rows(found), as_rows(expected)
    assert len(found) == len(expected), path
    for number, (row, wanted) in enumerate(zip(found, expected, strict=True)):
        assert list(row) == list(wanted), path
        for name, value in wanted.items():
            if type(value) is float and type(row[name]) is float:
                same = math.isclose(row[name], value, rel_tol=tolerance, abs_tol=tolerance)
            else:
                same = (type(row[name]), row[name]) == (type(value), value)
            assert same, f"{path}: row {number} has {name} = {row[name]!r}, not {value!r}"


def outcome_of(work, *arguments):
    """The rows that `work` gives, or None if it refuses the data."""
    try:
        return work(*arguments)
    except DataError:
        return None


class Paths:
    """Every way to get one build's features for new rows. Each takes an Arrow table or a pandas frame."""

    def __init__(self, store, name, monkeypatch):
        self.store, self.data, self.monkeypatch = store, store.fetch(name), monkeypatch
        store.pipeline(name).save(f"{name}-pipeline")
        monkeypatch.syspath_prepend(Path.cwd())  # a saved pipeline imports the module of a `python` feature
        self.pipeline = Pipeline.load(f"{name}-pipeline")
        save_model(self.data.stored, Path(f"{name}-model"))
        self.model = mlflow.pyfunc.load_model(f"{name}-model")

    def transform(self, rows):
        found, features = self.store.transform(self.data.build, rows, independent=True), self.data.features
        return found[[*model_names(features).values()]] if isinstance(found, pd.DataFrame) else found.select(features)

    def history(self, rows):
        """The history values that a pipeline's caller must give, from a set that holds only those."""
        needed = [name for name in self.pipeline.inputs if name not in rows.column_names]
        if not needed:
            return {}
        steps = self.data.stored.plan.steps
        owners = [step for step in steps if any(output.name in needed for output in step.outputs)]
        features = [step.name if step.kind == "feature" else f"{step.name}.{step.outputs[0].name}" for step in owners]
        self.store.register({"training_sets": {"history": {"source": "rows", "features": features}}})
        values = self.store.transform(self.store.build("history").build, rows, independent=True)
        return {name: values[name] for name in needed}

    def given_history(self, frame):
        """By name, the paths whose caller gives the history, as functions of no arguments."""

        def in_batches():
            with self.monkeypatch.context() as patch:
                patch.setattr("featurestore.deployment.pipeline._FEW_ROWS", 0)
                return Pipeline(self.pipeline.bundle).transform(frame)

        as_pandas = frame if isinstance(frame, pd.DataFrame) else frame.to_pandas(types_mapper=pd.ArrowDtype)
        rows = frame.to_dict("records") if isinstance(frame, pd.DataFrame) else frame.to_pylist()
        return {
            "pipeline row": lambda: [self.pipeline.transform_row(row) for row in rows],
            "pipeline frame": lambda: self.pipeline.transform(frame),
            "pipeline batches": in_batches,
            "logged model": lambda: self.model.predict(as_pandas),
        }

    def check(self, rows, expected):
        assert_same("transform", self.transform(rows), expected)
        given = pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | self.history(rows))
        for path, run in self.given_history(given).items():
            assert_same(path, run(), expected)
        return given


def as_table(frame):
    """Our pandas frames hold dates as times with no zone."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    table = pa.Table.from_pandas(frame, preserve_index=False)
    is_date = [pa.types.is_timestamp(each.type) and not each.type.tz for each in table.schema]
    columns = [each.cast(pa.date32()) if cast else each for each, cast in zip(table.columns, is_date, strict=True)]
    return pa.table(columns, table.column_names)


def check_transformer(store, data):
    transformer = store.transformer("every")
    assert_same("fit_transform", transformer.fit_transform(*transformer.xy()), data.xy()[0])
    assert_same("the transformer", transformer.transform(transformer.xy("test")[0]), data.xy("test")[0])
    return transformer


def check_online(store, rows, expected):
    """The live source's last rows are taken out of its file, and pushed."""
    orders = pq.read_table("orders.parquet")
    pq.write_table(orders[:150], "orders.parquet")
    store.publish("every", PUBLISHED)
    store.push("orders", orders[150:])
    pq.write_table(orders, "orders.parquet")
    online = store.online("every")
    assert_same("online", online.get_many(rows.to_pylist()).features, expected)
    client = TestClient(create_app(online), base_url="http://localhost")
    answer = client.post("/features", content=to_json({"rows": rows.to_pylist()})).json()
    assert_same("HTTP", answer["features"], json.loads(to_json(expected.to_pylist())))
    return online


def check_awkward_values(paths, transformer, online, row, seed):
    """Spoil one field of a row at a time. History is given as it was, so a key is spoilt only where it is looked up."""
    cases = [(name, value) for name, values in AWKWARD.items() for value in values if name in online.inputs]
    has_history = paths.pipeline.needs.history
    history = [name for name in online.retriever.history if name in row]
    for name, value in random.Random(seed).sample(cases, min(len(cases), 6)):
        frame = pd.DataFrame([row | {name: value}])
        runs = {
            "the transformer": lambda frame=frame: transformer.transform(frame),
            "online": lambda frame=frame: online.get_many(frame.drop(columns=history).to_dict("records")).features,
        }
        keys = {key.id.rpartition(".")[2] for node in has_history.values() for key in node.row_keys}
        expected = outcome_of(paths.transform, frame)
        for path, run in (runs | ({} if name in keys else paths.given_history(frame))).items():
            found, subject = outcome_of(run), f"{path}, with {name} = {value!r}"
            assert (found is None) == (expected is None), f"{subject}: {found}, not {expected}"
            if found is not None:
                assert_same(subject, found, expected)


def test_every_transform_has_a_recipe():
    assert {each.transform for each in RECIPES} == all_transforms().keys()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_path_gives_the_same_values_or_the_same_refusal(store, monkeypatch, seed):
    if seed % 2:  # as a build of many rows does
        monkeypatch.setattr("featurestore.engine.local._ROWS_WORTH_KEEPING", 0)
    sets = register(store, seed)
    paths, source = Paths(store, "every", monkeypatch), pq.read_table("rows.parquet")
    held_out = paths.data.to_arrow("test", ["_row", *paths.data.features])
    new = draw_rows(random.Random(~seed), 30, unseen=["Lima", "ROME"])
    new = new.set_column(1, "seen", pa.array([PUBLISHED] * len(new), source["seen"].type))
    expected = paths.transform(new)

    both = pa.concat_tables([source.take(held_out["_row"]), new]).drop_columns("y")
    given = paths.check(both, held_out.drop_columns("_row").to_pylist() + expected.to_pylist())
    transformer = check_transformer(store, paths.data)
    assert_same("the transformer", transformer.transform(new.to_pandas(types_mapper=pd.ArrowDtype)), expected)
    online = check_online(store, new, expected)
    check_awkward_values(paths, transformer, online, given.to_pylist()[-1], seed)

    if "batch" in sets:
        data = store.fetch("batch")
        assert_same("transform", store.transform("batch", source), data.to_arrow(columns=data.features))
        for refuses in (store.pipeline, store.publish, store.online):
            with pytest.raises(UnsuitableError, match="other rows of a batch"):
                refuses("batch")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_spark_gives_the_same_values(store, spark, tmp_path, seed):  # noqa: F811
    on_spark = FeatureStore(tmp_path / "on-spark", spark=spark)
    register(on_spark, seed)
    for name in register(store, seed):
        columns = ["_row", "_split", *store.fetch(name).features]
        expected, found = (each.fetch(name).to_arrow(columns=columns) for each in (store, on_spark))
        assert_same("a build on Spark", found, expected, tolerance=1e-6)
    features = store.fetch("every").features
    found = on_spark.transform("every", spark.read.parquet(str(tmp_path / "rows.parquet"))).toArrow()
    expected = store.transform("every", pq.read_table("rows.parquet"))
    assert_same("transform on Spark", found.select(features), expected.select(features), tolerance=1e-6)
