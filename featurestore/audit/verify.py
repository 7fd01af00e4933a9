"""Making a build again, and saying where the result differs from what is stored."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

import numpy as np
import pyarrow as pa

from featurestore.audit.changes import close, parameter_pairs
from featurestore.build.fit import fit
from featurestore.build.replay import POSITION, SIDE, Replay, replaying
from featurestore.definitions.changes import differences
from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.hashes import version_hash
from featurestore.definitions.version import KINDS, Head, Version
from featurestore.deployment.online.publications import damaged_publications
from featurestore.engine.streams import differing, in_step
from featurestore.errors import DefinitionError, FeatureStoreError, StoreError, counted, listed
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC, Plan, Step
from featurestore.results import Finding, Verification
from featurestore.storage.backend import Backend
from featurestore.storage.erasures import BEGUN, FINISHED, REWRITTEN
from featurestore.storage.files import StoredFile
from featurestore.storage.locations import code_folders
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event
from featurestore.threads import ThreadBudget
from featurestore.transforms.base import Transform
from featurestore.transforms.catalogue import find_transform

# Says what is wrong with a stored file, if anything is.
Inspect = Callable[[StoredFile], str | None]
_LOST = "The log may have lost its last events."
_EARLIER_RELEASE = (
    "an earlier release built it, and fixes have changed what a fit gives, so it is checked against its stored plan."
)
_ERASED = "rows have been erased from it, and its fits had seen them, so it is checked against its stored plan."


class NotChecked(Finding):
    """A check that could not be made. Any other finding is damage."""


def verify(backend: Backend, entry: BuildEntry | None = None) -> Verification:
    """Check one build and the definitions behind it, or all of them. The log is always checked whole."""
    try:
        return _verify(backend, entry)
    except StoreError as error:  # a store that cannot be read is itself the finding
        problems = [_problem("the store", "store", str(error))]
        return Verification(
            ok=False, problems=problems, not_checked=[], builds=[], files=0, versions=0, events=0, chain=None
        )


def _verify(backend: Backend, entry: BuildEntry | None) -> Verification:
    registry = backend.registry
    # A writer that commits between two of these reads would look like a log that lost its end.
    while True:
        events = registry.events.all()
        versions, heads, entries = registry.versions.history(), registry.versions.heads(), registry.builds.all()
        if registry.events.last() == (events[-1] if events else None):
            break
    used = registry.versions.upstream([entry.set]) if entry else versions
    findings = [
        *_check_chain(events),
        *_check_versions(events, versions),
        *_check_heads(events, heads),
        *_check_builds(events, entries),
        *_check_erasures(backend, events),
        *_check_hashes(backend, used),
    ]
    altered = {finding.subject for finding in findings if finding.check == "definition" and _is_damage(finding)}
    inspect, chosen = cache(backend.files.inspect), [entry] if entry else entries
    for done, each in enumerate(chosen):
        backend.progress(f"Verifying {each.id}", done, len(chosen))
        is_defined = not altered or altered.isdisjoint(
            f"{v.key.kind} {v}" for v in registry.versions.upstream([each.set])
        )
        findings += _check_build(backend, each, inspect, is_defined=is_defined)
    damaged = damaged_publications(backend, entry.set.name if entry else None)
    findings += [_problem(f"the publication of {name}", "online", why) for name, why in damaged]
    problems = [finding for finding in findings if _is_damage(finding)]
    return Verification(
        ok=not problems,
        problems=problems,
        not_checked=[finding for finding in findings if not _is_damage(finding)],
        builds=[{"build": each.id, "set": each.set.name, "version": each.version} for each in chosen],
        files=inspect.cache_info().currsize,
        versions=len(used),
        events=len(events),
        chain=events[-1].chain if events else None,
    )


def _problem(subject: str, check: str, message: str) -> Finding:
    return Finding(subject=subject, check=check, message=message)


def _is_damage(finding: Finding) -> bool:
    return not isinstance(finding, NotChecked)


def _check_build(backend: Backend, entry: BuildEntry, inspect: Inspect, *, is_defined: bool) -> Iterator[Finding]:
    """Check a build's files, then its values, then its fits."""
    build, subject = backend.open(entry), f"build {entry.id}"
    problem, not_checked = partial(_problem, subject), partial(NotChecked, subject=subject)
    files = [build.manifest_file] if inspect(build.manifest_file) else build.manifest.files()
    # A bucket's files are also copied and noted, which is work for one thread.
    with ThreadBudget(1 if backend.files.bucket else backend.settings.threads) as budget:
        states = zip(files, budget.map(inspect, files), strict=True)
    faults = [problem("files", f"the file {file.path} is {state}.") for file, state in states if state]
    yield from faults
    if faults or not is_defined:
        yield not_checked(check="values", message="they cannot be computed until its files and definitions are whole.")
        return
    manifest = build.manifest
    if (manifest.id, manifest.set.hash, manifest.rows) != (entry.id, entry.set.hash, entry.rows):
        yield problem("files", "the registry and its manifest disagree about its id, its set or its rows.")
    checks = {"values": _check_values, "fits": _check_fits}
    if not manifest.is_current:
        del checks["fits"]
        yield not_checked(check="fits", message=_EARLIER_RELEASE)
    elif manifest.erased:
        del checks["fits"]
        yield not_checked(check="fits", message=_ERASED)
    if manifest.erased and SYNTHETIC in manifest.names("bookkeeping"):
        del checks["values"]
        yield not_checked(check="values", message="rows have been erased, so it cannot be resampled as it was.")
    with replaying(backend, build) as replay:
        for name, check in checks.items():
            try:
                yield from (problem(name, message) for message in check(replay))
            except DefinitionError as error:  # code that has changed, or gone, says nothing against what it computed
                yield not_checked(check=name, message=str(error))
            except FeatureStoreError as error:
                yield problem(name, str(error))


