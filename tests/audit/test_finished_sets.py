"""Sets whose own steps drop, select and resample."""

import numpy as np
import pytest

FEATURES = {
    "z": {"transform": "standardize", "input": "rows.x"},
    "risk": {"transform": "target_encode", "input": "rows.c"},
    "noise": {"transform": "formula", "expr": "rows.w"},
}


@pytest.mark.parametrize("method", ["smote", "random_over", "random_under"])
def test_a_resampled_build_is_verified_explained_and_compared(store, built, cli, method):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 80))
    rows = {"x": x, "w": w, "c": np.where(x > 0.3, "a", "b"), "y": (x > 0.7).astype(int)}
    settings = {"label": "y", "split": {"method": "random"}, "drop": {"outliers": True}, "select": {"k": 2}}
    plain, build = built(rows, FEATURES, **settings), built(rows, FEATURES, resample=method, **settings)
    found = store.verify(build)
    assert (found["problems"], found["not_checked"]) == ([], [])

    table = store.fetch(build).to_arrow().to_pydict()
    row = table["_synthetic"].index(method != "random_under")
    explained = store.explain(build, "risk", row)
    assert explained["values"] == {"risk": table["risk"][row]}
    assert explained["reproduced"] is (None if method == "smote" else True)
    assert ("synthetic" in cli("explain", build, "risk", "--row", row).stdout) == (method != "random_under")

    values = store.diff(plain, build)["values"]
    assert (values["rows"]["added"], values["rows"]["removed"]) == (0, 0)
    assert not any(column["changed"] for column in values["columns"])
