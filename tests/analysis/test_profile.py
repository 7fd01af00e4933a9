import io
import json

import numpy as np
import pandas as pd
import pytest

from featurestore import FeatureStore
from featurestore.analysis import profile, statistics
from featurestore.cli import analysis as commands
from featurestore.engine import frame
from featurestore.errors import FeatureStoreError

MEASURES = ["mean", "std", "min", "median", "max", "skew", "kurtosis"]


@pytest.fixture(params=["in memory", "too large to sort"])
def each_size(request, monkeypatch):
    if request.param != "in memory":
        monkeypatch.setattr(statistics, "_BYTES_TO_SORT", 2**60)


def test_a_source_read_in_batches_is_described_as_pandas_does(store, define, penguins, monkeypatch, each_size):
    monkeypatch.setattr(frame, "BATCH_ROWS", 50)
    rows = pd.concat([penguins, penguins[:7]], ignore_index=True).assign(far=lambda t: 1e9 + t.bill_length_mm**6 / 1e6)
    define(rows, features=["rows.year"])
    found = store.profile("rows", label="species")
    table, numbers = found.table.set_index("column"), rows.select_dtypes("number")
    np.testing.assert_allclose(table.loc[list(numbers), MEASURES].T, numbers.agg(MEASURES), rtol=1e-7)
    assert table.missing.to_dict() == rows.isna().sum().to_dict()
    assert table.distinct.to_dict() == rows.nunique().to_dict()
    lower, upper = rows.far.quantile([0.25, 0.75])
    assert table.outliers["far"] == (rows.far > upper + 1.5 * (upper - lower)).sum() > 0
    assert found.summary == {"rows": 351, "duplicates": 7, "classes": {"Adelie": 159, "Gentoo": 124, "Chinstrap": 68}}


def test_only_equal_values_are_counted_as_one(store, define, each_size):
    """Rows 0 and 1 are equal, and so are 4 and 5. Row 2 differs only past a float's digits, and row 3 only in text."""
    rows = {
        "big": [2**60, 2**60, 2**60 + 1, 2**60, None, None, *range(6)],
        "zero": [0.0, -0.0, 0.0, 0.0, None, None, *range(1, 7)],
        "word": ["a", "a", "a", "b", None, None, *"cccccc"],
    }
    define(rows, features=["rows.big"])
    found = store.profile("rows")
    assert (found.table.distinct.tolist(), found.summary["duplicates"]) == ([8, 7, 3], 2)


def test_counts_and_moments_stay_exact_when_quartiles_are_sampled(store, define, signal, monkeypatch):
    monkeypatch.setattr(profile, "_SAMPLE_ROWS", 20)
    define(signal, features=["rows.weak"])
    found = store.profile("t")
    exact = ["mean", "std", "min", "max", "skew", "kurtosis"]
    assert found.table.loc[0, exact].tolist() == pytest.approx(signal.weak.agg(exact).tolist())
    assert "20 of the 200 rows" in found.notes[0]


def test_only_class_balance_sees_synthetic_rows_and_nothing_sees_test_rows(store, define):
    text = "x,y,part\n1,a,train\n2,a,train\n3,a,train\n10,b,train\n99,b,test\n"
    define(text, features=["rows.x"], label="y", split={"column": "part"}, resample="random_over")
    assert store.profile("t").table.loc[0, ["mean", "max"]].tolist() == [4, 10]
    assert store.profile("t", "classes").arrow.to_pylist() == [
        {"class": "a", "rows": 3, "share": 0.5, "synthetic": 0},
        {"class": "b", "rows": 3, "share": 0.5, "synthetic": 2},
    ]


def test_a_feature_is_set_beside_the_raw_column_at_the_start_of_its_chain(store, define):
    features = {"filled": {"transform": "impute", "input": "rows.x"}, "z": {"transform": "min_max", "input": "filled"}}
    define("x,part\n50,test\n2,train\n,train\n6,train\n", features, features=["z"], split={"column": "part"})
    table = store.profile("t", "transforms").table
    assert table[["column", "missing", "mean"]].to_numpy().tolist() == [["rows.x", 1, 4], ["z", 0, 0.5]]


