"""What differs between two versions or two builds, and why."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from featurestore.audit.alignment import Pairs
from featurestore.audit.changes import differences, inherited_changes, parameter_pairs, setting_changes, with_split
from featurestore.audit.trail import builds_using, last_used
from featurestore.audit.values import compare_values
from featurestore.build.replay import Replay, replaying
from featurestore.definitions.version import Key, Version
from featurestore.errors import DefinitionError, NotFoundError
from featurestore.expr.nodes import Column
from featurestore.expr.plan import Step, upstream
from featurestore.storage.backend import Backend
from featurestore.storage.manifest import Manifest
from featurestore.storage.registry.builds import BuildEntry

# Of one feature's fitted parameters, only so many are listed. All the changes are counted.
_MOST_PARAMETERS = 1_000


def diff(backend: Backend, a: str, b: str) -> dict[str, Any]:
    registry = backend.registry
    entries: Sequence[BuildEntry] = ()
    if of_builds := any(map(registry.builds.get, (a, b))):
        entries = backend.find_build(a), backend.find_build(b)
        before, after = (registry.versions.stored([entry.set])[0] for entry in entries)
    else:
        before, after = registry.versions.find(a), registry.versions.find(b)
        if before.key.kind != after.key.kind:
            raise NotFoundError(
                f"{before} is a {before.key.kind} and {after} a {after.key.kind}. Name two of one kind."
            )
        entries = _nearest_builds(backend, before.key, after.key)
    versions = {version.key: version for version in registry.versions.upstream([before.key, after.key])}
    found = {
        "kind": "build" if of_builds else after.key.kind,
        "before": {**before.key._asdict(), "version": before.number},
        "after": {**after.key._asdict(), "version": after.number},
        "settings": setting_changes(with_split(before, versions), with_split(after, versions)),
        "inherited": inherited_changes(versions, before, after),
    }
    if not entries:
        return found | {"builds": None}
    with replaying(backend, backend.open(entries[0])) as old, replaying(backend, backend.open(entries[1])) as new:
        return found | _of_builds(old, new, before, after, {key.name for key in versions if key.kind == "source"})


def _nearest_builds(backend: Backend, before: Key, after: Key) -> Sequence[BuildEntry]:
    """The last-used builds that hold them, of one set if possible."""
    using = builds_using(backend.registry, [before, after])
    pairs = list(product(last_used(using.get(before, [])), last_used(using.get(after, []))))
    return max(pairs, key=lambda p: (p[0].set.name == p[1].set.name, p[1].used_at, p[0].used_at)) if pairs else ()


def _of_builds(old: Replay, new: Replay, before: Version, after: Version, sources: set[str]) -> dict[str, Any]:
    a, b = old.manifest, new.manifest
    data = [change for change in _changed_data(a, b) if change["source"] in {*sources, new.plan.source}]
    old_steps, old_columns = _scope(old, before.key, after.key)
    new_steps, new_columns = _scope(new, after.key, after.key)
    pairs = {name: (old_columns[name], each) for name, each in new_columns.items() if name in old_columns}
    holds = {
        "definition": _is_redefined(old, new) or (after.key.kind != "set" and before.key.hash != after.key.hash),
        "data": data,
        "split": old.layout.split != new.layout.split,
        "engine": a.engine != b.engine,
    }
    return {
        "builds": {"before": _summary(a), "after": _summary(b)},
        "causes": [cause for cause, held in holds.items() if held],
        "data": data,
        "choices": differences(a.choices, b.choices),
        "environment": differences({"engine": a.engine, **a.libraries}, {"engine": b.engine, **b.libraries}),
        "parameters": list(_parameters(old_steps, new_steps)),
        "columns_added": [name for name in new_columns if name not in pairs],
        "columns_removed": [name for name in old_columns if name not in pairs],
        "values": _values(old, new, pairs),
    }


def _summary(manifest: Manifest) -> dict[str, Any]:
    fields = manifest.model_dump(include={"created_at", "rows", "row_changes"})
    return {"build": manifest.id, "set": str(manifest.set), **fields}


def _is_redefined(old: Replay, new: Replay) -> bool:
    """Whether the sets differ in more than their split."""
    a, b = old.layout, new.layout
    if a.key == b.key or a.split == b.split:
        return a.key != b.key
    shared = a.version.links.keys() & b.version.links.keys()
    edited = any(change["name"].partition(".")[0] != "split" for change in setting_changes(a.version, b.version))
    return edited or any(a.link(text) != b.link(text) for text in shared)


def _changed_data(before: Manifest, after: Manifest) -> Iterator[dict[str, Any]]:
    """The sources whose files differ. Reading the same files in another way is a change of definition."""
    old, new = ({read.source.name: read.snapshot for read in each.sources.values()} for each in (before, after))
    for name in (name for name in new if name in old):
        a, b = ([(part.origin, part.origin_sha256) for part in each[name].files] for each in (old, new))
        if [digest for _, digest in a] != [digest for _, digest in b]:
            was, now = dict(a), dict(b)
            yield {
                "source": name,
                "rows": {"before": old[name].rows, "after": new[name].rows},
                "files_added": [file for file in now if file not in was],
                "files_removed": [file for file in was if file not in now],
                "files_edited": [file for file in now if was.get(file, now[file]) != now[file]],
            }


def _scope(replay: Replay, key: Key, named: Key) -> tuple[dict[str, Step], dict[str, Column]]:
    """The steps and columns that concern `key`. A feature takes the name of `named`, so that two can be paired."""
    plan = replay.plan
    steps = [step for step in plan.steps if step.kind == "feature"]
    if key.kind != "feature":
        return {step.name: step for step in steps}, plan.keep | plan.features | plan.label
    own = next(step for step in steps if (step.name, step.hash) == key[1:])
    columns = {named.name + output.name.removeprefix(key.name): output.column for output in own.outputs}
    reads = upstream(columns.values(), plan.definitions(new_rows=True))
    behind = {step.name: step for step in steps if step is not own and any(out.id in reads for out in step.outputs)}
    return behind | {named.name: own}, columns if replay.has(columns.values()) else {}


def _parameters(before: Mapping[str, Step], after: Mapping[str, Step]) -> Iterator[dict[str, Any]]:
    for name in (name for name in after if name in before):
        listed: list[dict[str, Any]] = []
        changed = 0
        for pair in parameter_pairs(before[name], after[name]):
            changed += pair["changed"]
            listed += [pair] if len(listed) < _MOST_PARAMETERS else []
        if listed:
            versions = {"before": before[name].version, "after": after[name].version}
            yield {"feature": name, **versions, "changed": changed, "parameters": listed}


def _values(old: Replay, new: Replay, pairs: Pairs) -> dict[str, Any]:
    try:
        return compare_values(old, new, pairs)
    except DefinitionError as error:  # a column that is not stored needs a user's function that has changed
        return {"matched_by": None, "keys": [], "rows": None, "columns": [], "not_compared": str(error)}
