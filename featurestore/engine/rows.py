"""Evaluating expressions on some of a frame's rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import BATCH_ROWS, Frame, Part
from featurestore.engine.resources import Resources
from featurestore.engine.streams import map_stream, write_stream
from featurestore.expr.arrow import Mask, choose_rows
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
            return program.run(batch, lambda: self.resources.cursor, encoded=encoded)

        scan = _cut(
            self.frame.scan([column.id for column in program.inputs], part, program.largest_table, coded=True),
            program.most_rows,
        )
        is_long = part is None and len(self.frame) > BATCH_ROWS
        return self.resources.budget.map_ahead(run, scan) if is_long else map(run, scan)

    def marked_batches(self, program: BatchProgram, part: Part) -> Iterator[tuple[pa.Table, Mask | None]]:
        """As `batches`, but where most rows are chosen, the others are left in beside a mask. That saves a copy."""
        # A user's function need only accept the rows that are chosen.
        if self.mask is None or program.invokes or 2 * len(self) < len(self.frame):
            yield from ((batch, None) for batch in self.batches(program, part))
            return
        start = part.start
        for batch in replace(self, mask=None).batches(program, part):
            yield batch, self.mask[start : (start := start + batch.num_rows)]

    def runs(self, columns: int) -> list[Sequence[Part]]:
        """The parts, in runs of which so many columns fit in a thread's share of memory."""
        parts = self.frame.parts
        largest = max(part.stop - part.start for part in parts) * columns * _BYTES_PER_VALUE
        count = max(self.resources.thread_memory // max(largest, 1), 1)
        return [parts[start : start + count] for start in range(0, len(parts), count)]

    def collect(self, outputs: Mapping[str, Expr], parts: Sequence[Part] = (), *, encoded: bool = False) -> pa.Table:
        """The results as one table, memory-mapped from disk if it would take more than a thread's share of memory.

        Given `parts`, it holds only those. With `encoded`, text may be dictionary-encoded.
        """
        program, parts = self.program(outputs), parts or self.frame.parts
        start, stop = parts[0].start, parts[-1].stop
        count = stop - start if self.mask is None else np.count_nonzero(self.mask[start:stop])
        hold = list if count * len(outputs) * _BYTES_PER_VALUE <= self.resources.thread_memory else self._spill
        held = self.resources.map(lambda part: hold(self.batches(program, part, encoded=encoded)), parts)
        batches = list(chain.from_iterable(held))
        batches = [batch for batch in batches if batch.num_rows] or batches[:1]
        if encoded and any(batch.schema != batches[0].schema for batch in batches):  # a folder's files may differ
            return self.collect(outputs, parts)
        return pa.concat_tables(batches)

    def _spill(self, batches: Iterator[pa.Table]) -> list[pa.Table]:
        batches = (batch for batch in batches if batch.num_rows)
        if (first := next(batches, None)) is None:
            return []
        write_stream(path := self.resources.new_path(), chain([first], batches))
        return [map_stream(path)]


def _cut(scan: Iterator[tuple[int, pa.Table]], most: int) -> Iterator[tuple[int, pa.Table]]:
    """The batches of a scan, with any of over `most` rows in pieces."""
    for start, batch in scan:
        if batch.num_rows <= most:
            yield start, batch
        else:
            yield from ((start + offset, batch.slice(offset, most)) for offset in range(0, batch.num_rows, most))
