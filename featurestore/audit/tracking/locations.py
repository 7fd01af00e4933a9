"""Which MLflow store to use, which credentials it may be sent, and how to name it without them."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from sqlalchemy import URL, make_url

DATABASE = "mlflow.db"
# How the registry records the database inside the store, wherever the store is by then.
OWN = ""
_WORKSPACE = "#workspace="
_SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
# What it takes to reach a server, and none of what it takes to log in to one.
_HARMLESS = re.compile(
    r"PATH|SYSTEMROOT|TMPDIR|TE?MP|LANG|LC_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|MLFLOW_TRACKING_SERVER_CERT_PATH",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class Location:
    """A tracking store or a model registry, and the workspace within it if it has those. As text it has no secrets."""

    uri: str
    workspace: str | None = None

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(URL.create("sqlite", database=str(path)).render_as_string())

    def __str__(self) -> str:
        return self.public + (f" (workspace {self.workspace})" if self.workspace else "")

    @property
    def public(self) -> str:
        """The URI without its user, password and query."""
        return self._split()[0]

    @property
    def file(self) -> Path | None:
        """The database's file, if it is SQLite."""
        return Path(make_url(self.uri).database or "").resolve() if self.uri.startswith("sqlite:///") else None

    @property
    def is_database(self) -> bool:
        return bool(re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", self.uri))

    @property
    def is_missing(self) -> bool:
        """Whether it is a SQLite file that is not there. MLflow would create it, if it were asked about it."""
        return bool(self.file and not self.file.is_file())

    def record(self, home: Path) -> str:
        """The form that the registry of the store at `home` keeps."""
        uri = self.public if not self.file else OWN if self.file == home / DATABASE else self.of_file(self.file).uri
        return uri + (_WORKSPACE + self.workspace if self.workspace else "")

    def environment(self) -> dict[str, str]:
        """The variables under which MLflow is called here.

        A server that only the registry names was chosen by someone else, so it gets none of this user's credentials:
        neither variables, nor files in the home folder such as `.mlflow/credentials` and `.netrc`.
        """
        # These name no host, so whatever they reach is in this user's own settings.
        is_local = self.file or re.match(r"databricks(-uc)?(:|$)", self.uri)
        if is_local or self.uri in (each.uri for each in _configured()):
            variables = {name: value for name, value in os.environ.items() if name != "MLFLOW_WORKSPACE"}
        else:
            variables = {name: value for name, value in os.environ.items() if _HARMLESS.fullmatch(name)}
            variables |= {"HOME": os.devnull, "USERPROFILE": os.devnull}
        if self.is_database and (self.workspace or _databases_have_workspaces()):
            return variables | {"MLFLOW_ENABLE_WORKSPACES": "true", "MLFLOW_WORKSPACE": self.workspace or "default"}
        return variables | ({"MLFLOW_WORKSPACE": self.workspace} if self.workspace else {})

    def without_secrets(self, text: str) -> str:
        secrets = [*self._split()[1], *(os.environ.get(name, "") for name in _SECRETS)]
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        return text

    def _split(self) -> tuple[str, list[str]]:
        """What may be shown, and the pieces that may not. A password can hold any character, escaped or not."""
        scheme, separator, rest = self.uri.partition("://")
        if not separator or self.file:
            return self.uri, []
        login, _, place = rest.rpartition("@")
        if re.search(r"\?\w+=", login):  # the last @ was in the query
            return f"{scheme}://{re.split(r'[?]', rest)[0].rpartition('@')[2]}", re.split(r"[:/?#@&=]", rest)
        place, _, query = place.partition("?")
        values = [pair.partition("=")[2] for pair in query.split("&")]
        return f"{scheme}://{place}", [login, *re.split(r"[:/?#@]", login), *values]


def loaded_mlflow() -> Any:
    """The `mlflow` module, if the user has imported it. Another thread's import of it is waited for."""
    return import_module("mlflow") if "mlflow" in sys.modules else None


def own(home: Path) -> Location:
    """The database inside a store."""
    return Location.of_file(home / DATABASE)


def of_builds(home: Path) -> Location:
    """Where builds are logged: where the user has said, or else in the store."""
    return _in_current_workspace(uri) if (uri := chosen_uri()) else own(home)


def of_users_runs() -> Location:
    """Where the user's own MLflow calls go. Left to itself, MLflow keeps a database in the working folder."""
    uri = str(mlflow.get_tracking_uri()) if (mlflow := loaded_mlflow()) else chosen_uri()
    return _in_current_workspace(uri or Location.of_file(Path.cwd() / DATABASE).uri)


def of_models(runs: Location) -> Location:
    """Where the user registers the models of those runs. On Databricks, the default is Unity Catalog."""
    # `mlflow.set_registry_uri` sets the variable too, and asking MLflow would import Spark.
    default = re.sub(r"^databricks(?=:|$)", "databricks-uc", runs.uri)
    return replace(runs, uri=os.environ.get("MLFLOW_REGISTRY_URI") or default)


def recall(recorded: str, home: Path) -> Location:
    """The location for what `Location.record` gave, with the credentials that the user has set for it, if any."""
    uri, _, workspace = recorded.partition(_WORKSPACE)
    found = own(home) if uri == OWN else Location(uri)
    if not found.file:
        found = next((each for each in _configured() if each.public == uri), found)
    elif uri != OWN and found.is_missing and (beside := home.parent / found.file.name).exists():
        found = Location.of_file(beside)  # the whole project has moved
    return replace(found, workspace=workspace or None)


def existing(locations: Iterable[Location]) -> list[Location]:
    """Each of `locations` once, without those that are missing."""
    return [each for each in dict.fromkeys(locations) if not each.is_missing]


def chosen_uri() -> str | None:
    """The tracking URI that the user has set, in this process or in its environment."""
    mlflow = loaded_mlflow()
    if mlflow and mlflow.is_tracking_uri_set():
        return str(mlflow.get_tracking_uri())
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def _configured() -> list[Location]:
    """The locations that the user's credentials are meant for."""
    return [runs := of_users_runs(), of_models(runs)]


def _in_current_workspace(uri: str) -> Location:
    # `mlflow.set_workspace` sets the variable too.
    applies = not Location(uri).is_database or _databases_have_workspaces()
    return Location(uri, os.environ.get("MLFLOW_WORKSPACE", "").strip() or None if applies else None)


def _databases_have_workspaces() -> bool:
    return os.environ.get("MLFLOW_ENABLE_WORKSPACES", "").lower() in ("true", "1")
