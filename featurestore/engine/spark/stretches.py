"""A frame, cut into the stretches of rows that tasks read for themselves."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import Frame
from featurestore.engine.streams import write_stream
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW


@dataclass(frozen=True)
class Stretch:
    """One part of a frame, as a frame of its own. `start` is the position of its first row in the whole."""

    # It lacks its file's footer, which describes every other part too and is not worth sending.
    bare: Frame
    start: int

    @property
    def frame(self) -> Frame:
        (part,) = self.bare.parts
        return replace(self.bare, parts=(replace(part, metadata=part.path and pq.read_metadata(part.path)),))

    def read(self, columns: Iterable[Column]) -> pa.Table:
        """Stored columns, by id."""
        ids = list(dict.fromkeys(column.id for column in columns))
        return pa.concat_tables(batch for _, batch in self.frame.scan(ids))


def stretches_of(frame: Frame) -> list[Stretch]:
    return [
        Stretch(replace(frame, parts=(replace(part, start=0, stop=part.stop - part.start, metadata=None),)), part.start)
        for part in frame.parts
    ]


def numbered(table: pa.Table, start: int) -> pa.Table:
    """With each row's position."""
    return table.append_column(ROW, [np.arange(start, start + len(table))])


def save(table: pa.Table, folder: Path) -> Path:
    """Under a new name, so that only an attempt that finished is ever read."""
    write_stream(path := folder / uuid.uuid4().hex, [table])
    return path
