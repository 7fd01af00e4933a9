"""Catching MLflow up with the registry."""

import logging
import shlex
from collections import defaultdict
from dataclasses import dataclass

from featurestore.audit.tracking import address
from featurestore.audit.tracking.builds import Experiment
from featurestore.audit.tracking.connection import AbsentError, Connection, MlflowError, connect
from featurestore.audit.tracking.links import copy_link
from featurestore.audit.tracking.models import existing
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import LinkedRun

log = logging.getLogger("featurestore")


@dataclass(frozen=True)
class Synced:
    # Without its credentials.
    tracking_uri: str
    # The command that opens MLflow's pages. A server needs none.
    ui: str | None
    # The run of each build that was logged just now.
    builds: dict[str, str]
    # The users' runs that were given their input and tags just now.
    links: list[str]


def sync(backend: Backend) -> Synced:
    """Whatever can be done is done before a failure is raised."""
    backend.outages.clear()
    problems: list[str] = []
    builds = _log_builds(backend, problems) if backend.registry.builds.all() else {}
    links = _copy_links(backend, problems)
    if problems:
        raise StoreError("\n".join([*problems, "Nothing is lost. Run `featurestore sync` again once that is fixed."]))
    shown = address.public(address.tracking_uri(backend.settings.home))
    ui = f"mlflow ui --backend-store-uri {shlex.quote(shown)}" if address.is_database(shown) else None
    return Synced(shown, ui, builds, links)


def _log_builds(backend: Backend, problems: list[str]) -> dict[str, str]:
    entries, logged = backend.registry.builds.all(), {}
    with connect(backend) as mlflow:
        experiment = Experiment(backend, mlflow)
        finished = experiment.finished()
        missing = [entry for entry in entries if entry.mlflow_run not in finished]
        for done, entry in enumerate(missing):
            backend.progress("Logging builds", done, len(missing))
            try:
                logged[entry.id] = experiment.run_of(entry).info.run_id
            except MlflowError:
                raise
            except FeatureStoreError as error:
                problems.append(f"build {entry.id}: {error}")
    return logged


def _copy_links(backend: Backend, problems: list[str]) -> list[str]:
    registry, pending, copied = backend.registry, defaultdict(list), []
    for link in registry.runs.all():
        if not link.logged and registry.builds.get(link.build_id):
            pending[address.recall(link.tracking, backend.settings.home)].append(link)
    for uri, links in pending.items():
        if not existing([uri]):  # perhaps it is on a colleague's machine, and their sync will do it
            log.warning("MLflow's database %s is missing, so its runs are left as they are.", address.sqlite_file(uri))
            continue
        try:
            with connect(backend, uri) as mlflow:
                copied += [link.run_id for link in links if _copy(backend, mlflow, link)]
        except FeatureStoreError as error:
            problems.append(str(error))
    return list(dict.fromkeys(copied))


def _copy(backend: Backend, mlflow: Connection, link: LinkedRun) -> bool:
    try:
        if mlflow.call("get_run", link.run_id).info.lifecycle_stage == "active":
            copy_link(backend, mlflow, link)
            return True
    except AbsentError:
        pass
    log.warning("MLflow no longer has run %s. The registry keeps its link to build %s.", link.run_id, link.build_id)
    backend.registry.runs.mark_logged(link)
    return False
