"""Every transform keeps the contract, and the check of it catches those that do not."""

import itertools
from datetime import date

import pyarrow as pa
import pytest

from featurestore import check_transform
from featurestore.errors import LeakError
from featurestore.expr import ParamTable, call, lookup
from featurestore.transforms.base import ColumnTransform, Several
from featurestore.transforms.bins import Bin
from featurestore.transforms.catalogue import all_transforms
from featurestore.transforms.categories import CountEncode
from featurestore.transforms.custom import Python
from featurestore.transforms.history import HistoryTransform
from featurestore.transforms.needs import Grouped, Stat
from featurestore.transforms.scaling import Standardize
from featurestore.transforms.values import number
from tests.transforms.tiny_model import write_model

SIZES = ["bill", "depth", "mass"]
CASES = [
    ("formula", {"expr": "case when sex = 'male' then mass / bill else ln(carbon) end"}),
    ("log", {"input": "carbon", "base": 10, "offset": 1}),
    ("power", {"input": "carbon", "exponent": 3}),
    ("power", {"input": "carbon", "exponent": -0.5}),
    ("box_cox", {"input": "carbon", "shift": 2}),
    ("yeo_johnson", {"input": "carbon"}),
    ("box_cox", {"input": "year"}),
    ("yeo_johnson", {"input": "depth", "shift": -10_000}),
    ("polynomial", {"input": ["bill", "year"], "bias": True}),
    ("standardize", {"input": ["year", "complete"]}),
    ("min_max", {"input": "mass", "range": [-1, 3]}),
    ("max_abs", {"input": "carbon"}),
    ("robust_scale", {"input": "mass"}),
    ("mean_normalize", {"input": "mass"}),
    ("quantile_scale", {"input": "flipper", "output": "normal", "quantiles": 50}),
    ("normalize", {"input": SIZES, "norm": "max"}),
    ("normalize", {"input": SIZES, "axis": "columns"}),
    ("impute", {"input": "sex", "strategy": "mode", "by": ["island", "year"]}),
    ("impute", {"input": "day", "strategy": "max", "value": date(2000, 1, 1)}),
    ("impute", {"input": "year", "strategy": "median", "by": "sex"}),
    ("missing_flag", {"input": "sex"}),
    ("fill", {"input": "sex", "by": "island", "order": "laid"}),
    ("clip", {"input": "sample", "method": "std", "factor": 1}),
    ("outlier_flag", {"input": "mass", "method": "percentile", "upper": 0.9}),
    ("bin", {"input": "mass", "method": "kmeans"}),
    ("bin", {"input": "mass", "method": "tree", "label": "species"}),
    ("bin", {"input": "bill", "method": "tree", "bins": 32, "label": "mass"}),
    ("bin", {"input": "mass", "edges": [3000, 4000, float("inf")], "labels": ["light", "heavy"]}),
    ("one_hot", {"input": "sex", "effect": True}),
    ("one_hot", {"input": "laid", "max_categories": 4, "drop_first": True}),
    ("multi_hot", {"input": "bird", "separator": "A"}),
    ("ordinal", {"input": "day"}),
    ("ordinal", {"input": "island", "order": ["Dream", "Biscoe"]}),
    ("count_encode", {"input": "sex", "normalize": True}),
    ("target_encode", {"input": "sex", "label": "year"}),
    ("target_encode", {"input": "day", "label": "species", "smoothing": 2}),
    ("target_encode", {"input": "bird", "label": "species", "method": "leave_one_out"}),
    ("rare", {"input": "sample", "min_count": 3}),
    ("map", {"input": "year", "mapping": {2007: 1.5, None: 0, 2008: None}}),
    ("group", {"input": "laid", "by": ["sex", "day"], "agg": "min"}),
    ("group", {"input": "complete", "by": "sex", "agg": "range"}),
    ("count_true", {"input": ["complete", "carbon"]}),
    ("split_text", {"input": "comments", "separator": " ", "part": -2}),
    ("extract", {"input": "bird", "pattern": r"N(\d+)"}),
    ("join_text", {"input": ["sex", "year", "day"]}),
    ("date_parts", {"input": "laid", "timezone": "Antarctica/Palmer"}),
    ("cyclical", {"input": "sample", "period": 24}),
    ("multi_hot", {"input": "bird", "separator": "A", "max_categories": 4}),
    ("group", {"input": "year", "by": "sex", "agg": ["std", "sum", "max"]}),
    ("text_stats", {"input": "comments"}),
    ("tfidf", {"input": "comments", "ngrams": 2, "max_terms": 20}),
    ("tfidf", {"input": "bird", "analyzer": "char", "ngrams": [2, 3], "components": 4}),
    ("pca", {"input": SIZES, "components": 2}),
    ("kmeans", {"input": SIZES, "clusters": 3}),
    ("text_embed", {"input": "comments"}),
    ("unpack", {"input": "sizes"}),
    ("sklearn", {"input": SIZES, "estimator": "sklearn.impute.KNNImputer"}),
    ("sklearn", {"input": "bill", "estimator": "sklearn.preprocessing.SplineTransformer"}),
    ("sklearn", {"input": SIZES, "estimator": "sklearn.linear_model.Ridge", "folds": 2, "label": "flipper"}),
    ("sklearn", {"input": SIZES, "estimator": "sklearn.tree.DecisionTreeClassifier", "folds": 2, "label": "species"}),
    ("python", {"input": "mass"}),
]


