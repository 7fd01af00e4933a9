"""Cutting a number into intervals."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from featurestore.errors import DataError, counted
from featurestore.expr import NUMERIC, Expr, ParamTable, Type, call, const, pick_lookup
from featurestore.expr.arrow import Floats
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results
from featurestore.transforms.fitting import (
    finite,
    floats,
    is_constant,
    learned,
    quietly,
    rounding,
    sample,
    starts_of_runs,
)
from featurestore.transforms.needs import Need, Quantiles, Stat
from featurestore.transforms.values import Value, common_type, fold_among, number
from featurestore.transforms.wording import joined, literal, sentence

_MOST_TREE_BINS = 32
_FOLDS = 5


class Bin(ColumnTransform):
    """The interval that a number falls in, counted from 0.

    Learned outer bins are open-ended, and equal edges merge, so there can be fewer bins than were asked for.
    A value that differs from an edge only by rounding is on it. `kmeans` and `tree` learn from up to 1,000,000 train
    rows.

    `tree` is cross-fitted: a train row gets its bin from a tree of the other four folds, so its own label never moves
    it. After its first split, a tree makes only those that chance would not explain, so that the folds agree.
    """

    name = "bin"
    glossary: ClassVar = {
        "edges": "Where one bin ends and the next begins. The outer bins are open-ended.",
        "cell_edges": "The edges of every fold's tree, which divide the values into the cells of `codes`.",
        "without_fold_N": "The bin of a train row in fold N, from a tree of the other folds. Other rows get `code`.",
    }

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
        has_edges = isinstance(settings, dict) and settings.get("edges") is not None
        return {"method": "edges", **settings} if has_edges else settings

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
            raise ValueError(f"a tree can learn at most {_MOST_TREE_BINS} bins. Lower `bins`.")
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
                return {"quantiles": Quantiles(inputs.x, (0.0, *map(self._share, range(1, self.bins)), 1.0))}
            case "kmeans":
                return {"sample": sample(inputs.x)}
            case "tree":
                assert inputs.label
                return {"sample": sample(inputs.x, inputs.label.expr, fold_among(_FOLDS))}
        return {}

    def _share(self, step: int) -> float:
        """`step / bins`, rounded so that a quantile which should land on a value keeps it on the closed side."""
        share, side = step / self.bins, 1 if self.closed == "right" else -1
        return share if (Fraction(share) - Fraction(step, self.bins)) * side >= 0 else math.nextafter(share, side)

    def fit(self, results: Results) -> Params:
        match self.method:
            case "width":
                params = {"edges": _distinct(_even_edges(learned(results["min"]), results["max"], self.bins))}
            case "quantile":
                params = self._fit_quantiles(learned(results["quantiles"]))
            case "kmeans":
                params = {"edges": _distinct(_cluster_edges(floats(results["sample"][0]), self.bins))}
            case _:
                params = self._fit_trees(*results["sample"].columns)
        if self.labels and (bins := len(params["edges"]) + 1) != len(self.labels):
            raise DataError(
                f"the train values give {counted(bins, 'distinct bin')}, but there are {len(self.labels)} "
                "`labels`. Lower `bins`, give `edges`, or remove `labels`."
            )
        return params

    def _fit_quantiles(self, quantiles: Sequence[float]) -> Params:
        """If one end's value is so common that every edge is on it, it takes the bin on the edge's other side."""
        least, *inner, greatest = quantiles
        params: Params = {"edges": _distinct(inner)}
        search = bisect_left if self.closed == "right" else bisect_right
        edges = _widened(params["edges"], self.closed)
        if search(edges, least) == search(edges, greatest) and not is_constant(least, greatest):
            params["closed"] = "left" if self.closed == "right" else "right"
        return params

    def _fit_trees(self, x: pa.ChunkedArray, label: pa.ChunkedArray, fold: pa.ChunkedArray) -> Params:
        """The edges from all train rows, and a table of each fold's code for the cells between all the trees' edges."""
        order = np.argsort(values := floats(x))
        values, labels, folds = values[order], _targets(label)[order], fold.to_numpy()[order]
        others = (folds != each for each in range(_FOLDS))
        trees = {"code": _tree_edges(values, labels, self.bins)}
        trees |= {
            f"without_fold_{n}": _tree_edges(values[rows], labels[rows], self.bins) for n, rows in enumerate(others)
        }
        cuts = np.unique(np.concatenate(list(trees.values())))
        codes = {name: np.append(0, np.searchsorted(edges, cuts, "right")) for name, edges in trees.items()}
        table = pa.table({"cell": np.arange(len(cuts) + 1), **codes})
        return {"edges": trees["code"].tolist(), "cell_edges": cuts.tolist(), "codes": ParamTable.of(table)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x, closed = number(inputs.x), params.get("closed", self.closed)
        lowest, *inner, highest = self.edges or (None, *params["cell_edges" if self.uses_label else "edges"], None)
        code = call("bucket", x, edges=_widened(inner, closed), closed=closed)
        if self.method == "tree":
            code = _code_of_own_fold(params["codes"], code)
        below, above = ("le", "gt") if closed == "right" else ("lt", "ge")
        for beyond, edge in ((below, lowest), (above, highest)):
            if edge is not None:
                code = call("case", call(beyond, x, *_widened([edge], closed)), const(None, "int"), code)
        return call("recode", code, pairs=enumerate(self.labels), to=self.check(inputs)) if self.labels else code

    def describe(self) -> str:
        learned_bins = {
            "width": "of equal width over the train range",
            "quantile": "with equal shares of the train rows",
            "kmeans": "around clusters of the train values",
            "tree": "that a cross-fitted tree learns from the label",
        }
        if self.edges:
            edges = joined("an open end" if edge is None else literal(edge) for edge in self.edges)
            bins = f"those with the edges {edges}"
        else:
            bins = f"up to {self.bins} {learned_bins[self.method]}"
        return sentence(
            f"The bin that {self.input_text} falls in",
            f"among {bins}",
            f"each holding its {'upper' if self.closed == 'right' else 'lower'} edge",
            f"named {joined(map(literal, self.labels))}" if self.labels else "counted from 0",
        )


def _distinct(edges: Sequence[float] | Floats) -> list[float]:
    """The edges in order, without those that differ from the one before only by rounding."""
    finite(ordered := np.sort(np.asarray(edges, np.float64)))
    return list(ordered[starts_of_runs(ordered)].tolist()) if len(ordered) else []


def _widened(edges: Sequence[Any], closed: str) -> list[float]:
    """Each edge moved just far enough that the bin which owns it also holds the values that round to it."""
    return [float(edge + rounding(edge) if closed == "right" else edge - rounding(edge)) for edge in edges]


def _even_edges(least: float, greatest: float, bins: int) -> list[float]:
    """Computed exactly from the ends as they are written, so that a tenth of the way from -0.1 to 0.9 is 0."""
    low, high = Fraction(repr(float(least))), Fraction(repr(float(greatest)))
    return [float(low + (high - low) * step / bins) for step in range(1, bins)]


def _cluster_edges(values: Floats, bins: int) -> Floats:
    """Half way between the centres of clusters, which start evenly spaced."""
    from sklearn.cluster import KMeans

    centres = np.unique(values)
    centres = centres[starts_of_runs(centres)]
    if len(centres) > bins:
        with quietly():
            start = np.linspace(centres[0], centres[-1], bins + 1)
            model = KMeans(bins, init=_midpoints(start[:-1], start[1:])[:, None], n_init=1).fit(values[:, None])
        centres = np.unique(model.cluster_centers_)
    return _midpoints(centres[:-1], centres[1:])


def _midpoints(lower: Floats, upper: Floats) -> Floats:
    return lower / 2 + upper / 2


def _code_of_own_fold(codes: ParamTable, cell: Expr) -> Expr:
    """A row that is not in train has no fold, and reads the first column of codes."""
    names = codes.rows.column_names[1:]
    return pick_lookup(codes, {"cell": cell}, names, [None] * len(names), fold_among(_FOLDS) + 1)


def _targets(label: pa.ChunkedArray) -> NDArray[Any]:
    """Numbers as floats, and classes as unsigned integers."""
    if label.type != pa.string():
        return floats(label)
    classes = pc.dictionary_encode(label.combine_chunks())
    return np.asarray(classes.indices.to_numpy(), np.min_scalar_type(len(classes.dictionary)))


class _Split(NamedTuple):
    """The best cut of the sorted rows from `start` up to `stop`. Of several splits, the best sorts first."""

    loss: float  # the change in the sum of squared errors, which is below zero
    start: int
    cut: int
    stop: int
    is_significant: bool


def _tree_edges(values: Floats, labels: NDArray[Any], bins: int) -> Floats:
    """The splits of a decision tree on sorted values, best first, by squared error or Gini impurity.

    On one sorted column, running sums score every cut at once. So six such trees take less time than one general one.
    """
    can_cut, cuts = starts_of_runs(values), list[int]()
    if labels.dtype.kind == "f" and len(labels):
        labels = labels / 2.0 ** np.frexp(np.abs(labels).max())[1]  # Squares must neither overflow nor vanish.
    pending = _best_split(labels, can_cut, 0, len(values))
    while pending:
        best = heapq.heappop(pending)
        cuts.append(best.cut)
        if len(cuts) == bins - 1:
            break
        for start, stop in ((best.start, best.cut), (best.cut, best.stop)):
            for split in _best_split(labels, can_cut, start, stop):
                if split.is_significant:
                    heapq.heappush(pending, split)
    positions = np.sort(np.array(cuts, np.intp))
    return _midpoints(values[positions - 1], values[positions])


def _best_split(labels: NDArray[Any], can_cut: NDArray[np.bool_], start: int, stop: int) -> list[_Split]:
    """The best split of these rows, or nothing if their values or their labels are all alike."""
    labels, allowed, rows = labels[start:stop], can_cut[start + 1 : stop], stop - start
    if not allowed.any() or labels.min() == labels.max():
        return []
    if labels.dtype.kind == "f":
        labels = labels - labels.mean()
    left, right = _squared_totals(labels), _squared_totals(labels[::-1])
    sizes = np.arange(1.0, rows)
    explained = np.where(allowed, left[:-1] / sizes + (right[:-1] / sizes)[::-1], -np.inf)
    best, before = int(explained.argmax()), left[-1] / rows
    gain, error = explained[best] - before, (labels @ labels if labels.dtype.kind == "f" else rows) - before
    # Schwarz's criterion, for a split's two new parameters: its place and a second mean.
    return [_Split(-gain, start, start + best + 1, stop, rows * gain > 2 * math.log(rows) * error)]


def _squared_totals(labels: NDArray[Any]) -> Floats:
    """For the rows up to each, the square of their labels' sum, or the sum of the squares of their classes' counts."""
    if labels.dtype.kind == "f":
        return np.asarray(np.square(labels.cumsum()))
    counts, earlier = np.bincount(labels), np.empty(len(labels))
    earlier[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return np.cumsum(2 * earlier + 1)  # A count's square grows by 2n + 1.
