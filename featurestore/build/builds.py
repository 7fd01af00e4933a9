"""Finding the build of a set on today's data, or making and publishing it."""

import logging
from datetime import datetime

from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.definitions.layout import SOURCE
from featurestore.definitions.version import Version
from featurestore.errors import about
from featurestore.expr.values import as_type, local_times
from featurestore.hashing import content_hash
from featurestore.results import BuildResult
from featurestore.storage.backend import Backend
from featurestore.storage.manifest import REVISION, Manifest
from featurestore.storage.registry.builds import BuildEntry

log = logging.getLogger("featurestore")


def build(backend: Backend, reference: str, as_of: datetime | str | None = None) -> BuildResult:
    """With `as_of`, the build that could have been made then, which never becomes what the set's name means."""
    with backend.registry.database.session():
        return _find_or_make(backend, reference, as_of)


@surviving_gc
def _find_or_make(backend: Backend, reference: str, as_of: datetime | str | None) -> BuildResult:
    builds, version = backend.registry.builds, backend.registry.versions.find(reference, "set")
    if backend.registry.versions.head(version.key).archived:
        log.warning("Set '%s' is archived. Register it again to restore it.", version.key.name)
    with start_job(backend, distribute=True) as job, about(f"set {version}"):
        job.load([version.key])
        if as_of is not None:
            own = version.links[SOURCE].key
            with about("`as_of`"), local_times(job.graph.source(own).timezone):
                job.graph.as_of = as_type(as_of, "timestamp")
        sources = [key for key in job.graph.closure([version.key]) if key.kind == "source"]
        snapshots = {key.hash: job.snapshot_of(key).id for key in sources}
        inputs = [version.key.name, version.key.hash, snapshots, backend.settings.engine, REVISION]
        id = content_hash([*inputs, *([job.graph.as_of.isoformat()] if job.graph.as_of else [])])[:16]
        made = None if builds.get(id) else _make(job, version, id)
        job.keep_ingests()
    entry = backend.find_build(id)
    if as_of is None:
        backend.check_out(entry)
    return made or describe(backend.open(entry).manifest, entry.mlflow_run)


def describe(manifest: Manifest, mlflow_run: str | None, *, columns_reused: int | None = None) -> BuildResult:
    """`columns_reused` is given for a new build."""
    members = manifest.source_rows + sum(n for step, n in manifest.row_changes.items() if step != "resample")
    columns, gaps = sum(column.role != "bookkeeping" for column in manifest.columns), manifest.gaps.values()
    return BuildResult(
        build=manifest.id,
        set=manifest.set.name,
        version=manifest.set.version,
        reused=columns_reused is None,
        rows=manifest.rows,
        row_changes=manifest.row_changes,
        columns_reused=columns if columns_reused is None else columns_reused,
        columns=columns,
        nulls_introduced={gap.name: gap.introduced for gap in gaps if gap.introduced},
        found_nothing={gap.name: gap.found_nothing / members for gap in gaps if gap.found_nothing is not None},
        mlflow_run=mlflow_run,
        as_of=manifest.as_of.isoformat() if manifest.as_of else None,
        untimed_sources=list(manifest.untimed_sources),
    )


def _make(job: Job, version: Version, id: str) -> BuildResult | None:
    """None if another process published the same build first."""
    from featurestore.build.materialize import Materializer

    log.info("Building %s.", version)
    registry, signature = job.backend.registry, job.signature
    materializer = Materializer(job, version.key, id)
    manifest, plan = materializer.run()
    file, at = job.staging.add_json("manifests", manifest.model_dump_json(indent=1)), manifest.created_at
    entry = BuildEntry(id, version.key, version.number, file.model_dump(), manifest.rows, at)
    keys = [*(step.key for step in plan.steps if step.fitted), *(column.key for column in manifest.columns)]
    keys.append(materializer.series)
    as_of = manifest.as_of and manifest.as_of.isoformat()
    details = {"manifest": file.sha256, "as_of": as_of, "allow_leak": list(manifest.allow_leak)}
    event = entry.event("built", signature.result(), {name: value for name, value in details.items() if value})
    with job.committing(manifest.files()):
        if registry.builds.get(id):
            return None
        registry.builds.add(entry, keys)
        registry.events.append([event])
    return describe(manifest, None, columns_reused=materializer.columns_reused)
