"""For each transform, its settings and the scikit-learn, SciPy or pandas code that gives the same result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import preprocessing as pre
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.tree import DecisionTreeRegressor

from benchmarks.transforms.data import CLUSTERS, POINT
from benchmarks.transforms.functions import damped

# Our slow estimators learn from this many rows, so the references are spared the rest too.
SAMPLE = 1_000_000
WARM = {"amber": "warm", "pink": "warm", "red": "warm"}


def close(tolerance):
    return lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


EXACTLY = close(1e-7)


def same_clusters(ours, theirs):
    assert adjusted_rand_score(ours, theirs) > 0.999, "the clusters differ"


def nearly_all(ours, theirs):
    assert np.mean(ours != theirs) < 0.01, "more rows differ than other folds would explain"


@dataclass(frozen=True)
class Case:
    """`reference` gets a frame of `inputs`, and of any `by` and `label`. `agree` gets each pair of number columns."""

    inputs: list[str]
    reference_name: str
    reference: Callable[[pd.DataFrame], Any]
    settings: dict[str, Any] = field(default_factory=dict)
    by: str | None = None
    label: str | None = None
    # Whether our fit is itself a call to scikit-learn or SciPy.
    delegated: bool = False
    agree: Callable[[np.ndarray, np.ndarray], None] = EXACTLY

    @property
    def columns(self):
        return [*self.inputs, *filter(None, [self.by, self.label])]

    def feature(self, transform, source):
        if "expr" in self.settings:
            return {"transform": transform, "expr": self.settings["expr"].format(source)}
        inputs = [f"{source}.{name}" for name in self.inputs]
        by = {"by": f"{source}.{self.by}"} if self.by else {}
        return {"transform": transform, "input": inputs if inputs[1:] else inputs[0], **self.settings, **by}


def estimator(inputs, make, **settings):
    return Case(inputs, type(make()).__name__, lambda rows: make().fit_transform(rows), settings)


def box_cox(rows):
    return special.boxcox(rows.amount, stats.boxcox_normmax(rows.amount[:SAMPLE], method="mle"))


def yeo_johnson(rows):
    return stats.yeojohnson(rows.change, stats.yeojohnson_normmax(rows.change[:SAMPLE]))


def mean_normalize(rows):
    return (rows.amount - rows.amount.mean()) / (rows.amount.max() - rows.amount.min())


def fences(values):
    low, high = values.quantile([0.25, 0.75])
    return low - 1.5 * (high - low), high + 1.5 * (high - low)


def cluster_bins(rows):
    return pre.KBinsDiscretizer(CLUSTERS, encode="ordinal", strategy="kmeans", subsample=SAMPLE).fit_transform(rows)


def tree_bins(rows):
    """Bins that learn from the label would leak it, unless each row's come from a tree that did not see the row."""

    def edges(train):
        tree = DecisionTreeRegressor(max_leaf_nodes=CLUSTERS).fit(train[["p0"]], train.step).tree_
        return np.sort(tree.threshold[tree.feature == 0])

    sample, folds = rows[:SAMPLE], np.arange(len(rows)) % 5
    bins = np.searchsorted(edges(sample), rows.p0)  # new rows use this tree
    for fold in range(5):
        bins[folds == fold] = np.searchsorted(edges(sample[folds[:SAMPLE] != fold]), rows.p0[folds == fold])
    return bins


def multi_hot(rows):
    return pre.MultiLabelBinarizer().fit_transform(rows.tags.str.split("|")).astype(np.int8)


def rare(rows):
    counts = rows.city.value_counts()
    return rows.city.where(rows.city.isin(counts.index[counts >= 100]), "other")


def target_encode(rows):
    return pre.TargetEncoder(target_type="continuous").fit_transform(rows[["city"]], rows.price)


def date_parts(rows):
    times = rows["at"].dt
    return pd.DataFrame({"year": times.year, "month": times.month, "day": times.day, "weekday": times.dayofweek})


def cyclical(rows):
    angle = rows.hour * (2 * np.pi / 24)
    return pd.DataFrame({"sin": np.sin(angle), "cos": np.cos(angle)})


def text_stats(rows):
    text, length = rows.code.str, rows.code.str.len()
    kinds = {"digits": r"\d", "capitals": "[A-Z]", "punctuation": "[[:punct:]]"}
    shares = {name: text.count(pattern) / length for name, pattern in kinds.items()}
    return pd.DataFrame({"length": length, "words": text.count(r"\S+"), **shares})


def pca(rows):
    return PCA(2).fit_transform(pre.StandardScaler().fit_transform(rows))


def kmeans(rows):
    points = pre.StandardScaler().fit(rows[:SAMPLE]).transform(rows)
    return KMeans(CLUSTERS, n_init=1, random_state=0).fit(points[:SAMPLE]).predict(points)


