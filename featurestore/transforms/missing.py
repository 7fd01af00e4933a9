"""Finding and filling gaps."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from featurestore.errors import DataError
from featurestore.expr import call, const, lookup, nodes
from featurestore.expr.nodes import NUMERIC, ParamTable, Type
from featurestore.expr.values import as_json
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, References, Results
from featurestore.transforms.fitting import counts, known
from featurestore.transforms.groups import group_keys
from featurestore.transforms.needs import Grouped, Need, Stat
from featurestore.transforms.values import Value, cast, holding, misfit


class Impute(ColumnTransform):
    """Replaces NULL with a statistic of the train rows, or with a constant."""

    name = "impute"
    reference_settings = ("input", "by")

    strategy: Literal["mean", "median", "mode", "min", "max", "constant"] = Field(
        "mean", description="What to fill with. Of equally common values, `mode` takes the least."
    )
    value: Value | None = Field(
        None, description="The constant. With another strategy, it is used only if the train rows hold no values."
    )
    by: References | None = Field(
        None, description="Learn a value for each group. A group with none gets that of all train rows."
    )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self.restrict("strategy", by=["mean", "median", "mode", "min", "max"])
        if self.strategy == "constant" and self.value is None:
            raise ValueError("`strategy: constant` needs a `value`.")
        return self

    def check(self, inputs: Inputs) -> Type:
        (given,) = inputs["input"]
        self.require_categories([given, *inputs["by"]])
        averages = self.strategy in ("mean", "median")
        if averages:
            instead = "Set `strategy` to mode or constant."
            self.require([given], NUMERIC, needs=f"numbers for a {self.strategy}", instead=instead)
        type = holding("float" if averages else given.type, [self.value])
        if type is None:
            raise misfit(self.value, given, "value")
        return type

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        x, keys = inputs.x, group_keys(inputs["by"])
        if self.strategy == "constant":
            return {}
        overall: Need
        if self.strategy == "mode":
            overall, groups = counts(x), Grouped({**keys, "value": x}, {"count": Stat("count")})
        else:
            overall = Stat(self.strategy, x)
            groups = Grouped(keys, {"value": overall})
        return {"overall": overall, "groups": groups} if keys else {"overall": overall}

    def pools_rows(self, inputs: Inputs) -> bool:
        return bool(self.by)

    def fit(self, results: Results) -> Params:
        overall = _mode(known(results["overall"])) if self.strategy == "mode" else results["overall"]
        if overall is None and self.value is None:
            raise DataError(f"there are no values in the train rows to take a {self.strategy} of. Set `value`.")
        params: Params = {"value": self.value if overall is None else as_json(overall)}
        if "groups" in results:
            groups = known(results["groups"], "value")
            params["groups"] = ParamTable.of(_modes(groups) if self.strategy == "mode" else groups)
        return params

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        type, value = self.check(inputs), params.get("value", self.value)
        if not self.by:
            return call("coalesce", cast(inputs.x, type), const(value, type))
        of_group = lookup(params["groups"], group_keys(inputs["by"]), "value", None)
        return call("coalesce", cast(inputs.x, type), cast(of_group, type), const(value, type))


def _mode(counted: pa.Table) -> Any:
    return counted["category"][int(np.argmax(counted["count"].to_numpy()))].as_py() if counted.num_rows else None


def _modes(counted: pa.Table) -> pa.Table:
    """The commonest value of each group. The sort is stable, so a tie goes to the least."""
    keys = counted.column_names[:-2]
    commonest = counted.take(pc.sort_indices(counted, [("count", "descending")]))
    modes = commonest.group_by(keys, use_threads=False).aggregate([("value", "first")])
    return modes.rename_columns({"value_first": "value"}).sort_by([(key, "ascending") for key in keys])


class MissingFlag(ColumnTransform):
    """1 where the input is NULL, and 0 elsewhere."""

    name = "missing_flag"

    @property
    def discrete(self) -> bool:
        return True

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return call("flag", call("is_null", inputs.x))


class Fill(ColumnTransform):
    """Replaces NULL from neighbouring rows of the same split. It runs on batches only, never on one row."""

    name = "fill"
    reference_settings = ("input", "by", "order")

    method: Literal["forward", "backward", "interpolate"] = Field(
        "forward",
        description="Take the value before, the value after, or a straight line between them by position. "
        "The last two read later rows, so they need `allow_leak: true`.",
    )
    by: References | None = Field(None, description="Fill only from rows of the same group.")
    order: References | None = Field(
        None, description="What orders the rows: by default their time, and then their position."
    )

    @property
    def uses_time(self) -> bool:
        return self.order is None

    @property
    def leak(self) -> str | None:
        return None if self.method == "forward" else f"`method: {self.method}` reads later rows"

    def pools_rows(self, inputs: Inputs) -> bool:
        return True

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        self.require_categories([*inputs["by"], *inputs["order"]])
        type = inputs.x.type
        if self.method == "interpolate":
            self.require(inputs["input"], NUMERIC, needs="numbers to interpolate", instead="Use `method: forward`.")
            type = "float"
        # In a file that is not sorted by time, the row before can be in the future.
        order = inputs["order"] or ((inputs.time,) if inputs.time else ())
        arguments = (inputs.x, *(column.expr for column in (*inputs["by"], *order)))
        return nodes.Fill(type, arguments, self.method, len(inputs["by"]))
