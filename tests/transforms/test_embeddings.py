"""`text_embed` and `unpack`."""

import os
import sys

import numpy as np
import pyarrow as pa
import pytest

from featurestore import check_transform, limits
from featurestore.errors import DataError, DefinitionError, StoreError
from featurestore.expr import column, embeddings
from featurestore.expr.scalar import RowProgram
from featurestore.transforms.base import Input, Inputs
from tests.transforms.tiny_model import write_model


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_ENCODERS", {})
    return write_model(tmp_path / "tiny")


def test_an_embedding_is_the_mean_of_the_tokens_at_length_one(model, run):
    texts = {"x": ["red green", "green red", "Rome " * 8 + "red", None]}
    mean = run("text_embed", texts, "x", model=model, max_tokens=8).columns.to_pandas()
    assert list(mean) == ["1", "2", "3"]
    np.testing.assert_allclose(mean, [[0.6, 0.8, 0], [0.6, 0.8, 0], [0, 0, 1], [0, 0, 0]], atol=1e-6)
    first = run("text_embed", texts, "x", model=model, pooling="first").columns.to_pandas()
    np.testing.assert_allclose(first[:2], [[1, 0, 0], [0, 1, 0]], atol=1e-6)


def test_the_version_follows_the_weights_and_not_the_place(model, make, tmp_path):
    transform = make("text_embed", "x", model=model)
    before, inputs = transform.fingerprint(), Inputs({"input": (Input("x", "x", column("x", "string")),)})
    outputs = dict(transform.apply(inputs, {}))
    assert make("text_embed", "x", model=write_model(tmp_path / "copy")).fingerprint() == before
    write_model(model, scale=2)
    assert transform.fingerprint() != before
    with pytest.raises(DefinitionError, match="have changed since it was registered"):
        RowProgram(outputs)


def test_a_missing_library_gives_its_install_command(model, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(StoreError, match="pip install onnxruntime"):
        run("text_embed", {"x": ["red"]}, "x", model=model)


def test_telemetry_is_off_while_the_runtime_starts_and_the_environment_is_restored(model, run, monkeypatch):
    seen, library = [], embeddings._library
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(
        embeddings, "_library", lambda name: seen.append(os.getenv("ORT_DISABLE_TELEMETRY")) or library(name)
    )
    run("text_embed", {"x": ["red"]}, "x", model=model)
    assert set(seen) == {"1"}
    assert "ORT_DISABLE_TELEMETRY" not in os.environ


@pytest.mark.parametrize("limit", ["EMBEDDING_MODEL_BYTES", "EMBEDDING_WIDTH"])
def test_a_model_past_a_limit_is_refused(limit, model, run, monkeypatch):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(DefinitionError, match="the limit is 2"):
        run("text_embed", {"x": ["red"]}, "x", model=model)


def test_a_model_that_is_not_whole_is_refused(model, run, tmp_path):
    for settings, message in [
        ({"model": "no folder"}, "neither a folder"),
        ({"model": model, "weights": "a.onnx"}, "has no a.onnx"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            run("text_embed", {"x": ["red"]}, "x", **settings)
    (tmp_path / "tiny" / "onnx" / "model.onnx").write_text("not a model")
    with pytest.raises(DefinitionError, match="cannot be loaded"):
        run("text_embed", {"x": ["red"]}, "x", model=model)


@pytest.mark.slow
def test_the_default_model_puts_like_meanings_together(run, make):
    texts = [
        "The soup was cold.",
        "My broth arrived lukewarm.",
        "Interest rates rose again.",
        "This is an example sentence",
    ]
    found = run("text_embed", {"x": texts}, "x").columns.to_pandas().to_numpy()
    assert found.shape == (4, 384)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    assert found[0] @ found[1] > found[0] @ found[2] + 0.3
    # What sentence-transformers gives for this sentence.
    np.testing.assert_allclose(found[3, :3], [0.0677, 0.0635, 0.0487], atol=1e-3)
    check_transform(make("text_embed", "x"), pa.table({"x": texts * 5}))


def test_unpack_gives_a_column_for_each_position(run):
    found = run("unpack", {"x": [["1", "0.1"], None, [None, "-2e-300"], ["inf", "3"]]}, "x").columns
    assert found.to_pydict() == {"1": [1, None, None, None], "2": [0.1, None, -2e-300, 3]}


@pytest.mark.parametrize(
    ("lists", "train", "message"),
    [
        ([["1"], ["1", "2"]], None, "from 1 to 2 items"),
        ([["1"], ["1", "2"]], [True, False], "holds 2 items, and `unpack` learned lists of 1"),
        ([["1"], ["red"]], None, "needs lists of numbers"),
        ([["1"] * (limits.EMBEDDING_WIDTH + 1)], None, "the limit is 4,096"),
    ],
)
def test_unpack_refuses_what_is_not_numbers_of_one_length(lists, train, message, run):
    with pytest.raises(DataError, match=message):
        run("unpack", {"x": lists}, "x", train=train)
