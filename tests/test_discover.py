import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from featurestore import FeatureStore
from featurestore.analysis.discovery.search import _p_value
from featurestore.errors import DataError, DefinitionError, NotFoundError, UnsuitableError

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
RARE = "baby's\nfood"


def shop():
    """A visit's label says whether its customer bought from one rare category in the 28 days before."""
    random = np.random.default_rng(0)
    kinds = [RARE, *(f"kind {number}" for number in range(1, 30))]
    products = pd.DataFrame({"product": range(60), "kind": kinds * 2})

    def events(count, first_day):
        times = START + pd.to_timedelta(random.integers(first_day * 24, 200 * 24, count), "h")
        return pd.DataFrame({"customer": random.integers(0, 80, count), "at": times})

    shares = np.array([0.5, *[1] * 29] * 2)
    sales = events(16_000, 0).assign(product=random.choice(60, 16_000, p=shares / shares.sum()))
    visits = events(1_200, 30).sort_values("at", ignore_index=True)
    pairs = visits.reset_index().merge(sales[sales["product"] % 30 == 0], on="customer")
    recent = pairs[(pairs.at_y < pairs.at_x) & (pairs.at_y >= pairs.at_x - 28 * DAY)]
    return visits.assign(y=visits.index.isin(recent["index"])), sales, products


def open_shop(folder, visits, sales, products):
    store = FeatureStore(folder / ".featurestore")
    sources = {
        "visits": {"data": visits, "key": "customer", "time": "at"},
        "sales": {"data": sales, "key": "customer", "time": "at"},
        "products": {"data": products, "key": "product"},
    }
    split = {"method": "time", "test": "2024-06-15"}
    store.register({"sources": sources, "training_sets": {"t": {"source": "visits", "label": "y", "split": split}}})
    return store


def table(rows=600, seed=0):
    random = np.random.default_rng(seed)
    debt, income = np.exp(random.normal(size=(2, rows)))
    return {"debt": debt, "net income": income, "town": random.choice(list("abcdef"), rows)}


def test_a_signal_two_joins_away_is_found_and_the_test_rows_have_no_say(tmp_path):
    visits, sales, products = shop()
    store = open_shop(tmp_path / "a", visits, sales, products)
    found = store.discover("t", "found.yaml", max=2, plot="found.png")

    assert store.list("features") == []
    assert (tmp_path / "found.png").stat().st_size
    store.register("found.yaml")
    X, y = store.fetch("t_plus").xy("test")
    assert len(X.columns) <= 2
    assert max(abs(stats.spearmanr(X[name].fillna(1e12), y).statistic) for name in X) > 0.8
    assert "products.kind" in found.definitions
    assert "Found by discover for t. It added" in found.definitions

    is_test = visits["at"] >= "2024-06-15"
    changed = sales.assign(product=sales["product"].where(sales["at"] < "2024-06-15", 7))
    other = open_shop(tmp_path / "b", visits.assign(y=visits.y ^ is_test), changed, products)
    assert other.discover("t", max=2).definitions == (tmp_path / "found.yaml").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_get_no_proposal(store, define, seed):
    y = np.random.default_rng(100 + seed).random(300) < 0.4
    define(table(300, seed) | {"y": y}, label="y", split="random", features=["rows.debt"][: seed % 2])
    found = store.discover("t", "found.yaml", seed=seed)
    assert (found.features, found.training_set) == ([], None)
    assert all(line.startswith("#") for line in found.definitions.splitlines())


def test_a_ratio_is_found_for_a_quantity_and_the_same_seed_gives_the_same_file(store, define):
    rows = table()
    y = np.tanh(3 * np.log(rows["debt"] / rows["net income"]))
    define(rows | {"y": y}, label="y", split="random", features=["rows.debt", "rows.net income"])
    found = store.discover("t", "found.yaml", max=1, seed=3)
    assert found.features in (["debt_per_net_income"], ["net_income_per_debt"])
    store.register("found.yaml")
    assert store.discover("t", "found.yaml", max=1, seed=3).definitions == found.definitions


