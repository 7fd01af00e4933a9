"""Links from users' runs to the builds that they trained on. The registry records each; MLflow gets a copy."""

import re
from collections.abc import Collection, Iterable

from featurestore.audit.tracking import address
from featurestore.audit.tracking.connection import AbsentError, Connection, connect, copying, is_resting
from featurestore.audit.tracking.models import existing, models_by_run
from featurestore.definitions.version import Key
from featurestore.errors import NotFoundError
from featurestore.results import Change
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.registry.builds import BuildEntry, LinkedRun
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

    from featurestore.audit.tracking.builds import BUILD_TAG, SET_TAG
    from featurestore.audit.tracking.contents import training_set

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
