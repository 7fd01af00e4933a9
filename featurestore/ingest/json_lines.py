"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from featurestore.errors import DataError
from featurestore.ingest.tables import Batch, RawTable, batches_of_rows


class JsonLines(RawTable):
    """The file at `path` is in UTF-8. Its columns are the keys of all its objects."""

    unit = "line"
    is_text = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self._keys = list(dict.fromkeys(key for _, record in self._records() for key in record))
        if not self._keys:
            raise DataError("it is empty.")
        super().__init__([key.strip() for key in self._keys], {"format": "json lines"})

    def batches(self) -> Iterator[Batch]:
        rows = ((number, [*map(record.get, self._keys)]) for number, record in self._records())
        return batches_of_rows(rows, len(self.names))

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        self.empty_rows = 0
        with self._path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.isspace():
                    self.empty_rows += 1
                    continue
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise DataError(
                        f"line {number} is not a JSON object: it starts {line.strip()[:40]!r}. Write one on each line."
                    )
                yield number, record
