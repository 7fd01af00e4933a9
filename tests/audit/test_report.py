import json
import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.audit.report.histograms import histogram
from featurestore.errors import DataError
from featurestore.expr import column
from tests.browser import browser  # noqa: F401

MARKUP = "</script><img src=x onerror=\"document.title='hit'\"><!-- $data &amp;"
ROWS = {"x": [1.0, 2.0, 9.0, None], MARKUP: [MARKUP, "b", "b", "__proto__"]}


def features(strategy):
    return {
        "filled": {"transform": "impute", "input": "rows.x", "strategy": strategy},
        "z": {"transform": "standardize", "input": "filled", "description": MARKUP, "owner": MARKUP, "tags": [MARKUP]},
        "n": {"transform": "count_encode", "input": f"rows.{MARKUP}"},
        "is": {"transform": "one_hot", "input": f"rows.{MARKUP}"},
    }


@pytest.fixture
def builds(built, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_AUTHOR", MARKUP)
    return [built(ROWS, features(strategy), features=["z", "n", "is"]) for strategy in ("median", "mean")]


def data_of(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def versions_of(data, name):
    return next(each for each in data["definitions"] if each["name"] == name)["versions"]


def events_of(data, name):
    return [event for event in data["events"] if event["name"] == name]


@pytest.fixture
def content(store):
    return lambda: data_of(store.report("report.html"))


@pytest.fixture
def returns(store, built):
    """Builds a set of 20 daily orders, 10 from each of two customers, whose label looks 2 days ahead and waits 1.

    The last 3 are immature. Test starts on the 11th, so those of the 9th and the 10th are purged.
    """

    def build(window="30d", description="Spend over 30 days"):
        at = [datetime(2024, 1, day, tzinfo=UTC) for day in range(1, 21)]
        spend = {"transform": "aggregate", "input": "rows.amount", "agg": "sum", "window": window}
        again = {"transform": "outcome", "input": "rows.amount", "agg": "sum", "within": "2d", "settle": "1d"}
        return built(
            {"customer": ["ann", "ann", "bob", "bob"] * 5, "at": at, "amount": [*map(float, range(20))]},
            {"spend": spend | {"description": description}, "again": again},
            sources={"rows": {"key": "customer", "time": "at", "checks": {"at": {"fresher_than": "100000d"}}}},
            features=["spend"],
            label="again",
            split={"method": "time", "test": "2024-01-11"},
        )

    return build


def test_the_page_holds_each_version_with_its_changes_and_fits(builds, cli, tmp_path):
    cli("report", "-o", "report.html")
    data = data_of(tmp_path / "report.html")
    filled = next(each for each in data["definitions"] if each["name"] == "filled")
    assert events_of(data, "filled")[0]["changes"] == [{"name": "strategy", "before": "median", "after": "mean"}]
    assert [version["fits"][0]["values"] for version in filled["versions"]] == [[["value", 2]], [["value", 4]]]
    assert sum(filled["versions"][0]["fits"][0]["histograms"][0]["splits"][0]["counts"]) == 4
    assert [build["build"] for build in data["builds"]] == builds[::-1]
    assert "<img" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_damaged_build_is_reported_and_the_rest_is_still_shown(store, builds):
    (store.path / store.show(builds[0])["manifest"]).write_text("{}")
    assert ["error" in build for build in data_of(store.report("report.html"))["builds"]] == [False, True]


def test_a_missing_folder_is_refused(store, define):
    define("x\n1\n", features=["rows.x"])
    with pytest.raises(DataError, match="there is no folder"):
        store.report("absent/report.html")


def test_an_old_version_has_its_own_words_and_sentence(store, returns, content):
    returns()
    returns("14d", "Spend over 14 days")
    sentence = "The sum of rows.amount for the row's customer over the {} days before the row's time."
    expected = [(f"Spend over {days} days", sentence.format(days)) for days in (30, 14)]
    for found in (versions_of(content(), "spend"), [store.show("spend@1"), store.show("spend")]):
        assert [(each["description"], each["computes"]) for each in found] == expected


def test_history_of_a_feature_is_worded_with_the_key_of_the_source_behind_it(store, define):
    features = {
        "large": {"transform": "formula", "expr": "sales.amount > 1"},
        "share": {"transform": "aggregate", "input": "large", "agg": "mean"},
    }
    define(
        "shop\n1\n",
        features,
        tables={"sales": "shop,amount\n1,2\n"},
        sources={"sales": {"key": "shop"}},
        features=["share"],
    )
    assert store.show("share")["computes"] == "The mean of large for the row's shop."


def test_history_gives_the_default_of_a_setting_that_was_left_out(define, content):
    scaled = {"transform": "min_max", "input": "rows.x"}
    define(ROWS, {"s": scaled}, label="rows.x", features=[], split=None)
    define(
        ROWS, {"s": scaled | {"range": [0, 2]}}, label="rows.x", features=[], split={"method": "random", "test": 0.5}
    )
    data = content()
    assert events_of(data, "s")[0]["changes"] == [{"name": "range", "before": [0, 1], "after": [0, 2]}]
    assert events_of(data, "t")[0]["changes"] == [{"name": "split.test", "before": 0.2, "after": 0.5}]
    assert versions_of(data, "s")[0]["defaults"] == {"range": [0, 1]}


def test_a_fit_is_whole_and_its_numbers_have_names(built, content):
    rows = {"c": [f"c{n:03}" for n in range(104)], "a": [*map(float, range(104))], "b": [*range(104, 0, -1)]}
    features = {
        "risk": {"transform": "target_encode", "input": "rows.c", "folds": 2},
        "z": {"transform": "max_abs", "input": ["rows.a", "rows.b"]},
        "pc": {"transform": "pca", "input": "z", "components": 1},
        "usual": {"transform": "group", "input": "rows.a", "by": "rows.c"},
    }
    built(rows | {"y": [0, 1] * 52}, features, label="y")
    data = content()
    risk, z, pc, usual = (versions_of(data, name)[0]["fits"][0] for name in features)
    assert [row[0] for row in risk["tables"][0]["rows"]] == rows["c"]
    assert [name for name, _ in risk["glossary"]] == ["value", "without_fold_N", "prior"]
    assert (z["tables"][0]["columns"], z["tables"][0]["rows"]) == (["input", "scale"], [["a", 103], ["b", 104]])
    assert pc["tables"][0]["columns"] == ["input", "mean", "scale", "loadings 1"]
    assert {row[0]: row[-1] for row in pc["tables"][0]["rows"]} == pytest.approx({"z_a": 0.5**0.5, "z_b": -(0.5**0.5)})
    assert usual["tables"][0]["columns"] == ["rows.c", "mean"]


def test_a_table_past_the_pages_room_is_cut_and_says_where_the_rest_is(store, built, content, monkeypatch):
    monkeypatch.setattr("featurestore.audit.report.fits._MOST_CELLS", 0)
    built({"c": [*range(1500)]}, {"n": {"transform": "count_encode", "input": "rows.c"}})
    (table,) = versions_of(content(), "n")[0]["fits"][0]["tables"]
    assert (len(table["rows"]), table["count"]) == (1000, 1500)
    assert (store.path / table["file"]).is_file()


def test_gains_belong_to_the_versions_that_discover_measured(store, define, content):
    noise, strong = np.random.default_rng(0).normal(size=(2, 600))
    define({"noise": noise, "strong": strong, "y": strong > 0}, label="y")
    store.discover("t", "found.yaml")
    store.register("found.yaml")
    store.register({"training_sets": {"t_plus": store.show("t_plus")["settings"] | {"keep": ["rows.noise"]}}})
    measured, edited = (version["gains"] for version in versions_of(content(), "t_plus"))
    assert "strong" in measured[0]["name"] and measured[0]["gain"] > 0.4
    assert measured[0]["score"] == pytest.approx(0.5 + measured[0]["gain"], abs=2e-4)
    assert edited == []


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        (["b", "a", "b", None], "string", {"labels": ["b", "a"], "counts": [2, 1], "missing": 1}),
        ([1, 0, 1], "int", {"labels": ["0", "1"], "counts": [1, 2]}),
        (list(range(40)), "int", {"edges": list(range(0, 41, 2)), "counts": [2] * 20}),
        ([0.1, 0.3], "float", {"edges": [n / 100 for n in range(10, 32)], "counts": [1, *[0] * 19, 1]}),
        ([1.7e9 + 0.5, 1.7e9 + 172], "float", {"edges": [1.7e9 + 10 * n for n in range(19)]}),
        ([-1e308, 1e308], "float", {"counts": [1, *[0] * 19, 1]}),
        ([1.0, 1 + 2**-52], "float", {"counts": [2]}),
        ([*map(float, range(240)), 1e6], "float", {"range": [0, 1e6], "counts": [10] * 24}),
        ([date(1970, 1, 1) + timedelta(n) for n in range(9)], "date", {"edges": [86_400 * n for n in range(10)]}),
        ([None, None], "float", {"counts": [], "missing": 2}),
    ],
)
def test_histograms_count_every_value_between_round_edges(values, type, expected):
    array = pa.chunked_array([values], pa.float64() if type == "float" else None)
    found = histogram(array, column("x", type), {"train": np.arange(len(values))})
    assert {name: (found | found["splits"][0])[name] for name in expected} == expected


