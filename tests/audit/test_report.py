import json
import re
import shutil

import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.audit.report.fits import histogram
from featurestore.errors import DataError
from featurestore.expr import column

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


def test_the_page_holds_each_version_with_its_changes_and_fits(builds, cli, tmp_path):
    cli("report", "-o", "report.html")
    data = data_of(tmp_path / "report.html")
    filled = next(each for each in data["definitions"] if each["name"] == "filled")
    assert filled["history"][0]["changes"] == [{"name": "strategy", "before": "median", "after": "mean"}]
    assert [version["fits"][0]["parameters"] for version in filled["versions"]] == [{"value": 2}, {"value": 4}]
    assert sum(filled["versions"][0]["fits"][0]["histograms"][0]["counts"]) == 4
    assert [build["build"] for build in data["builds"]] == builds[::-1]
    assert "<img" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_damaged_build_is_reported_and_the_rest_is_still_shown(store, builds):
    (store.path / store.show(builds[0])["manifest"]).write_text("{}")
    assert ["error" in build for build in data_of(store.report("report.html"))["builds"]] == [False, True]


def test_a_missing_folder_is_refused(store, define):
    define("x\n1\n", features=["rows.x"])
    with pytest.raises(DataError, match="there is no folder"):
        store.report("absent/report.html")


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        (["b", "a", "b", None], "string", {"labels": ["b", "a"], "counts": [2, 1], "missing": 1}),
        ([1, 0, 1], "int", {"labels": ["0", "1"], "counts": [1, 2]}),
        (list(range(30)), "int", {"edges": list(range(0, 31, 2)), "counts": [2] * 15}),
        ([-1e308, 1e308], "float", {"counts": [1, *[0] * 22, 1]}),
        ([*map(float, range(240)), 1e6], "float", {"outliers": 1, "range": [0, 1e6], "counts": [10] * 24}),
        ([None, None], "float", {"counts": [], "missing": 2}),
    ],
)
def test_histograms_count_every_value(values, type, expected):
    found = histogram(pa.chunked_array([values], pa.float64() if type == "float" else None), column("x", type))
    assert {name: found[name] for name in expected} == expected


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, store, tmp_path):
    """Opens the store's report. An error in the page, or any request but for the page itself, fails the test."""
    page, faults, url = browser.new_page(), [], (tmp_path / "report.html").as_uri()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))

    def open():
        store.report(tmp_path / "report.html")
        page.goto(url)
        return page

    yield open
    page.close()
    assert faults == []


def heading(page, text):
    page.get_by_role("heading", name=text, exact=True, level=1).wait_for()


@pytest.mark.slow
def test_markup_stays_text_in_every_view(builds, open_report):
    page = open_report()
    for tab, count in (("Catalogue", 6), ("Lineage", 13), ("Builds", 2)):
        page.get_by_role("navigation").get_by_text(tab).click()
        page.locator("nav a[aria-current]", has_text=tab).wait_for()
        assert page.locator(".results a").count() == count
        for item in page.locator(".results a").all():
            item.click()
            item.and_(page.locator("[aria-current]")).wait_for()
            assert (page.locator("img").count(), page.locator("h1").count()) == (0, 1)
    page.goto(page.url.partition("#")[0] + "#catalogue/feature/z")
    heading(page, "z")
    assert page.locator(".lead").first.text_content() == MARKUP
    assert page.title() != "hit"


@pytest.mark.slow
def test_history_fits_and_lineage_can_be_followed_by_clicking(builds, open_report):
    page = open_report()
    heading(page, "filled")
    assert (page.locator("del").text_content(), page.locator("ins").text_content()) == ("median", "mean")
    assert page.locator(".fit dd").text_content() == "4"
    page.get_by_label("Version").select_option("1")
    page.get_by_text("Fitted for t@1").wait_for()
    assert page.locator(".fit dd").text_content() == "2"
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
    page.get_by_role("searchbox").fill("f99 tag7")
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
