"""Takes the snapshot of a source, reading and storing only what has changed since the last one.

Files are read in groups: a large file alone, or a pack of small ones. The memo holds each source's groups in one
entry. A group that it knows is not opened, and no reader is imported for it.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.errors import DataError, counted
from featurestore.hashing import content_hash
from featurestore.sources.finding import find_files
from featurestore.sources.inference import FileFacts, FileRules, Inference, infer, refuse_unknown_columns
from featurestore.sources.origins import (
    SMALL_BYTES,
    EachFile,
    UserFile,
    fetch_all,
    hash_all,
    holding_still,
    in_turn,
)
from featurestore.storage.erasures import ErasedKeys
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.locations import S3Path
from featurestore.storage.manifest import Origin, Snapshot, SnapshotFile

if TYPE_CHECKING:
    from featurestore.engine.resources import Resources
    from featurestore.sources.copies import Copier, Copy

# Raise it whenever the same bytes and settings would be read as other values. It is in every id and memo key.
REVISION = 2
_BYTES_WORTH_OVERLAP = 2**24
_FEWEST_IN_PACK = 8
_PACK_BYTES = 2**25  # a change to one of a pack's files has them all read again

logger = logging.getLogger("featurestore")


class Memo(Protocol):
    """JSON values that were worked out before, by key. Losing them costs only time and space."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


@dataclass
class _FileGroup:
    """Consecutive files that were read as one: what they showed, and the stored files that hold their rows."""

    origins: list[Origin]
    facts: FileFacts
    size: int = 0  # of the first file
    rules: str = ""  # the hash of those that the copies follow
    copies: list[tuple[StoredFile, int]] = field(default_factory=list)  # each with its number of rows
    listing: StoredFile | None = None
    first_copy: "Copy | None" = None  # one that was written while the facts were gathered

    def to_json(self) -> list[Any]:
        copies = [[file.model_dump(), rows] for file, rows in self.copies]
        listing = self.listing and self.listing.model_dump()
        return [[*map(list, self.origins)], self.facts.to_json(), self.size, self.rules, copies, listing]

    @classmethod
    def from_json(cls, recorded: Sequence[Any]) -> Self:
        origins, facts, size, rules, copies, listing = recorded
        copies = [(StoredFile(**file), rows) for file, rows in copies]
        listing = listing and StoredFile(**listing)
        return cls([Origin(*each) for each in origins], FileFacts.from_json(facts), size, rules, copies, listing)

    def files(self) -> Iterator[SnapshotFile]:
        first, last = self.origins[0], self.origins[-1]
        for number, (file, rows) in enumerate(self.copies):
            yield SnapshotFile(
                file=file,
                rows=rows,
                origin=f"{first.name} to {last.name}" if self.listing else first.name,
                origin_sha256=(self.listing or first).sha256,
                empty_rows=0 if number else self.facts.empty_rows,
                listing=self.listing,
                continues=number > 0,
            )


def take_snapshot(
    origin: object,
    options: ReadOptions,
    staging: Staging,
    memo: Memo,
    resources: "Resources",
    each_file: EachFile = in_turn,
    name: str | None = None,
    erased: Sequence[ErasedKeys] = (),
) -> Snapshot:
    """Stage the rows of a `Path`, an `S3Path`, a `DatabaseQuery`, or a pandas, Polars or Arrow frame.

    The snapshot shares stored files with the last one that was taken under the same `name`, wherever its data was.
    The rows of `erased` keys are left blank.
    """
    # The options may be a whole source definition, whose other fields have no bearing here.
    settings = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    place = str(origin) if isinstance(origin, Path | S3Path) else None
    key = content_hash([REVISION, name or place, origin.sql if isinstance(origin, DatabaseQuery) else None, settings])
    key = _without(erased, key)
    reader = _Reader(options, staging, resources, each_file, [*map(_FileGroup.from_json, memo.get(key) or ())], erased)

    if isinstance(origin, Path | S3Path):
        files, version = find_files(origin)
        known = memo.get(stamps_key := content_hash(["stamps", place])) or {}
        with holding_still(files, staging, known, each_file) as checksums:
            groups, inference = reader.read_files(files)
        if checksums != known:
            memo[stamps_key] = checksums
        partitions = [file.partition for file in files]
    else:
        (groups, inference), partitions, version = reader.read_rows(origin), [{}], None
    snapshot = _snapshot(groups, partitions, inference, settings, version)
    if groups != reader.earlier:
        memo[key] = [group.to_json() for group in groups]
    return snapshot.model_copy(update={"id": _without(erased, snapshot.id), "erased": True}) if erased else snapshot


