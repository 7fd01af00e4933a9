"""Where definitions' data and code are, and keeping a command's output from overwriting them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from featurestore.definitions.version import reads_files
from featurestore.errors import DataError, DefinitionError

if TYPE_CHECKING:
    from featurestore.definitions.version import Version
    from featurestore.storage.backend import Backend

# A URL's parameter, or one inside it as in ODBC, is a secret by its name, unless that says that it is a file's path.
_SECRET = re.compile(
    r"(?i)pwd|pass(word|wd|phrase|code|$)|secret|token|credential|key(_?(base64|data))?$|^sig(nature)?$"
)
_PATH = re.compile(r"(?i)(file|path|dir|url|type)(_?name)?$|^ssl_?key$")


@dataclass(frozen=True)
class S3Path:
    """An object, a prefix or a glob on S3."""

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


def record_source(path: str, folder: Path, home: Path) -> dict[str, Any]:
    """The location to store for the `path` of a source that was defined in `folder`."""
    if not re.match(r"\w{2,}://", path):
        return record_path(folder / Path(path).expanduser(), home)
    if not re.fullmatch(r"(?s)s3://[\w.-]+(/.*)?", path) or "x-amz-" in path.lower():
        raise DefinitionError(
            "`path` must be on this machine, or of the form s3://bucket/key. Credentials for S3 come from the "
            "environment. For a database, use `url`."
        )
    return {"path": path}


def find_source(location: dict[str, Any], home: Path) -> Path | S3Path:
    if not location["path"].startswith("s3://"):
        return find_path(location, home)
    bucket, _, key = location["path"].removeprefix("s3://").partition("/")
    return S3Path(bucket, key)


def record_path(path: Path, home: Path) -> dict[str, Any]:
    """The absolute path and, if it is in the folder that holds the store, the path from there."""
    path = Path(os.path.normpath(path))
    inside = path.is_relative_to(home.parent)
    return {"path": str(path), **({"in_project": path.relative_to(home.parent).as_posix()} if inside else {})}


def find_path(location: dict[str, Any], home: Path) -> Path:
    """A copied project reads its own data, and a store that moved alone reads the data that it left behind."""
    if "in_project" in location:
        near: Path = home.parent / location["in_project"]
        if near.exists() or any(home.parent.glob(location["in_project"])):
            return near
    return Path(location["path"])


def record_url(text: str, folder: Path) -> dict[str, Any]:
    """The location to store for a database. A URL that spells out a secret is refused."""
    if re.fullmatch(r"\$\{\w+\}", text):
        return {"url": text}
    try:
        url = make_url(re.sub(r":\$\{\w+\}(?![^/]*@)", "", text))  # a port that is a variable cannot be parsed yet
    except (SQLAlchemyError, ValueError):
        raise DefinitionError("`url` is not a SQLAlchemy URL, such as postgresql://user:${PASSWORD}@host/db.") from None
    literal_password = url.password and not re.fullmatch(r"\$\{\w+\}", url.password)
    if literal_password or _holds_secret(url.normalized_query):
        raise DefinitionError(
            "`url` holds a password or a key, which would be stored. "
            "Write ${NAME} in its place, and set the variable NAME."
        )
    if url.get_backend_name() == "sqlite" and url.database and not url.database.startswith(("$", "file:")):
        return {"url": f"{url.drivername}:///{folder / url.database}"}
    return {"url": text}


def _holds_secret(query: Mapping[str, Sequence[str]]) -> bool:
    pairs = [(name, value) for name, values in query.items() for value in values]
    pairs += [pair for _, value in pairs for pair in re.findall(r"(\w+)\s*=\s*([^;\s]+)", value)]
    return any(
        _SECRET.search(name) and not _PATH.search(name) and not re.fullmatch(r"\{?\$\{\w+\}\}?", value)
        for name, value in pairs
    )


def code_folders(backend: Backend, versions: Iterable[Version]) -> dict[str, Path]:
    """By the name of each of these features that runs a user's function, the folder where it was defined."""
    heads = (backend.registry.versions.head(version.key) for version in versions if reads_files(version.settings))
    return {head.version.key.name: find_path(head.location, backend.settings.home) for head in heads if head.location}


def check_output(backend: Backend, output: str | os.PathLike[str] | None, rows: object = None) -> None:
    """Refuse an `output` that is in the store, or is or would become part of a source or of the input `rows`."""
    if not output:
        return
    home, target = backend.settings.home, Path(os.path.realpath(output))
    places = {"the store": home}
    if isinstance(rows, str | os.PathLike):
        places["the input rows"] = Path(rows).absolute()
    for head in backend.registry.versions.heads("source"):
        if "path" in head.location:
            places[f"source '{head.version.key.name}'"] = find_path(head.location, home)
    for owner, place in places.items():
        if _covers(place, target):
            raise DataError(f"cannot write {output}: that would change {owner}, at {place}. Choose another path.")


def _covers(place: Path, target: Path) -> bool:
    """Whether a file, a folder or a glob takes in `target`, however either is spelled or linked."""
    enclosing = [target, *target.parents]
    if os.path.exists(place):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        matches = [str(place)]
    else:
        pattern = os.path.realpath(place)
        if any(path.match(each) for path in enclosing for each in (pattern, pattern.replace("**/", ""))):
            return True
        matches = glob.glob(str(place), recursive=True)  # noqa: PTH207
    return bool(_identities(matches) & _identities(map(str, enclosing)))


def _identities(paths: Iterable[str]) -> set[tuple[int, int]]:
    found = (Path(path).stat() for path in filter(os.path.exists, paths))
    return {(each.st_dev, each.st_ino) for each in found}