def test_correlations_use_the_rows_where_both_columns_are_known(store, define, signal):
    rows = signal[["strong", "amount", "weak"]].mask(np.random.default_rng(0).random((200, 3)) < 0.2).assign(same=0.1)
    define(rows, features=["rows.weak"])
    np.testing.assert_allclose(store.profile("rows", "correlation").table.set_index("column"), rows.corr(), atol=1e-12)


def test_loadings_are_a_fitted_pcas_or_else_those_of_the_columns(store, define, packaged, raw):
    cars = pd.read_csv(packaged("plotnine", "data/mtcars.csv"))
    names = list(cars)[2:]
    define(cars, {"pc": {"transform": "pca", "input": raw(*names), "components": 2}})
    fitted, own = store.profile("t", "loadings").table, store.profile("rows", "loadings", columns=names).table
    assert fitted.variance_share.unique().tolist() == pytest.approx([0.57602174, 0.26496432])
    assert fitted.input[:10].tolist() == raw(*names)
    np.testing.assert_allclose(fitted.loading, own.loading[:20])


@pytest.mark.parametrize("view", profile.VIEWS)
def test_every_view_draws_awkward_columns_and_shows_names_as_written(store, define, view):
    name, ramp = r"$\oops$", np.arange(12)
    rows = {name: ramp**2.5, "same": [0.1] * 12, "day": ramp.astype("datetime64[D]"), "y": ["_$a^$", "b"] * 6}
    rows |= {"empty": [np.nan] * 12, "tags": [["a", "b"], None] * 6}
    features = {"root": {"transform": "power", "input": f"rows.{name}", "exponent": 0.5}}
    define(rows, features, features=["root", *(f"rows.{each}" for each in rows if each != "y")], label="y")
    store.profile("t", view).figure().savefig(svg := io.StringIO(), format="svg")
    assert ("_$a^$" if view == "classes" else name) in svg.getvalue()


def test_a_wide_figure_says_what_it_leaves_out(store, define, raw):
    rows = {f"x{n}": [n, 1, 2] for n in range(45)}
    define(rows, features=raw(*rows))
    assert store.profile("t", "missing").figure().get_supxlabel() == "The first 40 of 45 columns are drawn."


def test_the_command_prints_a_table_or_json(cli, define):
    define("x,y\n1,a\n1,a\n4,b\n", features=["rows.x"], label="y")
    assert tuple(profile.VIEWS) == commands.VIEWS
    assert "duplicates  1\nclasses     a: 2, b: 1" in cli("profile", "t").stdout
    assert json.loads(cli("profile", "rows", "-c", "X", "--json").stdout)["table"][0]["mean"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["z"], "'z' is a feature"),
        (["t", "-c", "wek"], "Did you mean 'weak'"),
        (["t", "--view", "classes"], "'amount' is a quantity"),
        (["rows", "--view", "transforms"], "a source has no transforms"),
        (["rows", "--view", "qq", "-c", "colour"], "needs numbers"),
        (["t", "--plot", "figure.txt"], "End the name with .png"),
        (["t", "--plot", "nowhere/figure.png"], "no folder nowhere"),
    ],
)
def test_what_cannot_be_shown_is_refused(cli, define, signal, arguments, message):
    define(signal, {"z": {"transform": "standardize", "input": "rows.strong"}}, features=["rows.weak"], label="amount")
    assert message in cli("profile", *arguments, code=1).stderr


@pytest.mark.slow
def test_each_analysis_is_logged_to_its_builds_run(store, define, signal):
    define(signal[:40], features=["rows.weak", "rows.strong"], label="y")
    tracked = FeatureStore(store.path, tracking="on")
    for analyse in (tracked.profile, tracked.rank, tracked.compare, tracked.embed):
        analyse("t", plot="figure.png")
    logged = {path.parent.parent.name for path in store.path.rglob("analyses/*/*/figure.png")}
    assert logged == {"profile_distributions", "rank_mutual_info", "compare", "embed_tsne"}


def test_a_source_with_no_rows_is_refused(store, tmp_path):
    (tmp_path / "none.csv").write_text("a,b\n")
    with pytest.raises(FeatureStoreError, match="no rows"):
        store.register({"sources": {"none": {"path": "none.csv"}}})
        store.profile("none")