def test_splits_are_counted_apart_on_the_same_bins(built, content):
    rows = {"x": [0.0, 0.5, 29.5, None], "part": ["train", "train", "test", "test"]}
    built(rows, {"same": {"transform": "formula", "expr": "rows.x + 0"}}, split={"column": "part"})
    (chart,) = versions_of(content(), "same")[0]["fits"][0]["histograms"]
    assert chart["edges"] == list(range(31))
    assert chart["splits"] == [
        {"name": "train", "rows": 2, "missing": 0, "counts": [2, *[0] * 29]},
        {"name": "test", "rows": 2, "missing": 1, "counts": [*[0] * 29, 1]},
    ]


@pytest.fixture
def open_report(browser, store, tmp_path):  # noqa: F811
    """Opens the store's report. An error in the page, or any request but for the page itself, fails the test."""
    page, faults, url = browser.new_page(), [], (tmp_path / "report.html").as_uri()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))

    def open(address=""):
        store.report(tmp_path / "report.html")
        page.goto(url + address)
        return page

    yield open
    page.close()
    assert faults == []


def visit(page, address):
    page.goto(page.url.partition("#")[0] + address)


def card(page, name):
    return page.locator("section", has=page.get_by_role("heading", name=name))


def heading(page, text):
    page.get_by_role("heading", name=text, exact=True, level=1).wait_for()


