"""From a run's or a model's URI to its builds, and from runs to their registered models."""

import logging
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from featurestore.audit.tracking import address
from featurestore.audit.tracking.connection import AbsentError, Connection, MlflowError, connect
from featurestore.audit.tracking.database import ModelVersion, model_versions
from featurestore.errors import NotFoundError, listed
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import LinkedRun
from featurestore.storage.registry.database import chunks

log = logging.getLogger("featurestore")

_RUN = re.compile(r"runs:/+([\w-]+)(?:/.*)?")
_MODEL = re.compile(r"models:/(?:(?P<name>[^/]+)(?:/(?P<version>[^/]+)|@(?P<alias>[^/@]+))|(?P<id>m-\w+))/?")
_RUNS_PER_SEARCH = 100


@dataclass(frozen=True)
class Origin:
    """Where a model came from. Some of the `builds` may since have been deleted."""

    run_id: str
    builds: list[str]
    # With an alias replaced by the version that it stands for. None for a run's URI.
    model: str | None = None


def origin(backend: Backend, uri: str) -> Origin:
    """What stands behind `runs:/ID`, `models:/NAME/VERSION`, `models:/NAME@ALIAS` or `models:/MODEL_ID`."""
    model = None
    if run := _RUN.fullmatch(uri):
        run_id = run[1]
    elif parsed := _MODEL.fullmatch(uri):
        model, run_id = _find_model(backend, parsed)
    else:
        raise NotFoundError(f"cannot read '{uri}'. Write runs:/ID, models:/NAME/VERSION or models:/NAME@ALIAS.")
    builds = [link.build_id for link in backend.registry.runs.of_run(run_id)]
    builds = builds or [entry.id for entry in backend.registry.builds.all() if entry.mlflow_run == run_id]
    if not builds:
        subject = f"{uri} came from run {run_id}, which" if model else f"run {run_id}"
        raise NotFoundError(
            f"{subject} is not linked to a build of this store. "
            f"If you know its build, run `featurestore link BUILD {run_id}`."
        )
    return Origin(run_id, builds, model)


def build_behind(backend: Backend, uri: str) -> str:
    """The id of the one build that a run or a model was trained on."""
    builds = origin(backend, uri).builds
    if len(builds) > 1:
        raise NotFoundError(f"{uri} read {len(builds)} builds: {listed(builds, most=10)}. Name one of them.")
    if not backend.registry.builds.get(builds[0]):
        raise NotFoundError(
            f"{uri} was trained on build {builds[0]}, which was deleted. See `featurestore audit {uri}`."
        )
    return builds[0]


def models_by_run(backend: Backend, links: Iterable[LinkedRun]) -> dict[str, list[str]]:
    """The URIs of the model versions that each run made. A store that cannot be asked gives one warning."""
    by_place, found = defaultdict(set), defaultdict(list)
    for link in links:
        by_place[address.recall(link.models, backend.settings.home)].add(link.run_id)
    for uri, run_ids in by_place.items():
        try:
            for version in sorted(_versions_from(backend, uri, run_ids)):
                found[version.run_id].append(_uri_of(version))
        except MlflowError as error:
            log.warning("%s Its registered models are left out.", error)
    return dict(found)


def existing(uris: Iterable[str]) -> list[str]:
    """Each once, without the SQLite files that are not there: MLflow would create them."""
    return [uri for uri in dict.fromkeys(uris) if not (file := address.sqlite_file(uri)) or file.is_file()]


def _versions_from(backend: Backend, uri: str, run_ids: set[str]) -> list[ModelVersion]:
    if file := address.sqlite_file(uri):
        if not file.is_file():
            raise MlflowError(f"MLflow's database {file} is missing.")
        with suppress(sqlite3.Error):  # MLflow itself may still read it, or else will say what is wrong
            return model_versions(file, run_ids)
    with connect(backend, uri) as mlflow:
        groups = chunks(sorted(run_ids), _RUNS_PER_SEARCH)
        conditions = (f"run_id IN ({', '.join(map(repr, some))})" for some in groups)
        found = (version for each in conditions for version in mlflow.search("search_model_versions", each))
        return [ModelVersion(each.name, int(each.version), each.run_id) for each in found]


def _find_model(backend: Backend, parsed: re.Match[str]) -> tuple[str, str]:
    """A model's exact URI and its run. It is sought where MLflow itself would look, then where the store has links."""
    home, links, users = backend.settings.home, backend.registry.runs.all(), address.users_uri()
    if parsed["id"]:  # logged models are kept with the runs
        first, recorded = users, [link.tracking for link in links]
    else:
        first, recorded = address.models_uri(users), [link.models for link in links]
    places = existing([first, *(address.recall(each, home) for each in dict.fromkeys([address.OWN, *recorded]))])
    for uri in places:
        try:
            with connect(backend, uri) as mlflow:
                model, run_id = _ask(mlflow, parsed)
        except AbsentError:
            continue
        if not run_id:
            raise NotFoundError(f"{parsed[0]} was not logged from a run, so nothing says what it was trained on.")
        return model, run_id
    for uri in places if parsed["name"] and not parsed["id"] and "'" not in parsed["name"] else ():
        with suppress(AbsentError), connect(backend, uri) as mlflow:
            if versions := mlflow.search("search_model_versions", f"name = '{parsed['name']}'"):
                numbers = listed(sorted((int(each.version) for each in versions), reverse=True), most=10)
                raise NotFoundError(f"there is no {parsed[0]} in {address.public(uri)}. Its versions are: {numbers}.")
    looked = f" in {listed(map(address.public, places))}" if places else ""
    raise NotFoundError(f"there is no {parsed[0]}{looked}. Set MLFLOW_TRACKING_URI if it is elsewhere.")


def _ask(mlflow: Connection, parsed: re.Match[str]) -> tuple[str, str | None]:
    name, number = parsed["name"], parsed["version"]
    if parsed["id"]:
        return f"models:/{parsed['id']}", mlflow.call("get_logged_model", parsed["id"]).source_run_id
    if number and number.isdecimal():
        version = mlflow.call("get_model_version", name, number)
    else:
        model = mlflow.call("get_registered_model", name)
        if parsed["alias"]:
            numbers = [model.aliases[parsed["alias"]]] if parsed["alias"] in model.aliases else []
        else:
            numbers = [
                v.version for v in model.latest_versions if number.lower() in ("latest", v.current_stage.lower())
            ]
        if not numbers:
            raise NotFoundError(f"model '{name}' has no version '{parsed['alias'] or number}'. Give a number.")
        version = mlflow.call("get_model_version", name, str(max(map(int, numbers))))
    return _uri_of(version), version.run_id


def _uri_of(version: Any) -> str:
    return f"models:/{version.name}/{version.version}"
