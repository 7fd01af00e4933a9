"""The features to propose for each column, and their names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

import numpy as np

from featurestore.analysis.starter.measures import (
    FEW_CATEGORIES,
    FEW_VALUES,
    MOST_ITEMS,
    Measures,
    is_category,
    is_free_text,
    is_identifier,
    is_misread,
    numbers,
    skew,
    varying_parts,
)
from featurestore.errors import counted
from featurestore.expr import TEMPORAL
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC
from featurestore.expr.values import as_json
from featurestore.names import fold


class Names:
    """A feature is named `{stem}_{suffix}`, where the stem comes from its column and the suffix is one word."""

    def __init__(self, file: str, columns: Sequence[str]) -> None:
        folded = [*map(fold, columns)]
        self.source = _first_free(_stem(file, "data"), lambda name: any(c.startswith(f"{name}.") for c in folded))
        self.training_set = f"{self.source}_set"
        # A feature's outputs extend its name, so no other name may start with it.
        self._taken = {self.source, self.training_set}
        for name in (*folded, *map(_stem, columns)):
            self._taken.update(accumulate(name.split("_"), "{}_{}".format))

    def column(self, name: str) -> str:
        return f"{self.source}.{name}"

    def feature(self, column: str, suffix: str) -> str:
        self._taken.add(name := _first_free(f"{_stem(column)}_{suffix}", self._taken.__contains__))
        return name


def _stem(text: str, otherwise: str = "column") -> str:
    return re.sub(r"[\W_]+", "_", text.casefold())[:60].strip("_") or otherwise


def _first_free(name: str, is_taken: Callable[[str], bool]) -> str:
    if not is_taken(name):
        return name
    return next(numbered for number in count(2) if not is_taken(numbered := f"{name}{number}"))


IDENTIFIER = "an identifier."
_SKEWED = 1.0
# Shares of gaps from which the gaps get a feature of their own, and from which they are all that is used.
_NOTABLE_GAPS, _MOSTLY_GAPS = 0.05, 0.8
# Past this, the squares in a variance could overflow.
_HUGE = 1e100


@dataclass
class Treatment:
    """The features of one column, what was found to call for them, and those that belong in the set."""

    column: Measures
    names: Names
    findings: list[str] = field(default_factory=list)
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)

    @property
    def raw(self) -> str:
        return self.names.column(self.column.name)

    def add(self, suffix: str, transform: str, input: str, **settings: Any) -> str:
        name = self.names.feature(self.column.name, suffix)
        self.features[name] = {"transform": transform, "input": input, **settings}
        return name


def is_reserved(column: Measures) -> bool:
    return fold(column.name) in (SPLIT, ROW, SYNTHETIC)


def objection(column: Measures) -> str | None:
    """Why the column should be left out, if it should."""
    if is_reserved(column):
        return "a fetched table has a column of its own by this name."
    if column.doubt:
        return f"unreadable as it is: {column.doubt}"
    if not column.known or not column.distinct:
        return "empty."
    if column.type == "list":
        return f"lists of over {MOST_ITEMS} different items." if column.distinct > MOST_ITEMS else None
    if column.distinct == 1 and column.gaps < _NOTABLE_GAPS * column.rows:
        return "constant."
    if is_misread(column):
        return f"unreadable as it is: {column.note}"
    if is_free_text(column):
        return "free text. Draw features from it with extract, split_text or a formula."
    return IDENTIFIER if is_identifier(column) else None


def treatment_for(column: Measures, label: Measures | None, names: Names) -> Treatment:
    treatment = Treatment(column, names)
    if column.type == "list":
        _encode_list(treatment)
    elif column.distinct == 1 or (column.gaps > _MOSTLY_GAPS * column.rows and not is_category(column)):
        treatment.findings.append("only whether it has a value is used")
        _flag_gaps(treatment)
    elif column.type == "bool" and not column.gaps:
        treatment.findings.append("true or false")
        treatment.outputs.append(treatment.add("flag", "count_true", treatment.raw))
    elif is_category(column):
        _encode_categories(treatment, label)
    elif column.type in TEMPORAL:
        _expand_dates(treatment)
    else:
        _scale_numbers(treatment)
    if column.gaps:
        treatment.findings.append(f"{column.gaps:,} missing ({_percent(column.gaps / column.rows)})")
    return treatment


def _encode_list(treatment: Treatment) -> None:
    treatment.findings.append(f"lists of {counted(treatment.column.distinct, 'different item')}")
    items = treatment.add("has", "multi_hot", treatment.raw)
    if treatment.column.gaps:
        items = treatment.add("filled", "impute", items, strategy="constant", value=0)
    treatment.outputs.append(items)


def _encode_categories(treatment: Treatment, label: Measures | None) -> None:
    """Each of these encoders takes NULL for a category, so there is nothing to impute."""
    count = treatment.column.distinct
    if count <= FEW_CATEGORIES:
        treatment.findings.append(f"{count} categories")
        name = treatment.add("is", "one_hot", treatment.raw)
    else:
        treatment.findings.append(f"{count:,} categories, too many for a column each")
        if label and (has_classes(label) or _is_amount(label)):
            name = treatment.add("target", "target_encode", treatment.raw, **_target_settings(label))
        else:
            name = treatment.add("share", "count_encode", treatment.raw, normalize=True)
    treatment.outputs.append(name)


def has_classes(label: Measures) -> bool:
    """Whether the label is one of a few classes. A whole number of more than two values may be an amount."""
    return label.distinct <= FEW_CATEGORIES if is_category(label) else label.type == "int" and label.distinct == 2


def _is_amount(label: Measures) -> bool:
    return label.type in ("int", "float") and not is_category(label) and _has_variance(label)


def _has_variance(column: Measures) -> bool:
    return bool(max(-column.least, column.greatest) < _HUGE)


def _target_settings(label: Measures) -> dict[str, bool]:
    return {"classes": True} if label.type == "int" and is_category(label) and label.distinct > 2 else {}


def _expand_dates(treatment: Treatment) -> None:
    column = treatment.column
    treatment.findings.append(
        f"{column.type}s from {column.least.isoformat()[:10]} to {column.greatest.isoformat()[:10]}"
    )
    treatment.outputs.append(
        treatment.add("part", "date_parts", _filled(treatment, "mode"), parts=varying_parts(column))
    )
    if column.gaps:
        _flag_gaps(treatment)


def _scale_numbers(treatment: Treatment) -> None:
    column = treatment.column
    # A raw column loses the spaces around its name, and could then clash with another.
    if column.distinct == 2 and (column.least, column.greatest) == (0, 1) and column.name == column.name.strip():
        treatment.findings.append("0 or 1")
        treatment.outputs.append(_filled(treatment, "mode"))
    else:
        treatment.findings.append(f"numbers from {_number(column.least)} to {_number(column.greatest)}")
        treatment.outputs.append(_reshaped(treatment, _filled(treatment, "median")))
    if column.gaps >= _NOTABLE_GAPS * column.rows:
        _flag_gaps(treatment)


def _reshaped(treatment: Treatment, values: str) -> str:
    """A log where that evens the values out, since it is easy to read. Ranks even out anything."""
    column, sample = treatment.column, numbers(treatment.column)
    if abs(lean := skew(sample)) > _SKEWED:
        treatment.findings.append(f"skewed ({lean:.1f})")
        offset = {"offset": 1} if column.least == 0 else {}
        if column.least >= 0 and abs(skew(np.log(sample + offset.get("offset", 0)))) <= _SKEWED:
            return treatment.add("z", "standardize", treatment.add("log", "log", values, **offset))
    elif _has_variance(column):
        return treatment.add("z", "standardize", values)
    return treatment.add("normal", "quantile_scale", values, output="normal")


def _filled(treatment: Treatment, strategy: str) -> str:
    column = treatment.column
    if not column.gaps:
        return treatment.raw
    last_resort = (
        {"value": as_json(column.least) if column.type in TEMPORAL else 0} if column.known < FEW_VALUES else {}
    )
    return treatment.add("filled", "impute", treatment.raw, strategy=strategy, **last_resort)


def _flag_gaps(treatment: Treatment) -> None:
    treatment.outputs.append(treatment.add("missing", "missing_flag", treatment.raw))


def _number(value: float) -> str:
    if 1000 <= abs(value) < 10_000:  # it may be a year
        return f"{value:.0f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _percent(share: float) -> str:
    return "under 1%" if share < 0.01 else "over 99%" if share > 0.99 else f"{share:.0%}"