@pytest.mark.slow
def test_markup_stays_text_in_every_view(builds, open_report):
    page = open_report()
    for tab, count in (("Catalogue", 6), ("Lineage", 10), ("Builds", 2)):
        page.get_by_role("navigation").get_by_text(tab).click()
        page.locator("nav a[aria-current]", has_text=tab).wait_for()
        assert page.locator(".results a").count() == count
        for item in page.locator(".results a").all():
            item.click()
            item.and_(page.locator("[aria-current]")).wait_for()
            assert (page.locator("img").count(), page.locator("h1").count()) == (0, 1)
    visit(page, "#catalogue/feature/z")
    heading(page, "z")
    assert page.locator(".lead").first.text_content() == MARKUP
    assert page.title() != "hit"


@pytest.mark.slow
def test_history_fits_and_lineage_can_be_followed_by_clicking(builds, open_report):
    page = open_report()
    heading(page, "filled")
    assert (page.locator("del").text_content(), page.locator("ins").text_content()) == ("median", "mean")
    assert page.locator(".fit > dl dd").text_content() == "4"
    page.get_by_label("Version").select_option("1")
    page.get_by_text("Fitted for t@1").wait_for()
    assert page.locator(".fit > dl dd").text_content() == "2"
    page.get_by_text("Whole graph").click()
    heading(page, "filled@1")
    page.locator(".graph a.build").click()
    page.get_by_text("Details").click()
    page.get_by_text("rows.parquet").wait_for()
    heading(page, builds[0])


@pytest.mark.slow
def test_a_build_shows_its_registered_models(store, builds, open_report, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path / 'mlflow.db'}")
    client = pytest.importorskip("mlflow").MlflowClient(uri, uri)
    run = client.create_run("0").info.run_id
    client.create_registered_model("churn")
    client.create_model_version("churn", str(tmp_path), run)
    FeatureStore(store.path, tracking="on").link(builds[1], run)
    assert store.diff(builds[0], "models:/churn/1")["causes"] == ["definition"]
    page = open_report()
    page.get_by_role("navigation").get_by_text("Builds").click()
    page.get_by_role("table").get_by_text("models:/churn/1").click()
    heading(page, "models:/churn/1")
    assert page.locator(".graph a.source").count() == 1


