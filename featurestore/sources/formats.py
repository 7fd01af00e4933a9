"""Opens a file of any format, a pack of files, a query or a frame, as a `RawTable`."""

import gzip
import io
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, cast

import pyarrow as pa

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.errors import DataError, about, listed
from featurestore.sources.delimited import Delimited
from featurestore.sources.finding import is_hidden
from featurestore.sources.frames import InMemory
from featurestore.sources.origins import UserFile, is_parquet
from featurestore.sources.parquet import Parquet
from featurestore.sources.tables import RawTable
from featurestore.storage.files import Staging
from featurestore.threads import ThreadBudget

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")


def open_rows(origin: object, staging: Staging) -> RawTable:
    if isinstance(origin, DatabaseQuery):
        from featurestore.sources.queries import QueryResult

        return QueryResult(origin, staging)
    return InMemory(origin)


@contextmanager
def open_file(file: UserFile, options: ReadOptions, staging: Staging, budget: ThreadBudget) -> Iterator[RawTable]:
    """The file's rows. Refusals raised while it is open name it."""
    file.was_read = True
    with about(file.name), _scratch(options, staging) as folder:

        def saved(stream: IO[bytes] | IO[str], suffix: str) -> Path:
            path = folder() / f"{uuid.uuid4().hex}{suffix}"
            is_text = isinstance(stream, io.TextIOBase)
            with stream, path.open("w", encoding="utf-8", newline="") if is_text else path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)  # type: ignore[misc]
            return path

        path = file.copy or file.path
        if not _has_utf8_name(path):
            path = saved(path.open("rb"), "".join(PurePosixPath(file.name).suffixes[-2:]))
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
            yield _open_text(path, path.suffix.lower() in _JSON, options, folder, budget)


@contextmanager
def open_pack(head: UserFile, options: ReadOptions, staging: Staging, budget: ThreadBudget) -> Iterator[RawTable]:
    """The rows of a file and of those that are packed with it."""
    from featurestore.sources.packs import ParquetPack, TextPack, join_lines

    files = [head, *head.packed]
    suffixes = {os.path.splitext(file.name.lower().removesuffix(".gz"))[1] for file in files}  # noqa: PTH122
    is_json = suffixes <= set(_JSON)
    with _scratch(options, staging) as folder:
        if _has_utf8_name(head.path) and is_parquet(head.path):
            yield ParquetPack(files)
        elif is_json or suffixes.isdisjoint((*_JSON, *_WORKBOOKS, ".zip", ".parquet")):
            starts = join_lines(files, path := folder() / "joined", options, has_header=not is_json)
            table = _open_text(path, is_json, options, folder, budget)
            yield TextPack(table, starts, files, lambda file: open_file(file, options, staging, budget))
        else:
            raise DataError("its files are not of one format that can be packed.")


def _open_text(
    path: Path, is_json: bool, options: ReadOptions, folder: Callable[[], Path], budget: ThreadBudget
) -> RawTable:
    if not is_json:
        return Delimited(path, options, budget)
    from featurestore.sources.json_lines import JsonLines

    return JsonLines(path, folder(), budget)


def _has_utf8_name(path: Path) -> bool:
    """Arrow and calamine open no other."""
    return str(path) == str(path).encode(errors="replace").decode()


@contextmanager
def _scratch(options: ReadOptions, staging: Staging) -> Iterator[Callable[[], Path]]:
    """Gives folders that last while a file is read, and turns the libraries' failures to read it into refusals."""
    with ExitStack() as cleanup:
        try:
            new_folder = partial(TemporaryDirectory, dir=staging.folder, ignore_cleanup_errors=True)
            yield lambda: Path(cleanup.enter_context(new_folder()))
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
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(name)]
        if len(names) != 1:
            raise DataError(f"it should hold one file, but holds {listed(names) or 'none'}. Unpack it.")
        try:
            return archive.open(names[0]), PurePosixPath(names[0]).suffix
        except RuntimeError:
            raise DataError("it is encrypted, or packed in an unusual way. Unpack it.") from None
