"""Encoding a category by the labels of the other train rows that have it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, model_validator

from featurestore import limits
from featurestore.expr import DRAW, NUMERIC, Expr, ParamTable, Type, call, const, lookup, pick_lookup
from featurestore.expr.arrow import Floats
from featurestore.expr.values import as_json
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, Several
from featurestore.transforms.fitting import counts, finite, known, learned, limit_width, quietly
from featurestore.transforms.needs import Grouped, Need, Stat
from featurestore.transforms.values import fold_among, number, suffix, unless_null
from featurestore.transforms.wording import literal, sentence


@dataclass(frozen=True)
class _LabelSums:
    """The count, the sum and the squared deviations of some labels: as arrays with an entry for each group of them,
    or as expressions of a row's group.
    """

    count: Any
    sum: Any
    squares: Any

    @property
    def mean(self) -> Any:
        return self.sum / self.count

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "_LabelSums":
        return _LabelSums(self.count[chosen], self.sum[chosen], self.squares[chosen])

    def pooled(self, groups: NDArray[np.intp], size: int) -> "_LabelSums":
        """These entries merged into `size` groups."""
        count, total = np.bincount(groups, self.count, size), np.bincount(groups, self.sum, size)
        gaps = self.mean - (total / count)[groups]
        return _LabelSums(count, total, np.bincount(groups, self.squares + self.count * gaps**2, size))

    def total(self) -> "_LabelSums":
        """These entries merged into one."""
        count, total = self.count.sum(), self.sum.sum()
        return _LabelSums(count, total, np.nansum(self.squares + self.count * (self.mean - total / count) ** 2))

    def without(self, label: Expr) -> "_LabelSums":
        """The sums, as expressions, of all the labels but the row's own."""
        count, gap = self.count - const(1.0), label - self.mean
        return _LabelSums(count, self.sum - label, call("greatest", self.squares - gap * gap * self.count / count, 0.0))


