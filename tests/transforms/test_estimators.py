"""The `sklearn` transform: its values, its cross-fitting, and what it refuses to import or load."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import skops.io
from sklearn.datasets import clear_data_home
from sklearn.decomposition import NMF, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer, StandardScaler

from featurestore.build.contract import engine_rows
from featurestore.errors import DataError, DefinitionError
from featurestore.expr import DRAW
from featurestore.expr.estimators import load_estimator
from tests.transforms.fitting import fit_transform

SIZES = ["bill", "depth", "flipper"]
OWN = """
from pathlib import Path
from sklearn.base import BaseEstimator
Path(__file__).with_name("imported").touch()
class Doubler(BaseEstimator):
    def fit(self, X, y=None):
        self.by_ = 2
        return self
    def transform(self, X):
        return X * self.by_
"""


@pytest.fixture(scope="module")
def whole(penguins):
    return penguins.dropna(subset=SIZES).reset_index(drop=True)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A module outside scikit-learn, and the file that shows whether it was imported."""
    (tmp_path / "own_steps.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "imported"
    sys.modules.pop("own_steps", None)


def test_a_transformer_learns_from_complete_train_rows_and_gives_null_for_the_rest(run, penguins, train, matches):
    settings = {"estimator": "sklearn.decomposition.KernelPCA", "params": {"n_components": 2, "kernel": "cosine"}}
    found = run("sklearn", penguins, SIZES, train=train, **settings).columns
    x = penguins[SIZES].to_numpy()
    is_whole, expected = ~np.isnan(x).any(axis=1), np.full((len(x), 2), np.nan)
    expected[is_whole] = KernelPCA(2, kernel="cosine", random_state=0).fit(x[train & is_whole]).transform(x[is_whole])
    assert found.column_names == ["1", "2"]
    matches(found, expected)


def test_an_estimator_that_takes_nan_is_given_nulls_and_names_its_columns(run, penguins, train, matches):
    found, x = (
        run("sklearn", penguins, SIZES, train=train, estimator=KNNImputer(n_neighbors=2)).columns,
        penguins[SIZES],
    )
    assert found.column_names == SIZES
    matches(found, KNNImputer(n_neighbors=2).fit(x[train]).transform(x))


def test_a_vectorizer_is_given_texts(run):
    found = run("sklearn", {"x": ["red red", None, "red sea"]}, "x", estimator=CountVectorizer(ngram_range=(1, 2)))
    assert found.columns.to_pydict() == {"red": [2, 0, 1], "red red": [1, 0, 0], "red sea": [0, 0, 1], "sea": [0, 0, 1]}


def test_a_predictor_gives_train_rows_the_predictions_of_other_folds(run, whole, matches):
    train, x, y = (whole.index % 4 != 0), whole[SIZES].to_numpy(), whole["mass"].to_numpy()
    model = make_pipeline(StandardScaler(), Ridge(alpha=30))
    found = run("sklearn", whole, SIZES, label="mass", train=train, estimator=model, folds=3).columns
    folds, expected = engine_rows(whole, train)[DRAW.id].to_numpy() % 3, model.fit(x[train], y[train]).predict(x)
    for fold in range(3):
        others = train & (folds != fold)
        expected[folds == fold] = model.fit(x[others], y[others]).predict(x[folds == fold])
    matches(found, expected)


@pytest.mark.parametrize(("label", "names"), [("species", ["Adelie", "Chinstrap", "Gentoo"]), ("complete", ["value"])])
def test_a_classifier_gives_probabilities(label, names, run, whole, matches):
    train, x = (whole.index % 4 != 0), whole[SIZES].to_numpy()
    found = run("sklearn", whole, SIZES, label=label, train=train, estimator=RandomForestClassifier(3)).columns
    expected = RandomForestClassifier(3, random_state=0).fit(x[train], whole[label][train]).predict_proba(x[~train])
    assert found.column_names == names
    matches(found.filter(~train), expected[:, -len(names) :])


def test_components_that_are_learned_from_the_label_point_one_way_in_every_fold(run, whole):
    found = run("sklearn", whole, SIZES, label="species", estimator=LinearDiscriminantAnalysis(), method="transform")
    expected = LinearDiscriminantAnalysis().fit_transform(whole[SIZES], whole["species"])
    assert all(np.corrcoef(found.columns[n], expected[:, n])[0, 1] > 0.98 for n in range(2))


@pytest.mark.filterwarnings("ignore:Maximum number")
def test_values_that_would_depend_on_the_batch_are_computed_row_by_row(run, whole, matches):
    found, x = run("sklearn", whole[:30], SIZES, estimator=NMF(2)), whole[SIZES][:30].to_numpy()
    model = NMF(2, random_state=0).fit(x)
    matches(found.columns, [model.transform(row[None])[0] for row in x])


def test_an_instance_is_written_as_its_name_and_the_arguments_that_were_changed(make):
    assert make("sklearn", "x", estimator=make_pipeline(SplineTransformer(3), Ridge())).model_dump(
        exclude_defaults=True
    ) == {
        "input": "x",
        "estimator": "sklearn.pipeline.Pipeline",
        "params": {
            "steps": [
                [
                    "splinetransformer",
                    {"estimator": "sklearn.preprocessing.SplineTransformer", "params": {"n_knots": 3}},
                ],
                ["ridge", {"estimator": "sklearn.linear_model.Ridge"}],
            ]
        },
    }


def test_a_count_and_a_share_are_different_versions(make):
    forests = (
        make("sklearn", "x", estimator="sklearn.tree.ExtraTreeRegressor", params={"max_features": n}) for n in (1, 1.0)
    )
    assert len({str(each.identity({"x": "x"})) for each in forests}) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"estimator": "own_steps.Doubler"},
        {
            "estimator": "sklearn.pipeline.Pipeline",
            "params": {"steps": [["twice", {"estimator": "own_steps.Doubler"}]]},
        },
    ],
)
def test_another_class_is_imported_only_if_the_user_trusts_it(settings, own, make):
    transform, data = make("sklearn", "x", **settings), pa.table({"x": [1, 2]})
    with pytest.raises(DefinitionError, match=r"needs own_steps\.Doubler.*under `trusted`"):
        fit_transform(transform, data)
    assert not own.exists()
    assert fit_transform(transform.trusting(("own_steps.Doubler",)), data).columns[0].to_pylist() == [2, 4]


