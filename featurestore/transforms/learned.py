"""Components and clusters of several numbers."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from featurestore import limits
from featurestore.errors import DataError, counted
from featurestore.expr import Expr, Type, call
from featurestore.expr.arrow import Floats
from featurestore.transforms.base import Inputs, Outputs, Params, Results, RowTransform, Several
from featurestore.transforms.fitting import finite, floats, quietly, rounding, sample
from featurestore.transforms.needs import Moments, Need
from featurestore.transforms.values import number, numbered, zero_within
from featurestore.transforms.wording import percent, sentence

# A component with less of the variance than this may hold nothing but rounding, as when one input is a sum of others.
_EMPTY_SHARE = 1e-14
_STANDARDIZED = {
    "mean": "The input's train mean, which is subtracted first.",
    "scale": "The input's train standard deviation, which it is then divided by.",
}


class _Geometric(RowTransform):
    """A transform that sees each row as a point. It learns from complete rows, and a row with a NULL gives NULL."""

    standardize: bool = Field(True, description="Give each input a standard deviation of 1 first.")

    def _point(self, inputs: Inputs, params: Params) -> list[Expr]:
        xs = [*map(number, inputs.xs)]
        if "mean" in params:
            xs = [x - mean for x, mean in zip(xs, params["mean"], strict=True)]
        return [x / scale for x, scale in zip(xs, params["scale"], strict=True)] if self.standardize else xs

    @property
    def _space(self) -> str:
        return f"{self.input_text}, each standardized" if self.standardize else self.input_text


def _too_few_rows(found: int, wanted: str) -> DataError:
    return DataError(f"train has {counted(found, 'row')} with no NULL, too few for {wanted}. Impute the inputs first.")


class PCA(_Geometric):
    """Principal components, with suffixes from 1. The greatest loading of each is positive.

    They are learned from every train row that has no NULL. A row with a NULL gives NULL.
    """

    name = "pca"
    glossary: ClassVar = {
        **_STANDARDIZED,
        "loadings": "The input's weight in each component.",
        "explained_variance": "The variance of each component in train and, as a ratio, its share of the whole.",
        "rounding": "A component that is within this of 0 counts as 0.",
    }
    by_input = ("mean", "scale", "loadings")

    components: Annotated[int, Field(ge=1)] | Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="How many to keep or, below 1, the share of the variance to explain. By default, all."
    )

    @field_validator("components", mode="before")
    @classmethod
    def _one_is_not_ambiguous(cls, components: Any) -> Any:
        if isinstance(components, float) and components == 1:
            raise ValueError("1.0 could be a count or a share. Write 1 for one component, or leave it out for all.")
        return components

    def check(self, inputs: Inputs) -> Several:
        self.require_numbers(inputs["input"])
        return Several("float", numbered(self.components) if isinstance(self.components, int) else None)

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"moments": Moments(tuple(inputs.xs))}

    def fit(self, results: Results) -> Params:
        rows, mean, covariance = results["moments"]
        # Here and not in `check`, where an input whose width the data decides counts as one column.
        if self.components and self.components > len(mean):
            found = counted(len(mean), "input")
            raise DataError(f"{found} cannot give {self.components} components. Lower `components`.")
        if rows < 2:
            raise _too_few_rows(rows, "a variance")
        finite(mean, covariance)
        varies = np.sqrt(np.diag(covariance)) > rounding(mean)
        covariance = covariance * np.outer(varies, varies)
        params: Params = {"mean": mean.tolist()}
        if self.standardize:
            scale = np.sqrt(np.diag(covariance) * ((rows - 1) / rows))
            scale[scale == 0] = 1
            params["scale"], covariance = scale.tolist(), covariance / np.outer(scale, scale)
        variances, vectors = np.linalg.eigh(covariance)
        variances, loadings = np.maximum(variances[::-1], 0), _signed(vectors.T[::-1])
        shares = variances / (variances.sum() or 1)
        kept = self._count(shares[:rows])
        if (is_empty := shares[:kept] < _EMPTY_SHARE).any():
            sizes = np.abs(mean) / params.get("scale", 1) + np.sqrt(np.diag(covariance))
            params["rounding"] = (rounding(np.abs(loadings[:kept]) @ sizes + np.sqrt(variances[0])) * is_empty).tolist()
        return params | {
            "loadings": loadings[:kept].tolist(),
            "explained_variance": variances[:kept].tolist(),
            "explained_variance_ratio": shares[:kept].tolist(),
        }

    def _count(self, shares: Floats) -> int:
        if isinstance(self.components, float):
            return min(int(np.searchsorted(shares.cumsum(), self.components, side="right")) + 1, len(shares))
        if self.components and self.components > len(shares):
            raise _too_few_rows(len(shares), f"{self.components} components")
        return self.components or len(shares)

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        point = self._point(inputs, params)
        scores = [call("dot", *point, weights=loadings) for loadings in params["loadings"]]
        noises = params.get("rounding", [0] * len(scores))
        return list(zip(numbered(len(scores)), map(zero_within, scores, noises), strict=True))

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        weights = np.array(params["loadings"]) * params.get("scale", 1)
        return [
            call("dot", *outputs, weights=row, bias=mean) for row, mean in zip(weights.T, params["mean"], strict=True)
        ]

    def describe(self) -> str:
        if isinstance(self.components, float):
            share = percent(self.components)
            return sentence(f"The principal components that explain {share} of the train variance of {self._space}")
        kept = f"first {counted(self.components, 'principal component')}" if self.components else "principal components"
        return sentence(f"The {kept} of {self._space}")


def _signed(loadings: Floats) -> Floats:
    """Each row with its greatest entry positive. Of entries that differ only by rounding, the first decides."""
    sizes = np.abs(loadings)
    greatest = np.argmax(sizes >= sizes.max(axis=1, keepdims=True) - 1e-12, axis=1)
    return np.asarray(loadings * np.sign(loadings[np.arange(len(loadings)), greatest])[:, None])


class KMeans(_Geometric):
    """The nearest of the clusters that k-means finds, counted from 0, or the distance to each, with suffixes from 1.

    They are learned from up to 1,000,000 train rows that have no NULL, and fewer past 20 inputs.
    A row with a NULL gives NULL.
    """

    name = "kmeans"
    glossary: ClassVar = {
        **_STANDARDIZED,
        "centers": "Each cluster's centre, after any scaling. They are numbered from 1 here, and from 0 as labels.",
        "sizes": "The train rows in each cluster.",
        "inertia": "The sum of the train rows' squared distances from their centres.",
    }
    by_input = ("mean", "scale", "centers")

    clusters: int = Field(8, ge=2, le=limits.FEATURE_COLUMNS, description="How many clusters to find.")
    output: Literal["label", "distances"] = Field("label", description="One column, or one for each cluster.")
    n_init: int = Field(1, ge=1, le=1000, description="How many starts to try. The tightest result is kept.")
    max_iter: int = Field(300, ge=1, le=100_000, description="The most rounds from each start.")
    seed: int = Field(0, ge=0, lt=2**32, description="Chooses the starts.")

    @property
    def discrete(self) -> bool:
        return self.output == "label"

    def check(self, inputs: Inputs) -> Type | Several:
        self.require_numbers(inputs["input"])
        return "int" if self.output == "label" else Several("float", numbered(self.clusters))

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"sample": sample(*inputs.xs)}

    def fit(self, results: Results) -> Params:
        from sklearn import cluster

        if (rows := results["sample"].num_rows) < self.clusters:
            raise _too_few_rows(rows, f"{self.clusters} clusters")
        columns, params = np.stack([floats(column) for column in results["sample"].columns]), {}
        with quietly():
            mean, scale = columns.mean(axis=1), columns.std(axis=1)
            finite(mean, scale)
            is_flat = scale <= rounding(mean)
            columns[is_flat], scale[is_flat] = mean[is_flat, None], 1
            if self.standardize:
                columns -= mean[:, None]
                columns /= scale[:, None]
                params = {"mean": mean.tolist(), "scale": scale.tolist()}
            settings = {"n_init": self.n_init, "max_iter": self.max_iter, "random_state": self.seed}
            model = cluster.KMeans(self.clusters, copy_x=False, **settings).fit(columns.T)
        sizes = np.bincount(model.labels_, minlength=self.clusters)
        if not sizes.all():
            found = counted(int(np.count_nonzero(sizes)), "distinct cluster")
            raise DataError(f"the train rows make only {found}, not {self.clusters}. Lower `clusters`.")
        return params | {
            "centers": model.cluster_centers_.tolist(),
            "sizes": sizes.tolist(),
            "inertia": float(model.inertia_),
        }

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        point = self._point(inputs, params)
        if self.output == "label":
            return call("nearest", *point, centers=params["centers"])
        return [(str(n), call("distance", *point, center=center)) for n, center in enumerate(params["centers"], 1)]

    def describe(self) -> str:
        result = "The nearest of" if self.output == "label" else "The distance to each of"
        search = f"{counted(self.n_init, 'start')} of up to {counted(self.max_iter, 'round')}, seed {self.seed}"
        return sentence(f"{result} the {self.clusters:,} train clusters that k-means ({search}) finds in {self._space}")
