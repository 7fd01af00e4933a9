import json
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import feature_selection
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale

from featurestore.analysis import rank
from featurestore.cli import analysis as commands
from featurestore.definitions.training_set import RankMethod
from featurestore.errors import FeatureStoreError

NUMBERS = ["noise", "weak", "strong", "count"]


@pytest.fixture
def ranked(store, define, raw):
    def run(rows, columns, label, method):
        define(rows, features=raw(*columns), label=label)
        return store.rank("t", method).table.set_index("column")

    return run


@pytest.mark.parametrize(
    ("method", "label", "reference"),
    [
        ("anova", "y", feature_selection.f_classif),
        ("anova", "amount", feature_selection.f_regression),
        ("chi_square", "y", feature_selection.chi2),
        ("point_biserial", "y", lambda X, y: np.abs([stats.pointbiserialr(y, X[name]) for name in X]).T),
        ("correlation", "amount", lambda X, y: np.abs([stats.pearsonr(X[name], y) for name in X]).T),
    ],
)
def test_scores_and_p_values_match_their_references(ranked, signal, method, label, reference):
    signal[NUMBERS] += 5
    table = ranked(signal, NUMBERS, label, method)
    assert table.score.is_monotonic_decreasing
    np.testing.assert_allclose(table.loc[NUMBERS, ["score", "p_value"]].T, reference(signal[NUMBERS], signal[label]))


def test_text_is_scored_by_its_contingency_table(ranked, penguins):
    counts = pd.crosstab(penguins.sex.fillna("unknown"), penguins.species)
    expected = stats.chi2_contingency(counts)
    chi_square = ranked(penguins, ["sex"], "species", "chi_square").loc["sex"]
    assert (chi_square.score, chi_square.p_value) == pytest.approx((expected.statistic, expected.pvalue))
    cramers_v = ranked(penguins, ["sex"], "species", "cramers_v").score["sex"]
    assert cramers_v == pytest.approx(stats.contingency.association(counts))


def test_mutual_information_knows_codes_from_the_plan_and_counts_what_gaps_tell(store, define, signal):
    signal["gapped"] = signal.noise.where(signal.y == 0)
    features = {"code": {"transform": "bin", "input": "rows.strong"}}
    define(signal, features, features=["code", "rows.strong", "rows.gapped"], label="y")
    scores, (X, y) = store.rank("t").table.set_index("column").score, store.fetch("t").xy()
    assert scores["code"] == pytest.approx(mutual_info_score(X.code, y))
    assert scores["strong"] == pytest.approx(feature_selection.mutual_info_classif(X[["strong"]], y)[0], abs=1e-3)
    assert scores["gapped"] == pytest.approx(stats.entropy([1, 3]))


def test_logistic_weights_are_those_of_standardized_columns(ranked, signal):
    expected = LogisticRegression().fit(scale(signal[NUMBERS]), signal.y).coef_[0]
    np.testing.assert_allclose(ranked(signal, NUMBERS, "y", "logistic").weight[NUMBERS], expected, rtol=1e-6)


def test_redundancy_names_the_column_that_is_repeated(ranked, signal):
    signal["twin"] = (signal.strong + signal.noise / 5).mask(signal.index % 7 == 0)
    last = ranked(signal, ["strong", "twin", "weak"], None, "redundancy").iloc[-1]
    assert (last.name, last.most_like) == ("twin", "strong")
    assert last.score == pytest.approx(signal.twin.corr(signal.strong))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_stepwise_selection_agrees_with_scikit_learns(ranked, signal, direction):
    signal["echo"] = signal.strong + signal.noise / 2
    X, y, folds = signal[[*NUMBERS, "echo"]], signal.amount, KFold(5, shuffle=True, random_state=0)
    table = ranked(signal, X, "amount", direction)
    selector = feature_selection.SequentialFeatureSelector(
        LinearRegression(), n_features_to_select=3, direction=direction, cv=folds, scoring="neg_mean_squared_error"
    )
    best = list(table.index[:3])
    assert set(best) == set(selector.fit(X, y).get_feature_names_out())
    error = np.square(cross_val_predict(LinearRegression(), X[best], y, cv=folds) - y).sum()
    baseline = sum(np.square(y[held] - y[fit].mean()).sum() for fit, held in folds.split(X))
    assert table.r2.iloc[2] == pytest.approx((baseline - error) / np.square(y - y.mean()).sum(), rel=1e-4)


