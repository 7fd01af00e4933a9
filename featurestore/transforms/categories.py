"""Encoding categories: a column of ones and zeros for each, or one value in place of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, field_serializer, field_validator, model_validator

from featurestore import limits
from featurestore.errors import DataError, UnsuitableError
from featurestore.expr import Expr, ParamTable, Type, call, const, lookup
from featurestore.expr.arrow import Mask
from featurestore.expr.values import as_json
from featurestore.hashing import canonical_json
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, Several
from featurestore.transforms.fitting import counts, known, learned, limit_width
from featurestore.transforms.needs import Need
from featurestore.transforms.values import Value, cast, common_type, holding, number, of_column, suffix, unless_null
from featurestore.transforms.wording import joined, literal, percent, sentence


class OneHot(ColumnTransform):
    """A column of ones and zeros for each category in the train rows, in sorted order.

    NULL gets a column if train has it. A category not seen in train gives all zeros.
    """

    name = "one_hot"
    glossary: ClassVar = {"other": "The categories that share the last column, with their numbers of train rows."}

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
            common = _most_common(table, self.max_categories - 1)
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

    def describe(self) -> str:
        return sentence(
            f"A column of ones and zeros for each train category of {self.input_text}",
            self.max_categories and f"up to {self.max_categories:,} columns with the rarest sharing the last",
            (self.drop_first or self.effect) and "leaving out the first",
            self.effect and "which is -1 in all the others",
        )


def _most_common(table: pa.Table, how_many: int) -> Mask:
    """Which rows of a table of counts have the highest. On a tie, the later rows win."""
    common = np.zeros(table.num_rows, bool)
    common[np.argsort(table["count"].to_numpy(), kind="stable")[-how_many:]] = True
    return common


class MultiHot(ColumnTransform):
    """A column of ones and zeros for each item found in the train rows' lists, in sorted order.

    An item not seen in train is ignored, unless there is a column for `other`.
    """

    name = "multi_hot"
    glossary: ClassVar = {"other_items": "How many of the train items share the last column."}

    separator: str | None = Field(None, min_length=1, description="What divides a text into items. A list needs none.")
    max_categories: int | None = Field(
        None,
        ge=2,
        le=limits.FEATURE_COLUMNS,
        description="The most columns to give. All but the most common items share the last, whose suffix is `other`.",
    )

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
        return {"counts": counts(self._items(inputs), None if self.max_categories else limits.FEATURE_COLUMNS + 1)}

    def pools_rows(self, inputs: Inputs) -> bool:
        return False  # it learns only which items there are

    def fit(self, results: Results) -> Params:
        table = known(results["counts"])
        if self.max_categories and table.num_rows >= self.max_categories:
            items = table.filter(_most_common(table, self.max_categories - 1))["category"].to_pylist()
            return {"items": items, "other_items": table.num_rows - len(items)}
        items = table["category"].to_pylist()
        limit_width(items, "items", "Check `separator`, or set `max_categories`.")
        return {"items": learned(items or None)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        items = self._items(inputs)
        tests = [(item, call("list_contains", items, item)) for item in params["items"]]
        if "other_items" in params:
            tests.append(("other", call("list_has_other", items, items=params["items"])))
        return [(name, cast(test, "int")) for name, test in tests]

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr] | None:
        if "other_items" in params:
            return None
        chosen = [
            call("case", call("gt", number(output), 0.5), item, const(None, "string"))
            for item, output in zip(params["items"], outputs, strict=True)
        ]
        items = call("list_of", *chosen)
        return [
            unless_null(outputs[0], call("list_join", items, separator=self.separator) if self.separator else items)
        ]

    def describe(self) -> str:
        return sentence(
            f"A column of ones and zeros for each train item in {self.input_text}",
            self.separator and f"split at {literal(self.separator)}",
            self.max_categories and f"up to {self.max_categories:,} columns with the rarest sharing the last",
        )


_UNCHANGED = "unchanged"


class _Counted(ColumnTransform):
    """A transform that learns how many train rows each category has."""

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"counts": counts(inputs.x)}


class Ordinal(_Counted):
    """A category's position, from 0. One that is not in train, or not in the order, gives -1."""

    name = "ordinal"

    order: tuple[Value, ...] | None = Field(
        None,
        min_length=1,
        description="The categories, lowest first. By default, those of an ordered Categorical in its own order, "
        "and otherwise those in train, sorted.",
    )

    @field_validator("order", mode="before")
    @classmethod
    def _sorted_is_the_default(cls, order: Any) -> Any:
        return None if isinstance(order, str) and order == "sorted" else order

    @property
    def discrete(self) -> bool:
        return True

    def check(self, inputs: Inputs) -> Type:
        self.require_categories(inputs["input"])
        _require_distinct(self.order or (), inputs, "order")
        return "int"

    def _order(self, inputs: Inputs) -> Sequence[Any] | None:
        return self.order or inputs["input"][0].order

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {} if self._order(inputs) else super().needs(inputs)

    def pools_rows(self, inputs: Inputs) -> bool:
        return False  # it learns only which categories there are

    def fit(self, results: Results) -> Params:
        categories = known(results["counts"]).select(["category"])
        return {"codes": ParamTable.of(categories.append_column("code", pa.array(np.arange(categories.num_rows))))}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        if order := self._order(inputs):
            codes = [(category, code) for code, category in enumerate(order)]
            return call("recode", inputs.x, pairs=[(None, None), *codes], to="int", default=-1)
        return unless_null(inputs.x, lookup(params["codes"], {"category": inputs.x}, "code", -1))

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        code = cast(outputs[0], "int")
        if order := self._order(inputs):
            return [call("recode", code, pairs=enumerate(order), to=inputs.x.type)]
        return [lookup(params["codes"], {"code": code}, "category", None)]

    def describe(self) -> str:
        order = joined(map(literal, self.order)) if self.order else "its categories in their declared or sorted order"
        return sentence(f"The position of {self.input_text} among {order}", "counted from 0", "or -1 for any other")


