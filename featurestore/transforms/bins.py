"""Cutting a number into intervals."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator, model_validator

from featurestore.errors import DataError, counted
from featurestore.expr import call, const
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import NUMERIC, Type
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results
from featurestore.transforms.fitting import finite, floats, learned, quietly, sample
from featurestore.transforms.needs import Need, Quantiles, Stat
from featurestore.transforms.values import Value, common_type, number

# With many more, a tree could give each row's own label away.
_MOST_TREE_BINS = 32


class Bin(ColumnTransform):
    """The interval that a number falls in, counted from 0.

    Learned outer bins are open-ended, and equal edges merge, so there can be fewer bins than were asked for.
    `kmeans` and `tree` learn from up to 1,000,000 train rows.
    """

    name = "bin"

    method: Literal["width", "quantile", "edges", "kmeans", "tree"] = Field(
        "width",
        description="Equal widths, equal counts, the given `edges` (the default if there are any), "
        "clusters of values, or the splits of a decision tree on the label.",
    )
    bins: int = Field(5, ge=2, le=1000, description=f"How many bins to learn; for `tree`, at most {_MOST_TREE_BINS}.")
    edges: tuple[float | None, ...] | None = Field(
        None,
        min_length=2,
        description="Every edge, rising. A value outside them gives NULL. `null` or `.inf` leaves an end open.",
    )
    labels: tuple[Value, ...] | None = Field(None, description="A value for each bin, to give in place of its code.")
    closed: Literal["right", "left"] = Field("right", description="Which of its two edges belongs to a bin.")

    @model_validator(mode="before")
    @classmethod
    def _edges_choose_the_method(cls, settings: Any) -> Any:
        return {"method": "edges", **settings} if isinstance(settings, dict) and settings.get("edges") else settings

    @field_validator("edges", mode="before")
    @classmethod
    def _infinite_ends_are_open(cls, edges: Any) -> Any:
        if not isinstance(edges, list | tuple) or len(edges) < 2:
            return edges
        first, *inner, last = edges
        return (None if first == -math.inf else first, *inner, None if last == math.inf else last)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self.restrict("method", edges=["edges"], bins=["width", "quantile", "kmeans", "tree"])
        if self.method == "edges" and not self.edges:
            raise ValueError("`method: edges` needs `edges`.")
        if self.method == "tree" and self.bins > _MOST_TREE_BINS:
            raise ValueError(f"a tree with over {_MOST_TREE_BINS} bins would memorize the label. Lower `bins`.")
        if self.edges:
            given = [edge for edge in self.edges if edge is not None]
            if not given or None in self.edges[1:-1] or any(low >= high for low, high in pairwise(given)):
                raise ValueError("`edges` must be numbers, each greater than the one before. Only an end can be open.")
        bins = len(self.edges) - 1 if self.edges else self.bins
        if self.labels is not None and len(self.labels) != bins:
            raise ValueError(
                f"there are {counted(len(self.labels), 'label')} for {counted(bins, 'bin')}. Give one each."
            )
        if self.labels and not common_type(self.labels):
            raise ValueError("`labels` mixes text with other values. Put them all in quotes.")
        return self

    @property
    def uses_label(self) -> bool:
        return self.method == "tree"

    @property
    def discrete(self) -> bool:
        return True

    def check(self, inputs: Inputs) -> Type:
        self.require_numbers(inputs["input"])
        if inputs.label:
            instead = "Use another `method`."
            self.require([inputs.label], (*NUMERIC, "string"), needs="a label of numbers or classes", instead=instead)
        return common_type(self.labels or ()) or "int"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        match self.method:
            case "width":
                return {"min": Stat("min", inputs.x), "max": Stat("max", inputs.x)}
            case "quantile":
                return {"edges": Quantiles(inputs.x, tuple(step / self.bins for step in range(1, self.bins)))}
            case "kmeans":
                return {"sample": sample(inputs.x)}
            case "tree":
                assert inputs.label
                return {"sample": sample(inputs.x, inputs.label.expr)}
        return {}

    def fit(self, results: Results) -> Params:
        edges = np.unique(self._inner_edges(results))
        finite(edges)
        if self.labels and len(edges) + 1 != len(self.labels):
            raise DataError(
                f"the train values give {counted(len(edges) + 1, 'distinct bin')}, but there are {len(self.labels)} "
                "`labels`. Lower `bins`, give `edges`, or remove `labels`."
            )
        return {"edges": edges.tolist()}

    def _inner_edges(self, results: Results) -> Floats:
        match self.method:
            case "width":
                with quietly():
                    return np.linspace(float(learned(results["min"])), float(results["max"]), self.bins + 1)[1:-1]
            case "quantile":
                return np.array(learned(results["edges"]))
            case "kmeans":
                return _cluster_edges(floats(results["sample"][0]), self.bins)
        return _tree_edges(floats(results["sample"][0]), results["sample"][1], self.bins)

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x = number(inputs.x)
        lowest, *inner, highest = self.edges or (None, *params["edges"], None)
        code = call("bucket", x, edges=inner, closed=self.closed)
        below, above = ("le", "gt") if self.closed == "right" else ("lt", "ge")
        for beyond, edge in ((below, lowest), (above, highest)):
            if edge is not None:
                code = call("case", call(beyond, x, edge), const(None, "int"), code)
        return call("recode", code, pairs=enumerate(self.labels), to=self.check(inputs)) if self.labels else code


def _cluster_edges(values: Floats, bins: int) -> Floats:
    """Half way between the centres of clusters, which start evenly spaced."""
    from sklearn.cluster import KMeans

    centres = np.unique(values)
    if len(centres) > bins:
        start = _midpoints(np.linspace(centres[0], centres[-1], bins + 1))
        with quietly():
            centres = np.unique(KMeans(bins, init=start[:, None], n_init=1).fit(values[:, None]).cluster_centers_)
    return _midpoints(centres)


def _tree_edges(values: Floats, label: pa.ChunkedArray, bins: int) -> Floats:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    if label.type in (pa.int64(), pa.float64()):
        # A tree takes a tiny variance for none.
        target = floats(label)
        estimator, target = DecisionTreeRegressor, (target - target.mean()) / (target.std() or 1)
    else:
        estimator, target = DecisionTreeClassifier, pc.dictionary_encode(label.combine_chunks()).indices.to_numpy()
    # A tree rounds its input to float32, in which ranks are exact and values such as epoch seconds are not.
    # It also sorts them at each node, which is quicker if they are in order.
    values = values[order := np.argsort(values)]
    is_new = np.append(True, values[1:] != values[:-1])
    with quietly():
        tree = estimator(max_leaf_nodes=bins, random_state=0).fit(is_new.cumsum()[:, None] - 1, target[order]).tree_
    return _midpoints(values[is_new])[np.asarray(tree.threshold[tree.feature == 0], np.intp)]


def _midpoints(points: Floats) -> Floats:
    return points[:-1] / 2 + points[1:] / 2
