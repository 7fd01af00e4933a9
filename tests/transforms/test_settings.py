"""What is refused, what is hashed, and how a transform is found."""

import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from featurestore.errors import DataError, DefinitionError, UnsuitableError
from featurestore.expr import column
from featurestore.transforms.base import Input, Inputs
from featurestore.transforms.catalogue import all_transforms, find_transform


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("log", {"base": 1}, "base"),
        ("power", {"exponent": 0}, "Use log"),
        ("min_max", {"range": [1, 0]}, "lower number to a higher"),
        ("impute", {"strategy": "constant"}, "needs a `value`"),
        ("impute", {"strategy": "constant", "value": 0, "by": "g"}, "`by` does not apply"),
        ("impute", {"value": [1]}, "one value"),
        ("clip", {"lower": 0}, "`lower` does not apply to `method: iqr`.*percentile or fixed"),
        ("clip", {"method": "fixed"}, "needs `lower`"),
        ("clip", {"method": "fixed", "lower": 2, "upper": 1}, "Swap"),
        ("clip", {"method": "percentile", "factor": 2}, "`factor` does not apply"),
        ("outlier_flag", {"method": "percentile", "upper": 99}, "0.99"),
        ("bin", {"method": "quantile", "edges": [0, 1]}, "`edges` does not apply"),
        ("bin", {"edges": [0, 1], "bins": 3}, "`bins` does not apply"),
        ("bin", {"method": "edges"}, "needs `edges`"),
        ("bin", {"edges": [0, 2, 2]}, "greater than the one before"),
        ("bin", {"edges": [0, None, 2]}, "Only an end"),
        ("bin", {"labels": ["a", "b"]}, "2 labels for 5 bins"),
        ("bin", {"bins": 2, "labels": ["a", 2]}, "mixes text"),
        ("bin", {"method": "tree", "bins": 500}, "at most 32"),
        ("target_encode", {"method": "leave_one_out", "folds": 3}, "`folds` does not apply"),
        ("rare", {}, "either"),
        ("rare", {"min_count": 2, "min_share": 0.1}, "either"),
        ("split_text", {"separator": ",", "part": 0}, "first part is 1"),
        ("date_parts", {"parts": ["weekday", "day_of_week"]}, "twice"),
        ("pca", {"components": 1.0}, "a count or a share"),
        ("python", {"function": "features.py"}, "module:name"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, settings, message, make):
    with pytest.raises(ValidationError, match=message):
        make(name, "x", **settings)


@pytest.mark.parametrize(
    ("name", "values", "settings", "message"),
    [
        ("standardize", ["a"], {}, "standardize needs numbers, but x is of type string. Encode it"),
        ("pca", [date.min], {}, "date_parts"),
        ("impute", ["a"], {}, "mode or constant"),
        ("impute", ["a"], {"strategy": "constant", "value": 0}, "quotes"),
        ("impute", [1], {"value": "none"}, "`value` has 'none'"),
        ("fill", ["a"], {"method": "interpolate"}, "method: forward"),
        ("one_hot", [["a"]], {}, "multi_hot"),
        ("multi_hot", ["a"], {}, "Set `separator`"),
        ("ordinal", ["007"], {"order": [7]}, "quotes"),
        ("ordinal", ["a"], {"order": ["a", "a"]}, "more than once"),
        ("map", ["yes"], {"mapping": {"yes": 1}}, "Set `default`"),
        ("map", ["yes"], {"mapping": {"yes": 1}, "default": "no"}, "mix text"),
        ("group", ["a"], {"by": "x"}, "count_distinct"),
        ("extract", ["a"], {"pattern": "("}, "not valid"),
        ("date_parts", ["soon"], {}, "`types`"),
        ("date_parts", [date.min], {"timezone": "Mars"}, "not a time zone"),
    ],
)
def test_a_column_that_does_not_suit_is_named_with_the_way_out(name, values, settings, message, run):
    with pytest.raises(UnsuitableError, match=message):
        run(name, {"x": values}, "x", **settings)


