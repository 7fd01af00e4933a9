"""What differs between two versions or two builds, and why: their settings, data, fitted parameters and values."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.audit.changes import inherited_changes, parameter_pairs, with_split
from featurestore.audit.distributions import Population, compare_distributions, is_categorical
from featurestore.audit.events import build_order, builds_using, latest_builds
from featurestore.audit.source_rows import plain_value
from featurestore.build.replay import COLUMNS_AT_ONCE, POSITION, SIDE, Replay, replaying
from featurestore.definitions.changes import differences, setting_changes
from featurestore.definitions.version import Key, Version
from featurestore.engine.local import OUT
from featurestore.engine.resources import Resources
from featurestore.engine.streams import differing, in_step, spool
from featurestore.errors import DefinitionError, NotFoundError
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import NUMERIC, Column
from featurestore.expr.plan import ROW, SPLIT, Step, upstream
from featurestore.results import Diff
from featurestore.storage.backend import Backend
from featurestore.storage.build import Locate
from featurestore.storage.manifest import Manifest
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.database import chunks

# By name, a column of each of two builds.
Pairs = Mapping[str, tuple[Column, Column]]
_BY_POSITION = {ROW: (POSITION, POSITION)}
_HAS_NO_REPEATS = (
    "SELECT (SELECT count(*) FROM (SELECT DISTINCT * FROM read_parquet($1))) = count(*) FROM read_parquet($1)"
)
_BATCH_ROWS = 2**16
# A batch of the rows that both builds have: the columns before, those after, and the rows' positions after.
Matched = tuple[list[pa.ChunkedArray], list[pa.ChunkedArray], pa.ChunkedArray]
# Of one feature's fitted parameters, only so many are listed. All the changes are counted.
_MOST_PARAMETERS = 1_000


def diff(backend: Backend, a: str, b: str) -> Diff:
    """Compare two versions of one kind or, if either reference is a build's id, two builds."""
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
        return Diff(found, builds=None)
    with replaying(backend, backend.open(entries[0])) as old, replaying(backend, backend.open(entries[1])) as new:
        sources = {key.name for key in versions if key.kind == "source"}
        return Diff(found | _of_builds(old, new, before, after, sources))


def _nearest_builds(backend: Backend, before: Key, after: Key) -> Sequence[BuildEntry]:
    """The latest build that holds each version, of one set if possible. It is empty unless both have been built."""
    using, order = builds_using(backend.registry, [before, after]), build_order(backend)
    pairs = list(product(latest_builds(using.get(before, []), order), latest_builds(using.get(after, []), order)))
    return max(pairs, key=lambda p: (p[0].set.name == p[1].set.name, order(p[1]), order(p[0]))) if pairs else ()