def _without(erased: Sequence[ErasedKeys], hash: str) -> str:
    """The hash of the same input, once some keys are left out of it."""
    return content_hash([hash, [[keys.renamed, sorted(keys.digests)] for keys in erased]]) if erased else hash


@dataclass
class _Reader:
    """Makes a source's groups, given those of its last snapshot. A group's first file stands for it."""

    options: ReadOptions
    staging: Staging
    resources: "Resources"
    each_file: EachFile
    earlier: list[_FileGroup]
    erased: Sequence[ErasedKeys]

    def read_rows(self, origin: object) -> tuple[list[_FileGroup], Inference]:
        earlier = self._located(copy for group in self.earlier for copy in group.copies)
        found, inference, own, copies = self._copier.copy_rows(origin, earlier)
        return [_FileGroup([own], replace(found, columns={}), copies=copies)], inference

    def read_files(self, files: Sequence[UserFile]) -> tuple[list[_FileGroup], Inference]:
        # A large file of a new size must be read whatever its hash, and need not wait for it.
        sizes = {group.size for group in self.earlier}
        novel = {file.name for file in files if file.size >= _BYTES_WORTH_OVERLAP and file.size not in sizes}
        unhashed = [file for file in files if not file.sha256 and (file.fetch or file.name not in novel)]
        hash_all(unhashed, self.staging, self.each_file)
        groups, unread = self._recognised(files)
        groups |= self._with_facts(unread)
        heads = [file for file in files if file.name in groups]
        facts = {head.name: groups[head.name].facts for head in heads}
        refuse_unknown_columns(facts.values(), self.options)
        inference = infer(facts, self.options)
        groups |= self._with_copies(heads, groups, inference.by_file)
        return [groups[head.name] for head in heads], inference

    def _recognised(self, files: Sequence[UserFile]) -> tuple[dict[str, _FileGroup], list[Sequence[UserFile]]]:
        """The earlier groups whose files are unchanged, by first name, and the other files in runs to read as one."""
        earlier = {group.origins[0].name: group for group in self.earlier}
        groups: dict[str, _FileGroup] = {}
        runs: list[list[UserFile]] = []
        position = room = 0
        while position < len(files):
            file = files[position]
            group = earlier.get(file.name)
            own = files[position : position + len(group.origins)] if group else [file]
            if group and [(each.name, each.sha256) for each in own] == [each[:2] for each in group.origins]:
                groups[file.name], file.packed = group, own[1:]
                position, room = position + len(own), 0
                continue
            size = file.size if file.size <= SMALL_BYTES else _PACK_BYTES
            if size >= room:
                runs.append([])
                room = _PACK_BYTES
            runs[-1].append(file)
            position, room = position + 1, room - size
        return groups, [*runs]

    def _with_facts(self, runs: list[Sequence[UserFile]]) -> dict[str, _FileGroup]:
        """Read each run. One that cannot be a pack is halved, so an odd file ends up alone, with its own errors."""
        groups = {}
        while runs:
            runs = [part for run in runs for part in ([run] if len(run) >= _FEWEST_IN_PACK else zip(run))]
            for head, *others in runs:
                head.packed = others
            heads, halves = self._at_hand([run[0] for run in runs]), list[Sequence[UserFile]]()
            for run, found in zip(runs, self.each_file(self._copier.facts, heads), strict=True):
                if not found:
                    halves += [run[: len(run) // 2], run[len(run) // 2 :]]
                    continue
                facts, counts, copy = found
                origins = [Origin(file.name, file.sha256, rows) for file, rows in zip(run, counts, strict=True)]
                groups[run[0].name] = _FileGroup(origins, facts, run[0].size, first_copy=copy)
                _tell_of_skipped_rows(origins, facts)
            runs = halves
        return groups

    def _with_copies(
        self, heads: Sequence[UserFile], groups: Mapping[str, _FileGroup], rules: Mapping[str, FileRules]
    ) -> dict[str, _FileGroup]:
        """The groups that had no copies by their `rules`, with those."""
        staging = self.staging
        hashes = {name: _hash_of(own) for name, own in rules.items()}

        def is_stored(name: str) -> bool:
            group = groups[name]
            files = [*(file for file, _ in group.copies), *filter(None, [group.listing])]
            return group.rules == hashes[name] and all(map(staging.has, files))

        if not (due := self._at_hand([head for head in heads if not is_stored(head.name)])):
            return {}
        held = {group.origins[0].name: group.copies for group in self.earlier}
        if len(self.earlier) == 1 and len(groups) == 1:  # one file may have been saved under a new name
            held[heads[0].name] = self.earlier[0].copies
        copier, tasks = self._copier, {}
        for name in (head.name for head in due):
            earlier = self._located(copy for each in groups[name].origins for copy in held.get(each.name, ()))
            tasks[name] = rules[name], groups[name].first_copy, earlier
        copied = self.each_file(lambda head: copier.copy(head, *tasks[head.name]), due)
        changed = {}
        for head, copies in zip(due, copied, strict=True):
            group = groups[head.name]
            listing = staging.add_json("snapshots", json.dumps(group.origins)) if head.packed else None
            changed[head.name] = replace(
                group, rules=hashes[head.name], copies=copies, listing=listing, first_copy=None
            )
        return changed

    def _located(self, copies: Iterable[tuple[StoredFile, int]]) -> list[tuple[StoredFile, int, Path]]:
        """Those that are still in the store, each with its path."""
        return [(file, rows, self.staging.path(file)) for file, rows in copies if self.staging.has(file)]

    def _at_hand(self, heads: list[UserFile]) -> list[UserFile]:
        files = [file for head in heads for file in (head, *head.packed)]
        fetch_all(files, self.staging)
        for file in files:
            file.was_read = True
        return heads

    @cached_property
    def _copier(self) -> "Copier":
        from featurestore.sources.copies import Copier

        return Copier(self.options, self.staging, self.resources, self.erased)


def _hash_of(rules: FileRules) -> str:
    return content_hash([[name, own, rule.to_json()] for name, (own, rule) in sorted(rules.items())])


def _snapshot(
    groups: Sequence[_FileGroup],
    partitions: Sequence[Mapping[str, str | None]],
    inference: Inference,
    settings: Mapping[str, Any],
    table_version: str | None,
) -> Snapshot:
    origins = [origin for group in groups for origin in group.origins]
    is_text = all(group.facts.is_text for group in groups)
    if is_text and not any(origin.rows for origin in origins):
        raise DataError(f"{origins[0].name} has a header but no rows.")
    layouts = {content_hash(group.facts.layout): group.facts.layout for group in groups}
    rules = {name: rule.to_json() for name, rule in inference.rules.items()}
    reading = {
        "revision": REVISION,
        "settings": settings,
        "layouts": [*layouts.values()],
        "trimmed": is_text,
        "columns": rules,
        "orders": inference.orders,
    }
    contents = [[origin.sha256, partition] for origin, partition in zip(origins, partitions, strict=True)]
    # A frame's id has only its copy's values to go by, and those do not show what was in doubt.
    findings = {name: getattr(inference, name) for name in ("doubts", "dates", "nanoseconds")}
    return Snapshot(
        id=content_hash([contents, [*rules], reading, [[*columns] for columns in findings.values()]]),
        files=tuple(file for group in groups for file in group.files()),
        columns={name: rule.type or "string" for name, rule in inference.rules.items()},
        # Their messages name files, which have no part in the id.
        reading={**reading, **findings, "notes": inference.notes, "flags": inference.flags},
        origins_sha256=content_hash([origin.sha256 for origin in origins]) if origins[1:] else origins[0].sha256,
        table_version=table_version,
    )


def kept_snapshot(snapshot: Snapshot, staging: Staging) -> Snapshot:
    """The snapshot that is the only copy of a frame, to be built on today.

    An earlier revision's cannot be taken again, so those of its columns that show that revision's faults are in doubt.
    """
    if snapshot.reading.get("revision") == REVISION:
        return snapshot
    from featurestore.sources.new_rows import misread_columns

    doubts = {
        name: f"column '{name}' {fault}, as an earlier release read it. Register the frame again."
        for name, fault in misread_columns(snapshot, staging).items()
    }
    return snapshot.model_copy(update={"reading": snapshot.reading | {"doubts": snapshot.reading["doubts"] | doubts}})


def _tell_of_skipped_rows(origins: Sequence[Origin], found: FileFacts) -> None:
    name = f"{origins[0].name} to {origins[-1].name}" if origins[1:] else origins[0].name
    if (above := found.layout.get("header_row", 1) - 1) > 0:
        logger.info("%s: skipped %s above the header.", name, counted(above, "row"))
    if found.empty_rows:
        logger.info("%s: skipped %s.", name, counted(found.empty_rows, "empty row"))