class CountEncode(_Counted):
    """How many train rows have the category. NULL is a category, and one not seen in train gives 0."""

    name = "count_encode"

    normalize: bool = Field(False, description="Give the share of the train rows instead.")

    def check(self, inputs: Inputs) -> Type:
        self.require_categories(inputs["input"])
        return "float" if self.normalize else "int"

    def fit(self, results: Results) -> Params:
        table: pa.Table = results["counts"]
        if self.normalize:
            sizes = table["count"].to_numpy()
            table = table.append_column("share", pa.array(sizes / sizes.sum()))
        return {"counts": ParamTable.of(table)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return lookup(params["counts"], {"category": inputs.x}, "share" if self.normalize else "count", 0)

    def describe(self) -> str:
        amount = "share" if self.normalize else "number"
        return sentence(f"The {amount} of train rows that have the row's value of {self.input_text}")


class Rare(_Counted):
    """Makes one category of all that are rare in train, or not seen there. NULL stays NULL."""

    name = "rare"
    glossary: ClassVar = {"kept": "The categories that stay as they are, with their numbers of train rows."}

    min_count: int | None = Field(None, ge=1, description="Keep a category that at least this many train rows have.")
    min_share: float | None = Field(
        None, gt=0, le=1, description="Keep a category that has at least this share of the train values."
    )
    other: Value = Field("other", description="What the rest become. If the column cannot hold it, the result is text.")

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        if (self.min_count is None) == (self.min_share is None):
            raise ValueError("give either `min_count` or `min_share`.")
        return self

    @property
    def discrete(self) -> bool:
        return True

    def check(self, inputs: Inputs) -> Type:
        self.require_categories(inputs["input"])
        type = holding(inputs.x.type, [self.other])
        if type is None and not isinstance(self.other, str):
            of_column([self.other], inputs["input"][0], "other")
        return type or "string"

    def fit(self, results: Results) -> Params:
        table = known(results["counts"])
        sizes = table["count"].to_numpy()
        common = sizes >= self.min_count if self.min_count else sizes / sizes.sum() >= self.min_share
        return {"kept": ParamTable.of(table.filter(common))}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x, type = inputs.x, self.check(inputs)
        is_rare = call("is_null", lookup(params["kept"], {"category": x}, "count", None))
        return unless_null(x, call("case", is_rare, const(self.other, type), cast(x, type)))

    def describe(self) -> str:
        least = percent(self.min_share) if self.min_share else f"{self.min_count:,}"
        rare = f"or {literal(self.other)} if fewer than {least} of the train values are the same"
        return sentence(f"The value of {self.input_text}", rare)


class Map(ColumnTransform):
    """Replaces the values that are listed: to merge spellings, or to make an invalid value NULL."""

    name = "map"

    mapping: dict[Value | None, Value | None] = Field(
        min_length=1, description="The new value for each old one. NULL stays NULL unless `null` is listed."
    )
    default: Value | None = Field(_UNCHANGED, description="What every other value becomes, which may be `null`.")

    @field_serializer("mapping", when_used="json")
    def _as_pairs(self, mapping: dict[Any, Any]) -> list[list[Any]]:
        """JSON would make text of every key."""
        return sorted(map(list, mapping.items()), key=canonical_json)

    @field_validator("mapping", mode="before")
    @classmethod
    def _from_pairs(cls, mapping: Any) -> Any:
        try:
            return dict(mapping) if isinstance(mapping, list) else mapping
        except (TypeError, ValueError):
            return mapping

    def check(self, inputs: Inputs) -> Type:
        (given,) = inputs["input"]
        self.require_categories([given])
        _require_distinct(list(self.mapping), inputs, "mapping")
        values = list(self.mapping.values())
        if self.default == _UNCHANGED:
            if type := holding(given.type, values):
                return type
            raise UnsuitableError(
                f"{given.reference} is of type {given.type}, so its unlisted values cannot share a column with the new "
                "ones. Set `default`, for example to null."
            )
        values.append(self.default)
        if type := common_type(values):
            return type
        if any(value is not None for value in values):
            raise UnsuitableError("the new values mix text with other values. Put them all in quotes.")
        return given.type

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x, type = inputs.x, self.check(inputs)
        if self.default != _UNCHANGED:
            return call("recode", x, pairs={None: None, **self.mapping}.items(), to=type, default=self.default)
        is_listed = call("recode", x, pairs=[(old, True) for old in self.mapping], to="bool")
        return call("case", is_listed, call("recode", x, pairs=self.mapping.items(), to=type), cast(x, type))

    def describe(self) -> str:
        changes = joined(f"{literal(old)} becomes {literal(new)}" for old, new in self.mapping.items())
        others = self.default != _UNCHANGED and f"and any other value becomes {literal(self.default)}"
        return sentence(f"The value of {self.input_text}", f"where {changes}", others)


def _require_distinct(categories: Sequence[Any], inputs: Inputs, setting: str) -> None:
    for category, times in Counter(of_column(categories, inputs["input"][0], setting)).items():
        if times > 1:
            raise UnsuitableError(f"`{setting}` lists '{category}' more than once. Keep one.")