def _check_chain(events: Sequence[Event]) -> Iterator[Finding]:
    """Check each event's hash against the stored hash before it, so that one edit is blamed on one event."""
    sequence, chain = 0, ""
    for event in events:
        if event.sequence > sequence + 1:
            first, last = sequence + 1, event.sequence - 1
            gap = f"event {first} is" if first == last else f"events {first} to {last} are"
            yield _problem("audit log", "log", f"{gap} missing.")
        elif event.chained_to(chain) != event.chain:
            what = f"event {event.sequence} ({event.action} {event.kind} {event.name})"
            yield _problem("audit log", "log", f"{what} is not as it was written, or the event before it was replaced.")
        sequence, chain = event.sequence, event.chain


def _check_versions(events: Sequence[Event], versions: Sequence[Version]) -> Iterator[Finding]:
    logged = {(each.kind, each.name, each.hash, each.version): each for each in events if each.kind in KINDS}
    held = {(*version.key, version.number): version for version in versions}
    for fields, version in held.items():
        if fields not in logged:
            yield _problem(f"{version.key.kind} {version}", "log", f"no event records this version. {_LOST}")
    for fields, event in logged.items():
        if fields not in held:
            subject = f"{event.kind} {event.name}@{event.version}"
            yield _problem(subject, "log", f"event {event.sequence} records this version, but the registry lacks it.")


def _check_heads(events: Sequence[Event], heads: Sequence[Head]) -> Iterator[Finding]:
    latest = {(event.kind, event.name): event for event in events if event.kind in KINDS}
    for head in heads:
        key = head.version.key
        if (event := latest.pop(key[:2], None)) and (difference := _head_difference(head, event)):
            message = f"{difference}, unlike in its last event, number {event.sequence}. {_LOST}"
            yield _problem(f"{key.kind} {key.name}", "log", message)
    for kind, name in latest:
        yield _problem(f"{kind} {name}", "log", "the log records it, but it has no current version.")


def _check_builds(events: Sequence[Event], entries: Sequence[BuildEntry]) -> Iterator[Finding]:
    latest = {each.name: each for each in events if each.kind == "build" and each.action in ("built", "deleted")}
    built = {id: event for id, event in latest.items() if event.action == "built"}
    for each in (each for each in events if each.action == REWRITTEN):
        if (event := built.get(each.name)) and event.sequence < each.sequence:
            built[each.name] = each  # the redirect to its new manifest
    for entry in entries:
        subject = f"build {entry.id}"
        if not (event := built.pop(entry.id, None)):
            yield _problem(subject, "log", f"no event records that it was built. {_LOST}")
        elif event.details.get("manifest", "") not in entry.manifest["path"] or event.hash != entry.set.hash:
            yield _problem(
                subject, "log", f"its manifest or its set is not the one that event {event.sequence} records."
            )
    for id, event in built.items():
        yield _problem(
            f"build {id}", "log", f"event {event.sequence} records it, but it is gone with no event to say so."
        )


def _check_erasures(backend: Backend, events: Sequence[Event]) -> Iterator[Finding]:
    finished = {event.details["erasure"] for event in events if event.action == FINISHED}
    for event in (event for event in events if event.action == BEGUN):
        subject, record = f"erasure {event.details['erasure']} of source {event.name}", event.details["record"]
        if event.details["erasure"] not in finished:
            yield _problem(subject, "log", f"it began at {event.at}, and has not finished. Run that `erase` again.")
        if fault := backend.files.inspect(StoredFile(**record)):
            yield _problem(subject, "files", f"the file {record['path']} is {fault}.")


