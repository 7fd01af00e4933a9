"""Text such as `$1,200` or `25/03/2026`, read by the code that read the source. No value affects another."""

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import python_values
from featurestore.expr.nodes import NUMERIC
from featurestore.sources.convert import convert
from featurestore.sources.rules import Rule, decide
from featurestore.sources.survey import survey


class AmbiguousError(ValueError):
    """Neither training nor the text itself shows how it is written."""


def read_one(text: str, rule: Rule) -> object:
    """What training left open, such as the date order if its dates were ISO, the text must show. Raises DataError."""
    assert rule.type
    values = pa.array([text], pa.string())
    verdict = decide({"": survey(values, True, str, lambda _: None)}, {"": rule}, set())
    if verdict.doubts:
        raise AmbiguousError
    return python_values(pa.chunked_array([convert("", values, verdict.rules[""], str)]), rule.type)[0]


def read_many(texts: pa.StringArray, rule: Rule) -> pa.Array:
    """As `read_one` on each. It raises if any needs to be looked at alone."""
    if rule.type in NUMERIC and not rule.decimal and pc.match_substring(texts, ",").true_count:
        raise AmbiguousError
    return convert("", texts, rule, str)
