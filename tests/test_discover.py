import json
from contextlib import closing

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


def test_a_few_giant_keys_do_not_hide_a_great_gain(store):
    random = np.random.default_rng(0)
    size = np.append(random.uniform(5, 50, 38), [2_000, 3_000])
    shops, weeks = np.tile(np.arange(40), 30), np.repeat(np.arange(30), 40)
    rows = pd.DataFrame({"shop": shops, "at": START + weeks * 7 * DAY, "floor": size[shops]})
    rows["sales"] = rows["floor"] * random.normal(1, 0.1, len(rows))
    sources = {"rows": {"data": rows, "key": "shop", "time": "at"}}
    store.register({"sources": sources, "training_sets": {"t": {"source": "rows", "label": "sales", "split": "time"}}})
    found = store.discover("t", max=1)
    assert found.features and found.summary["after"] > 0.9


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


def test_a_timed_source_is_looked_up_though_it_shares_a_column_with_the_rows(store, define):
    random, at = np.random.default_rng(0), START + np.arange(600) * DAY
    reports = {"site": ["a"] * 600, "at": at - DAY / 2, "year": at.astype(str), "rain": random.random(600)}
    rows = {"site": ["a"] * 600, "at": at, "year": [2024] * 600, "y": reports["rain"] > 0.5}
    sources = {"rows": {"time": "at"}, "reports": {"key": "site", "time": "at"}}
    define(rows, tables={"reports": reports}, sources=sources, label="y", split="time")
    assert store.discover("t", max=1).features == ["reports_rain"]


def trips(count=2_400):
    """Each line always goes to one town, which is recorded late. A trip is slow while its town is having a bad day."""
    random = np.random.default_rng(0)
    line, at = random.integers(0, 60, count), START + np.arange(count) * DAY / 80
    slow = (random.random((3, count)) < 0.5)[line % 3, np.arange(count) // 160]
    return {"id": range(count), "line": [f"line {each}" for each in line], "at": at, "ended": at + DAY / 200} | {
        "town": np.array(["x", "y", "z"])[line % 3],
        "slow": slow,
    }


@pytest.mark.parametrize("refresh", [None, "live"])
def test_a_category_that_comes_late_is_read_from_the_last_row_that_foretells_it(store, define, refresh):
    source = {"time": "at", "available": "ended", "id": "id", "key": "line", "refresh": refresh}
    define(rows := trips(), sources={"rows": source}, label="slow", split="time")
    found = store.discover("t", "found.yaml", max=1)
    assert found.features[0].startswith("rows_by_last_town_slow")
    store.register("found.yaml")
    assert_served_as_built(store, "t_plus", {"id": rows["id"][-1], "line": rows["line"][-1], "at": str(rows["at"][-1])})


def assert_served_as_built(store, name, request):
    """The `request` is for the set's last row."""
    built = store.fetch(name)
    expected = built.to_arrow().select(built.features).to_pylist()[-1]
    store.publish(name, at=str(request["at"]))
    with closing(store.online(name)) as online:
        assert online.get(request).features == pytest.approx(expected)


def test_a_found_set_on_a_grid_is_verified_and_served_live(store):
    _, sales, products = shop()
    keen = sales[(sales.customer < 40) | (sales["product"] % 30 > 9)].reset_index(names="id")
    sources = {
        "sales": {"data": keen, "key": "customer", "time": "at", "id": "id", "refresh": "live"},
        "products": {"data": products, "key": "product"},
        "grid": {"keys_of": "sales", "every": "7d", "start": "2024-02-01"},
    }
    features = {
        "kind_of": {"transform": "lookup", "input": "products.kind"},
        "buys": {
            "transform": "outcome",
            "input": "sales.product",
            "agg": "any",
            "within": "7d",
            "where": "product < 9",
        },
    }
    training_set = {"source": "grid", "label": "buys", "keep": ["customer", "at"], "split": "time"}
    store.register({"sources": sources, "features": features, "training_sets": {"t": training_set}})
    found = store.discover("t", "found.yaml", max=3)
    assert not any(name.startswith("grid_") for name in found.table.feature)  # a grid's history cannot be served

    store.register("found.yaml")
    last = store.fetch("t_plus").to_arrow().select(["customer", "at"]).to_pylist()[-1]
    assert store.verify("t_plus").ok
    assert_served_as_built(store, "t_plus", last)


@pytest.mark.parametrize("heavy", ["debt", "net income"])
def test_the_rows_that_weigh_most_decide(store, define, heavy):
    rows, is_heavy = table(900), np.arange(900) % 3 == 0
    (light,) = {"debt", "net income"} - {heavy}
    y = np.where(is_heavy, rows[heavy], rows[light]) > 1
    define(rows | {"y": y, "w": np.where(is_heavy, 100.0, 1)}, label="y", weight="w", split="random")
    found = store.discover("t", "found.yaml", max=1)
    assert found.features == [f"rows.{heavy}"]
    assert "rows.w" not in set(found.table.feature)
    assert f"rows.{heavy} added" in found.definitions
    store.register("found.yaml")
    assert store.fetch("t_plus").features == [heavy]


def test_what_only_tells_groups_apart_is_not_proposed_for_a_set_split_by_group(store, define):
    random, patient = np.random.default_rng(0), np.repeat(range(300), 5)
    rows = {
        "patient": patient.astype(str),
        "height": random.random(300)[patient],
        "y": random.random(300)[patient] < 0.5,
    }
    define(rows, label="y", split="random")
    assert store.discover("t", max=1).features
    define(rows, label="y", split={"method": "random", "by": "patient"})
    assert store.discover("t", max=1).features == []
    define(rows | {"y": rows["height"] > 0.5}, label="y", split={"method": "random", "by": "patient"})
    assert store.discover("t", max=1).features == ["rows.height"]


def test_a_set_that_is_only_in_a_draft_is_searched(store, define, cli, tmp_path):
    rows = table()
    define(rows | {"y": rows["debt"]}, label="net income")
    (tmp_path / "ideas.yaml").write_text("training_sets: {idea: {source: rows, label: y}}")
    cli("--draft", "ideas.yaml", "discover", "idea", "--max", 1, "-o", "found.yaml")
    assert [each["name"] for each in store.list("sets")] == ["t"]
    store.register("found.yaml")
    assert store.fetch("idea_plus").features == ["debt"]


def test_a_sample_of_the_events_is_enough_to_find_a_rare_category(tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.analysis.discovery.reach._MOST_EVENTS", 4_000)
    found = open_shop(tmp_path, *shop()).discover("t", max=1)
    assert "baby" in found.features[0]


@pytest.mark.parametrize(("refresh", "is_tried"), [(None, True), ("live", False)])
def test_earlier_outcomes_are_not_tried_where_they_could_not_be_served(store, define, refresh, is_tried):
    users = np.random.default_rng(0).integers(0, 40, 400)
    rows = {"id": range(400), "user": users, "at": START + np.arange(400) * DAY / 4}
    again = {"again": {"transform": "outcome", "input": "rows.user", "agg": "any", "within": "7d"}}
    sources = {"rows": {"key": "user", "time": "at", "id": "id", "refresh": refresh}}
    define(rows, again, sources=sources, label="again", split="time", features=[])
    assert ("rows_again_mean" in set(store.discover("t", max=1).table.feature)) == is_tried
