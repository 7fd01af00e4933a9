import copy
import inspect
import json
import pickle

import pytest

from featurestore import results

ROWS = {"x": [float(n) for n in range(20)], "y": [0, 1] * 10}


@pytest.fixture
def found(store, built):
    """What each verb returns."""
    first = built(ROWS, {"z": {"transform": "standardize", "input": "rows.x"}}, label="y", split={"method": "random"})
    built(ROWS, {"z": {"transform": "min_max", "input": "rows.x"}}, label="y", split={"method": "random"})
    return [
        *(store.list(kind)[0] for kind in ("features", "sources", "sets", "builds")),
        *(store.show(reference) for reference in ("z", "rows", "t", first)),
        *(store.audit()[0], store.diff("t@1", "t@2"), store.explain(first, "z", 0), store.verify()),
        *(store.drift(first), store.lineage("z"), store.archive("t")),
    ]


def test_every_entry_of_a_result_is_declared_and_is_plain_json(found):
    for result in found:
        declared = {name for kind in type(result).__mro__ for name in inspect.get_annotations(kind)}
        assert isinstance(result, results.Result)
        assert result.keys() - {"values"} <= declared, type(result)
        assert all(getattr(result, name) is result[name] for name in result.keys() - {"values"})
        assert json.loads(json.dumps(result)).keys() == result.keys()
        assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result


def test_an_entry_that_does_not_apply_is_none_and_a_misspelt_one_is_an_error(store, define):
    define(ROWS, {"z": {"transform": "standardize", "input": "rows.x"}})
    unbuilt = store.diff("z", "z")
    assert (unbuilt.settings, unbuilt.causes, unbuilt.value_changes) == ([], None, None)
    with pytest.raises(AttributeError, match="Diff has no 'cause'"):
        _ = unbuilt.cause


def test_a_feature_shows_its_fit_in_the_build_that_is_checked_out(store, built):
    z = {"z": {"transform": "standardize", "input": "rows.x"}}
    old, new = built({"x": [1.0, 3.0]}, z), built({"x": [5.0, 7.0]}, z)
    store.fetch(old)
    assert [fit["build"] for fit in store.show("z").fits] == [new]
    assert built({"x": [1.0, 3.0]}, z) == old
    assert [(fit["build"], fit["parameters"]["mean"]) for fit in store.show("z").fits] == [(old, 2)]


@pytest.mark.parametrize(
    ("arguments", "kind", "code"),
    [
        (["show", "absent"], "not_found", 1),
        (["register", "bad.yaml"], "definition", 1),
        (["list", "nonsense"], "usage", 2),
    ],
)
def test_with_json_a_refusal_is_json_too(cli, define, tmp_path, arguments, kind, code):
    define(ROWS, features=["rows.x"])
    (tmp_path / "bad.yaml").write_text("features: {f: {transform: log, input: rows.x, bse: 2}}")
    done = cli(*arguments, "--json", code=code)
    refusal = json.loads(done.stdout)
    assert refusal["error"] == kind
    assert refusal["message"] in done.stderr
    assert cli(*arguments, code=code).stdout == ""
