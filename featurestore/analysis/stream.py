"""The rows that an analysis looks at, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build.dataset import TrainingData
from featurestore.build.job import Job
from featurestore.build.ranking.columns import sample, undictionary
from featurestore.definitions.version import Key
from featurestore.engine.answers import columns_per_pass
from featurestore.engine.blanks import blank_rows
from featurestore.expr.arrow import Mask, flags
from featurestore.expr.plan import SPLIT, SYNTHETIC
from featurestore.threads import ThreadBudget


@dataclass(frozen=True)
class Stream:
    """The `chosen` rows of a table. `scan` gives all its rows of some columns, in order."""

    scan: Callable[[Sequence[str]], Iterator[pa.Table]]
    chosen: Mask

    @classmethod
    def of_train(cls, data: TrainingData, *, synthetic: bool = False) -> Self:
        """A build's train rows: by default, only the real ones."""
        marks = [SYNTHETIC] if not synthetic and SYNTHETIC in data.stored.manifest.names("bookkeeping") else []

        def choose(batch: pa.RecordBatch) -> Mask:
            train = flags(pc.equal(batch[SPLIT], "train"))
            return train & ~flags(batch[SYNTHETIC]) if marks else train

        chosen = np.concatenate([*map(choose, data.batches(None, [SPLIT, *marks]))])
        return cls(lambda names: map(pa.table, data.batches(None, names)), chosen)

    @classmethod
    def of_source(cls, job: Job, source: Key) -> Self:
        frame = job.frame_of(source)
        ids = {name: id for id, (name, _) in frame.stored.items()}

        def scan(names: Sequence[str]) -> Iterator[pa.Table]:
            return (table.rename_columns(list(names)) for _, table in frame.scan([ids[name] for name in names]))

        return cls(scan, ~blank_rows(frame) if job.snapshot_of(source).erased else np.ones(len(frame), bool))

    @classmethod
    def of_table(cls, table: pa.Table) -> Self:
        return cls(lambda names: iter([table.select(names)]), np.ones(len(table), bool))

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.chosen))

    def where(self, stays: Mask) -> Self:
        """Some of these rows."""
        chosen = self.chosen.copy()
        chosen[self.chosen] = stays
        return replace(self, chosen=chosen)

    def batches(self, names: Sequence[str]) -> Iterator[pa.Table]:
        start = 0
        for table in self.scan(names):
            chosen = self.chosen[start : (start := start + len(table))]
            yield undictionary(table if chosen.all() else pc.take(table, np.flatnonzero(chosen), boundscheck=False))

    def passes(self, names: Sequence[str]) -> list[Sequence[str]]:
        """The columns in groups, each one thread's share."""
        width = columns_per_pass(len(self.chosen))
        return [names[start : start + width] for start in range(0, len(names), width)]

    def sample(self, names: Sequence[str], most: int, seed: int = 0, *, budget: ThreadBudget) -> pa.Table:
        """Every row, or a seeded sample, in order."""
        names = list(dict.fromkeys(names))
        some = replace(self, chosen=sample(self.chosen, most, len(names), seed))
        tables = budget.map(lambda group: pa.concat_tables(some.batches(group)), self.passes(names))
        return pa.table([column for table in tables for column in table.columns], names=names)
