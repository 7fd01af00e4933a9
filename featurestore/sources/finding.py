"""Finds the files at a source's `path`: on this machine, on S3, or by the log of a Delta or Iceberg table."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from featurestore.errors import DataError, suggest
from featurestore.sources.origins import UserFile, readable
from featurestore.storage.locations import S3Path

if TYPE_CHECKING:
    from featurestore.storage.s3 import Bucket

_NUMBER = re.compile(r"0*([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")
_LOGS = ("_delta_log", ".hoodie", "metadata")
_ICEBERG_VERSION = re.compile(r"(?:v(\d+)|(\d+)-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?")
_IN_A_LOG = re.compile(
    rf"(|.*/)(?:(?P<Delta>_delta_log/.*)|(?P<Hudi>\.hoodie/.*)|(?P<Iceberg>metadata/{_ICEBERG_VERSION.pattern}))", re.S
)

# A source's files in order and, if they are a table's, its version.
Found = tuple[list[UserFile], str | None]


def find_files(origin: Path | S3Path) -> Found:
    files, version = _on_disk(origin) if isinstance(origin, Path) else _on_s3(origin)
    if not files:
        raise DataError(f"there are no files at {origin}.")
    return files, version


def is_hidden(name: str) -> bool:
    """Whether it is a tool's own file, such as `_SUCCESS`, `.DS_Store` or Excel's lock, or is in a tool's folder."""
    folder, _, last = name.rpartition("/")
    is_own = last in ("Thumbs.db", "desktop.ini") or (last.startswith((".", "_", "~$")) and "=" not in last)
    return is_own or (bool(folder) and is_hidden(folder))


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """Names sorted folder by folder, with part-2 before part-10."""

    def with_length(digits: re.Match[str]) -> str:
        return f"\1{len(digits[1]):03}{digits[1]}"

    return sorted(names, key=lambda name: (_NUMBER.sub(with_length, name).replace("/", "\0"), name))


def _partition_of(name: str) -> dict[str, str | None]:
    """The values in Hive's folder names, such as `year=2024`."""
    if "=" not in name:
        return {}
    pairs = (map(unquote, part.split("=", 1)) for part in name.split("/")[:-1] if "=" in part[1:])
    return {key: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for key, value in pairs}


# On disk. Names stay text, as thousands of `Path`s would cost more than reading their files.


def _on_disk(origin: Path) -> Found:
    if origin.is_file() and _ICEBERG_VERSION.fullmatch(origin.name):
        return _read_log("Iceberg", str(origin), None)
    if origin.is_dir() and (table := _table_at(f"{origin}/", None)):
        return table
    with readable():
        root, names = (origin.parent, [origin.name]) if origin.is_file() else _names_at(origin)
        files = [_local_file(root / name, name) for name in _in_natural_order(names)]
    inner = {str(origin)} if origin.is_file() else {f"{root}/{name.rpartition('/')[0]}" for name in ("", *names)}
    folders = {os.path.realpath(folder).replace(os.sep, "/") + "/" for folder in inner}
    for folder, kind in _tables_around(folders, None).items():
        raise _as_plain_files(folder, kind)
    return files, None


def _names_at(origin: Path) -> tuple[Path, set[str]]:
    """The deepest folder that a folder's path or a glob spells out, and the files that it finds in there."""
    if origin.exists() and not origin.is_dir():
        raise DataError(f"{origin} is a pipe or a device, which cannot be read twice. Save its rows to a file.")
    root = next(folder for folder in (origin, *origin.parents) if folder.is_dir())
    pattern = origin.relative_to(root).as_posix()
    if root != origin and not _WILDCARD.search(pattern):
        nearby = suggest(origin.name, os.listdir(root)) if root == origin.parent else ""  # noqa: PTH208
        raise DataError(f"there is no file or folder {origin}.{nearby}")
    matches = [""] if root == origin else glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return root, {name for match in matches for name in _walk(f"{root}/", match.replace(os.sep, "/").rstrip("/"))}


def _walk(root: str, name: str) -> Iterator[str]:
    """The files at or under `name`. A pipe or a socket is no data, but a broken link is there to be reported."""
    if is_hidden(name):
        return
    if os.path.isfile(root + name) or not os.path.exists(root + name):  # noqa: PTH110, PTH113
        yield name
    elif os.path.isdir(root + name):  # noqa: PTH112
        for entry in list(os.scandir(root + name)):
            child = f"{name}/{entry.name}" if name else entry.name
            if not is_hidden(entry.name):
                yield from [child] if entry.is_file() else _walk(root, child)


