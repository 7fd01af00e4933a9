"""Searches every byte that a store wrote for a key, with Parquet files and archives opened."""

import io
import zipfile
from pathlib import Path

import pyarrow.parquet as pq


def holds(content, key):
    """Whether some bytes hold a key: as text in any case, or as a 64-bit integer."""
    if str(key).lower().encode() in content.lower() or (isinstance(key, int) and key.to_bytes(8, "little") in content):
        return True
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        table = pq.read_table(io.BytesIO(content))
        dictionaries = [getattr(chunk, "dictionary", chunk) for column in table.columns for chunk in column.chunks]
        cells = [cell for each in dictionaries for cell in each.to_pylist()]
        return holds(repr(cells).encode(), key) or any(holds(cell, key) for cell in cells if isinstance(cell, bytes))
    if content.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return any(holds(name.encode(), key) or holds(archive.read(name), key) for name in archive.namelist())
    return False


def traces(folder, key):
    """The files under a folder whose name or content holds a key. SQLite's free pages are bytes like any others."""
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    return sorted(name for name, path in files.items() if holds(name.encode(), key) or holds(path.read_bytes(), key))


def areas(folder, key):
    return {name.partition("/")[0] for name in traces(folder, key)}
