"""Finds the files at a source's `path`: on this machine, on S3, or by the log of a Delta or Iceberg table."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from featurestore.errors import DataError
from featurestore.sources.origins import UserFile, in_natural_order, is_hidden, local_files, partition_of
from featurestore.storage.locations import S3Path

if TYPE_CHECKING:
    from featurestore.storage.s3 import Bucket

_ICEBERG_VERSION = re.compile(r"(?:v(\d+)|(\d+)-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?")
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}

# A source's files in order and, if they are a table's, its version.
Found = tuple[list[UserFile], str | None]


def find_files(origin: Path | S3Path) -> Found:
    files, version = _on_disk(origin) if isinstance(origin, Path) else _on_s3(origin)
    if not files:
        raise DataError(f"there are no files at {origin}.")
    return files, version


def _on_disk(origin: Path) -> Found:
    if origin.is_file() and _ICEBERG_VERSION.fullmatch(origin.name):
        return _table("Iceberg", str(origin), None)
    if origin.is_dir() and (kind := _format_on_disk(str(origin))):
        versions = origin / "metadata"
        if kind != "Iceberg":
            return _table(kind, str(origin), None)
        hint = (versions / "version-hint.text").read_text() if (versions / "version-hint.text").exists() else None
        return _table(kind, str(versions / _current_version(os.listdir(versions), hint)), None)  # noqa: PTH208
    files, folders = local_files(origin)
    seen = set()
    for folder in map(os.path.realpath, sorted(folders)):
        while folder not in seen:
            seen.add(folder)
            if kind := _format_on_disk(folder):
                raise _as_plain_files(folder, kind)
            folder = os.path.dirname(folder)  # noqa: PTH120
    return files, None


def _format_on_disk(folder: str) -> str | None:
    is_folder = os.path.isdir
    if is_folder(versions := f"{folder}/metadata") and any(Path(versions).glob("*.metadata.json*")):
        return _format([f"metadata/{name}" for name in os.listdir(versions)])  # noqa: PTH208
    return next((kind for log, kind in _LOGS.items() if is_folder(f"{folder}/{log}")), None)


def _format(names: Iterable[str]) -> str | None:
    """The format of the table, if these paths from a folder show that it is one."""
    for name in names:
        first, slash, rest = name.partition("/")
        if slash and first in _LOGS:
            return _LOGS[first]
        if first == "metadata" and _ICEBERG_VERSION.fullmatch(rest):
            return "Iceberg"
    return None


def _as_plain_files(folder: str, kind: str) -> DataError:
    way = "Export it as plain Parquet" if kind == "Hudi" else "Give exactly that as the `path`"
    return DataError(f"{folder} is a table in {kind} format, whose files include deleted rows. {way}.")


def _current_version(names: Iterable[str], hint: str | None) -> str:
    """Among the files in an Iceberg table's `metadata`, the one that its hint names, or else the newest."""
    numbers = {name: int(found[1] or found[2]) for name in names if (found := _ICEBERG_VERSION.fullmatch(name))}
    wanted = (hint or "").strip() or str(max(numbers.values()))
    current = [name for name, number in numbers.items() if wanted in (str(number), name, name.split(".")[0])]
    if len(current) != 1:
        raise DataError(
            f"the Iceberg table has {len(current)} metadata files for its version {wanted:.60}, so only its catalog "
            "knows which is current. Give that file as the `path`."
        )
    return current[0]


def _table(kind: str, location: str, bucket: "Bucket | None") -> Found:
    if kind == "Hudi":
        raise _as_plain_files(location, kind)
    from featurestore.sources.lakes import delta_files, iceberg_files

    return (delta_files if kind == "Delta" else iceberg_files)(location, bucket.access() if bucket else None)


def _on_s3(origin: S3Path) -> Found:
    from featurestore.storage.s3 import Bucket

    bucket, key = Bucket(f"s3://{origin.bucket}"), origin.key.strip("/")
    if _ICEBERG_VERSION.fullmatch(key.rpartition("/")[2]):
        return _table("Iceberg", f"{bucket.url}/{key}", bucket)
    literal = re.split(r"[*?[]", key)[0]
    objects = bucket.objects(key, most=1) if key and not origin.key.endswith("/") else {}
    is_object = key in objects
    if literal == key and not is_object:
        root, pattern = f"{key}/".lstrip("/"), []
        if kind := _format_on_s3(bucket, root):
            return _table(kind, _table_on_s3(bucket, root, kind), bucket)
        objects = bucket.objects(root)
    else:
        root = key[: (key if is_object else literal).rfind("/") + 1]
        pattern = [] if is_object else key.removeprefix(root).split("/")
        objects = objects if is_object else bucket.objects(literal)

    listed = {path.removeprefix(root): each for path, each in objects.items() if not path.endswith("/")}
    names = [name for name in listed if is_object or (not is_hidden(name) and _matches(name.split("/"), pattern))]
    above = {root[: slash.end()] for slash in re.finditer("^|/", root)}
    tables = {folder: kind for folder in sorted(above) if (kind := _format_on_s3(bucket, folder))}
    for name in listed:
        for slash in re.finditer("/", name):
            if kind := _format([name[slash.end() :]]):
                tables[root + name[: slash.end()]] = kind
    for folder, kind in tables.items():
        if any((root + name).startswith(folder) for name in names):
            raise _as_plain_files(f"{bucket.url}/{folder}", kind)

    def file(name: str) -> UserFile:
        size, etag = listed[name]
        fetch = partial(_download, bucket, root + name, etag)
        return UserFile(Path(), name, size, f"{name}-{size}-{etag}", partition_of(name), fetch=fetch)

    return list(map(file, in_natural_order(names))), None


def _format_on_s3(bucket: "Bucket", folder: str) -> str | None:
    listings = (bucket.objects(f"{folder}{log}/", most=1000) for log in (*_LOGS, "metadata"))
    return _format(path.removeprefix(folder) for listing in listings for path in listing)


def _table_on_s3(bucket: "Bucket", root: str, kind: str) -> str:
    """Where a table's library is to open it."""
    if kind != "Iceberg":
        return f"{bucket.url}/{root}"
    names = [PurePosixPath(path).name for path in bucket.objects(f"{root}metadata/")]
    hint = bucket.text(f"{root}metadata/version-hint.text") if "version-hint.text" in names else None
    return f"{bucket.url}/{root}metadata/{_current_version(names, hint)}"


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a glob matches a name, or a folder that it is in. Both are split at their slashes."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _download(bucket: "Bucket", key: str, etag: str, target: Path) -> None:
    if not bucket.download_as_listed(key, etag, target):
        raise DataError(f"{key} changed while it was being read. Try again once it is complete.")