def _of_builds(old: Replay, new: Replay, before: Version, after: Version, sources: set[str]) -> dict[str, Any]:
    a, b = old.manifest, new.manifest
    data = [
        change for change in _changed_data(a, b, new.build.locate) if change["source"] in {*sources, new.plan.source}
    ]
    old_steps, old_columns = _scope(old, before.key, after.key)
    new_steps, new_columns = _scope(new, after.key, after.key)
    pairs = {name: (old_columns[name], each) for name, each in new_columns.items() if name in old_columns}
    holds = {
        "definition": _is_redefined(old, new) or (after.key.kind != "set" and before.key.hash != after.key.hash),
        "data": data,
        "split": old.layout.split != new.layout.split,
        "as_of": a.as_of != b.as_of,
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
    fields = manifest.model_dump(mode="json", include={"created_at", "as_of", "rows", "row_changes"})
    return {"build": manifest.id, "set": str(manifest.set), **fields}


def _is_redefined(old: Replay, new: Replay) -> bool:
    """Whether the sets differ in more than their split."""
    a, b = old.layout, new.layout
    if a.key == b.key or a.split == b.split:
        return a.key != b.key
    shared = a.version.links.keys() & b.version.links.keys()
    edited = any(change["name"].partition(".")[0] != "split" for change in setting_changes(a.version, b.version))
    return edited or any(a.link(text) != b.link(text) for text in shared)


def _changed_data(before: Manifest, after: Manifest, locate: Locate) -> Iterator[dict[str, Any]]:
    """The sources whose files differ. Reading the same files in another way is a change of definition."""
    old, new = ({read.source.name: read.snapshot for read in each.sources.values()} for each in (before, after))
    for name in (name for name in new if name in old):
        a, b = ([(file.name, file.sha256) for file in each[name].origins(locate)] for each in (old, new))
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
        return _compare_values(old, new, pairs)
    except DefinitionError as error:  # a column that is not stored needs a user's function that has changed
        return {"matched_by": None, "keys": [], "rows": None, "columns": [], "not_compared": str(error)}


def _matching_keys(before: Replay, after: Replay) -> Pairs:
    """The columns that tell which row of one build is which row of the other. It is empty if none do."""
    if _share_files(before, after):
        return _BY_POSITION
    return _identifiers(before, after) or (_BY_POSITION if _keep_their_order(before, after) else {})


def _share_files(before: Replay, after: Replay) -> bool:
    """Whether one source begins with all the files of the other. One workbook can hold several tables."""
    sheets = {side.job.graph[side.layout.source].settings.get("sheet") for side in (before, after)}
    files = zip(*(side.snapshot.origins(side.build.locate) for side in (before, after)), strict=False)
    return len(sheets) == 1 and all((a.sha256, a.rows) == (b.sha256, b.rows) for a, b in files)


def _identifiers(before: Replay, after: Replay) -> Pairs:
    """The raw columns that both keep, if together they tell every row from the others."""
    keys = {
        name: (old, new)
        for name, old in before.plan.keep.items()
        if (new := after.plan.keep.get(name)) and new.type == old.type and old.id in before.plan.raw
    }
    sides = (
        replay.read({name: pair[side] for name, pair in keys.items()}) for side, replay in enumerate((before, after))
    )
    return keys if keys and all(_are_distinct(rows, after.job.resources) for rows in sides) else {}


def _keep_their_order(before: Replay, after: Replay) -> bool:
    """Whether rows were only appended or corrected: most columns stayed in place, and they tell the rows apart."""
    names = [name for name, type in before.snapshot.columns.items() if after.snapshot.columns.get(name) == type]
    edited: set[str] = set()
    for a, b in in_step(_raw_rows(before, names), _raw_rows(after, names)):
        edited.update(name for name in names if name not in edited and differing(a[name], b[name]).any())
        if 2 * len(edited) > len(names):
            return False
    steady = [name for name in names if name not in edited]
    return bool(steady) and (not edited or _are_distinct(_raw_rows(before, steady), before.job.resources))


def _raw_rows(replay: Replay, names: Sequence[str]) -> Iterator[pa.Table]:
    source = replay.layout.source
    for _, batch in replay.job.frame_of(source).scan([f"{source.short}.{name}" for name in names]):
        yield batch.rename_columns(names)


def _are_distinct(tables: Iterable[pa.Table], resources: Resources) -> bool:
    path = spool(tables, resources)
    ((distinct,),) = resources.cursor.execute(_HAS_NO_REPEATS, [str(path)]).fetchall()
    path.unlink()
    return bool(distinct)


def _compare_values(before: Replay, after: Replay, pairs: Pairs) -> dict[str, Any]:
    """Compare values row by row, matched by `position` or by `keep` columns. Failing both, compare distributions."""
    if not (keys := _matching_keys(before, after)):
        return {"matched_by": None, "keys": [], "rows": None, "columns": _as_distributions(before, after, pairs)}
    how = {"matched_by": "position", "keys": []} if ROW in keys else {"matched_by": "keep", "keys": list(keys)}
    return how | _row_by_row(before, after, keys, pairs)


def _numbered(prefix: str, pairs: Pairs, side: int) -> dict[str, Column]:
    """One side's columns under numbered names, so that no name of a user's appears in a query."""
    return {f"{prefix}{number}": pair[side] for number, pair in enumerate(pairs.values())}


@dataclass
class _ColumnChanges:
    """The changes to one column, so far."""

    is_number: bool
    counts: Counter[str] = field(default_factory=Counter)
    total: float = 0.0
    largest: float = 0.0
    example: tuple[int, dict[str, Any]] | None = None

    def add(self, a: pa.ChunkedArray, b: pa.ChunkedArray, positions: pa.ChunkedArray) -> None:
        if not (changed := differing(a, b)).any():
            return
        a, b, rows = a.filter(changed), b.filter(changed), positions.filter(changed).to_numpy()
        self.counts.update(changed=len(a), became_missing=b.null_count, became_known=a.null_count)
        if self.is_number:
            gaps = np.nan_to_num(np.abs(conform(b, "float").to_numpy() - conform(a, "float").to_numpy()))
            self.total, self.largest = self.total + float(gaps.sum()), max(self.largest, float(gaps.max()))
        first = int(rows.argmin())
        if not self.example or rows[first] < self.example[0]:
            self.example = rows[first], {"before": plain_value(a[first:]), "after": plain_value(b[first:])}

    def summary(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in ("changed", "became_missing", "became_known")}
        measured = self.is_number and counts["changed"] - counts["became_missing"] - counts["became_known"]
        return counts | {
            "mean_change": self.total / measured if measured else None,
            "largest_change": self.largest if measured else None,
            "example": self.example and self.example[1],
        }


def _row_by_row(before: Replay, after: Replay, keys: Pairs, pairs: Pairs) -> dict[str, Any]:
    changes = {name: _ColumnChanges(all(each.type in NUMERIC for each in pair)) for name, pair in pairs.items()}
    join = _by_position if ROW in keys else partial(_by_keys, keys=keys)
    matched, moved = _count_by_position(before, after) if ROW in keys else _count_by_keys(before, after, keys)
    # Columns with one key hold the same values.
    hashes = [{each.id: each.key for each in side.manifest.columns} for side in (before, after)]
    unsure = [name for name, (a, b) in pairs.items() if hashes[0].get(a.id, 0) != hashes[1].get(b.id, 1)]
    for names in chunks(unsure, COLUMNS_AT_ONCE):
        for old, new, positions in join(before, after, {name: pairs[name] for name in names}):
            for name, a, b in zip(names, old, new, strict=True):
                changes[name].add(a, b, positions)
    return {
        "rows": {"matched": matched, "removed": before.size - matched, "added": after.size - matched, "moved": moved},
        "columns": [{"name": name, **column.summary()} for name, column in changes.items()],
    }


def _count_by_position(before: Replay, after: Replay) -> tuple[int, int]:
    """How many rows both have, and how many of those are in another split."""
    a, b = before.splits[: len(after.splits)], after.splits[: len(before.splits)]
    both = (a != OUT) & (b != OUT)
    return int(np.count_nonzero(both)), int(np.count_nonzero(both & (a != b)))


def _count_by_keys(before: Replay, after: Replay, keys: Pairs) -> tuple[int, int]:
    matched = moved = 0
    for (old,), (new,), _ in _by_keys(before, after, {SPLIT: (SIDE, SIDE)}, keys):
        matched, moved = matched + len(old), moved + int(np.count_nonzero(differing(old, new)))
    return matched, moved


def _by_position(before: Replay, after: Replay, pairs: Pairs) -> Iterator[Matched]:
    """Pair the rows by their position in the source. Both builds are in that order, so no join is needed."""
    a, b = before.rows_in(), after.rows_in()
    shared = min(len(a), len(b))
    a[:shared] = b[:shared] = a[:shared] & b[:shared]
    a[shared:] = b[shared:] = False
    olds, news = _numbered("c", pairs, 0), _numbered("c", pairs, 1)
    for old, new in in_step(before.read(olds, a), after.read(news | {"position": POSITION}, b)):
        yield [old[name] for name in olds], [new[name] for name in news], new["position"]


def _by_keys(before: Replay, after: Replay, pairs: Pairs, keys: Pairs) -> Iterator[Matched]:
    resources = after.job.resources
    paths = [
        spool(replay.read({"position": POSITION} | _numbered("k", keys, side) | _numbered("c", pairs, side)), resources)
        for side, replay in enumerate((before, after))
    ]
    chosen = ", ".join(f"{side}.c{number}" for side in "ab" for number in range(len(pairs)))
    same = " AND ".join(f"a.k{number} IS NOT DISTINCT FROM b.k{number}" for number in range(len(keys)))
    query = f"SELECT {chosen}, b.position FROM read_parquet($1) a JOIN read_parquet($2) b ON {same}"
    with resources.new_cursor() as cursor:
        for batch in cursor.sql(query, params=list(map(str, paths))).to_arrow_reader(_BATCH_ROWS):
            columns = [pa.chunked_array([values]) for values in batch.columns]
            yield columns[: len(pairs)], columns[len(pairs) : -1], columns[-1]
    for path in paths:
        path.unlink()


def _as_distributions(before: Replay, after: Replay, pairs: Pairs) -> list[dict[str, Any]]:
    def population(replay: Replay, side: int) -> Population:
        return Population(lambda names: replay.read({name: pairs[name][side] for name in names}), replay.size)

    categorical = {name: is_categorical(*pair) for name, pair in pairs.items()}
    found = compare_distributions(population(before, 0), population(after, 1), categorical, after.job.resources)
    return [{"name": name, **measures} for name, measures in found.items()]
