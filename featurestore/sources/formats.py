"""Opens a file of any format, and words the faults of its bytes."""

import gzip
import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, cast

import pyarrow as pa

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, about, listed
from featurestore.sources.delimited import Delimited
from featurestore.sources.origins import UserFile, is_hidden, is_parquet
from featurestore.sources.parquet import Parquet
from featurestore.sources.tables import RawTable
from featurestore.storage.files import Staging

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_LINES = (".jsonl", ".ndjson", ".json")


@contextmanager
def open_file(file: UserFile, options: ReadOptions, staging: Staging, threads: int) -> Iterator[RawTable]:
    """The file's rows. Refusals raised while it is open name it."""
    with about(file.name), ExitStack() as cleanup:

        def saved(stream: IO[bytes] | IO[str], suffix: str) -> Path:
            path = staging.new_path(suffix.lstrip(".") or "csv")
            cleanup.callback(path.unlink, missing_ok=True)
            is_text = isinstance(stream, io.TextIOBase)
            with stream, path.open("w", encoding="utf-8", newline="") if is_text else path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)  # type: ignore[misc]
            return path

        try:
            path = file.copy or file.path
            if path.suffix.lower() in (".gz", ".zip") and not is_parquet(path):
                path = saved(*_unpack(path))
            if is_parquet(path):
                yield Parquet(path)
            elif path.suffix.lower() in _WORKBOOKS:
                from featurestore.sources.workbooks import Sheet

                yield Sheet(path, options)
            else:
                if options.encoding != "utf-8":
                    path = saved(path.open(encoding=options.encoding, newline=""), path.suffix)
                if path.suffix.lower() in _JSON_LINES:
                    from featurestore.sources.json_lines import JsonLines

                    folder = cleanup.enter_context(TemporaryDirectory(dir=staging.folder, ignore_cleanup_errors=True))
                    yield JsonLines(path, Path(folder), threads)
                else:
                    yield Delimited(path, options, threads)
        except UnicodeError as error:
            found = f" (it holds {error.object[error.start :][:8]!r})" if isinstance(error, UnicodeDecodeError) else ""
            raise DataError(
                f"it is not {options.encoding} text{found}. Save it as UTF-8, or set `encoding`, such as cp1252."
            ) from None
        except (pa.ArrowException, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            if getattr(error, "errno", None):  # the machine's fault, such as a full disk, and not the file's
                raise
            raise DataError(f"it is damaged or incomplete ({str(error).strip()}). Save it again.") from None


def _unpack(path: Path) -> tuple[IO[bytes], str]:
    """The one file in an archive, and its suffix."""
    if path.suffix.lower() == ".gz":
        return cast(IO[bytes], gzip.open(path)), Path(path.stem).suffix
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(PurePosixPath(name))]
        if len(names) != 1:
            raise DataError(f"it should hold one file, but holds {listed(names) or 'none'}. Unpack it.")
        try:
            return archive.open(names[0]), PurePosixPath(names[0]).suffix
        except RuntimeError:
            raise DataError("it is encrypted, or packed in an unusual way. Unpack it.") from None