@pytest.mark.parametrize(("name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_a_transform_keeps_the_contract(name, settings, make, penguins, tmp_path, module):
    settings = settings | ({"model": write_model(tmp_path)} if name == "text_embed" else {})
    settings |= {"function": module("x / 3")} if name == "python" else {}
    label, data = settings.pop("label", None), penguins.assign(sizes=[[str(n), "0.5"] for n in penguins["sample"]])
    check_transform(make(name, **settings), data, label=label)


def test_every_transform_of_a_row_is_checked():
    of_a_row = {name for name, kind in all_transforms().items() if not issubclass(kind, HistoryTransform)}
    assert {name for name, _ in CASES} == of_a_row


class KeepsASet(Standardize):
    def fit(self, results):
        return {**super().fit(results), "seen": {1}}


class KeepsATuple(Standardize):
    def fit(self, results):
        return {"mean": (1.0,), "scale": 1.0}

    def apply(self, inputs, params):
        return number(inputs.x) - float(params["mean"] == (1.0,))


class PromisesIntegers(Standardize):
    def check(self, inputs):
        return "int"


class PromisesTwoColumns(Standardize):
    def check(self, inputs):
        return Several("float", ("a", "b"))


class Unseeded(Standardize):
    def fit(self, results, draws=itertools.count()):  # noqa: B008
        return {"mean": next(draws), "scale": 1.0}


class ForgetsTheMeanOnTheWayBack(Standardize):
    def invert(self, inputs, outputs, params):
        return [outputs[0] * params["scale"]]


class DividesByTheRange(Standardize):
    def fit(self, results):
        return {"mean": 1 / (results["max"] - results["min"]), "scale": 1.0}


class ExpectsValues(Standardize):
    def fit(self, results):
        return {"mean": results["mean"] + 0, "scale": 1.0}


class HidesItsTable(CountEncode):
    def apply(self, inputs, params):
        return lookup(ParamTable.of(pa.table({"key": [1.0], "count": [1]})), {"key": inputs.x}, "count", 0)


class ReadsTheLabel(Standardize):
    uses_label = property(lambda self: True)

    def apply(self, inputs, params):
        return call("coalesce", number(inputs.label.expr), 0.0)


class MeanOfTheLabel(ColumnTransform):
    name = "mean_of_the_label"
    uses_label = property(lambda self: True)

    def check(self, inputs):
        return "float"

    def needs(self, inputs):
        return {"means": Grouped({"key": inputs.x}, {"mean": Stat("mean", inputs.label.expr)})}

    def fit(self, results):
        return {"means": ParamTable.of(results["means"])}

    def apply(self, inputs, params):
        return lookup(params["means"], {"key": inputs.x}, "mean", None)


class TreeOfAllRows(Bin):
    method: str = "tree"

    def apply(self, inputs, params):
        return call("bucket", number(inputs.x), edges=params["edges"])


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (KeepsASet, "not plain JSON"),
        (KeepsATuple, "stored parameters give other values"),
        (PromisesIntegers, "promises int, but `apply` gives float"),
        (PromisesTwoColumns, "promises .'a', 'b'."),
        (Unseeded, "other parameters"),
        (ForgetsTheMeanOnTheWayBack, "inverse does not lead back"),
        (DividesByTheRange, "ZeroDivisionError.*constant columns"),
        (ExpectsValues, "TypeError.*nothing but NULLs"),
        (HidesItsTable, "not among its parameters"),
        (ReadsTheLabel, "needs its label"),
        (MeanOfTheLabel, "it leaks alone"),
        (TreeOfAllRows, "changes with its own label"),
    ],
)
def test_a_broken_transform_is_caught(broken, fault, penguins):
    with pytest.raises(AssertionError, match=fault):
        check_transform(broken(input="mass"), penguins, label="year")


def test_a_function_of_other_rows_is_caught_with_or_without_its_probe(penguins, module):
    class Unprobed(Python):
        def probe(self, inputs, run):
            pass

    settings = {"input": "mass", "function": module("x.cumsum()")}
    with pytest.raises(LeakError):
        check_transform(Python(**settings), penguins)
    with pytest.raises(AssertionError, match="depends on the order or the choice of the other rows"):
        check_transform(Unprobed(**settings), penguins)
