import json

import pytest

from featurestore.errors import DefinitionError

ROWS = {"x": [1.0, 2.0, 3.0]}
FEATURES = {"a": {"transform": "standardize", "input": "rows.x"}, "b": {"transform": "formula", "expr": "a + 1"}}


def test_an_archived_name_leaves_the_list_and_keeps_its_history(store, built, cli):
    build = built(ROWS, FEATURES)
    assert json.loads(cli("archive", "t", "-m", "Replaced", "--json").stdout)["action"] == "archived"
    assert store.list("sets") == []
    assert [each["name"] for each in store.list("sets", archived=True)] == ["t"]
    assert [(event["action"], event["message"]) for event in store.audit("t")][-1] == ("archived", "Replaced")
    assert store.fetch(build).rows == {"train": 3}
    assert store.verify()["ok"]


def test_archiving_twice_adds_one_event(store, define):
    define(ROWS, FEATURES)
    assert [store.archive("t")["action"] for _ in range(2)] == ["archived", "unchanged"]
    assert [event["action"] for event in store.audit("t")] == ["created", "archived"]


@pytest.mark.parametrize("name", ["a", "b", "rows"])
def test_what_a_current_set_needs_cannot_be_archived(store, define, cli, name):
    define(ROWS, FEATURES)
    events = store.audit()
    assert "still needed by set 't'" in cli("archive", name, code=1).stderr
    assert store.audit() == events


def test_a_reader_of_an_old_version_still_needs_the_name(store, define):
    define(ROWS, FEATURES)
    pinned = {"transform": "formula", "expr": '"a@1" + 1'}
    define(ROWS, {"a": {"transform": "formula", "expr": "rows.x * 2"}, "b": pinned})
    store.archive("t")
    with pytest.raises(DefinitionError, match="still needed by feature 'b'"):
        store.archive("a")
    assert [store.archive(name)["action"] for name in ("b", "a", "rows")] == ["archived"] * 3


def test_one_version_cannot_be_archived_alone(store, define):
    define(ROWS, FEATURES)
    with pytest.raises(DefinitionError, match="Write 't', not 't@1'"):
        store.archive("t@1")


def test_registering_again_restores(store, define):
    define(ROWS, FEATURES)
    store.archive("t")
    define(ROWS, FEATURES)
    assert [event["action"] for event in store.audit("t")] == ["created", "archived", "restored"]
    assert store.verify()["ok"]
