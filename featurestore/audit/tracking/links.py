"""Links from users' MLflow runs and models to the builds that they trained on.

The registry records each link, and the run gets a copy. Only MLflow knows which models a run made.
"""

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from featurestore.audit.tracking import AbsentError, MlflowError, locations
from featurestore.audit.tracking.client import BUILD_TAG, SET_TAG, Client, attempt, dataset, warn
from featurestore.audit.tracking.locations import OWN, Location, existing, recall
from featurestore.definitions.version import Key
from featurestore.errors import FeatureStoreError, NotFoundError, listed, suggest
from featurestore.results import Change
from featurestore.storage.backend import Backend, sign
from featurestore.storage.registry.builds import BuildEntry, LinkedRun
from featurestore.storage.registry.database import chunks
from featurestore.storage.registry.events import now

log = logging.getLogger("featurestore")

_RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})(?:/.*)?")
_RUN = re.compile(r"runs:/+([\w-]+)(?:/.*)?")
_MODEL = re.compile(r"models:/(?:(?P<name>[^/]+)(?:/(?P<version>[^/]+)|@(?P<alias>[^/@]+))|(?P<id>m-\w+))/?")
_RUNS_PER_SEARCH = 100
_LINK_IS_SAFE = "The link is recorded; `featurestore sync` will add it to the run."


# Making links


def link(backend: Backend, build_id: str, run_id: str | None = None) -> LinkedRun:
    """Record that a run, by default the active one, trained on a build."""
    entry, active = backend.find_build(build_id), active_run()
    if not (given := run_id or active):
        raise NotFoundError("there is no active MLflow run. Link inside `mlflow.start_run()`, or give a run's id.")
    if not (parsed := _RUN_ID.fullmatch(given)):
        raise NotFoundError(f"'{given}' is not the id of an MLflow run, which has 32 hexadecimal digits.")
    run_id = parsed[1]
    locate = locations.of_users_runs if run_id == active else partial(_locate, backend, run_id)
    linked = _record(backend, entry, run_id, locate)
    _copy_if_pending(backend, linked)
    return backend.registry.runs.get(entry.id, run_id) or linked


def link_active_run(backend: Backend, build_id: str) -> None:
    """Link the active run, if there is one, as `fetch` does. It never fails. With tracking off, MLflow gets no copy."""
    if not (run_id := active_run()):
        return
    try:
        linked = _record(backend, backend.find_build(build_id), run_id, locations.of_users_runs)
    except (FeatureStoreError, OSError) as error:
        log.warning("%s Run %s is not linked to build %s.", error, run_id, build_id)
        return
    if backend.settings.tracking:
        _copy_if_pending(backend, linked)


def copy_pending_links(backend: Backend, problems: list[str]) -> list[str]:
    """Copy to MLflow each link that it lacks, and give the ids of those runs. Failures are added to `problems`."""
    registry, pending, copied = backend.registry, defaultdict(list), []
    for linked in registry.runs.all():
        if not linked.logged and registry.builds.get(linked.build_id):
            pending[recall(linked.tracking, backend.settings.home)].append(linked)
    for location, links in pending.items():
        if location.is_missing:  # perhaps it is on a colleague's machine, and their sync will do it
            log.warning("MLflow's database %s is missing, so its runs are left as they are.", location.file)
            continue
        try:
            client = Client(backend, location)
            copied += [linked.run_id for linked in links if _copy_unless_deleted(backend, client, linked)]
        except FeatureStoreError as error:
            problems.append(str(error))
    return list(dict.fromkeys(copied))


def _copy_unless_deleted(backend: Backend, client: Client, linked: LinkedRun) -> bool:
    with suppress(AbsentError):
        if client.call("get_run", linked.run_id).is_active:
            _copy(backend, client, linked)
            return True
    log.warning("MLflow no longer has run %s. The registry keeps its link to build %s.", linked.run_id, linked.build_id)
    backend.registry.runs.mark_logged(linked)
    return False


def _copy(backend: Backend, client: Client, linked: LinkedRun) -> None:
    """Give the run the build as an input, and two tags that name all its builds."""
    registry, manifest = backend.registry, backend.open(backend.find_build(linked.build_id)).manifest
    columns = {column.name: column.type for column in manifest.columns if column.role != "bookkeeping"}
    source = {"set": manifest.set.model_dump(), "build": manifest.id}
    table = dataset(str(manifest.set), manifest.id, source, columns, sum(manifest.rows.values()))
    client.call("log_inputs", linked.run_id, [table], "training")
    entries = [entry for each in registry.runs.of_run(linked.run_id) if (entry := registry.builds.get(each.build_id))]
    sets = dict.fromkeys(f"{entry.set.name}@{entry.version}" for entry in entries)
    client.call("set_tags", linked.run_id, {BUILD_TAG: ",".join(each.id for each in entries), SET_TAG: ",".join(sets)})
    registry.runs.mark_logged(linked)


def active_run() -> str | None:
    """The id of this thread's MLflow run or, in a thread that has none, of the main thread's."""
    if not (mlflow := locations.loaded_mlflow()):
        return None
    run, main = mlflow.active_run(), threading.main_thread()
    if not run and threading.current_thread() is not main:
        # MLflow keeps active runs by thread, and has no public call for those of another.
        run = next(reversed(mlflow.tracking.fluent._active_run_stack.get_all_thread_values().get(main.ident, [])), None)
    return str(run.info.run_id) if run else None


