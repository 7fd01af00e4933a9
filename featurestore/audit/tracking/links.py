"""Links from users' MLflow runs and models to the builds that they trained on.

The registry records each link, and the run gets a copy. Only MLflow knows which models a run made.
"""

import logging
import re
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from featurestore.audit.tracking import uris as address
from featurestore.audit.tracking.connection import AbsentError, Connection, MlflowError, connect, copying, is_resting
from featurestore.audit.tracking.database import ModelVersion, model_versions
from featurestore.definitions.version import Key
from featurestore.errors import NotFoundError, listed
from featurestore.results import Change
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.registry.builds import BuildEntry, LinkedRun
from featurestore.storage.registry.database import chunks
from featurestore.storage.registry.events import Event, now

_RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})(?:/.*)?")
_LINK_IS_SAFE = "The link is recorded; `featurestore sync` will add it to the run."


def link(backend: Backend, build_id: str, run_id: str | None = None) -> LinkedRun:
    """Record that a run, by default the active one, trained on a build."""
    entry, active = backend.find_build(build_id), _active_run()
    if not (given := run_id or active):
        raise NotFoundError("there is no active MLflow run. Link inside `mlflow.start_run()`, or give a run's id.")
    if not (parsed := _RUN_ID.fullmatch(given)):
        raise NotFoundError(f"'{given}' is not the id of an MLflow run, which has 32 hexadecimal digits.")
    run_id = parsed[1]
    if not (linked := backend.registry.runs.get(entry.id, run_id)):
        uri = address.users_uri() if run_id == active else _locate(backend, run_id)
        linked = _record(backend, entry, run_id, uri)
    _copy_if_pending(backend, linked)
    return backend.registry.runs.get(entry.id, run_id) or linked


def link_active_run(backend: Backend, build_id: str) -> None:
    """What a fetch does unasked. It never fails, and with tracking off it leaves MLflow alone."""
    if run_id := _active_run():
        with copying(backend, f"Run {run_id} is not linked to build {build_id}."):
            linked = backend.registry.runs.get(build_id, run_id)
            linked = linked or _record(backend, backend.find_build(build_id), run_id, address.users_uri())
            if backend.settings.tracking:
                _copy_if_pending(backend, linked)


def copy_link(backend: Backend, mlflow: Connection, linked: LinkedRun) -> None:
    """Give the run an input and two tags, and nothing else."""
    from mlflow.entities import RunTag

    from featurestore.audit.tracking.runs import BUILD_TAG, SET_TAG, training_set

    registry = backend.registry
    entries = [entry for each in registry.runs.of_run(linked.run_id) if (entry := registry.builds.get(each.build_id))]
    sets = dict.fromkeys(f"{entry.set.name}@{entry.version}" for entry in entries)
    tags = [RunTag(BUILD_TAG, ",".join(entry.id for entry in entries)), RunTag(SET_TAG, ",".join(sets))]
    manifest = backend.open(backend.find_build(linked.build_id)).manifest
    mlflow.call("log_inputs", linked.run_id, [training_set(manifest)])
    mlflow.call("log_batch", linked.run_id, tags=tags, synchronous=True)
    registry.runs.mark_logged(linked)


def models_of(backend: Backend, build_ids: Collection[str]) -> dict[str, list[str]]:
    """For each build, the registered model versions that its linked runs made. An outage gives a warning and fewer."""
    links = backend.registry.runs.of_builds(build_ids)
    by_run = models_by_run(backend, links)
    found: dict[str, list[str]] = {id: [] for id in build_ids}
    for each in links:
        found[each.build_id] += by_run.get(each.run_id, [])
    return found


def models_replaced(backend: Backend, changes: Iterable[Change]) -> list[str]:
    """The registered models that were trained on a version that `changes` replace."""
    registry = backend.registry
    replaced = {(each.kind, each.name, each.previous) for each in changes if each.previous not in (None, each.version)}
    linked = {each.build_id for each in registry.runs.all()} if replaced else set()
    if not linked:
        return []
    builds = [entry for entry in registry.builds.all() if entry.id in linked]
    affected: set[Key] = set()
    for version in registry.versions.upstream({entry.set for entry in builds}):
        reads_one = any(read.key in affected for read in version.links.values())
        if reads_one or (*version.key[:2], version.number) in replaced:
            affected.add(version.key)
    models = models_of(backend, [entry.id for entry in builds if entry.set in affected])
    return list(dict.fromkeys(model for each in models.values() for model in each))


def _active_run() -> str | None:
    """A process that has not imported MLflow has no run."""
    mlflow = address.loaded_mlflow()
    return str(run.info.run_id) if mlflow and (run := mlflow.active_run()) else None


def _locate(backend: Backend, run_id: str) -> str:
    """The tracking store that holds a run. One that cannot be asked is taken at the user's word."""
    places = existing([address.users_uri(), address.tracking_uri(backend.settings.home)])
    for uri in places:
        with copying(backend, _LINK_IS_SAFE, uri):
            try:
                with connect(backend, uri) as mlflow:
                    mlflow.call("get_run", run_id)
            except AbsentError:
                continue
        return uri
    raise NotFoundError(f"MLflow has no run {run_id}. Set MLFLOW_TRACKING_URI to the store that holds it.")


def _record(backend: Backend, entry: BuildEntry, run_id: str, uri: str) -> LinkedRun:
    registry, home = backend.registry, backend.settings.home
    places = address.record(uri, home), address.record(address.models_uri(uri), home)
    linked = LinkedRun(entry.id, run_id, *places, now())
    event = Event(
        author=author(),
        action="linked",
        kind="build",
        name=entry.id,
        version=entry.version,
        hash=entry.set.hash,
        message=linked.uri,
        git_commit=git_commit(),
        details={"set": entry.set.name, "run": run_id} | ({"tracking": linked.tracking} if linked.tracking else {}),
    )
    with registry.transaction():
        if not registry.builds.get(entry.id):
            raise NotFoundError(f"build {entry.id} has just been deleted.")
        if not registry.runs.get(entry.id, run_id):
            registry.runs.add(linked)
            registry.events.append([event])
    return linked


def _copy_if_pending(backend: Backend, linked: LinkedRun) -> None:
    uri = address.recall(linked.tracking, backend.settings.home)
    if not linked.logged and not is_resting(backend, uri):
        with copying(backend, _LINK_IS_SAFE, uri), connect(backend, uri) as mlflow:
            copy_link(backend, mlflow, linked)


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
