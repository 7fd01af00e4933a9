"""Which MLflow store to use, and how to name one without its credentials."""

import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sqlalchemy import URL, make_url

DATABASE = "mlflow.db"
# How the registry records the database inside the store, wherever the store is by then.
OWN = ""
CREDENTIALS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")


def loaded_mlflow() -> Any:
    """The module, if this process uses it. Another thread's import of it is waited for."""
    return import_module("mlflow") if "mlflow" in sys.modules else None


def chosen_uri() -> str | None:
    """The tracking URI that the user has set, in this process or in its environment."""
    mlflow = loaded_mlflow()
    if mlflow and mlflow.is_tracking_uri_set():
        return str(mlflow.get_tracking_uri())
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(home: Path) -> str:
    """Where builds are logged."""
    return chosen_uri() or sqlite_uri(home / DATABASE)


def users_uri() -> str:
    """Where the user's own MLflow calls go. Left to itself, MLflow keeps a database in the working folder."""
    if mlflow := loaded_mlflow():
        return str(mlflow.get_tracking_uri())
    return chosen_uri() or sqlite_uri(Path.cwd() / DATABASE)


def models_uri(tracking: str) -> str:
    """Where the user registers the models of the runs in `tracking`."""
    # `mlflow.set_registry_uri` sets the variable too, and asking MLflow would import Spark.
    return os.environ.get("MLFLOW_REGISTRY_URI") or tracking


def sqlite_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


def sqlite_file(uri: str) -> Path | None:
    return Path(make_url(uri).database or "").resolve() if uri.startswith("sqlite:///") else None


def is_database(uri: str) -> bool:
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", uri))


def record(uri: str, home: Path) -> str:
    """The form of a URI that the registry keeps."""
    if file := sqlite_file(uri):
        return OWN if file == home / DATABASE else sqlite_uri(file)
    return public(uri)


def recall(recorded: str, home: Path) -> str:
    """The URI to use for what `record` gave, with the credentials that the user has set for it, if any."""
    if recorded == OWN:
        return sqlite_uri(home / DATABASE)
    if file := sqlite_file(recorded):
        beside = home.parent / file.name  # where it is if the whole project has moved
        return sqlite_uri(beside) if not file.exists() and beside.exists() else recorded
    return next((uri for uri in configured() if public(uri) == recorded), recorded)


def configured() -> list[str]:
    """The URIs that the credentials in the environment are meant for."""
    return [tracking := users_uri(), models_uri(tracking)]


def public(uri: str) -> str:
    """A URI without its user, password and query."""
    return uri if sqlite_file(uri) else _split(uri)[0]


def without_secrets(text: str, uri: str) -> str:
    secrets = [*_split(uri)[1], *(os.environ.get(name, "") for name in CREDENTIALS[1:])]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text


def _split(uri: str) -> tuple[str, list[str]]:
    """What may be shown, and the pieces that may not. A password can hold any character, escaped or not."""
    scheme, separator, rest = uri.partition("://")
    if not separator or sqlite_file(uri):
        return uri, []
    login, _, place = rest.rpartition("@")
    if re.search(r"\?\w+=", login):  # the last @ was in the query
        return f"{scheme}://{re.split(r'[?]', rest)[0].rpartition('@')[2]}", re.split(r"[:/?#@&=]", rest)
    place, _, query = place.partition("?")
    values = [pair.partition("=")[2] for pair in query.split("&")]
    return f"{scheme}://{place}", [login, *re.split(r"[:/?#@]", login), *values]
