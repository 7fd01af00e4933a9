"""Vectors, estimators and functions in a whole store: built, served, explained, compared and verified."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge

from featurestore import FeatureStore, Pipeline
from featurestore.errors import DataError, DefinitionError
from featurestore.expr import embeddings
from featurestore.expr.terms import TermWeights
from featurestore.transforms.custom import Python
from tests.transforms.test_estimators import OWN
from tests.transforms.tiny_model import write_model


@pytest.fixture
def rows():
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in random.integers(3_000, size=20)) for _ in range(200)]
    return pd.DataFrame({"text": texts, "x": random.normal(size=200), "y": random.normal(size=200)})


def built(store, rows, features, **settings):
    training_set = {"source": "rows", "label": "y", "features": list(features), **settings}
    store.register({"sources": {"rows": {"data": rows}}, "features": features, "training_sets": {"s": training_set}})
    return store.build("s").build


def test_fifty_components_share_one_computation(store, rows, monkeypatch):
    calls = []
    for name in ("batch", "row"):
        compute = getattr(TermWeights, name)
        monkeypatch.setattr(TermWeights, name, lambda *args, compute=compute: calls.append(1) or compute(*args))
    built(store, rows, {"t": {"transform": "tfidf", "input": "rows.text", "components": 50}})
    assert len(calls) == 1
    assert len(store.pipeline("s").transform_row({"text": "w1 w2"})) == 50
    assert len(calls) == 2


def test_large_fits_are_shown_explained_and_compared_briefly(store, rows):
    features = {
        "t": {"transform": "tfidf", "input": "rows.text", "components": 50},
        "p": {"transform": "sklearn", "input": "rows.x", "estimator": "sklearn.neighbors.KNeighborsRegressor"},
    }
    before, after = built(store, rows[:150], features), built(store, rows, features)
    compared = json.dumps(dict(store.diff(before, after))["parameters"])
    assert "vocabulary['w" in compared
    assert "means" in compared
    assert len(compared) < 200_000
    assert len(json.dumps(dict(store.show("p")))) < 5_000
    explained = json.dumps(dict(store.explain("s", "t_3", 0)), default=str)
    assert "tfidf(coalesce(rows.text, ''))[3]" in explained
    assert len(explained) < 3_000
    assert store.verify()["ok"]


def test_each_distinct_text_is_embedded_once_and_a_logged_model_holds_the_weights(store, rows, monkeypatch):
    monkeypatch.setattr(embeddings, "_ENCODERS", {})
    texts, embed = [], embeddings.Encoder._embed
    monkeypatch.setattr(embeddings.Encoder, "_embed", lambda self, text: texts.append(text) or embed(self, text))
    features = {
        "e": {"transform": "text_embed", "input": "rows.text", "model": write_model("tiny")},
        "z": {"transform": "standardize", "input": "e"},
    }
    built(store, rows.assign(text=["red", "red green"] * 100), features)
    assert sorted(text for text in texts if "red" in text) == ["red", "red green"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/runs.db")
    with mlflow.start_run():
        logged = store.log_model(DummyRegressor(strategy="constant", constant=7).fit(*store.fetch("s").xy()), "s")
    shutil.rmtree("tiny")
    assert mlflow.pyfunc.load_model(logged.model_uri).predict(pd.DataFrame({"text": ["green"]})).tolist() == [7]


def test_lists_of_numbers_are_unpacked_exactly_and_are_nothing_else(store, rows):
    points = np.random.default_rng(1).normal(size=(200, 3)).astype(np.float32)
    rows = rows.assign(point=list(points))
    built(store, rows, {"p": {"transform": "unpack", "input": "rows.point"}}, split="none")
    np.testing.assert_array_equal(store.fetch("s").xy()[0], points)
    np.testing.assert_array_equal(store.transform("s", rows)[["p_1", "p_2", "p_3"]], points)
    assert store.pipeline("s").transform_row({"point": [1, 1e300, None]}) == {"p_1": 1, "p_2": 1e300, "p_3": None}
    with pytest.raises(DataError, match="Read them with `unpack`"):
        built(store, rows, {"p": {"transform": "multi_hot", "input": "rows.point"}})


def test_lists_of_numbers_are_unpacked_from_another_source(store, rows):
    Path("items.jsonl").write_text('{"item": 1, "point": [1, 2]}\n{"item": 2, "point": [0.5, 4]}\n')
    store.register({"sources": {"items": {"path": "items.jsonl", "key": "item"}}})
    built(store, rows.assign(item=[1, 2] * 100), {"p": {"transform": "unpack", "input": "items.point"}})
    assert store.transform("s", pd.DataFrame({"item": [2]}))[["p_1", "p_2"]].to_numpy().tolist() == [[0.5, 4]]


def test_an_estimator_is_given_the_weights_and_is_not_autologged(store, rows, monkeypatch):
    rows = rows.assign(w=np.arange(200) + 1.0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/runs.db")
    mlflow.sklearn.autolog(log_models=False)
    try:
        built(
            store,
            rows,
            {"p": {"transform": "sklearn", "input": "rows.x", "estimator": Ridge()}},
            weight="w",
            split="none",
        )
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert mlflow.search_runs().empty
    expected = Ridge().fit(rows[["x"]].to_numpy(), rows["y"], sample_weight=rows["w"]).predict([[2.0]])[0]
    assert store.pipeline("s").transform_row({"x": 2.0})["p"] == pytest.approx(expected)


def test_trust_is_the_setting_of_whoever_opens_the_store(tmp_path, rows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_steps.py").write_text(OWN)
    features = {"d": {"transform": "sklearn", "input": "rows.x", "estimator": "own_steps.Doubler"}}
    wary, trusting = (FeatureStore("store", tracking="off", trusted=names) for names in ([], ["own_steps.Doubler"]))
    with pytest.raises(DefinitionError, match="under `trusted`"):
        built(wary, rows, features)
    assert not Path("imported").exists()
    build = built(trusting, rows, features)
    trusting.pipeline("s").save("saved")
    assert trusting.pipeline("s").transform_row({"x": 4}) == {"d_1": 8}
    for load in (lambda: wary.pipeline(build), lambda: Pipeline.load("saved")):
        with pytest.raises(DefinitionError, match="stored Doubler cannot be loaded"):
            load()
    Path("featurestore.toml").write_text('trusted = ["own_steps.Doubler"]')
    assert Pipeline.load("saved").transform_row({"x": 4}) == {"d_1": 8}
    del sys.modules["own_steps"]


def test_an_unrelated_edit_to_a_module_strands_no_build(store, rows):
    Path("mine.py").write_text("def f(x): return x * 2\ndef g(x): return 1\n")
    features = {"f": {"transform": "python", "input": "rows.x", "function": "mine:f"}}
    build = built(store, rows, features)
    Path("mine.py").write_text("import os\ndef g(x): return 2\ndef f(x): return x * 2\n")
    assert store.pipeline(build).transform_row({"x": 4}) == {"f": 8}
    assert built(store, rows, features) == build


def test_a_version_that_hashed_its_whole_module_is_kept_while_the_module_stands(store, rows, monkeypatch):
    Path("mine.py").write_text(text := "def f(x): return x * 2\ndef g(x): return 1\n")
    features = {"f": {"transform": "python", "input": "rows.x", "function": "mine:f"}}
    with monkeypatch.context() as as_released:
        as_released.setattr(Python, "fingerprint", lambda _: f"1:{hashlib.sha256(text.encode()).hexdigest()}")
        build = built(store, rows, features)
    assert built(store, rows, features) == build
    assert (store.show("f")["version"], store.verify()["not_checked"]) == (1, [])
