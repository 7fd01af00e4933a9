"""Statistics of a row's group, and of the row itself."""

from collections.abc import Mapping, Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from featurestore.expr import call, lookup
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import NUMERIC, Expr, ParamTable, Type
from featurestore.expr.values import as_json
from featurestore.transforms.base import (
    ColumnTransform,
    Input,
    Inputs,
    Outputs,
    Params,
    References,
    Results,
    RowTransform,
)
from featurestore.transforms.fitting import rounding
from featurestore.transforms.needs import Grouped, Need, Stat

_TOTALS = ("sum", "count", "count_distinct")


def group_keys(columns: Sequence[Input]) -> dict[str, Expr]:
    """The key columns of a fitted table. They are named by position, since a fit outlives the renaming of a feature."""
    return {f"by_{position}": column.expr for position, column in enumerate(columns, 1)}


class Group(ColumnTransform):
    """A statistic of the train rows in the row's group. NULL is a group of its own.

    A group not seen in train gets the statistic of all train rows, or 0 for a sum or a count.
    """

    name = "group"
    reference_settings = ("input", "by")

    by: References = Field(description="The columns or features that make a group.")
    agg: Literal["mean", "median", "min", "max", "range", "sum", "count", "std", "count_distinct"] = Field(
        "mean", description="The statistic, of the values that are not NULL. `std` is the sample's."
    )

    def check(self, inputs: Inputs) -> Type:
        self.require_categories([*inputs["input"], *inputs["by"]])
        if self.agg in ("count", "count_distinct"):
            return "int"
        if self.agg in ("min", "max"):
            return inputs.x.type
        instead = "Set `agg` to count, count_distinct, min or max."
        self.require(inputs["input"], NUMERIC, needs=f"numbers for a {self.agg}", instead=instead)
        return "int" if self.agg in ("sum", "range") and inputs.x.type != "float" else "float"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        x = inputs.x
        if self.agg == "range":
            stats = {"min": Stat("min", x), "max": Stat("max", x)}
        elif self.agg == "sum":
            stats = {"sum": Stat("sum", x), "count": Stat("count", x)}
        elif self.agg == "std":
            stats = {"var": Stat("var", x), "mean": Stat("mean", x)}
        else:
            stats = {self.agg: Stat(self.agg, x)}
        return {"groups": Grouped(group_keys(inputs["by"]), stats), **({} if self.agg in _TOTALS else stats)}

    def fit(self, results: Results) -> Params:
        groups: pa.Table = results["groups"]
        keys = groups.select([name for name in groups.column_names if name.startswith("by_")])
        table = ParamTable.of(keys.append_column(self.agg, self._finish(groups)))
        if self.agg in _TOTALS:
            return {"groups": table, "unseen": 0}
        whole = pa.Table.from_pylist([dict(results)], groups.drop_columns(keys.column_names).schema)
        return {"groups": table, "unseen": as_json(self._finish(whole)[0].as_py())}

    def _finish(self, stats: pa.Table) -> pa.ChunkedArray:
        """The statistic, from the aggregates that it is made of."""
        match self.agg:
            case "std":
                return _beyond_rounding(pc.sqrt(stats["var"]), stats["mean"])
            case "sum":  # A sum of nothing is 0, but one that overflowed stays NULL.
                return pc.if_else(pc.equal(stats["count"], 0), 0, stats["sum"])
            case "range":
                type: Type = "float" if stats["max"].type == pa.float64() else "int"
                spread = pc.subtract(conform(stats["max"], type), conform(stats["min"], type))
                spread = conform(pc.if_else(pc.less(spread, 0), None, spread), type)  # below zero, it overflowed
                return _beyond_rounding(spread, stats["max"]) if type == "float" else spread
        return stats[self.agg]

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return lookup(params["groups"], group_keys(inputs["by"]), self.agg, params["unseen"])


def _beyond_rounding(spread: pa.ChunkedArray, size: pa.ChunkedArray) -> pa.ChunkedArray:
    """The spread of values of some size, but 0 where rounding explains it, so that a z-score cannot magnify that."""
    return pc.if_else(pc.less_equal(spread, pa.array(rounding(size.to_numpy()))), 0.0, spread)


class CountTrue(RowTransform):
    """How many of the inputs are true or above zero. NULL counts as false."""

    name = "count_true"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        instead = "Compare it with something in a formula first."
        self.require(inputs["input"], NUMERIC, needs="bools or numbers", instead=instead)
        xs = [column.expr for column in inputs["input"]]
        return call("sum", *(call("flag", x if x.type == "bool" else call("gt", x, 0)) for x in xs))
