"""Keeping a result from being written over the data that it came from."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from featurestore.errors import DataError
from featurestore.storage.backend import Backend
from featurestore.storage.locations import find_path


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
