"""Statistics of a row's group, and of the row itself."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator

from featurestore.errors import UnsuitableError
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
    Several,
)
from featurestore.transforms.fitting import rounding, weighted_means, weighted_sums
from featurestore.transforms.needs import Aggregate, Grouped, Need, Stat
from featurestore.transforms.values import cast
from featurestore.transforms.wording import joined, sentence, statistic

Agg = Literal["mean", "median", "min", "max", "range", "sum", "count", "std", "count_distinct"]
# The aggregates that each statistic is made of.
_PARTS: dict[Agg, tuple[Aggregate, ...]] = {agg: (agg,) for agg in get_args(Agg)}
_PARTS |= {"range": ("min", "max"), "sum": ("sum", "count"), "std": ("var", "mean")}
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
    glossary: ClassVar = {"unseen": "What a group that is not in the table gets."}

    by: References = Field(description="The columns or features that make a group.")
    agg: Agg | Annotated[tuple[Agg, ...], Field(min_length=1)] = Field(
        "mean",
        description="The statistic, of the values that are not NULL. `std` is the sample's. "
        "A list gives a column for each, and they are all floats if any is.",
    )

    @field_validator("agg")
    @classmethod
    def _has_no_repeats(cls, agg: Any) -> Any:
        if isinstance(agg, tuple) and len(set(agg)) < len(agg):
            raise ValueError("it lists a statistic more than once. Keep one.")
        return agg

    @property
    def _aggs(self) -> tuple[Agg, ...]:
        return (self.agg,) if isinstance(self.agg, str) else self.agg

    @property
    def uses_weight(self) -> bool:
        return "mean" in self._aggs

    def check(self, inputs: Inputs) -> Type | Several:
        self.require_categories([*inputs["input"], *inputs["by"]])
        types = {self._type(agg, inputs) for agg in self._aggs}
        if len(types) > 1 and not types.issubset(NUMERIC):
            found = " and ".join(sorted(types))
            raise UnsuitableError(f"`agg` gives columns of types {found}. Make a feature for each type.")
        type = next(each for each in ("float", "int", *types) if each in types)
        return type if isinstance(self.agg, str) else Several(type, self.agg)

    def _type(self, agg: Agg, inputs: Inputs) -> Type:
        if agg in ("count", "count_distinct"):
            return "int"
        if agg in ("min", "max"):
            return inputs.x.type
        instead = "Set `agg` to count, count_distinct, min or max."
        self.require(inputs["input"], NUMERIC, needs=f"numbers for a {agg}", instead=instead)
        return "int" if agg in ("sum", "range") and inputs.x.type != "float" else "float"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        def stats(aggs: Iterable[Agg]) -> dict[str, Stat]:
            return {part: Stat(part, inputs.x) for agg in aggs for part in _PARTS[agg]}

        weighted = weighted_sums(inputs.x, inputs.weight) if inputs.weight else {}
        of_all_rows = stats(agg for agg in self._aggs if agg not in _TOTALS) | weighted
        return {"groups": Grouped(group_keys(inputs["by"]), stats(self._aggs) | weighted), **of_all_rows}

    def fit(self, results: Results) -> Params:
        groups: pa.Table = results["groups"]
        table = groups.select([name for name in groups.column_names if name.startswith("by_")])
        whole = pa.Table.from_pylist([dict(results)], groups.drop_columns(table.column_names).schema)
        unseen = {}
        for agg in self._aggs:
            table = table.append_column(agg, _finish(agg, groups))
            unseen[agg] = 0 if agg in _TOTALS else as_json(_finish(agg, whole)[0].as_py())
        return {"groups": ParamTable.of(table), "unseen": unseen[self.agg] if isinstance(self.agg, str) else unseen}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        table, keys, unseen = params["groups"], group_keys(inputs["by"]), params["unseen"]
        if not isinstance(result := self.check(inputs), Several):
            return lookup(table, keys, self._aggs[0], unseen)
        return [(agg, cast(lookup(table, keys, agg, unseen[agg]), result.type)) for agg in self._aggs]

    def describe(self) -> str:
        statistics = joined(map(statistic, self._aggs))
        return sentence(f"The {statistics} of {self.input_text} in the train rows with the same {joined(self.by)}")


def _finish(agg: Agg, stats: pa.Table) -> pa.ChunkedArray:
    """A statistic, from the aggregates that it is made of."""
    match agg:
        case "mean" if "weight" in stats.column_names:
            return weighted_means(stats)
        case "std":
            return _beyond_rounding(pc.sqrt(stats["var"]), stats["mean"])
        case "sum":  # A sum of nothing is 0, but one that overflowed stays NULL.
            return pc.if_else(pc.equal(stats["count"], 0), 0, stats["sum"])
        case "range":
            type: Type = "float" if stats["max"].type == pa.float64() else "int"
            spread = pc.subtract(conform(stats["max"], type), conform(stats["min"], type))
            spread = conform(pc.if_else(pc.less(spread, 0), None, spread), type)  # below zero, it overflowed
            return _beyond_rounding(spread, stats["max"]) if type == "float" else spread
    return stats[agg]


def _beyond_rounding(spread: pa.ChunkedArray, size: pa.ChunkedArray) -> pa.ChunkedArray:
    """The spread of values of some size, but 0 where rounding explains it, so that a z-score cannot magnify that."""
    return pc.if_else(pc.less_equal(spread, pa.array(rounding(size.to_numpy()))), 0.0, spread)


class CountTrue(RowTransform):
    """How many of the inputs are true or above zero. NULL counts as false."""

    name = "count_true"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        instead = "Compare it with something in a formula first."
        self.require(inputs["input"], NUMERIC, needs="bools or numbers", instead=instead)
        return call("sum", *(call("flag", x if x.type == "bool" else call("gt", x, 0)) for x in inputs.xs))

    def describe(self) -> str:
        return sentence(f"How many of {self.input_text} are true or above zero")
