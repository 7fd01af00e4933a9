"""Evaluating expressions on some of a frame's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.compute.arrays import Mask
from featurestore.compute.frame import Frame, Part
from featurestore.compute.resources import Resources
from featurestore.compute.streams import map_stream, write_stream
from featurestore.expr.batch import BatchProgram
from featurestore.expr.nodes import Expr

_BYTES_PER_VALUE = 12  # a number, or a short text


@dataclass(frozen=True)
class Rows:
    """The rows of `frame` that `mask` chooses, where `definitions` says how to compute the columns that it lacks."""

    frame: Frame
    definitions: Mapping[str, Expr]
    resources: Resources
    mask: Mask | None = None
    _positions: dict[tuple[int, int], pa.Array] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.frame) if self.mask is None else int(np.count_nonzero(self.mask))

    def program(self, outputs: Mapping[str, Expr]) -> BatchProgram:
        return BatchProgram(outputs, self.definitions)

    def batches(self, program: BatchProgram, part: Part | None = None, *, encoded: bool = False) -> Iterator[pa.Table]:
        """The program's results for one part, or for all in order."""
        for start, batch in self.frame.scan([column.id for column in program.inputs], part, program.largest_table):
            if self.mask is not None:
                batch = self._choose(batch, start, self.mask)
            yield program.run(batch, self.resources.cursor if program.uses_sql else None, encoded=encoded)

    def _choose(self, batch: pa.Table, start: int, mask: Mask) -> pa.Table:
        """Taking rows by position costs half of filtering them, and every pass takes the same ones."""
        if (positions := self._positions.get(span := (start, batch.num_rows))) is None:
            positions = pa.array(np.flatnonzero(mask[start : start + batch.num_rows]).astype(np.int32))
            if 4 * len(mask) <= self.resources.memory_limit // 32:
                self._positions[span] = positions
        if len(positions) == batch.num_rows or not batch.num_columns:
            return batch.slice(0, len(positions))
        return pc.take(batch, positions, boundscheck=False)

    def collect(self, outputs: Mapping[str, Expr], *, encoded: bool = False) -> pa.Table:
        """The results as one table, memory-mapped from disk if it would take more than a thread's share of memory.

        With `encoded`, text may be dictionary-encoded.
        """
        program = self.program(outputs)
        share = self.resources.memory_limit // (2 * self.resources.threads)
        hold = list if len(self) * len(outputs) * _BYTES_PER_VALUE <= share else self._spill
        parts = self.resources.map(lambda part: hold(self.batches(program, part, encoded=encoded)), self.frame.parts)
        batches = list(chain.from_iterable(parts))
        batches = [batch for batch in batches if batch.num_rows] or batches[:1]
        if encoded and any(batch.schema != batches[0].schema for batch in batches):  # a folder's files may differ
            return self.collect(outputs)
        return pa.concat_tables(batches)

    def _spill(self, batches: Iterator[pa.Table]) -> list[pa.Table]:
        batches = (batch for batch in batches if batch.num_rows)
        if (first := next(batches, None)) is None:
            return []
        write_stream(path := self.resources.new_path(), chain([first], batches))
        return [map_stream(path)]