def _local_file(path: Path, name: str) -> UserFile:
    printable = name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
    return UserFile.local(path, printable, _partition_of(printable))


# On S3


def _on_s3(origin: S3Path) -> Found:
    from featurestore.storage.s3 import Bucket

    bucket, key = Bucket(f"s3://{origin.bucket}"), origin.key.strip("/")
    if _ICEBERG_VERSION.fullmatch(key.rpartition("/")[2]):
        return _read_log("Iceberg", f"{bucket.url}/{key}", bucket)
    literal = _WILDCARD.split(key)[0]
    objects = bucket.objects(key, most=1) if key and not origin.key.endswith("/") else {}
    is_object = key in objects
    if literal == key and not is_object:
        root, pattern = f"{key}/".lstrip("/"), []
        if table := _table_at(root, bucket):
            return table
        objects = bucket.objects(root)
    else:
        root = key[: (key if is_object else literal).rfind("/") + 1]
        pattern = [] if is_object else key.removeprefix(root).split("/")
        objects = objects if is_object else bucket.objects(literal)

    listed = {path.removeprefix(root): each for path, each in objects.items() if not path.endswith("/")}
    names = [name for name in listed if is_object or (not is_hidden(name) and _matches(name.split("/"), pattern))]
    for folder, kind in (_tables_around([root], bucket) | _tables(objects)).items():
        if any((root + name).startswith(folder) for name in names):
            raise _as_plain_files(f"{bucket.url}/{folder}", kind)

    def file(name: str) -> UserFile:
        size, etag = listed[name]
        fetch = partial(_download, bucket, root + name, etag)
        return UserFile(Path(), name, size, f"{name}-{size}-{etag}", _partition_of(name), fetch=fetch)

    return list(map(file, _in_natural_order(names))), None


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


# Lake tables. A folder is text that ends in a slash: a key in `bucket`, or with no bucket a path on disk.


def _paths_in(folder: str, bucket: "Bucket | None", most: int | None = None) -> list[str]:
    if bucket:
        return list(bucket.objects(folder, most))
    is_folder = os.path.isdir(folder)  # noqa: PTH112
    return [folder + name for name in ("", *glob.glob("*", root_dir=folder))] if is_folder else []  # noqa: PTH207


def _tables(paths: Iterable[str]) -> dict[str, str]:
    """The folder and the format of each table whose log holds one of these paths."""
    return {found[1]: str(found.lastgroup) for found in map(_IN_A_LOG.fullmatch, paths) if found}


def _tables_at(folders: Iterable[str], bucket: "Bucket | None") -> dict[str, str]:
    return _tables(path for folder in folders for log in _LOGS for path in _paths_in(f"{folder}{log}/", bucket, 1000))


def _tables_around(folders: Iterable[str], bucket: "Bucket | None") -> dict[str, str]:
    """The tables at or above some folders."""
    slash = "^|/" if bucket else "/"
    return _tables_at(sorted({each[: end.end()] for each in folders for end in re.finditer(slash, each)}), bucket)


def _as_plain_files(folder: str, kind: str) -> DataError:
    way = "Export it as plain Parquet" if kind == "Hudi" else "Give exactly that as the `path`"
    return DataError(f"{folder.rstrip('/')} is a table in {kind} format, whose files include deleted rows. {way}.")


def _table_at(folder: str, bucket: "Bucket | None") -> Found | None:
    """The files of the table in a folder, if there is one."""
    if not (kind := _tables_at([folder], bucket).get(folder)):
        return None
    location = f"{bucket.url}/{folder}" if bucket else folder
    if kind == "Hudi":
        raise _as_plain_files(location, kind)
    if kind == "Iceberg":
        names, hint = [path.rpartition("/")[2] for path in _paths_in(f"{folder}metadata/", bucket)], None
        if "version-hint.text" in names:
            path = f"{folder}metadata/version-hint.text"
            hint = bucket.text(path) if bucket else Path(path).read_text()
        location += f"metadata/{_current_version(names, hint)}"
    return _read_log(kind, location, bucket)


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


def _read_log(kind: str, location: str, bucket: "Bucket | None") -> Found:
    from featurestore.sources.lakes import delta_files, iceberg_files

    return (delta_files if kind == "Delta" else iceberg_files)(location, bucket.access() if bucket else None)