@pytest.mark.parametrize(
    ("name", "values", "settings", "message"),
    [
        ("box_cox", [0, -1, 5], {}, "2 train rows <= 0. Set `shift`"),
        ("impute", [float("nan")], {}, "Set `value`"),
        ("standardize", [float("nan")], {}, "no values in the train rows"),
        ("min_max", [-1e308, 1e308], {}, "too large"),
        ("normalize", [1, 1e200], {"axis": "columns"}, "too large"),
        ("mean_normalize", [1.6e308, 1.7e308], {}, "too large"),
        ("clip", [-1e200, 1e200], {"method": "std"}, "too large"),
        ("bin", [1, 1, 1, 2], {"method": "quantile", "bins": 3, "labels": [1, 2, 3]}, "2 distinct bins"),
        ("one_hot", range(1001), {}, "over 1,000 categories.*max_categories"),
        ("one_hot", ["a"], {"drop_first": True}, "leaves no column"),
        ("multi_hot", [[str(item) for item in range(1001)]], {}, "over 1,000 items"),
        ("target_encode", range(1001), {"classes": True, "label": "x"}, "over 1,000 classes"),
        ("pca", [1, 2, 3], {"components": 2}, "1 input cannot give 2"),
        ("kmeans", [1, 2], {"clusters": 3}, "2 rows with no NULL"),
        ("kmeans", [1, 1, 2, 2], {"clusters": 3}, "only 2 distinct clusters"),
    ],
)
def test_rows_that_cannot_support_a_fit_are_refused(name, values, settings, message, run):
    with pytest.raises(DataError, match=message):
        run(name, {"x": list(values)}, "x", **settings)


def test_too_many_polynomial_terms_are_refused_before_they_are_made(run):
    with pytest.raises(UnsuitableError, match="137,846,528,819 columns"):
        run("polynomial", {"x": [1]}, ["x"] * 20, degree=20)


def identity(transform):
    given = transform.references()
    return repr(transform.identity({text: text.lower() for texts in given.values() for text in texts}))


@pytest.mark.parametrize(
    ("name", "first", "second", "other"),
    [
        ("clip", {}, {"factor": 1.5}, {"factor": 3}),
        ("clip", {"method": "std"}, {"method": "std", "factor": 3}, {"method": "std", "factor": 1.5}),
        ("impute", {"value": 2}, {"value": 2.0}, {"value": "2"}),
        ("min_max", {}, {"range": [0.0, 1.0]}, {"range": [0, 2]}),
        ("bin", {"edges": [0, 1]}, {"method": "edges", "edges": [0.0, 1.0]}, {"edges": [0, None]}),
        ("ordinal", {}, {"order": "sorted"}, {"order": ["sorted"]}),
        ("one_hot", {"effect": True}, {"effect": True, "drop_first": True}, {"drop_first": True}),
        ("map", {"mapping": {1: 2, 3: 4}}, {"mapping": {3.0: 4, 1: 2.0}}, {"mapping": {"1": 2, "3": 4}}),
        ("map", {"mapping": {1: 2}}, {"mapping": {1: 2}, "default": "unchanged"}, {"mapping": {1: 2}, "default": None}),
        ("log", {}, {"input": "X"}, {"input": ["x"]}),
        ("formula", {"expr": "ln(x)+1"}, {"expr": '(LN( "X" ) + 1) -- why'}, {"expr": "ln(x + 1)"}),
    ],
)
def test_only_a_change_of_meaning_changes_the_identity(name, first, second, other, make):
    given = {} if name == "formula" else {"input": "x"}
    first, second, other = (identity(make(name, **given | settings)) for settings in (first, second, other))
    assert first == second != other


def test_editing_a_functions_module_changes_its_fingerprint(make, module):
    transform = make("python", "x", function=module("x + 1"))
    before = transform.fingerprint()
    module("x + 2")
    assert transform.fingerprint() != before


