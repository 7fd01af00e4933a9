"""Evaluating expressions on some of a frame's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from featurestore.compute.arrays import Mask, choose_rows
from featurestore.compute.frame import BATCH_ROWS, Frame, Part
from featurestore.compute.resources import Resources
from featurestore.compute.streams import map_ahead, map_stream, write_stream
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

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return len(self.frame) if self.mask is None else int(np.count_nonzero(self.mask))

    def program(self, outputs: Mapping[str, Expr]) -> BatchProgram:
        return BatchProgram(outputs, self.definitions)

    def batches(self, program: BatchProgram, part: Part | None = None, *, encoded: bool = False) -> Iterator[pa.Table]:
        """The program's results for one part or, with threads working ahead, for all in order."""

        def run(scanned: tuple[int, pa.Table]) -> pa.Table:
            start, batch = scanned
            if self.mask is not None:
                batch = choose_rows(batch, self.mask[start : start + batch.num_rows])
            return program.run(batch, self.resources.cursor if program.uses_sql else None, encoded=encoded)

        scan = self.frame.scan([column.id for column in program.inputs], part, program.largest_table)
        return map_ahead(run, scan, self.resources.threads if part is None and len(self.frame) > BATCH_ROWS else 1)

    def marked_batches(self, program: BatchProgram, part: Part) -> Iterator[tuple[pa.Table, Mask | None]]:
        """As `batches`, but where most rows are chosen, the others are left in beside a mask. That saves a copy."""
        # A user's function need only accept the rows that are chosen.
        if self.mask is None or program.invokes or 2 * len(self) < len(self.frame):
            yield from ((batch, None) for batch in self.batches(program, part))
            return
        start = part.start
        for batch in replace(self, mask=None).batches(program, part):
            yield batch, self.mask[start : (start := start + batch.num_rows)]

    def collect(self, outputs: Mapping[str, Expr], *, encoded: bool = False) -> pa.Table:
        """The results as one table, memory-mapped from disk if it would take more than a thread's share of memory.

        With `encoded`, text may be dictionary-encoded.
        """
        program = self.program(outputs)
        hold = list if len(self) * len(outputs) * _BYTES_PER_VALUE <= self.resources.thread_memory else self._spill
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
