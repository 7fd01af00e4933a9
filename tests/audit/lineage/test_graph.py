import html
import json
import re

import pytest

from featurestore.errors import NotFoundError


def labels(graph, kind):
    return sorted(node["label"] for node in graph["nodes"] if node["kind"] == kind)


def test_upstream_reaches_the_columns_that_are_read_and_those_that_choose_rows(store, shop):
    edges = {(edge["from"], edge["role"]) for edge in store.lineage("browsed")["edges"] if "browsed" in edge["to"]}
    assert edges == {
        ("column:visits@1.minutes", None),
        ("column:visits@1.visitor", "key"),
        ("column:visits@1.seen", "time"),
        ("column:visits@1.page", "where"),
    }
    assert labels(store.lineage("t"), "column") == [
        *("people.age", "people.who"),
        *("rows.at", "rows.price", "rows.who", "rows.y"),
        *("visits.minutes", "visits.page", "visits.seen", "visits.visitor"),
    ]


def test_downstream_of_a_column_holds_only_what_reads_it(store, shop):
    build = store.build("t").build
    graph = store.lineage("rows.PRICE", downstream=True)
    assert [labels(graph, kind) for kind in ("feature", "set", "build")] == [["both@1", "price_z@1"], ["t@1"], [build]]
    joined = store.lineage("people.who", downstream=True)
    assert (labels(joined, "feature"), labels(joined, "set")) == ([], ["t@1"])
    assert labels(store.lineage("rows.unused", downstream=True), "set") == []


def test_a_name_means_its_current_version_upstream_and_every_version_downstream(store, shop):
    build = store.build("t").build
    shop(window="1d")
    assert labels(store.lineage("both"), "feature") == ["both@2", "browsed@2", "price_z@1"]
    assert labels(store.lineage(build), "feature") == ["both@1", "browsed@1", "price_z@1"]
    assert labels(store.lineage("browsed", downstream=True), "set") == ["t@1", "t@2"]
    assert labels(store.lineage("browsed@2", downstream=True), "build") == []
    assert labels(store.lineage(), "set") == ["t@1", "t@2"]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("rows.prise", "Did you mean 'price'"),
        ("row.price", "Did you mean 'rows'"),
        ("brosed", "Did you mean 'browsed'"),
    ],
)
def test_an_unknown_reference_is_refused(store, shop, reference, message):
    with pytest.raises(NotFoundError, match=message):
        store.lineage(reference)


@pytest.mark.parametrize(("rows", "readers"), [({"Amt": [1]}, ["a@1", "b@1"]), ({"Amt": [1], "amt": [2]}, ["b@1"])])
def test_two_spellings_are_one_column_unless_the_file_has_both(store, define, rows, readers):
    define(rows, {"a": {"transform": "log", "input": "rows.Amt"}, "b": {"transform": "log", "input": "rows.amt"}})
    store.build("t")
    assert labels(store.lineage("rows.amt", downstream=True), "feature") == readers


def test_a_tree_shows_a_shared_branch_once(define, cli):
    features = {f"{side}0": {"transform": "formula", "expr": "rows.x + 1"} for side in "ab"}
    for n in range(1, 30):
        features |= {f"{side}{n}": {"transform": "formula", "expr": f"a{n - 1} + b{n - 1}"} for side in "ab"}
    define("x\n1.5\n", features)
    edges = json.loads(cli("lineage", "a29", "--json").stdout)["edges"]
    # One line for the root and one for each edge, except that from the source to its column.
    assert len(cli("lineage", "a29").stdout.splitlines()) == len(edges) == 2 + 28 * 4 + 2 + 1


def test_names_stay_text_in_every_format(store, define):
    name = 'a"] --> x; <b>&amp;`\\N\x1b[0m\n%%{init}'
    define({name: [1]}, features=[f"rows.{name}"])
    spelled_out = "rows." + name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert spelled_out in store.lineage("t", format="tree")
    (label,) = re.findall(r'\(\["([\w .#;-]+)<br>', store.lineage("t", format="mermaid"))
    assert html.unescape(label.replace("#", "&#")) == spelled_out
    quoted = re.findall(r'label="((?:[^"\\]|\\.)*)\\ncolumn of rows@1", shape', store.lineage("t", format="dot"))
    assert [html.unescape(re.sub(r"\\(.)", r"\1", text)) for text in quoted] == [spelled_out]
