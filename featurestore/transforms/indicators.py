"""A column of ones and zeros for each category."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr import call, const, lookup
from featurestore.expr.nodes import Expr, ParamTable
from featurestore.expr.values import as_json
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, Several
from featurestore.transforms.fitting import counts, known, learned, limit_width
from featurestore.transforms.needs import Need
from featurestore.transforms.values import cast, number, suffix, unless_null


class OneHot(ColumnTransform):
    """A column of ones and zeros for each category in the train rows, in sorted order.

    NULL gets a column if train has it. A category not seen in train gives all zeros.
    """

    name = "one_hot"

    drop_first: bool = Field(False, description="Leave out the first category's column.")
    effect: bool = Field(False, description="Leave out the first category's column, and give it -1 in all the others.")
    max_categories: int | None = Field(
        None,
        ge=2,
        le=limits.FEATURE_COLUMNS,
        description="The most columns to give. The least common categories share the last, whose suffix is `other`.",
    )

    @property
    def discrete(self) -> bool:
        return True

    def implied(self) -> dict[str, Any]:
        return {"drop_first": self.effect}

    def check(self, inputs: Inputs) -> Several:
        self.require_categories(inputs["input"])
        return Several("int")

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"counts": counts(inputs.x, None if self.max_categories else limits.FEATURE_COLUMNS)}

    def pools_rows(self, inputs: Inputs) -> bool:
        return False  # it learns only which categories there are

    def fit(self, results: Results) -> Params:
        table: pa.Table = results["counts"]
        params: Params = {}
        if self.max_categories and table.num_rows >= self.max_categories:
            common = np.zeros(table.num_rows, bool)
            common[np.argsort(table["count"].to_numpy(), kind="stable")[1 - self.max_categories :]] = True
            params["other"], table = ParamTable.of(table.filter(~common)), table.filter(common)
        limit_width(table, "categories", "Set `max_categories`, or use target_encode or count_encode.")
        if (self.drop_first or self.effect) and table.num_rows == 1 and not params:
            setting = "effect" if self.effect else "drop_first"
            raise DataError(f"the train rows hold one category, so `{setting}` leaves no column. Remove it.")
        return {"categories": [*map(as_json, learned(table["category"].to_pylist() or None))], **params}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x = inputs.x
        tests = [(suffix(category), call("same", x, const(category, x.type))) for category in params["categories"]]
        if "other" in params:
            tests.append(("other", call("gt", lookup(params["other"], {"category": x}, "count", 0), 0)))
        flags = [(name, call("flag", test)) for name, test in tests]
        if self.effect:
            return [(name, flag - flags[0][1]) for name, flag in flags[1:]]
        return flags[self.drop_first :]

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        """The category with the highest score, so that predicted probabilities can be mapped back too."""
        type, scores = inputs.x.type, [number(output) for output in outputs]
        if self.effect:
            scores.insert(0, call("neg", call("greatest", *scores)))
        elif self.drop_first:
            scores.insert(0, const(1.0) - call("sum", *scores))
        best, nothing = call("greatest", *scores), const(None, type)
        branches = [call("le", best, 0.0), nothing]
        # `other` has a score, but is no one category.
        for score, category in zip(scores, params["categories"], strict=False):
            branches += [call("eq", score, best), const(category, type)]
        return [call("case", *branches, nothing)]


class MultiHot(ColumnTransform):
    """A column of ones and zeros for each item found in the train rows' lists, in sorted order.

    An item not seen in train is ignored.
    """

    name = "multi_hot"

    separator: str | None = Field(None, min_length=1, description="What divides a text into items. A list needs none.")

    @property
    def discrete(self) -> bool:
        return True

    def check(self, inputs: Inputs) -> Several:
        if self.separator:
            self.require(inputs["input"], ["string"], needs="text to split", instead="Remove `separator` for a list.")
        else:
            self.require(inputs["input"], ["list"], needs="a list", instead="Set `separator` for text, or use one_hot.")
        return Several("int")

    def _items(self, inputs: Inputs) -> Expr:
        return call("split", inputs.x, separator=self.separator) if self.separator else inputs.x

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        # One more, for NULL, which gets no column.
        return {"counts": counts(self._items(inputs), limits.FEATURE_COLUMNS + 1)}

    def pools_rows(self, inputs: Inputs) -> bool:
        return False  # it learns only which items there are

    def fit(self, results: Results) -> Params:
        items = known(results["counts"])["category"].to_pylist()
        limit_width(items, "items", "Check `separator`, or pick out the items that matter with a formula.")
        return {"items": learned(items or None)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        items = self._items(inputs)
        return [(item, cast(call("list_contains", items, item), "int")) for item in params["items"]]

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        chosen = [
            call("case", call("gt", number(output), 0.5), item, const(None, "string"))
            for item, output in zip(params["items"], outputs, strict=True)
        ]
        items = call("list_of", *chosen)
        return [
            unless_null(outputs[0], call("list_join", items, separator=self.separator) if self.separator else items)
        ]
