import pytest


def reads(store, reference):
    edges = store.lineage(reference).edges
    own = (edge for edge in edges if edge["to"].partition(":")[2] == f"{reference}@1")
    return {(edge["from"].partition(":")[2].replace("@1", ""), edge["role"]) for edge in own}


@pytest.fixture
def sales(define):
    """Spend on toys, where a sale's kind is looked up in products, and sales are revised."""
    define(
        "who,at\na,2026-01-05 00:00\n",
        {
            "kind": {"transform": "lookup", "input": "products.kind"},
            "toys": {"transform": "aggregate", "input": "sales.amount", "agg": "sum", "where": "kind = 'toy'"},
        },
        tables={
            "sales": "n,who,item,sold,seen,amount\n1,a,7,2026-01-01 09:00,2026-01-01 09:00,100\n"
            "1,a,7,2026-01-01 09:00,2026-01-02 09:00,10\n2,a,8,2026-01-03 09:00,2026-01-03 09:00,5\n",
            "products": "item,kind\n7,toy\n8,food\n",
        },
        sources={
            "rows": {"time": "at"},
            "sales": {"key": "who", "time": "sold", "available": "seen", "id": "n"},
            "products": {"key": "item"},
        },
        features=["toys"],
    )


def test_the_key_of_an_inner_join_is_a_column_of_the_events(store, sales):
    assert reads(store, "toys") == {
        ("sales.amount", None),
        ("kind", None),
        *(("sales.who", "key"), ("sales.item", "key")),
        *(("sales.sold", "time"), ("sales.seen", "available"), ("sales.n", "id")),
    }
    assert reads(store, "t") == {("rows", "rows"), ("toys", None), ("rows.who", "key"), ("rows.at", "time")}


def test_openlineage_follows_each_hop(store, sales):
    store.build("t")
    fields = store.lineage("t", format="openlineage")[1]["outputs"][0]["facets"]["columnLineage"]["fields"]
    uses = {
        (f"{read['name'].removeprefix('sources.')}.{read['field']}", how["subtype"])
        for read in fields["toys"]["inputFields"]
        for how in read["transformations"]
    }
    assert uses == {
        ("sales.amount", "AGGREGATION"),
        *((name, "FILTER") for name in ("products.kind", "products.item", "sales.item")),
        *((name, "JOIN") for name in ("sales.who", "sales.sold", "sales.seen", "sales.n", "rows.who", "rows.at")),
    }


def test_explain_shows_the_state_of_each_event_and_each_hop(store, sales, cli):
    store.build("t")
    shown = cli("explain", "t", "toys", "--row", 0).stdout
    for text in ("toys = 10", "1 replaced state left out", "2 of 2 for n 1", "kind for row 1 of sales.csv", "item 7"):
        assert text in shown


def test_acts_as_reads_the_rows_own_column(store, define):
    define(
        "who,at,amount\na,2026-01-05 00:00,3\n",
        {"big": {"transform": "formula", "expr": "sales.amount > 2"}},
        tables={"sales": "who,sold,amount\na,2026-01-01 09:00,1\n"},
        sources={"rows": {"time": "at"}, "sales": {"key": "who", "time": "sold"}},
        acts_as="sales",
    )
    assert reads(store, "t") == {("rows", "rows"), ("big", None), ("rows.amount", None)}


def test_a_grid_comes_from_the_key_and_time_of_its_source(store, tmp_path):
    (tmp_path / "sales.csv").write_text("who,sold,amount\na,2026-01-01 09:00,1\na,2026-01-20 09:00,2\n")
    sources = {
        "sales": {"path": "sales.csv", "key": "who", "time": "sold"},
        "weeks": {"keys_of": "sales", "every": "7d", "start": "2026-01-05"},
    }
    spend = {"transform": "aggregate", "input": "sales.amount", "agg": "sum"}
    training_set = {"source": "weeks", "features": ["spend"], "split": "none"}
    store.register({"sources": sources, "features": {"spend": spend}, "training_sets": {"t": training_set}})
    build = store.build("t").build
    assert reads(store, "weeks") == {("sales.who", "key"), ("sales.sold", "time")}
    assert reads(store, "t") == {("weeks", "rows"), ("spend", None), ("weeks.who", "key"), ("weeks.sold", "time")}
    assert [each.location for each in store.list("sources")] == ["sales.csv", "a grid"]
    assert store.show("weeks").inputs == ["source:sales@1"]
    assert store.explain(build, "spend", 0).column_values == {"spend": 1}
    assert store.verify().ok
    assert "a grid" in store.report("report.html").read_text()