def test_the_command_serves_many_classes_and_reports_its_sample(define, cli):
    rows = table()
    define(rows | {"y": [{"a": "x", "b": "y"}.get(town, "z") for town in rows["town"]]}, label="y", split="random")
    found = json.loads(cli("discover", "t", "--sample", 300, "--max", 6, "--json").stdout)
    assert (found["metric"], found["before"], found["after"]) == ("roc_auc_ovr", 0.5, 1)
    assert found["features"][0].startswith("town")
    assert any("sample of 300" in note for note in found["notes"])


def test_a_row_that_arrives_late_offers_only_the_columns_known_in_time(store, define):
    rows = table()
    at = START + np.arange(600) * DAY
    rows |= {"at": at, "closed": at + DAY, "y": rows["debt"] > 1}
    define(rows, sources={"rows": {"time": "at", "available": "closed"}}, label="y", split="time")
    found = store.discover("t", max=1)
    assert "rows.debt" not in set(found.table.feature)
    assert any("--known" in note for note in found.notes)
    assert store.discover("t", max=1, known="debt").features == ["rows.debt"]


def test_timed_rows_aggregate_an_untimed_source_only_if_asked(store, define):
    counts = np.random.default_rng(0).integers(1, 6, 400)
    rows = {"user": range(400), "at": START + np.arange(400) * DAY, "y": counts > 3}
    sources = {"rows": {"time": "at"}, "notes": {"key": "user"}}
    define(rows, tables={"notes": {"user": np.repeat(range(400), counts)}}, sources=sources, label="y", split="time")
    assert store.discover("t", max=1).features == []
    assert store.discover("t", max=1, untimed=True).features == ["notes_count"]


def test_a_spent_budget_ends_the_search_and_says_so(store, define):
    rows = table()
    define(rows | {"y": rows["debt"]}, label="y")
    assert "The search stopped at its budget, with the best so far." in store.discover("t", budget=1e-6).notes


def test_rows_that_err_together_count_once():
    gains = np.array([0.3, -0.1, 0.5, 0.2, 0.1])
    expected = stats.ttest_1samp(gains, 0, alternative="greater").pvalue
    assert _p_value(np.repeat(gains, 20), np.repeat(range(5), 20)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rows", "settings", "options", "error", "message"),
    [
        (table(), {"features": ["rows.debt"]}, {}, UnsuitableError, "needs a `label`"),
        (table(40), {"label": "debt"}, {}, DataError, "needs 100 train rows"),
        ({"y": np.arange(200.0)}, {"label": "y"}, {}, DataError, "nothing to search"),
        (table(), {"label": "debt"}, {"exclude": "twon"}, NotFoundError, "Did you mean"),
        (table(), {"label": "debt"}, {"budget": "soon"}, DefinitionError, "not a duration"),
        (table(), {"label": "debt"}, {"output": "mine.yaml"}, DataError, "discover did not write it"),
    ],
)
def test_what_cannot_be_searched_is_refused(store, define, tmp_path, rows, settings, options, error, message):
    (tmp_path / "mine.yaml").write_text("features: {}")
    define(rows, **settings)
    with pytest.raises(error, match=message):
        store.discover("t", **options)


@pytest.mark.slow
def test_the_search_is_logged_to_the_run_of_the_build(store, define):
    from mlflow import MlflowClient

    rows = table()
    define(rows | {"y": rows["debt"]}, label="y")
    tracked = FeatureStore(store.path, tracking="on")
    tracked.discover("t", max=1)
    logged = MlflowClient(tracked.tracking_uri).list_artifacts(tracked.build("t").mlflow_run, "analyses")
    assert [each.path for each in logged] == ["analyses/discover"]


def test_a_set_with_no_features_can_be_audited_like_any_other(define, cli):
    define(table(), label="debt", split="random")
    for command in ("build t", "show t", "list sets", "lineage t", "verify t", "diff t t", "report -o page.html"):
        cli(*command.split())
    assert json.loads(cli("list", "features", "--json").stdout) == []
