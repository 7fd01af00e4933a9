"""Proving that a store holds what it says: its log, its definitions, its files, and each build's values and fits."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from featurestore.audit import logbook
from featurestore.audit.logbook import Finding
from featurestore.audit.rebuild import check_fits, check_values
from featurestore.audit.rehash import check_hashes
from featurestore.build.replay import replaying
from featurestore.engine.streams import map_ahead
from featurestore.errors import DefinitionError, FeatureStoreError
from featurestore.storage.backend import Backend
from featurestore.storage.files import StoredFile
from featurestore.storage.registry.builds import BuildEntry

Fault = Callable[[StoredFile], str | None]


def verify(backend: Backend, entry: BuildEntry | None = None) -> dict[str, Any]:
    """Of one build and the definitions behind it, or of all. The log is always checked whole."""
    registry = backend.registry
    # A writer that commits between two of these reads would look like a log that lost its end.
    while True:
        events = registry.events.all()
        versions, heads, entries = registry.versions.history(), registry.versions.heads(), registry.builds.all()
        if registry.events.last() == (events[-1] if events else None):
            break
    used = registry.versions.upstream([entry.set]) if entry else versions
    findings = [
        *logbook.check_chain(events),
        *logbook.check_versions(events, versions),
        *logbook.check_heads(events, heads),
        *logbook.check_builds(events, entries),
        *check_hashes(backend, used),
    ]
    altered = {finding.subject for finding in findings if finding.check == "definition" and finding.damage}
    fault, chosen = cache(backend.files.inspect), [entry] if entry else entries
    for done, each in enumerate(chosen):
        backend.progress(f"Verifying {each.id}", done, len(chosen))
        is_defined = not altered or altered.isdisjoint(
            f"{v.key.kind} {v}" for v in registry.versions.upstream([each.set])
        )
        findings += _check_build(backend, each, fault, is_defined=is_defined)
    problems = [finding for finding in findings if finding.damage]
    return {
        "ok": not problems,
        "problems": _plain(problems),
        "not_checked": _plain(finding for finding in findings if not finding.damage),
        "builds": [{"build": each.id, "set": each.set.name, "version": each.version} for each in chosen],
        "files": fault.cache_info().currsize,
        "versions": len(used),
        "events": len(events),
        "chain": events[-1].chain if events else None,
    }


def _check_build(backend: Backend, entry: BuildEntry, fault: Fault, *, is_defined: bool) -> Iterator[Finding]:
    build, finding = backend.open(entry), partial(Finding, f"build {entry.id}")
    files = [build.manifest_file] if fault(build.manifest_file) else list(dict.fromkeys(build.manifest.files()))
    # A bucket's files are also copied and noted, which is work for one thread.
    threads = 1 if backend.files.bucket else backend.settings.threads
    found = zip(files, map_ahead(fault, files, threads), strict=True)
    faults = [finding("files", f"the file {file.path} is {state}.") for file, state in found if state]
    yield from faults
    if faults or not is_defined:
        yield finding(
            "values", "they cannot be computed again until its files and definitions are whole.", damage=False
        )
        return
    manifest = build.manifest
    if (manifest.id, manifest.set.hash, manifest.rows) != (entry.id, entry.set.hash, entry.rows):
        yield finding("files", "the registry and its manifest disagree about its id, its set or its rows.")
    with replaying(backend, build) as replay:
        for name, check in (("values", check_values), ("fits", check_fits)):
            try:
                yield from (finding(name, message) for message in check(replay))
            except FeatureStoreError as error:
                # Code that has changed, or gone, says nothing against what it once computed.
                yield finding(name, str(error), damage=not isinstance(error, DefinitionError))


def _plain(findings: Iterable[Finding]) -> list[dict[str, str]]:
    return [{"subject": each.subject, "check": each.check, "message": each.message} for each in findings]