def test_a_formula_refuses_a_feature_with_several_columns(make):
    inputs = Inputs({"expr": tuple(Input(name, name, column(name, "float")) for name in ("pc_1", "pc_2"))})
    with pytest.raises(UnsuitableError, match="Name one of pc_1, pc_2"):
        make("formula", expr="pc + 1").check(inputs)


def test_only_settings_that_read_later_rows_or_the_rows_label_leak(make):
    assert [bool(make("fill", "x", method=each).leak) for each in ("forward", "backward", "interpolate")] == [0, 1, 1]
    assert [bool(make("target_encode", "x", method=each).leak) for each in ("cross_fit", "leave_one_out")] == [0, 1]


def test_fill_orders_rows_by_their_time_unless_told_otherwise(make):
    x, n, at = (Input(name, name, column(name, "int")) for name in ("x", "n", "at"))
    assert make("fill", "x").uses_time
    assert make("fill", "x").apply(Inputs({"input": (x,)}, time=at), {}).args == (x.expr, at.expr)
    ordered = Inputs({"input": (x,), "order": (n,)}, time=at)
    assert make("fill", "x", order="n").apply(ordered, {}).args == (x.expr, n.expr)


def test_every_transform_and_setting_is_documented():
    for name, transform in all_transforms().items():
        assert transform.__doc__, name
        assert all(field.description for field in transform.model_fields.values()), name


def test_a_misspelt_transform_gets_the_nearest_name():
    with pytest.raises(DefinitionError, match="Did you mean 'standardize'"):
        find_transform("standardise")


def test_another_package_can_add_a_transform_but_not_replace_one(tmp_path, monkeypatch):
    (tmp_path / "extras.py").write_text(
        "from featurestore.transforms.maths import Log\nclass Ln(Log):\n    name = 'ln'\n"
    )
    (info := tmp_path / "extras-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extras\nVersion: 1\n")
    entries = ["ln = extras:Ln", "log = extras:Ln", "misnamed = extras:Ln", "absent = extras:Absent"]
    (info / "entry_points.txt").write_text("\n".join(["[featurestore.transforms]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    assert (find_transform("ln").__name__, find_transform("log").__name__) == ("Ln", "Log")
    with pytest.raises(DefinitionError, match="whose `name` is 'misnamed'"):
        find_transform("misnamed")
    with pytest.raises(DefinitionError, match="failed to load"):
        find_transform("absent")


def test_finding_transforms_loads_no_heavy_library():
    code = "import sys, featurestore.transforms.catalogue as c; c.all_transforms(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "featurestore.transforms.learned" in loaded
    assert not {"sklearn", "scipy", "pandas", "sqlglot"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "with_numpy", "plain"),
    [
        ("bin", {"edges": np.linspace(0, 1, 3)}, {"edges": [0, 0.5, 1]}),
        ("bin", {"edges": np.array([-np.inf, 0.1, np.inf], "float32")}, {"edges": [None, 0.1, None]}),
        ("bin", {"bins": np.int64(2), "labels": np.array(["a", "b"])}, {"bins": 2, "labels": ["a", "b"]}),
        ("ordinal", {"order": pd.Index(["b", "a"])}, {"order": ["b", "a"]}),
        ("ordinal", {"order": np.array(["2024-01-02"], "datetime64[ns]")}, {"order": ["2024-01-02T00:00:00"]}),
        ("map", {"mapping": {np.int64(1): np.True_}}, {"mapping": {1: True}}),
        ("pca", {"components": np.int64(1), "standardize": np.False_}, {"components": 1, "standardize": False}),
        ("date_parts", {"parts": np.array(["weekday"])}, {"parts": ["day_of_week"]}),
    ],
)
def test_numpy_values_are_settings_like_any_other(name, with_numpy, plain, make):
    assert make(name, "x", **with_numpy) == make(name, "x", **plain)
