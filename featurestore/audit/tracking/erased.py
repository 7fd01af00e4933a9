"""After `erase`, brings the builds' MLflow runs into line with the rewritten builds.

A run keeps its id, so that `runs:/ID/pipeline` still loads, and its artifacts are replaced. MLflow cannot change a
param, so a run whose params may hold what was erased is deleted, and its build is logged anew.
"""

from collections.abc import Collection
from types import SimpleNamespace as Run

from featurestore.audit.tracking import MlflowError, database, locations
from featurestore.audit.tracking.backlog import Backlog, wait
from featurestore.audit.tracking.client import Client
from featurestore.audit.tracking.runs import MANIFEST_TAG, Experiment, params_of
from featurestore.definitions.version import Key
from featurestore.errors import StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.erasures import REWRITTEN

# On the run of a deleted build, once its artifacts are gone.
_EMPTIED_TAG = "featurestore.emptied"
# The one analysis that shows rows which are not the build's own.
_DRIFT = "analyses/drift"


def erase_from_runs(
    backend: Backend,
    sets: Collection[Key],
    *,
    changing: Collection[str] | None = None,
    only_here: bool = False,
) -> tuple[list[str], list[str]]:
    """The ids of the runs of `sets` that were cleaned, and a sentence for each that could not be.

    With `changing`, the ids of the builds that are about to be rewritten, it only lists the runs. With `only_here`, it
    looks only in the database inside the store's folder.
    """
    wait(backend)
    if changing is None:
        Backlog(backend).drop_analyses()
    home, registry = backend.settings.home, backend.registry
    events = [*registry.events.of_action("built"), *registry.events.of_action(REWRITTEN)]
    builds = {e.details.get("manifest"): e.name for e in events if Key("set", e.details["set"], e.hash) in sets}
    logged = {entry.mlflow_run: entry.id for entry in registry.builds.all() if entry.mlflow_run and entry.set in sets}
    places = [locations.own(home)]
    places += (
        [locations.of_builds(home)] if not only_here and (logged or (builds and backend.settings.tracking)) else []
    )
    cleaned, not_reached = [], []
    try:
        for location in locations.existing(places):
            client = Client(backend, location)
            experiment = Experiment(backend, client)
            for run in experiment.every_run():
                logged.pop(run.id, None)
                if not (id := builds.get(run.tags.get(MANIFEST_TAG, ""))) or _EMPTIED_TAG in run.tags:
                    continue
                entry = registry.builds.get(id)
                is_stale = not entry or run.tags[MANIFEST_TAG] not in entry.manifest["path"] or id in (changing or ())
                cleaned += [run.id] if is_stale else []
                if changing is not None:
                    continue
                client.call("delete_artifacts", run.artifact_uri, None if is_stale else _DRIFT)
                if is_stale and _has_stale_params(run, backend.open(entry) if entry else None):
                    if not client.call("purge_run", run.id):
                        not_reached.append(f"the params of the deleted run {run.id}, until `mlflow gc` is run")
                    if entry:
                        experiment.run_of(entry)
                elif entry and is_stale and run.is_active:
                    experiment.refill(run, entry)
                elif is_stale and run.is_active:
                    client.call("set_tags", run.id, {_EMPTIED_TAG: "true"})
            if location.file and changing is None:
                database.vacuum(location.file)
    except MlflowError as error:
        if changing is None:
            raise StoreError(f"{error} The erasure is not finished. Run it again once MLflow answers.") from None
        return cleaned, [f"the runs in MLflow, which could not be listed: {error}"]
    not_reached += [f"run {run} of build {id}, which is in another tracking store" for run, id in logged.items()]
    return cleaned, not_reached


def _has_stale_params(run: Run, build: Build | None) -> bool:
    """Whether a run has a param that its build has lost.

    A deleted build cannot say, so any param counts that can hold a row's value or is named after one of many columns.
    """
    if build:
        return not run.params.items() <= params_of(build).items()
    return any(name.endswith((".value", ".unseen")) or name.count(".") > 2 for name in run.params)
