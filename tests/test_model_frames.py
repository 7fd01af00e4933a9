"""Every path that feeds a model gives the same names and categories, and the label comes back as it was written."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from featurestore import Pipeline
from featurestore.engine.model_frames import find_levels, model_names

AGES, TOWNS = ["<18", "[18, 65)", 'over "65"'], ["Bath", "Ayr", None, "Cork"]
NAMES = ["age_lt_18", "age__18_ 65)", "age_over _65_", "town", "size_m2_"]
NEW = pd.DataFrame({"band": ["<18", "newborn", "<18"], "town": ["Cork", "Derry", None], "size{m2}": [1.0, None, 3.0]})


@pytest.fixture
def data(store, define):
    """Only the last row, which is held out, is in Derry."""
    rows = {
        "band": AGES * 40 + ["<18"],
        "town": TOWNS * 30 + ["Derry"],
        "size{m2}": np.arange(121.0),
        "y": [10.0, 0.0, 5.0, 20.0] * 30 + [0.0],
        "part": ["train"] * 120 + ["test"],
    }
    features = {"age": {"transform": "one_hot", "input": "rows.band"}}
    define(rows, features, features=["age", "rows.town", "rows.size{m2}"], label="y", split={"column": "part"})
    return store.fetch("t")


def test_only_refused_names_change_and_none_clash():
    names = ["a:b", "a_b", "a,b", "a b", "x<1", "é > 2", "two\nlines"]
    assert list(model_names(names).values()) == ["a_b_3", "a_b", "a_b_4", "a b_2", "xlt_1", "é > 2", "two_lines"]


def test_free_text_has_no_levels():
    batch = pa.table({"review": [f"text {n}" for n in range(400)], "shop": [f"s{n % 150:03}" for n in range(400)]})
    assert find_levels([batch[:100], batch[100:]]) == {"shop": [f"s{n:03}" for n in range(150)]}


def test_every_path_gives_the_names_and_levels_of_xy(store, data, tmp_path):
    store.pipeline("t").save(tmp_path / "saved")
    transformer = store.transformer("t")
    fitted = transformer.fit_transform(*transformer.xy())
    new = [store.transform("t", NEW), Pipeline.load(tmp_path / "saved").transform(NEW), transformer.transform(NEW)]
    for X in (data.xy()[0], data.xy("test")[0], fitted, transformer.fit_train(*transformer.xy())[0], *new):
        assert list(X) == NAMES and list(X.town.cat.categories) == ["Ayr", "Bath", "Cork"]
    assert list(transformer.get_feature_names_out()) == NAMES
    assert [X.town.cat.codes.tolist() for X in new] == [[2, -1, -1]] * 3
    assert store.pipeline("t").inverse(new[0]).band.tolist()[0] == "<18"


def test_the_table_itself_keeps_its_names_and_text(store, data):
    assert data.to_polars("test", ["age_<18", "town"]).equals(pl.DataFrame({"age_<18": [1], "town": ["Derry"]}))
    assert store.transform("t", pa.table(NEW))["town"].to_pylist() == ["Cork", "Derry", None]


def test_transform_reports_unseen_categories_and_new_nulls(store, data, caplog):
    store.transform("t", NEW[:1])
    assert not caplog.messages
    store.transform("t", NEW, "out.csv")
    assert caplog.messages == [
        "Categories that no train row has: rows.band (1 row, such as 'newborn'), rows.town (1 row, such as 'Derry').",
        "NULLs in features that have none in the build: size{m2} (1 row).",
    ]


@pytest.mark.parametrize(
    "settings",
    [{"transform": name} for name in ("ordinal", "count_encode", "target_encode")]
    + [{"transform": "one_hot", "drop_first": True}, {"transform": "one_hot", "max_categories": 2}],
)
def test_each_encoding_reports_only_what_train_lacks(store, define, caplog, settings):
    rows = {"a": list("pqr") * 4, "b": [1, 2, 3] * 4, "y": np.arange(12.0)}
    define(rows, {"f": {"input": ["rows.a", "rows.b"], **settings}}, label="y")
    store.build("t")
    store.transform("t", pd.DataFrame({"a": ["p", "q", "r", None], "b": [1, 9, 9, 3]}))
    assert caplog.messages[0] == "Categories that no train row has: rows.b (2 rows, such as '9')."


@pytest.mark.parametrize("label", ["left", "code"])
def test_inverse_label_gives_the_words_of_the_file(store, define, label):
    features = {"code": {"transform": "ordinal", "input": "rows.left"}}
    define("x,left\n1,Yes\n2,No\n3,No\n", features, features=["rows.x"], label=label)
    y, pipeline = store.fetch("t").xy()[1], store.pipeline("t")
    assert pipeline.inverse_label(y).tolist() == pipeline.inverse_label([1, 0, 0]).tolist() == ["Yes", "No", "No"]
    assert pipeline.inverse_label(1) == "Yes"


def test_probabilities_are_not_made_words(store, define):
    define("x,left\n1,Y\n2,N\n", features=["rows.x"], label="left")
    store.build("t")
    assert store.pipeline("t").inverse_label([0.2, 1.0]) == [0.2, 1.0]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["sklearn", "lightgbm", "xgboost"])
def test_each_library_takes_xy_and_a_logged_model_predicts_the_same(store, data, library):
    import mlflow
    from lightgbm import LGBMRegressor
    from xgboost import XGBRegressor

    model = {
        "sklearn": HistGradientBoostingRegressor(),
        "lightgbm": LGBMRegressor(verbose=-1, n_jobs=1, min_data_per_group=5),
        "xgboost": XGBRegressor(enable_categorical=True, n_jobs=1),
    }[library].fit(*data.xy())
    predicted = model.predict(store.transform("t", NEW))
    assert predicted[0] == pytest.approx(20, abs=1)  # Cork, though it is the only known town among the new rows
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run():
        logged = store.log_model(model, data, flavor=getattr(mlflow, library), pip_requirements=[library])
    np.testing.assert_allclose(mlflow.pyfunc.load_model(logged.model_uri).predict(NEW), predicted)
