import gc
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from featurestore import Feature, FeatureStore, FeatureStoreError, Source, TrainingSet
from featurestore.build.materialize import Materializer

ROWS = "x,y\n1,2\n2,4\n,6\n4,8\n5,10\n100,12\n"
FILLED = Feature("filled", transform="impute", input="rows.x", description="With no gaps")


def idea(n, name="t"):
    return [
        Feature("idea", transform="formula", expr=f"filled * {n}"),
        TrainingSet(name, source="rows", label="y", split="none", features=["filled", "idea"]),
    ]


def history(store):
    return [(event.kind, event.action, event.version) for event in store.audit()]


@pytest.fixture(params=["folder", pytest.param("servers", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "servers":
        request.getfixturevalue("shared")
    (tmp_path / "rows.csv").write_text(ROWS)
    opened = FeatureStore(tmp_path / ".featurestore")
    opened.register(
        Source("rows", path="rows.csv"),
        FILLED,
        TrainingSet("t", source="rows", label="y", split="none", features=["filled"]),
    )
    opened.build("t")
    return opened


def test_after_twenty_ideas_the_history_shows_the_one_committed_and_its_build_is_not_made_again(store, monkeypatch):
    before, draft = history(store), store.draft()
    for n in range(2, 22):
        draft.register(idea(n))
        assert draft.build("t").columns_reused == 2
    assert history(store) == before and store.fetch("t").features == ["filled"]

    monkeypatch.delattr(Materializer, "run")
    tried = draft.build("t@8").build
    draft.commit("t@8", message="Eight it is")
    assert history(store) == [*before, ("feature", "created", 1), ("set", "changed", 2), ("build", "built", 2)]
    assert draft.verify(tried).ok and draft.show("idea")["version"] == 7
    draft.close()
    store.gc()
    data = store.fetch("t")
    assert (data.build, data.result.version) == (tried, 2) and store.audit("idea")[-1].message == "Eight it is"
    assert data.to_pandas().idea.tolist() == pytest.approx([8, 16, 179.2, 32, 40, 800])
    assert {step.name: step.version for step in data.stored.plan.steps} == {"filled": 1, "idea": 1}
    assert store.verify().ok


def test_a_draft_sees_what_its_parent_does_later_and_goes_on_after_a_commit(store):
    draft = store.draft(idea(2, "u"))
    store.register(Feature("z", transform="standardize", input="filled"))
    assert [each.name for each in draft.list("features")] == ["filled", "idea", "z"]
    draft.commit("u")
    draft.register(idea(3, "u"))
    draft.build("u")
    assert [change.action for change in draft.commit("u").changes] == ["unchanged", "unchanged", "changed", "inherited"]
    assert draft.verify().ok and store.verify().ok


def test_a_draft_on_new_data_changes_no_names_meaning(store, tmp_path):
    meant = store.pipeline("t").transform_row({"x": None})
    (tmp_path / "rows.csv").write_text("x,y\n1,1\n3,2\n")
    draft = store.draft()
    assert draft.pipeline("t").transform_row({"x": None}) == meant
    draft.build("t")
    assert draft.pipeline("t").transform_row({"x": None}) == {"filled": 2}
    assert store.pipeline("t").transform_row({"x": None}) == meant and len(store.list("builds")) == 1


def test_gc_takes_nothing_from_a_draft(store):
    shared, draft = store.build("t").build, store.draft(idea(2))
    own = draft.build("t").build
    store.gc(delete=shared)
    assert [each.build for each in draft.list("builds")] == [own]
    assert draft.fetch(own).to_pandas().filled[0] == 1
    draft.commit("t")
    assert store.verify(own).ok


def test_a_frame_and_a_function_are_committed_to_a_store_that_did_not_exist(tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "draft_functions.py").write_text("def twice(x):\n    return 2 * x\n")
    (code / "f.yaml").write_text(
        "features: {d: {transform: python, function: 'draft_functions:twice', input: rows.x, type: float}}"
    )
    store = FeatureStore(tmp_path / "new")
    rows = Source("rows", data=pd.DataFrame({"x": [1.0, 2.0]}))
    with store.draft(rows, code / "f.yaml", TrainingSet("t", source="rows", features=["d"])) as draft:
        draft.build("t")
        assert not store.path.exists()
        draft.commit("t")
    store.gc()
    assert store.build("t").reused and store.fetch("t").to_pandas().d.tolist() == [2, 4]
    assert not list(tmp_path.glob(".new-*"))


def test_a_draft_lasts_as_long_as_its_results_and_leaves_no_files(store):
    data = store.draft(idea(2)).fetch("t")
    gc.collect()
    assert data.to_pandas().idea[0] == 2
    del data
    gc.collect()
    assert not list((store.path / "tmp").iterdir())
    with store.draft() as draft:
        pass
    with pytest.raises(FeatureStoreError, match="has been closed"):
        draft.list("sets")


def test_a_commit_neither_undoes_a_colleagues_change_nor_differs_from_what_was_tried(store):
    draft = store.draft(idea(2))
    store.register(idea(3))
    with pytest.raises(FeatureStoreError, match="'idea' has been changed in the store since"):
        draft.commit("t")
    draft = store.draft(idea(4, "u"))
    draft.register(TrainingSet("pins", source="rows", features=["idea@2"]))
    store.register(idea(5))
    before = history(store)
    with pytest.raises(FeatureStoreError, match="set pins@1 would be another version"):
        draft.commit("pins")
    assert history(store) == before


def test_ideas_that_read_a_replaced_version_must_be_registered_again(store):
    draft = store.draft(idea(2, "u"))
    store.register(Feature("filled", transform="impute", input="rows.x", strategy="median"))
    with pytest.raises(FeatureStoreError, match="needs feature filled@1, which the store has since replaced"):
        draft.commit("u")
    draft.register(idea(2, "u"))
    draft.commit("u")
    assert store.fetch("u").to_pandas().idea[2] == 8


def test_a_draft_of_a_draft_commits_to_that_one(store):
    before, outer = history(store), store.draft(idea(2, "u"))
    inner = outer.draft()
    inner.register(idea(3, "u"))
    tried = inner.build("u").build
    assert pickle.loads(pickle.dumps(inner.transformer("u"))).xy()[1].sum() == 42
    inner.commit("u")
    inner.close()
    assert outer.fetch(tried).to_pandas().idea[0] == 3 and history(store) == before


@pytest.mark.slow
def test_workers_in_other_processes_read_a_drafts_own_history(tmp_path):
    rows = pd.DataFrame({"id": 1, "at": pd.date_range("2026-01-01", periods=9), "x": 1.0, "y": np.arange(9) / 2})
    draft = FeatureStore(tmp_path / "new").draft(
        Source("rows", data=rows, key="id", time="at"),
        Feature("before", transform="aggregate", input="rows.x", agg="sum", window="30d"),
        TrainingSet("t", source="rows", label="y", split="none", features=["before"]),
    )
    features = draft.transformer("t")
    model = Pipeline([("features", features), ("model", LinearRegression())])
    search = GridSearchCV(model, {"features__before__window": ["2d", "30d"]}, cv=features.cv(2), n_jobs=2)
    assert search.fit(*features.xy()).best_params_ == {"features__before__window": "30d"}


def test_an_erasure_ends_a_draft_and_what_compare_remembers(tmp_path):
    (tmp_path / "rows.csv").write_text("id,y\n" + "".join(f"{n},{n / 2}\n" for n in range(8)))
    (tmp_path / "sizes.csv").write_text("id,size\n" + "".join(f"{n},{n}\n" for n in range(8)))
    store = FeatureStore(tmp_path / "new")
    store.register(
        *(Source(name, path=f"{name}.csv", key="id") for name in ("rows", "sizes")),
        Feature("filled", transform="impute", input="sizes.size", strategy="constant", value=0),
        TrainingSet("t", source="rows", label="y", split="none", features=["filled"]),
    )
    build, draft = store.build("t").build, store.draft()
    assert store.compare(build, folds=2).table.score[0] == pytest.approx(1) and draft.fetch(build).rows
    store.erase("sizes", 7)
    assert store.compare(build, folds=2).table.score[0] < 0.9
    with pytest.raises(FeatureStoreError, match="a key has been erased since this draft began"):
        draft.commit("t")
    assert not list((store.path / "tmp").iterdir())


@pytest.mark.parametrize("verb", ["publish", "promote", "push", "consume", "log_model", "sync", "gc"])
def test_what_would_outlast_a_draft_is_refused(tmp_path, verb):
    with pytest.raises(FeatureStoreError, match=f"a draft cannot `{verb}`"):
        getattr(FeatureStore(tmp_path / "new").draft(), verb)("t")


@pytest.mark.slow
def test_mlflow_hears_of_a_build_only_when_it_is_committed(store):
    store = FeatureStore(store.path, tracking="on")
    draft = store.draft(idea(2))
    assert draft.build("t").mlflow_run is None and draft.rank("t", "correlation")
    assert not list(store.path.glob("ml*"))
    draft.commit("t")
    assert store.build("t").mlflow_run


def test_any_command_runs_in_a_draft(store, cli, tmp_path):
    (tmp_path / "ideas.yaml").write_text("features: {filled: {transform: impute, input: rows.x, strategy: median}}")
    before = history(store)
    scores = json.loads(cli("--draft", "ideas.yaml", "compare", "t@1", "t", "--folds", 2, "--json").stdout)
    assert [row["set"] for row in scores["table"]][:2] == ["t@1", "t@2"]
    assert "a draft cannot `publish`" in cli("--draft", "ideas.yaml", "publish", "t", code=1).stderr
    assert history(store) == before and not list((store.path / "tmp").iterdir())


def test_a_grid_searchs_winning_settings_become_a_version(store):
    features = store.draft().transformer("t")
    model = Pipeline([("features", pickle.loads(pickle.dumps(features))), ("model", LinearRegression())])
    search = GridSearchCV(model, {"features__filled__strategy": ["median"]}, cv=2).fit(*features.xy())
    changes = store.register(search.best_estimator_["features"]).changes
    assert [(change.name, change.action) for change in changes] == [("filled", "changed"), ("t", "inherited")]
    assert store.fetch("t").to_pandas().filled[2] == 4 and store.list("features")[0].description == "With no gaps"
    assert store.register(store.transformer("t").set_params(filled__strategy="mean")).changes[0].action == "restored"
