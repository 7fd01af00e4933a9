"""Batches that wait on disk, for sources that must be read to the end before their rows can be used."""

import uuid
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from featurestore.engine.streams import map_stream, write_stream
from featurestore.expr.arrow import whole
from featurestore.sources.tables import Batch


class Spool:
    """Each batch keeps its own types. The caller removes the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[Batch]:
        for path in self._paths:
            numbers, *columns = map(whole, map_stream(path).columns)
            yield Batch(columns, numbers.to_numpy())

    def append(self, batch: Batch) -> None:
        self._paths.append(self._folder / f"{uuid.uuid4().hex}.arrow")
        write_stream(self._paths[-1], [pa.table([batch.numbers, *batch.columns], [""] * (1 + len(batch.columns)))])