@pytest.mark.slow
def test_a_thousand_features_stay_searchable(built, open_report):
    many = {f"f{n}": {"transform": "formula", "expr": f"rows.x + {n}", "tags": [f"tag{n % 10}"]} for n in range(1000)}
    built(ROWS, many)
    page = open_report()
    assert page.locator(".results a").count() == 100
    page.locator("aside input").fill("f99 tag7")
    assert page.locator(".results b").all_text_contents() == ["f997"]
    page.get_by_role("navigation").get_by_text("Lineage").click()
    page.locator(".graph a", has_text="985 more").click()
    assert page.locator(".graph a.feature").count() == 115


@pytest.mark.slow
def test_a_store_with_no_builds_gives_a_page(define, open_report):
    define("x\n1\n", features=["rows.x"])
    page = open_report()
    page.get_by_role("link", name="Builds", exact=True).click()
    page.get_by_text("There is nothing here yet.").wait_for()
    assert page.locator("article").text_content() == "There is nothing here yet."


@pytest.mark.slow
def test_a_fit_is_labelled_searchable_and_true_near_large_numbers(built, open_report):
    rows = {
        "c": [f"c{n % 104:03}" for n in range(2080)],
        "x": [None, *(1.7e9 + n % 173 for n in range(2079))],
        "y": [0, 1, 1, 0, 1] * 416,
        "part": ["train"] * 1560 + ["test"] * 520,
    }
    features = {
        "risk": {"transform": "target_encode", "input": "rows.c"},
        "x": {"transform": "formula", "expr": "rows.x + 0"},
    }
    built(rows, features, label="y", split={"column": "part"})
    page = open_report("#catalogue/feature/x")
    assert page.locator(".legend > span").all_text_contents()[:2] == ["train 1,560 rows", "test 520 rows"]
    assert page.locator(".bins path").count() == 2 and page.locator(".scale span").last.text_content() == "0%"
    assert page.locator(".bins title").last.text_content().startswith("1700000170 to under 1700000180\ntrain: 27 rows")
    assert "Missing: <0.1% of train, 0% of test." in page.locator("figure").text_content()
    visit(page, "#catalogue/feature/risk")
    heading(page, "risk")
    assert page.locator(".fit tbody tr").count() == 104
    assert "Learned without the train rows of fold N" in page.locator(".glossary").text_content()
    page.locator(".fit .scroll").evaluate("box => box.scrollTop = 900")
    assert page.locator(".fit th").first.bounding_box()["y"] == pytest.approx(
        page.locator(".fit .scroll").bounding_box()["y"], abs=1
    )
    page.get_by_label("Search rows").fill("C103")
    assert page.locator(".fit tbody td:first-child").all_text_contents() == ["c103"]


@pytest.mark.slow
def test_a_columns_lineage_is_all_that_the_command_gives_with_whole_labels(store, define, open_report):
    names = [f"customer_lifetime_{kind}_spending_total" for kind in ("online", "instore", "refund")]
    features = {name: {"transform": "log", "input": "rows.x"} for name in names}
    for checks in ({"min": 0}, {"min": -1}, {"min": -2}):
        define({"x": [1.0, 2.0]}, features, sources={"rows": {"checks": {"x": checks}}})
        if checks != {"min": -1}:
            store.build("t")
    page = open_report("#lineage/column%3Arows%403.x")
    expected = [node["label"] for node in store.lineage("rows.x", downstream=True)["nodes"]]
    assert len(expected) == 17
    assert sorted(page.locator(".graph a:not(.source) text:not(.kind)").all_text_contents()) == sorted(expected)
    fits = "box => box.lastChild.getBBox().width < box.firstChild.getBBox().width"
    assert all(box.evaluate(fits) for box in page.locator(".graph a").all())
    visit(page, f"#catalogue/feature/{names[0]}/2")
    heading(page, names[0])
    assert card(page, "Used by").locator("td").all_text_contents() == ["t@2 (not current)", "as a feature", "not built"]