def _head_difference(head: Head, event: Event) -> str | None:
    if event.hash != head.version.key.hash:
        return f"its current version is {head.version.number}"
    if head.archived != (event.action == "archived"):
        return "it is archived" if head.archived else "it is not archived"
    edited = [
        name for name in ("description", "owner", "tags") if (head.about.get(name) or None) != event.details.get(name)
    ]
    return f"it has another `{edited[0]}`" if edited and not head.archived else None


def _check_hashes(backend: Backend, versions: Sequence[Version]) -> Iterator[Finding]:
    for version in versions:
        subject = f"{version.key.kind} {version}"
        try:
            if version.key.kind == "feature" and (reason := _why_not_hashable(backend, version)):
                yield NotChecked(subject=subject, check="definition", message=reason)
            elif version_hash(version.key.kind, version.key.name, version.body) != version.key.hash:
                yield _problem(subject, "definition", "its stored settings or inputs no longer give its hash.")
        except (FeatureStoreError, LookupError, TypeError) as error:
            yield _problem(subject, "definition", f"its stored definition cannot be read: {error}")


def _why_not_hashable(backend: Backend, version: Version) -> str | None:
    """Why a feature's hash cannot be computed again, if it cannot: that needs the very code that made it."""
    name = version.settings["transform"]
    has_module, folder = "function" in version.settings, code_folders(backend, [version]).get(version.key.name)
    try:
        transform = find_transform(name)
        is_plain = not has_module and transform.fingerprint is Transform.fingerprint
        parsed = None if is_plain else FeatureSettings.parse(version.settings, folder)
        recorded = version.body["revision"]
        is_same = parsed.transform.has_fingerprint(recorded) if parsed else transform.revision == recorded
    except FeatureStoreError as error:
        return f"its code is not at hand: {error}"
    return None if is_same else f"the code of {name} has changed since it was registered."


def _check_values(replay: Replay) -> Iterator[str]:
    """Run the stored plan on the snapshots, and say where the stored values differ from the result."""
    plan, expected = replay.plan, sum(replay.manifest.rows.values())
    wrong, examples, done = Counter[str](), dict[str, str](), 0
    names = [column.name for column in replay.manifest.columns]
    for stored, fresh in in_step(map(pa.table, replay.table.batches(columns=names)), _computed(replay, plan)):
        for name in names:
            if len(rows := np.flatnonzero(differing(stored[name], fresh[name]))):
                wrong[name] += len(rows)
                was, now = (table[name][rows[0]].as_py() for table in (stored, fresh))
                examples.setdefault(name, f"row {done + rows[0]} holds {was!r:.60} and should hold {now!r:.60}")
        done += stored.num_rows
    if done != expected:
        yield f"it should have {counted(expected, 'row')}, but only {done:,} could be compared."
    for name, count in wrong.items():
        yield f"column '{name}' differs in {counted(count, 'row')} from what its plan gives: {examples[name]}."


def _check_fits(replay: Replay) -> Iterator[str]:
    """Choose the rows and fit every feature again, with nothing taken from any build, and say what differs."""
    fitted = fit(replay.job, replay.layout)
    if moved := int(np.count_nonzero(fitted.local.splits != replay.splits)):
        yield f"its definition now puts {counted(moved, 'row')} in another split, or in none."
    plan = fitted.plan
    refitted = {(step.name, step.hash): step for step in plan.steps}
    for step in replay.plan.steps:
        if step.kind == "feature" and (difference := _step_difference(step, refitted.get((step.name, step.hash)))):
            yield f"feature {step.name}@{step.version} {difference}."
    for change in differences(replay.manifest.choices, dict(fitted.choices)):
        if not close(change["before"], change["after"]):
            yield f"its {change['name']} is stored as {change['before']!r:.80}, but is now {change['after']!r:.80}."


def _computed(replay: Replay, plan: Plan) -> Iterator[pa.Table]:
    tables = replay.compute({SPLIT: SIDE, ROW: POSITION, **plan.keep, **plan.features, **plan.label})
    if not (settings := replay.layout.settings.resample):
        return tables
    from featurestore.build.resampling import resample

    return iter([resample(settings, plan, pa.concat_tables(tables))])


def _step_difference(stored: Step, fresh: Step | None) -> str | None:
    if fresh is None:
        return "is in its plan, but not in its definition"
    changed = (pair for pair in parameter_pairs(stored, fresh) if pair["changed"])
    if first := [f"{p['name']} from {p['before']!r:.60} to {p['after']!r:.60}" for p in islice(changed, 3)]:
        return f"gets other parameters from a new fit: {listed(first)}"
    names = [[output.name for output in step.outputs] for step in (stored, fresh)]
    return None if names[0] == names[1] else f"gets other columns from a new fit: {listed(names[1])}"