def _locate(backend: Backend, run_id: str) -> Location:
    """The tracking store that holds a run. One that cannot be asked is taken to, so that an outage loses no link."""
    for location in existing([locations.of_users_runs(), locations.of_builds(backend.settings.home)]):
        try:
            Client(backend, location).call("get_run", run_id)
        except AbsentError:
            continue
        except MlflowError as error:
            warn(backend, location, error, _LINK_IS_SAFE)
        return location
    raise NotFoundError(f"MLflow has no run {run_id}. Set MLFLOW_TRACKING_URI to the store that holds it.")


def _record(backend: Backend, entry: BuildEntry, run_id: str, locate: Callable[[], Location]) -> LinkedRun:
    """The link, recorded now unless it already is. `locate` finds the tracking store that holds the run."""
    registry, home = backend.registry, backend.settings.home
    if linked := registry.runs.get(entry.id, run_id):
        return linked
    location = locate()
    places = location.record(home), locations.of_models(location).record(home)
    linked = LinkedRun(entry.id, run_id, *places, now())
    details = {"run": run_id} | ({"tracking": linked.tracking} if linked.tracking else {})
    event = entry.event("linked", sign(), details, linked.uri)
    with registry.transaction():
        if not registry.builds.get(entry.id):
            raise NotFoundError(f"build {entry.id} has just been deleted.")
        if not registry.runs.get(entry.id, run_id):
            registry.runs.add(linked)
            registry.events.append([event])
    return linked


def _copy_if_pending(backend: Backend, linked: LinkedRun) -> None:
    location = recall(linked.tracking, backend.settings.home)
    if not linked.logged:
        attempt(backend, location, _LINK_IS_SAFE, lambda: _copy(backend, Client(backend, location), linked))


# From a run or a model to its builds


@dataclass(frozen=True)
class ModelOrigin:
    """Where a model came from. Some of the `builds` may since have been deleted."""

    run_id: str
    builds: list[str]
    # With an alias replaced by the version that it stands for. None for a run's URI.
    model: str | None = None


def origin(backend: Backend, uri: str) -> ModelOrigin:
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
    return ModelOrigin(run_id, builds, model)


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


def _find_model(backend: Backend, parsed: re.Match[str]) -> tuple[str, str]:
    """A model's exact URI and its run. It is sought where MLflow itself would look, then where the store has links."""
    links, users = backend.registry.runs.all(), locations.of_users_runs()
    if parsed["id"]:  # logged models are kept with the runs
        first, recorded = users, [link.tracking for link in links]
    else:
        first, recorded = locations.of_models(users), [link.models for link in links]
    places = existing([first, *(recall(each, backend.settings.home) for each in dict.fromkeys([OWN, *recorded]))])
    for location in places:
        with suppress(AbsentError):
            model, run_id = _resolve_model(Client(backend, location), parsed)
            if not run_id:
                raise NotFoundError(f"{parsed[0]} was not logged from a run, so nothing says what it was trained on.")
            return model, run_id
    for location in places if parsed["name"] else ():
        if numbers := _version_numbers(Client(backend, location), parsed["name"]):
            raise NotFoundError(f"there is no {parsed[0]} in {location}. Its versions are: {listed(numbers, 10)}.")
    looked = f" in {listed(places)}" if places else ""
    raise NotFoundError(f"there is no {parsed[0]}{looked}. Check the name, or set MLFLOW_TRACKING_URI to where it is.")


def _resolve_model(client: Client, parsed: re.Match[str]) -> tuple[str, str | None]:
    if parsed["id"]:
        return f"models:/{parsed['id']}", client.call("run_of_logged_model", parsed["id"])
    name, wanted = parsed["name"], parsed["alias"] or parsed["version"]
    if wanted.lower() == "latest":
        if not (numbers := _version_numbers(client, name)):
            raise AbsentError(f"model '{name}' has no versions.")
        wanted = str(numbers[0])
    elif parsed["alias"] or not wanted.isdecimal():
        named = client.call("aliases" if parsed["alias"] else "stages", name)
        if not (number := named.get(wanted if parsed["alias"] else wanted.lower())):
            raise NotFoundError(f"model '{name}' has no version '{wanted}'.{suggest(wanted, [*named, 'latest'])}")
        wanted = str(number)
    version = client.call("get_version", name, wanted)
    return version.uri, version.run_id


def _version_numbers(client: Client, name: str) -> list[int]:
    """The numbers of a model's versions, newest first."""
    quote = '"' if "'" in name else "'"
    with suppress(AbsentError):
        found = client.search("search_versions", f"name = {quote}{name}{quote}") if quote not in name else ()
        return sorted((version.number for version in found), reverse=True)
    return []


# From builds and runs to their models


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


def models_by_run(backend: Backend, links: Iterable[LinkedRun]) -> dict[str, list[str]]:
    """The URIs of the model versions that each run made. A store that cannot be asked gives one warning."""
    by_registry, found = defaultdict(set), defaultdict(list)
    for link in links:
        by_registry[link.models].add(link.run_id)
    for recorded, run_ids in by_registry.items():
        try:
            versions = _versions_from(backend, recall(recorded, backend.settings.home), run_ids)
            for version in sorted(versions, key=lambda version: (version.name, version.number)):
                found[version.run_id].append(version.uri)
        except MlflowError as error:
            log.warning("%s Its registered models are left out.", error)
    return dict(found)


def _versions_from(backend: Backend, location: Location, run_ids: set[str]) -> list[Any]:
    if location.is_missing:  # a client would create it
        raise MlflowError(f"MLflow's database {location.file} is missing.")
    client, groups = Client(backend, location), chunks(sorted(run_ids), _RUNS_PER_SEARCH)
    conditions = (f"run_id IN ({', '.join(map(repr, some))})" for some in groups)
    return [found for each in conditions for found in client.search("search_versions", each)]