@pytest.mark.slow
def test_search_finds_plurals_and_history_and_the_keyboard_reaches_everything(store, define, open_report):
    filler = {f"f{n}": {"transform": "log", "input": "rows.x"} for n in range(30)}
    define(ROWS, filler | {"origin_delay": {"transform": "log", "input": "rows.x"}})
    store.register(
        {"features": {"origin_delay": {"transform": "max_abs", "input": "rows.x"}}}, message="At the airport"
    )
    page = open_report()
    page.set_viewport_size({"width": 400, "height": 700})
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.locator(":focus").text_content() == "f0"
    page.mouse.wheel(0, 5000)
    page.locator("aside input").fill("airport delays")
    page.keyboard.press("Enter")
    heading(page, "origin_delay")
    assert 0 <= page.locator("h1:focus").bounding_box()["y"] < 50
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.get_by_text("The natural logarithm of rows.x.", exact=True).wait_for()
    assert page.locator(":focus").input_value() == "1"
    assert page.evaluate("document.documentElement.scrollWidth") == 400


@pytest.mark.slow
def test_loosely_written_links_find_their_pages(store, builds, open_report):
    store.promote(builds[0], "prod")
    page = open_report()
    for address, expected, version in [
        ("#catalogue/feature/filled/", "filled", "2"),
        (f"#builds/{builds[0][:8]}", builds[0], None),
        ("#catalogue/feature/filled@1", "filled", "1"),
        ("#lineage/feature%3Az%4", "z", None),
        ("#t@prod", "t", "1"),
        ("#builds/t@prod/", builds[0], None),
        ("#catalogue/feature/filled/9", "Not found", None),
        ("#lineage/filled@1", "filled@1", None),
        ("#catalogue/feature/%E2%82", "Not found", None),
    ]:
        visit(page, address)
        heading(page, expected)
        assert not version or page.get_by_label("Version").input_value() == version


@pytest.mark.slow
def test_a_functions_new_code_is_told_in_words(define, open_report, tmp_path):
    for factor in (2, 30):
        (tmp_path / "scaled.py").write_text(f"def times(x):\n    return x * {factor}\n")
        define(ROWS, {"f": {"transform": "python", "input": "rows.x", "function": "scaled:times"}})
    assert "The code of scaled:times changed." in open_report().locator(".history li").first.text_content()


@pytest.mark.slow
def test_what_is_live_a_labels_timeline_and_erasures_are_shown(store, returns, open_report):
    first = returns()
    store.promote(first, "old")
    store.promote(second := returns("14d"), "prod", message="Launch")
    for day in (21, 22):
        store.publish(second, f"2024-01-{day}")
    page = open_report("#catalogue/set/t")
    assert page.locator(".title .badge").all_text_contents() == ["set", "live", "t@prod"]
    assert (
        f"published from {second} to the embedded store, and refreshed 1 time"
        in page.locator(".history").text_content()
    )
    assert page.locator(".timeline li").all_inner_texts() == [
        "features\nlook back over 14 days",
        "the row's time",
        "label window\n2 days, read by again",
        "settling\n1 day for late rows and corrections",
        "label known",
    ]
    assert [text[:6] for text in card(page, "timeline").locator("dd").all_text_contents()] == ["3 rows", "2 rows"]
    visit(page, "#live")
    heading(page, "Live")
    assert page.locator("section dd:first-of-type").all_text_contents() == [second, second, first]
    assert "2024-01-22 00:00 UTC" in page.locator("section").first.text_content()
    store.erase("rows", "ann", message="Request 7")
    open_report("#erasures").reload()
    assert "“Request 7”" in card(page, "Erasure 1").text_content()
    # Of ann's 10 rows, two were purged and one was immature.
    assert page.locator("tbody td").all_text_contents() == [second, "t@2", "7", first, "t@1", "7"]
    assert '"ann"' not in page.content()


@pytest.mark.slow
def test_a_discovered_features_gain_is_shown(define, open_report):
    words = "Found by discover for t. It added 0.0213 to roc_auc on the folds, making 0.6410."
    define(ROWS, {"f": {"transform": "log", "input": "rows.x", "description": words}})
    assert card(open_report(), "discover").locator("td").all_text_contents() == ["f", "+0.0213", "0.6410"]
