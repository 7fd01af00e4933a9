"""Committing a draft: registering some of its definitions in its parent, and handing over their builds."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.build.register import register, register_in
from featurestore.definitions.graph import Graph
from featurestore.definitions.objects import Recorded
from featurestore.definitions.version import Head, Key
from featurestore.errors import DefinitionError, listed
from featurestore.results import Registration
from featurestore.storage.backend import Backend
from featurestore.storage.build import save_plan
from featurestore.storage.draft import DraftBackend, share
from featurestore.storage.files import StoredFile
from featurestore.storage.manifest import Manifest, Pin, Snapshot
from featurestore.storage.registry.builds import BuildEntry

_PINNED = re.compile(r".+@[0-9a-f]+")


@surviving_gc
def commit(draft: DraftBackend, references: Sequence[str], message: str) -> tuple[Registration, list[str]]:
    """What was registered in the parent, and the ids of the builds that it gained."""
    if not references:
        raise DefinitionError('name what to commit, as in `draft.commit("churn")`.')
    draft.follow()
    parent, versions = draft.parent, draft.registry.versions
    keys = [versions.find(reference).key for reference in references]
    heads = heads_behind(draft, Graph(versions.upstream(keys)), keys)
    _refuse_doubtful(draft, heads)
    definitions = [Recorded(head) for head in heads.values()]
    builds = [entry for key in keys for entry in draft.registry.builds.of_set(key)]
    builds = [entry for entry in builds if not parent.registry.builds.get(entry.id)]
    with start_job(parent) as job:
        frames = [Snapshot(**head.location["snapshot"]) for head in heads.values() if "snapshot" in head.location]
        _stage(job, draft, [file for snapshot in frames for file in snapshot.stored_files()])
        _refuse_other_versions(register_in(job, definitions, message, dry_run=True), heads)
        registration = register_in(job, definitions, message)
        added = [entry.id for entry in builds if _hand_over(job, draft, entry)]
    register(draft, definitions, message, (), dry_run=False)  # an earlier idea is now current there too
    for key in keys:
        if (id := draft.checked_out(key)) and (entry := parent.registry.builds.get(id)):
            parent.check_out(entry)
    return registration, added


def heads_behind(backend: Backend, graph: Graph, keys: Sequence[Key]) -> dict[Key, Head]:
    """The definitions that give the versions `keys` when they are registered. Pinned inputs need none."""
    current = {head.version.key[:2]: head for head in backend.registry.versions.heads()}
    found, pending = dict[Key, Head](), list(keys)
    while pending:
        if (key := pending.pop()) in found:
            continue
        version = graph[key]
        head = current.get(key[:2]) or Head(version, version.settings, {}, {})
        found[key] = head if head.version.key == key else replace(head, version=version, settings=version.settings)
        links = version.links.items()
        pending += [link.key for text, link in links if link.key.kind == "source" or not _PINNED.fullmatch(text)]
    return {key: found[key] for key in graph.closure(keys) if key in found}


def _refuse_doubtful(draft: DraftBackend, heads: dict[Key, Head]) -> None:
    """A commit must not undo, unasked, what someone else has done in the parent."""
    names, theirs = [key[:2] for key in heads], draft.parent.registry.versions
    current = {head.version.key for head in (*draft.registry.versions.heads(), *theirs.heads())}
    for replaced in theirs.stored(heads.keys() - current):
        raise DefinitionError(
            f"that needs {replaced.key.kind} {replaced}, which the store has since replaced. "
            "Register your ideas in the draft again, so that they read today's version."
        )
    for key in heads:
        if key[:2] in draft.conflicts:
            raise DefinitionError(
                f"{key.kind} '{key.name}' has been changed in the store since this draft changed it. "
                "Look at that change, and then register yours in the store itself or in a new draft."
            )
        if names.count(key[:2]) > 1:
            versions = listed(head.version for other, head in heads.items() if other[:2] == key[:2])
            raise DefinitionError(f"that needs {versions} at once. Commit one set at a time.")


def _refuse_other_versions(would_be: Registration, heads: dict[Key, Head]) -> None:
    """What is committed must be what was tried."""
    hashes = {(change.kind, change.name): change.hash for change in would_be.changes}
    for key, head in heads.items():
        if hashes[key[:2]] != key.hash:
            raise DefinitionError(
                f"{key.kind} {head.version} would be another version in the store than in the draft: its code, its "
                "columns or a version that it pins differ there. Register it in the draft again, and pin only "
                "versions that the store has."
            )


def _stage(job: Job, draft: DraftBackend, files: Iterable[StoredFile]) -> None:
    """Offer the parent those of the draft's files that it lacks."""
    for file in files:
        if not job.staging.has(file):
            area, _, name = file.path.partition("/")
            share(draft.files.path(file), path := job.staging.new_path(name.partition(".")[2]), draft.files.checksums)
            job.staging.add(area, path, file.sha256)  # type: ignore[arg-type]


def _hand_over(job: Job, draft: DraftBackend, entry: BuildEntry) -> bool:
    """Publish one of the draft's builds in the parent. False if another process has published it first."""
    registry = job.backend.registry
    manifest = _renumbered(job, draft, entry)
    _stage(job, draft, manifest.files())
    file = job.staging.add_json("manifests", manifest.model_dump_json(indent=1))
    built = next(event for event in draft.registry.events.about([entry.id]) if event.action == "built")
    event = replace(built, version=manifest.set.version, details=built.details | {"manifest": file.sha256})
    with job.committing(manifest.files()):
        if registry.builds.get(entry.id):
            return False
        registry.builds.add(replace(entry, manifest=file.model_dump()), draft.results_of(entry.id))
        registry.events.append([event])
    return True


def _renumbered(job: Job, draft: DraftBackend, entry: BuildEntry) -> Manifest:
    """A build's manifest and plan, with the parent's numbers: the draft's twentieth version may be its second."""
    build = draft.open(entry)
    numbers = {each.key[1:]: each.number for each in job.backend.registry.versions.upstream([entry.set])}

    def pin(old: Pin) -> Pin:
        return old.model_copy(update={"version": numbers[old.name, old.hash]})

    manifest, plan = build.manifest, build.plan
    steps = tuple(replace(step, version=numbers[step.name, step.hash]) for step in plan.steps)
    sources = {short: read.model_copy(update={"source": pin(read.source)}) for short, read in manifest.sources.items()}
    changes = {"set": pin(manifest.set), "features": tuple(map(pin, manifest.features)), "sources": sources}
    return manifest.model_copy(update=changes | {"plan": save_plan(replace(plan, steps=steps), job.staging)[0]})