@pytest.mark.parametrize("method", get_args(RankMethod))
def test_awkward_columns_give_valid_json_and_never_come_first(cli, define, signal, raw, method):
    rows = signal.assign(strong=signal.strong + 9, same=0.1, empty=np.nan, day=pd.Timestamp("2026-01-01"))
    define(
        rows, features=raw("same", "empty", "day", "strong"), label="y", sources={"rows": {"types": {"empty": "float"}}}
    )
    table = json.loads(cli("rank", "t", "--method", method, "--json").stdout, parse_constant=pytest.fail)["table"]
    assert table[0]["column"] == "strong"
    assert (table[-1]["column"], table[-1]["score"]) == ("day", None) and "date_parts" in table[-1]["note"]


def test_made_up_and_held_out_rows_are_not_scored(store, define, signal):
    signal["part"] = np.where(signal.index < 150, "train", "test")
    define(signal, features=["rows.strong"], label="y", split={"column": "part"}, resample="smote")
    assert store.rank("t", "correlation").table.r[0] == pytest.approx(signal.strong[:150].corr(signal.y[:150]))


def test_a_sample_is_stated_and_repeatable(store, define, signal, monkeypatch):
    monkeypatch.setattr(rank, "most_rows", lambda _: 50)
    define(signal, features=["rows.strong"], label="y")
    first, second = store.rank("t"), store.rank("t")
    assert first.notes == ["It rests on a random sample of 50 of the 200 rows (seed 0)."]
    assert first.table.equals(second.table)


def test_a_wrong_method_or_a_missing_label_is_refused(store, define, signal):
    define(signal, features=["rows.strong"])
    assert (*get_args(RankMethod), "permutation") == commands.METHODS
    with pytest.raises(FeatureStoreError, match="Did you mean 'anova'"):
        store.rank("t", "anove")
    with pytest.raises(FeatureStoreError, match="has no `label`"):
        store.rank("t")


def test_an_identifier_is_not_taken_for_the_best_column(ranked, signal):
    table = ranked(signal.assign(id=[f"u{n}" for n in range(200)]), ["id", "weak"], "y", "mutual_info")
    assert list(table.index) == ["weak", "id"] and "identifier" in table.note["id"]


def test_permutation_finds_what_a_model_loses_on_held_out_rows(store, cli, define, signal, raw):
    define(signal.rename(columns={"weak": "weak [m]"}), features=raw("noise", "weak [m]", "strong"), label="amount")
    table = store.rank("t", "permutation", model="linear").table
    # Shuffling a column whose term has the variance v adds 2v to the squared error.
    expected = [2 * np.var(term) / np.var(signal.amount) for term in (2 * signal.strong, signal.weak, 0)]
    assert table.column.tolist() == ["strong", "weak [m]", "noise"]
    assert table.score.tolist() == pytest.approx(expected, rel=0.25, abs=0.02)
    assert "rows.strong" in cli("rank", "t", "--method", "permutation", "--by", "raw", "--plot", "r.svg").stdout


@pytest.mark.parametrize("options", [{"method": "anova"}, {"method": "permutation", "model": "linear"}])
def test_scores_are_added_up_by_raw_column(store, define, signal, options):
    features = {
        "is": {"transform": "one_hot", "input": "rows.colour", "drop_first": True},
        "risk": {"transform": "target_encode", "input": "rows.count"},
        "sum": {"transform": "formula", "expr": "rows.strong + rows.weak"},
    }
    define(signal, features, features=[*features, "rows.weak"], label="amount")
    each, summed = (store.rank("t", by=by, **options).table.set_index("column").score for by in ("column", "raw"))
    expected = {
        "rows.colour": each["is_green"] + each["is_red"],
        "rows.count": each["risk"],
        "rows.strong": each["sum"] / 2,
        "rows.weak": each["sum"] / 2 + each["weak"],
    }
    assert summed.to_dict() == pytest.approx(expected) and summed.is_monotonic_decreasing


def test_history_counts_for_the_column_that_it_aggregates(store, define):
    timed = {"key": "id", "time": "at"}
    define(
        "id,at,y\na,2026-01-05,1.5\nb,2026-01-05,2.5\nc,2026-01-05,2\n",
        {"spent": {"transform": "aggregate", "input": "paid.amount", "agg": "sum", "window": "7d"}},
        tables={"paid": "id,at,amount\na,2026-01-01,1\nb,2026-01-04,2\n"},
        sources={"rows": timed, "paid": timed},
        label="y",
    )
    assert store.rank("t", "correlation", by="raw").table.column.tolist() == ["paid.amount"]