def test_a_stored_estimator_is_loaded_only_if_the_user_trusts_all_of_it(own, monkeypatch):
    from own_steps import Doubler

    stored = skops.io.dumps(make_pipeline(Doubler()))
    with pytest.raises(DefinitionError, match=r"own_steps\.Doubler"):
        load_estimator(stored, None)
    monkeypatch.setenv("FEATURESTORE_TRUSTED", "own_steps.Doubler")
    assert isinstance(load_estimator(stored, None)[0], Doubler)
    with pytest.raises(DefinitionError, match="clear_data_home"):
        load_estimator(skops.io.dumps(FunctionTransformer(clear_data_home)), None)


@pytest.mark.parametrize(
    ("estimator", "params", "message"),
    [
        ("sklearn.datasets._base.Path", {}, "only scikit-learn's own"),
        ("sklearn.utils.Bunch", {}, "not an estimator"),
        ("sklearn.decomposition.KernelPAC", {}, "Did you mean 'KernelPCA'"),
        ("sklearn.decomposition.KernelPCA", {"components": 2}, "Did you mean 'n_components'"),
        ("sklearn.manifold.TSNE", {}, "cannot be applied to new rows"),
        ("sklearn.pipeline.Pipeline", {"steps": [], "memory": "cache"}, "read files"),
        ("sklearn.feature_extraction.text.CountVectorizer", {"input": "filename"}, "read files"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(estimator, params, message, run):
    with pytest.raises(DefinitionError, match=message):
        run("sklearn", {"x": [1.0]}, "x", estimator=estimator, params=params)


def test_what_an_estimator_raises_is_a_refusal(run):
    with pytest.raises(DataError, match=r"OneHotEncoder\.transform raised.*unknown categories"):
        run("sklearn", {"x": ["a", "b"]}, "x", train=[True, False], estimator="sklearn.preprocessing.OneHotEncoder")
    with pytest.raises(DataError, match=r"fitting sklearn\.cluster\.KMeans on 2 rows raised"):
        run("sklearn", {"x": [1, 2]}, "x", estimator="sklearn.cluster.KMeans")


def test_the_catalogue_and_pipelines_do_not_import_scikit_learn():
    code = (
        "import sys, featurestore.deployment.pipeline, featurestore.transforms.catalogue as c; c.all_transforms();"
        "print({'sklearn', 'skops', 'onnxruntime', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