AMOUNT, PAIR = ["amount"], ["amount", "change"]
# A name is a transform's, and then any variant's.
CASES = {
    "formula": Case(PAIR, "pandas", lambda rows: rows.change / rows.amount, {"expr": "{0}.change / {0}.amount"}),
    "log": Case(AMOUNT, "np.log", np.log),
    "power": Case(AMOUNT, "np.sqrt", np.sqrt, {"exponent": 0.5}),
    "box_cox": Case(AMOUNT, "scipy.stats.boxcox", box_cox, delegated=True, agree=close(0.02)),
    "yeo_johnson": Case(["change"], "scipy.stats.yeojohnson", yeo_johnson, delegated=True, agree=close(0.02)),
    "polynomial": estimator(POINT[:3], lambda: pre.PolynomialFeatures(include_bias=False)),
    "standardize": estimator(AMOUNT, pre.StandardScaler),
    "min_max": estimator(AMOUNT, pre.MinMaxScaler),
    "max_abs": estimator(AMOUNT, pre.MaxAbsScaler),
    "robust_scale": estimator(AMOUNT, pre.RobustScaler),
    "mean_normalize": Case(AMOUNT, "pandas", mean_normalize),
    "quantile_scale": estimator(AMOUNT, lambda: pre.QuantileTransformer(subsample=None)),
    "normalize": Case(POINT, "sklearn.preprocessing.normalize", pre.normalize),
    "impute": estimator(["gappy"], SimpleImputer),
    "impute median": estimator(["gappy"], lambda: SimpleImputer(strategy="median"), strategy="median"),
    "missing_flag": Case(["gappy"], "Series.isna", lambda rows: rows.gappy.isna().astype(np.int8)),
    "fill": Case(["gappy"], "Series.ffill", lambda rows: rows.gappy.ffill()),
    "clip": Case(AMOUNT, "Series.clip", lambda rows: rows.amount.clip(*fences(rows.amount))),
    "outlier_flag": Case(
        AMOUNT, "Series.between", lambda rows: (~rows.amount.between(*fences(rows.amount))).astype(np.int8)
    ),
    "bin": Case(AMOUNT, "pd.cut", lambda rows: pd.cut(rows.amount, 5, labels=False)),
    "bin quantile": Case(AMOUNT, "pd.qcut", lambda rows: pd.qcut(rows.amount, 5, labels=False), {"method": "quantile"}),
    "bin kmeans": Case(["p0"], "KBinsDiscretizer", cluster_bins, {"method": "kmeans"}, delegated=True),
    "bin tree": Case(
        ["p0"], "DecisionTreeRegressor", tree_bins, {"method": "tree"}, label="step", delegated=True, agree=nearly_all
    ),
    "one_hot": estimator(["colour"], lambda: pre.OneHotEncoder(sparse_output=False, dtype=np.int8)),
    "multi_hot": Case(["tags"], "MultiLabelBinarizer", multi_hot, {"separator": "|"}),
    "ordinal": estimator(["city"], lambda: pre.OrdinalEncoder(dtype=np.int64)),
    "count_encode": Case(["city"], "groupby().transform", lambda rows: rows.groupby("city").city.transform("size")),
    "target_encode": Case(["city"], "TargetEncoder", target_encode, label="price", agree=close(0.03)),
    "rare": Case(["city"], "Series.value_counts", rare, {"min_count": 100}),
    "map": Case(["colour"], "Series.replace", lambda rows: rows.colour.replace(WARM), {"mapping": WARM}),
    "group": Case(AMOUNT, "groupby().transform", lambda rows: rows.groupby("city").amount.transform("mean"), by="city"),
    "count_true": Case(POINT, "pandas", lambda rows: (rows > 0).sum(axis=1)),
    "split_text": Case(
        ["code"], "Series.str.split", lambda rows: rows.code.str.split("-").str[0], {"separator": "-", "part": 1}
    ),
    "extract": Case(["code"], "Series.str.extract", lambda rows: rows.code.str.extract(r"(\d+)"), {"pattern": r"\d+"}),
    "join_text": Case(["colour", "city"], "pandas", lambda rows: rows.colour + "_" + rows.city),
    "date_parts": Case(["at"], "Series.dt", date_parts),
    "cyclical": Case(["hour"], "np.sin, np.cos", cyclical, {"period": 24}),
    "unpack": Case(["vector"], "np.stack", lambda rows: np.stack(rows.vector)),
    "text_stats": Case(["code"], "Series.str.count", text_stats),
    "sklearn": Case(
        POINT,
        "Normalizer",
        pre.Normalizer().fit_transform,
        {"estimator": "sklearn.preprocessing.Normalizer"},
        delegated=True,
    ),
    "pca": Case(POINT, "PCA", pca, {"components": 2}),
    "kmeans": Case(POINT, "KMeans", kmeans, {"clusters": CLUSTERS}, delegated=True, agree=same_clusters),
    "python": Case(
        PAIR, "pandas", lambda rows: damped(rows.amount, rows.change), {"function": f"{damped.__module__}:damped"}
    ),
}
