"""Finds the rows that `erase` has left blank. They keep the others in place, and are in no set and no history."""

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame
from featurestore.expr.arrow import Mask


def are_blank(rows: pa.Table) -> Mask:
    """The rows that are NULL in every column."""
    if not all(column.null_count for column in rows.columns):
        return np.zeros(len(rows), bool)
    return np.asarray(np.logical_and.reduce([column.is_null().to_numpy() for column in rows.columns]))


def blank_rows(frame: Frame) -> Mask:
    """As `are_blank`, for a snapshot. Only a part that has a NULL in its first column is read whole."""
    found, ids = np.zeros(len(frame), bool), list(frame.stored)
    for part in frame.parts:
        if any(batch[0].null_count for _, batch in frame.scan(ids[:1], part)):
            found[part.start : part.stop] = np.concatenate([are_blank(batch) for _, batch in frame.scan(ids, part)])
    return found
