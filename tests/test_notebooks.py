"""What a notebook or an editor shows: short texts, HTML, figures of wide tables, and completions."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from featurestore.errors import NotFoundError

TOP = Path(__file__).parents[1]
MARKUP = '<script>alert("$x$")</script>'


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def wide(store, define):
    """Of 100 columns, only the last two say anything about the label, and one of those not along a line."""
    random = np.random.default_rng(0)
    rows = {f"n{n}": random.normal(size=500) for n in range(100)}
    rows["y"] = 2 * rows["n99"] + rows["n98"] ** 2
    define(rows, {"z": {"transform": "standardize", "input": {"source": "rows", "except": "y"}}}, label="y")
    return store.fetch("t")


def test_users_text_stays_text_in_every_result(store, define):
    features = {"f": {"transform": "one_hot", "input": f"rows.{MARKUP}", "description": MARKUP}}
    registration = define({MARKUP: [MARKUP, "b"] * 5, "y": range(10)}, features, label="y")
    data = store.fetch("t")
    telling = [data, store.list("features"), store.show("f"), store.pipeline("t"), store.profile("t")]
    telling += [store.lineage("t"), store.explain("t", "f", 0)]
    others = [registration, data.result, store.audit(), store.verify(), store.diff("t", "t"), store.gc(dry_run=True)]
    for result in [*telling, *others, store.promote("t", "prod"), store.init("starter")]:
        assert Page(result).tags <= {
            "div",
            "p",
            "b",
            "small",
            "span",
            "table",
            "tr",
            "th",
            "td",
            "img",
            "details",
            "summary",
        }
        assert len(repr(result)) < 1500
    assert all(MARKUP in Page(result).text for result in telling)
    assert "img" in Page(store.rank("t")).tags


def test_a_wide_set_is_summed_up_and_its_label_shown(store, wide, cli):
    assert "The first 14 of 101 columns" in Page(wide).text and len(repr(store.show(wide))) < 1000
    assert store.show(wide).columns[-1]["name"] == "y"
    lines = cli("fetch", "t").stdout.splitlines()
    assert len(lines) < 60 and lines[-1].startswith("y ")


@pytest.mark.parametrize("view", ["distributions", "qq", "correlation"])
def test_a_figure_of_a_wide_set_begins_with_the_label_and_what_explains_it(store, wide, view):
    axes = store.profile("t", view).figure().axes
    names = (
        [each.get_text() for each in axes[0].get_yticklabels()]
        if view == "correlation"
        else [a.get_title() for a in axes]
    )
    assert names[:3] == ["y", "z_n99", "z_n98"]


def test_the_lineage_of_one_column_leaves_out_its_neighbours_inputs(store, define):
    features = {
        "filled": {"transform": "impute", "input": ["rows.a", "rows.b:"]},
        "z": {"transform": "standardize", "input": "filled", "short_names": True},
        "past": {"transform": "aggregate", "input": ["events.p", "events.q"], "agg": "sum"},
    }
    rows, events = "k,a,b:,y\n1,1,2,0\n2,3,5,1\n", "k,p,q\n1,1,2\n"
    define(rows, features, tables={"events": events}, sources={"events": {"key": "k"}}, label="y")
    build = store.build("t").build

    def behind(reference, **options):
        return {node["label"] for node in store.lineage(reference, **options).nodes if node["kind"] != "source"}

    assert behind("t.z_b:") == behind(f"{build}.z_b_") == {"z_b:", "z@1", "filled@1", "rows.b:"}
    assert behind("t.past_q") == {"past_q", "past@1", "events.q", "events.k"}
    assert behind("t.y") == {"y", "rows.y"} and behind("t.z_a", downstream=True) == {"z_a", build}
    with pytest.raises(NotFoundError, match=r"no column 'z_aa'\. Did you mean 'z_a'"):
        store.lineage("t.z_aa")


def test_the_schema_takes_every_example_and_knows_each_transforms_settings(cli):
    validator = Draft7Validator(json.loads(cli("schema").stdout))
    for path in [*TOP.glob("examples/*/features.yaml"), TOP / "featurestore/analysis/starter/features.yaml"]:
        validator.validate(json.loads(json.dumps(YAML(typ="safe").load(path), default=str)))
    clip = {"transform": "clip", "input": {"source": "rows", "type": "number"}, "method": "std"}
    changes = [{}, {"method": "median"}, {"strategy": "mean"}, {"transform": "clipp"}]
    assert [validator.is_valid({"features": {"f": clip | each}}) for each in changes] == [True, False, False, False]


@pytest.mark.slow
def test_an_editor_completes_a_transforms_settings_in_python():
    import jedi

    code = 'from featurestore import Feature\nFeature("f", transform="clip", fact'
    assert "factor=" in [each.name for each in jedi.Script(code, project=jedi.Project(TOP)).complete()]