class TargetEncode(ColumnTransform):
    """The mean label of the train rows that have the category, drawn towards the mean of all, the prior.

    A train row's value is learned from the other folds alone, prior included, so it never holds the row's own label.
    Every other row's is learned from the whole of train. NULL is a category, and one not seen gives the prior.

    A numeric label gives one column. So does text with two values: the share of the later in sorted order.
    Other text gives a column for each class.
    """

    name = "target_encode"
    glossary: ClassVar = {
        "value": "Learned from all of train. Validation rows, test rows and new rows get it.",
        "without_fold_N": "Learned without the train rows of fold N. Those rows get it, so none sees its own label.",
        "prior": "The mean label, which a category that is not in the table gets.",
        "class_N": "For the class at position N of `classes`, from 0.",
        "positive_class": "The class whose share is given.",
        "squares": "The sum of the labels' squared distances from their mean.",
    }

    smoothing: Literal["auto"] | Annotated[float, Field(ge=0)] = Field(
        "auto", description="How many rows the prior counts for. `auto` weighs it by each category's variance."
    )
    method: Literal["cross_fit", "leave_one_out"] = Field(
        "cross_fit", description="`leave_one_out` hides only the row's own label, and needs `allow_leak: true`."
    )
    folds: int = Field(5, ge=2, le=100, description="How many folds the train rows are cut into.")
    classes: bool = Field(False, description="Give a column for each value of the label, whatever its type.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self.restrict("method", folds=["cross_fit"])
        return self

    @property
    def uses_label(self) -> bool:
        return True

    @property
    def uses_weight(self) -> bool:
        return self.method == "cross_fit"

    @property
    def leak(self) -> str | None:
        if self.method == "leave_one_out":
            return "`method: leave_one_out` lets a tree work out each train row's label"
        return None

    def check(self, inputs: Inputs) -> Type | Several:
        self.require_categories(inputs["input"])
        if inputs.label:
            instead = "Make a number or a class of it with a formula."
            self.require([inputs.label], (*NUMERIC, "string"), needs="a label of numbers or classes", instead=instead)
        return Several("float") if self._by_class(inputs) else "float"

    def _by_class(self, inputs: Inputs) -> bool:
        return self.classes or (inputs.label is not None and inputs.label.type == "string")

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        assert inputs.label
        label, keys = inputs.label.expr, {"category": inputs.x}
        if self.method == "cross_fit":
            keys["fold"] = fold_among(self.folds)
        weight = inputs.weight and unless_null(label, number(inputs.weight))
        stats = {"count": Stat("sum", weight) if weight else Stat("count", label)}
        if self._by_class(inputs):
            cells = Grouped({**keys, "class": label}, stats)
            return {"cells": cells, "classes": counts(label, limits.FEATURE_COLUMNS)}
        stats["sum"] = Stat("sum", weight * number(label) if weight else number(label))
        if self.smoothing == "auto" and weight:
            stats["squares"] = Stat("sum", weight * number(label) * number(label))
        elif self.smoothing == "auto":
            stats["variance"] = Stat("var_pop", label)
        return {"cells": Grouped(keys, stats)}

    def fit(self, results: Results) -> Params:
        cells: pa.Table = results["cells"]
        cells = cells.filter(pc.greater(cells["count"], 0))
        count = learned(cells["count"].to_numpy().astype(np.float64) if cells.num_rows else None)
        if "classes" not in results:
            sums, variance = cells["sum"].to_numpy(), 0
            if "squares" in cells.column_names:
                variance = np.maximum(cells["squares"].to_numpy() / count - (sums / count) ** 2, 0)
            elif self.smoothing == "auto":
                variance = cells["variance"].to_numpy()
            finite(sums, squares := count * variance)
            origin = _origin(sums / count)
            return self._encode(cells, {"": _LabelSums(count, sums - count * origin, squares)}, origin)
        classes = known(results["classes"])["category"].combine_chunks()
        limit_width(classes, "classes of the label", "Merge the rare ones, or use a numeric label.")
        positions = pc.index_in(cells["class"], classes).to_numpy()
        chosen = {f"class_{n}_": n for n in range(len(classes))} if self.classes or len(classes) != 2 else {"": 1}
        zeros = np.zeros(len(count))
        sums_by_column = {prefix: _LabelSums(count, count * (positions == n), zeros) for prefix, n in chosen.items()}
        names = [as_json(classes[n].as_py()) for n in chosen.values()]
        return {
            **({"positive_class": names[0]} if "" in chosen else {"classes": names}),
            **self._encode(cells, sums_by_column),
        }

    def _encode(self, cells: pa.Table, sums_by_column: Mapping[str, _LabelSums], origin: float = 0) -> Params:
        """A table with a row for each category, and for each column of values in it, what an unseen one gives."""
        codes = pc.dictionary_encode(cells["category"].combine_chunks(), null_encoding="encode")
        groups, size = codes.indices.to_numpy().astype(np.intp), len(codes.dictionary)
        columns, unseen, whole = {"category": codes.dictionary}, {}, dict[str, float]()
        with quietly():
            for prefix, sums in sums_by_column.items():
                own = sums.pooled(groups, size)
                columns[f"{prefix}value"], unseen[f"{prefix}value"] = self._values(own, origin)
                if self.method == "leave_one_out":
                    columns |= {prefix + name: part for name, part in vars(own).items()}
                    whole |= {prefix + name: float(part) for name, part in vars(own.total()).items()}
                    continue
                folds = cells["fold"].to_numpy()
                # Subtracting a fold from the whole would be quicker, but would leave its trace in the last digits.
                for fold in range(self.folds):
                    others, name = folds != fold, f"{prefix}without_fold_{fold}"
                    columns[name], unseen[name] = self._values(sums[others].pooled(groups[others], size), origin)
        left_out = {"totals": whole, **({"origin": origin} if origin else {})} if whole else {}
        return {"encodings": ParamTable.of(pa.table(columns)), "prior": unseen, **left_out}

    def _values(self, own: _LabelSums, origin: float) -> tuple[pa.Array, float | None]:
        """Each category's value, and the prior. With no rows at all they are NULL."""
        whole = own.total()
        values: Floats = self._shrink(own, whole)
        values = np.where(np.isnan(values), whole.mean, values)
        return pa.array(values + origin, from_pandas=True), float(whole.mean + origin) if whole.count else None

    def _shrink(self, own: _LabelSums, whole: _LabelSums) -> Any:
        """A category's mean drawn towards the prior, after Micci-Barreca. Undefined where the prior should stand."""
        if self.smoothing != "auto":
            return (own.sum + whole.mean * self.smoothing) / (own.count + self.smoothing)
        evidence = own.count * (whole.squares / whole.count)
        weight = evidence / (evidence + own.squares / own.count)
        return weight * own.mean + (1 - weight) * whole.mean

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        if "classes" not in params:
            return self._column(inputs, params, "", params.get("positive_class"))
        classes = enumerate(params["classes"])
        return [(suffix(name), self._column(inputs, params, f"class_{n}_", name)) for n, name in classes]

    def _column(self, inputs: Inputs, params: Params, prefix: str, of_class: Any) -> Expr:
        table, keys, prior = params["encodings"], {"category": inputs.x}, params["prior"]
        if self.method == "cross_fit":
            names = [f"{prefix}value", *(f"{prefix}without_fold_{fold}" for fold in range(self.folds))]
            return pick_lookup(table, keys, names, [prior[name] for name in names], fold_among(self.folds) + 1)
        assert inputs.label
        label = inputs.label.expr
        label = number(label if of_class is None else call("eq", label, const(of_class, label.type)))
        label = label - origin if (origin := params.get("origin")) else label
        parts = [prefix + part for part in ("count", "sum", "squares")]
        own = _LabelSums(*(lookup(table, keys, part, None) for part in parts)).without(label)
        whole = _LabelSums(*(const(params["totals"][part]) for part in parts)).without(label)
        left_out = call("coalesce", self._shrink(own, whole), whole.mean)
        plain = lookup(table, keys, f"{prefix}value", prior[f"{prefix}value"])
        return call("case", call("is_null", DRAW), plain, left_out + origin if origin else left_out)

    def describe(self) -> str:
        amount = "share of each class" if self.classes else "mean"
        weight = "as its variance warrants" if self.smoothing == "auto" else f"by {literal(self.smoothing)} rows' worth"
        hidden = f"fold (one of {self.folds})" if self.method == "cross_fit" else "label"
        return sentence(
            f"The {amount} of the label in the train rows that have the row's value of {self.input_text}",
            self.smoothing and f"drawn towards that of all train rows {weight}",
            f"leaving out a train row's own {hidden}",
        )


def _origin(means: Floats) -> float:
    """What to measure labels from. It is 0, unless their sums would then lose the digits in which they differ."""
    return float(means[0]) if np.ptp(means) < 1e-9 * abs(means[0]) else 0.0
