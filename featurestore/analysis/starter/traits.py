"""Judgements about one column, from its measures."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.analysis.starter.measures import Measures
from featurestore.build.ranking.contingency import Contingency
from featurestore.engine.keys import group_numbers
from featurestore.expr import NUMERIC
from featurestore.expr.arrow import Floats

FEW_CATEGORIES = 15
# Fewer values than this show no pattern, and may all fall outside train.
FEW_VALUES = 10
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|code|zip|zipcode|postcode))$|[a-z](Id|ID|Code)$")
_YEARS = range(1500, 2200)


def is_category(column: Measures) -> bool:
    """Whether its values are names, even if they are written as numbers."""
    return column.type in ("string", "bool") or (column.type == "int" and bool(_CODE_NAME.search(column.name)))


def is_identifier(column: Measures) -> bool:
    if column.known <= FEW_VALUES:
        return column.distinct == column.known and bool(_CODE_NAME.search(column.name))
    if is_category(column):
        return column.distinct >= 0.9 * column.known
    if column.type != "int" or column.distinct < column.known or (column.least in _YEARS and column.greatest in _YEARS):
        return False
    if column.name.endswith("ID"):
        return True
    # Measurements that were packed so closely would repeat.
    return bool(column.greatest - column.least < (2 if column.known > 100 else 1) * column.known)


def is_free_text(column: Measures) -> bool:
    if column.type != "string" or column.distinct <= FEW_CATEGORIES or column.distinct < column.known / 10:
        return False
    return (pc.mean(pc.count_substring_regex(column.sample, r"\S+")).as_py() or 0) >= 5


def is_misread(column: Measures) -> bool:
    """Whether it is amounts that leading zeros have kept as text, rather than codes."""
    return (
        bool(column.note) and column.distinct > FEW_CATEGORIES and not pc.all(pc.utf8_is_digit(column.sample)).as_py()
    )


def numbers(column: Measures) -> Floats:
    """The sample's values, without its gaps."""
    return np.asarray(column.sample.drop_null().to_numpy(), np.float64)


def skew(values: Floats) -> float:
    line = np.sort(values)
    if np.count_nonzero(line[1:] != line[:-1]) < FEW_VALUES:
        return 0.0
    line /= max(-line[0], line[-1])  # so that their cubes cannot overflow
    line -= line[len(line) // 2]  # so that a large mean costs no digits
    line -= line.mean()
    squares = line * line
    return float((squares * line).mean() / squares.mean() ** 1.5)


def varying_parts(column: Measures) -> list[str]:
    """The parts of a date or a time that are not the same in every row."""

    def varying(*parts: str) -> list[str]:
        return [part for part in parts if pc.count_distinct(getattr(pc, part)(times)).as_py() > 1]

    times = column.sample.cast(pa.timestamp("us"))
    parts = varying("year", "month", "day", "day_of_week", "hour")
    if "day" not in parts:  # the weekday of the first of a month means nothing
        parts = [part for part in parts if part != "day_of_week"]
    return parts or ["minute", "second"]


def nearly_equals(column: Measures, label: Measures) -> bool:
    """Whether it orders the rows as the label does, or its values or its gaps group them as the label's do."""
    if column.rows < 2 * FEW_VALUES or label.distinct < 2:
        return False
    if column.type in NUMERIC and label.type in NUMERIC and abs(_rank_correlation(column, label)) >= 0.98:
        return True
    classes = group_numbers([label.sample])
    if not 0 < classes.max() < len(classes) / 2:
        return False
    groupings = [column.sample, column.sample.is_null()] if column.gaps else [column.sample]
    return any(Contingency(classes, group_numbers([each])).agreement() >= 0.9 for each in groupings)


def _rank_correlation(column: Measures, label: Measures) -> float:
    pairs = numbers(column), np.asarray(label.sample.filter(column.sample.is_valid()).to_numpy(), np.float64)
    if len(pairs[0]) < 2 * FEW_VALUES or any(each.min() == each.max() for each in pairs):
        return 0.0
    return float(np.corrcoef(_ranks(pairs[0]), _ranks(pairs[1]))[0, 1])


def _ranks(values: Floats) -> Floats:
    """Equal values share the mean of their ranks. SciPy's takes longer to import than a small file does to read."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])
