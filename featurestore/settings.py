"""Where the store is, and how it is configured."""

import os
import re
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from featurestore.errors import StoreError, about, suggest

STORE_FOLDER = ".featurestore"
SETTINGS_FILE = "featurestore.toml"
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True)
class Settings:
    """Keyword arguments override `FEATURESTORE_<NAME>`, which overrides `featurestore.toml`."""

    home: Path
    registry: str | None = field(default=None, repr=False)  # a URL may hold a password
    storage: str | None = None
    engine: str = "duckdb"
    spark_master: str | None = None
    memory_limit: int = 4 * 10**9
    cache_limit: int = 20 * 10**9
    threads: int = os.cpu_count() or 1
    tracking: bool = True
    online: str | None = field(default=None, repr=False)
    # The classes beyond scikit-learn's, by their full names, that a `sklearn` feature may import and load.
    trusted: tuple[str, ...] = ()

    @classmethod
    def load(cls, home: str | os.PathLike[str] | None = None, **overrides: object) -> Self:
        """The settings of the store at `home`, or of the one that the environment or working folder implies."""
        folder = _find_home(home)
        names = [each.name for each in fields(cls) if each.name != "home"]
        from_environment = {name: value for name in names if (value := os.environ.get(f"FEATURESTORE_{name.upper()}"))}
        values = {}
        for name, given in (_read_file(folder) | from_environment | overrides).items():
            if name not in names:
                raise StoreError(f"there is no setting '{name}'.{suggest(name, names)}")
            if given is not None:
                with about(f"setting '{name}'"):
                    values[name] = _PARSERS.get(name, str)(_as_text(given))
        return cls(folder, **values)


def _find_home(given: str | os.PathLike[str] | None) -> Path:
    if chosen := given or os.environ.get("FEATURESTORE_HOME"):
        return Path(chosen).expanduser().resolve()
    here = Path.cwd()
    stores = (folder / STORE_FOLDER for folder in (here, *here.parents))
    return next((store for store in stores if store.is_dir()), here / STORE_FOLDER)


def _read_file(home: Path) -> dict[str, object]:
    """The settings file inside the store, else beside it, else in the working folder."""
    for folder in (home, home.parent, Path.cwd()):
        if (path := folder / SETTINGS_FILE).is_file():
            try:
                return tomllib.loads(path.read_text(encoding="utf-8-sig"))
            except ValueError as error:
                raise StoreError(f"{path} is not valid TOML: {error}") from None
    return {}


def _as_text(given: object) -> str:
    """A setting as the environment would spell it."""
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)


def _classes(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if odd := [name for name in names if not re.fullmatch(r"\w+(\.\w+)+", name)]:
        raise StoreError(f"'{odd[0]}' is not the full name of a class. Write it like lightgbm.sklearn.LGBMClassifier.")
    return names


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?b)", text.lower())
    if not match or (size := int(float(match[1]) * _BYTES[match[2]])) < 10**8:
        raise StoreError(f"'{text}' is not a size of at least 100MB. Write it like 2GB.")
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise StoreError(f"'{text}' is not a whole number above zero.")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("on", "off", "true", "false"):
        raise StoreError(f"'{text}' is neither on nor off.")
    return text.lower() in ("on", "true")


def _engine(text: str) -> str:
    if text not in ("duckdb", "spark"):
        raise StoreError(f"'{text}' is not an engine. Choose duckdb or spark.")
    return text


def _storage(text: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/[^/?@]+)*/?", text):  # the text is not quoted, in case it holds a key
        raise StoreError("write it as s3://bucket/prefix. Credentials and the endpoint come from the AWS_ variables.")
    return text.removesuffix("/")


_PARSERS: dict[str, Any] = {
    "memory_limit": _size,
    "cache_limit": _size,
    "threads": _count,
    "tracking": _switch,
    "engine": _engine,
    "storage": _storage,
    "trusted": _classes,
}
