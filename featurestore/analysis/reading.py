"""The rows that an analysis looks at, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.analysis.examples import undictionary
from featurestore.artifacts.manifest import SYNTHETIC
from featurestore.backend.job import Job
from featurestore.definitions.version import Key
from featurestore.offline.dataset import TrainingData
from featurestore.ranking.arrays import sample


@dataclass(frozen=True)
class Stream:
    count: int
    # All the rows of some columns, in order.
    batches: Callable[[Sequence[str]], Iterator[pa.Table]]

    @classmethod
    def of_train(cls, data: TrainingData, *, synthetic: bool = False) -> Self:
        """A build's train rows: by default, only the real ones."""
        marks = [SYNTHETIC] if not synthetic and SYNTHETIC in data.stored.manifest.names("bookkeeping") else []

        def batches(names: Sequence[str]) -> Iterator[pa.Table]:
            for batch in data.batches("train", [*names, *marks]):
                table = undictionary(pa.table(batch))
                yield table.filter(pc.invert(table[SYNTHETIC])).select(names) if marks else table

        return cls(sum(map(len, batches([]))) if marks else data.rows["train"], batches)

    @classmethod
    def of_source(cls, job: Job, source: Key) -> Self:
        frame = job.frame_of(source)
        ids = {name: id for id, (name, _) in frame.stored.items()}

        def batches(names: Sequence[str]) -> Iterator[pa.Table]:
            for _, table in frame.scan([ids[name] for name in names]):
                yield undictionary(table.rename_columns(list(names)))

        return cls(len(frame), batches)

    def sample(self, names: Sequence[str], most: int, seed: int = 0) -> pa.Table:
        """Every row, or a seeded sample, in order."""
        chosen, start, pieces = sample(np.ones(self.count, bool), most, len(names), seed), 0, []
        for batch in self.batches(names):
            pieces.append(batch.filter(chosen[start : (start := start + len(batch))]))
        return pa.concat_tables(pieces)
