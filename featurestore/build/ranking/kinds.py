"""Which of a plan's columns hold categories, and which quantities."""

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.nodes import DRAW, Column, History
from featurestore.expr.plan import LABEL_ID, Plan
from featurestore.expr.types import NUMERIC

# A label of whole numbers with more distinct values than this is a quantity.
MOST_CLASSES = 20


def reads(plan: Plan, column: Column) -> list[Column]:
    """The columns of the same row that a column's value is computed from."""
    if column.id not in plan.outputs or isinstance(expr := plan.outputs[column.id][1].expr, History):
        return []
    return list(expr.columns())


def is_discrete(plan: Plan, column: Column) -> bool:
    """Whether the values are text, flags or codes, or are made from one column of flags or codes."""
    if column.type in ("string", "bool", "list") or (column.id in plan.outputs and plan.outputs[column.id][0].discrete):
        return True
    inputs = reads(plan, column)
    return len(inputs) == 1 and inputs[0].type in NUMERIC and is_discrete(plan, inputs[0])


def follows_categories(plan: Plan, column: Column) -> bool:
    """Whether categories alone decide the value, as they do a target encoding's."""
    inputs = [each for each in reads(plan, column) if each.id not in (DRAW.id, LABEL_ID)]
    return is_discrete(plan, column) or (bool(inputs) and all(follows_categories(plan, each) for each in inputs))


def holds_classes(values: pa.ChunkedArray) -> bool:
    """Whether its values alone show a label to be one to classify by, rather than a quantity."""
    if not is_number(values) or pa.types.is_boolean(values.type):
        return not pa.types.is_temporal(values.type)
    distinct = values.unique().drop_null().to_numpy()
    are_few = len(distinct) <= min(MOST_CLASSES, len(values) - 1)
    return len(distinct) <= 2 or (are_few and not (distinct % 1).any())


def label_holds_classes(plan: Plan, values: pa.ChunkedArray) -> bool:
    """As `holds_classes`, for the label of a plan that has one. Codes are classes, however many there are."""
    return holds_classes(values) or all(is_discrete(plan, column) for column in plan.label.values())


def is_number(values: pa.ChunkedArray) -> bool:
    return any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def is_flag(values: pa.ChunkedArray) -> bool:
    """Whether numbers take at most two values, whatever the plan says of them."""
    return bool(pc.count_distinct(values.slice(0, 1000)).as_py() <= 2 and pc.count_distinct(values).as_py() <= 2)
