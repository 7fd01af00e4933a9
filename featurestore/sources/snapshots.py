"""Takes the snapshot of a source. Files that the memo knows are not opened, and no reader is imported for them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, counted
from featurestore.hashing import content_hash
from featurestore.sources.inference import FileFacts, FileRules, Inference, infer
from featurestore.sources.origins import EachFile, UserFile, find_files, hash_file, holding_still, in_turn, is_parquet
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import Snapshot, SnapshotFile

if TYPE_CHECKING:
    from featurestore.engine.resources import Resources
    from featurestore.sources.copies import Copier

# Raise it whenever the same bytes and settings would be read as other values. It is in every id and memo key.
REVISION = 2
_BYTES_WORTH_OVERLAP = 2**24

logger = logging.getLogger("featurestore")


class Memo(Protocol):
    """JSON values that were worked out before, by key. Losing them costs only time."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class _PendingMemo:
    """A memo, and what has been learned since. That waits until the files are known to have held still."""

    def __init__(self, memo: Memo, each_file: EachFile) -> None:
        self._memo, self._each_file = memo, each_file
        self.learned: dict[str, Any] = {}

    def recall(
        self,
        files: Sequence[UserFile],
        keys: Mapping[str, str],
        work: Callable[[UserFile], Any],
        holds: Callable[[Any], bool] = bool,
    ) -> dict[str, Any]:
        """By the name of each file, what is known under its key or else what the work gives."""
        known = {name: self.learned.get(key) or self._memo.get(key) for name, key in keys.items()}
        unknown = [file for file in files if not (known[file.name] and holds(known[file.name]))]
        for file, result in zip(unknown, self._each_file(work, unknown), strict=True):
            known[file.name] = self.learned[keys[file.name]] = result
        return known

    def keep(self) -> None:
        for key, value in self.learned.items():
            self._memo[key] = value


def take_snapshot(
    origin: object,
    options: ReadOptions,
    staging: Staging,
    memo: Memo,
    resources: "Resources",
    each_file: EachFile = in_turn,
) -> Snapshot:
    """Stage the rows of a `Path` (file, folder or glob), a `DatabaseQuery`, or a pandas, Polars or Arrow frame."""

    def copier() -> "Copier":
        from featurestore.sources.copies import Copier

        return Copier(options, staging, resources)

    def facts_of(file: UserFile) -> dict[str, Any]:
        with resources.budget.start(lambda: None if file.sha256 else hash_file(staging, file)) as hashing:
            found = copier().facts(file)
            hashing.result()
        return found.to_json()

    # The options may be a whole source definition, whose other fields have no bearing here.
    settings = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    if not isinstance(origin, Path):
        found, inference, copy = copier().copy_rows(origin)
        return _snapshot([copy], [{}], {copy.origin: found}, inference, settings)

    files, memory = find_files(origin), _PendingMemo(memo, each_file)
    with holding_still(files, staging, each_file):
        # A large file of a size that the memo has never met must be read whatever its hash, and need not wait for it.
        novel = [file for file in files if not file.sha256 and (key := _size_key(file)) and not memo.get(key)]
        for file, found in zip(novel, each_file(facts_of, novel), strict=True):
            memory.learned[_facts_key(file, settings)] = found
        each_file(partial(hash_file, staging), [file for file in files if not file.sha256])
        keys = {file.name: _facts_key(file, settings) for file in files}
        facts = {name: FileFacts.from_json(known) for name, known in memory.recall(files, keys, facts_of).items()}
        memory.learned |= {
            key: True for file in files if keys[file.name] in memory.learned and (key := _size_key(file))
        }

        inference = infer(facts, options)
        rules = inference.by_file
        keys = {name: _copy_key(key, rules[name]) for name, key in keys.items()}
        stored = memory.recall(
            files,
            keys,
            lambda file: copier().copy(file, rules[file.name]).model_dump(),
            lambda known: staging.has(StoredFile(**known)),
        )
    memory.keep()
    for name, key in keys.items():
        if key in memory.learned:
            _tell_of_skipped_rows(name, facts[name])
    copies = [_copy_of(file, StoredFile(**stored[file.name]), facts[file.name]) for file in files]
    return _snapshot(copies, [file.partition for file in files], facts, inference, settings)


def _facts_key(file: UserFile, settings: Mapping[str, Any]) -> str:
    suffixes = [suffix.lower() for suffix in file.path.suffixes[-2:]]
    return content_hash([REVISION, file.sha256, suffixes, [*file.partition.items()], settings])


def _copy_key(facts_key: str, rules: FileRules) -> str:
    return content_hash([facts_key, [[name, own, rule.to_json()] for name, (own, rule) in rules.items()]])


def _size_key(file: UserFile) -> str | None:
    """The key under which the memo notes that it has met a large file of this size, other than Parquet."""
    size = file.path.stat().st_size
    return content_hash(["size", size]) if size >= _BYTES_WORTH_OVERLAP and not is_parquet(file.path) else None


def _copy_of(file: UserFile, stored: StoredFile, found: FileFacts) -> SnapshotFile:
    return SnapshotFile(
        file=stored, rows=found.rows, origin=file.name, origin_sha256=file.sha256, empty_rows=found.empty_rows
    )


def _snapshot(
    copies: Sequence[SnapshotFile],
    partitions: Sequence[Mapping[str, str | None]],
    facts: Mapping[str, FileFacts],
    inference: Inference,
    settings: Mapping[str, Any],
) -> Snapshot:
    is_text = all(found.is_text for found in facts.values())
    if is_text and not any(copy.rows for copy in copies):
        raise DataError(f"{copies[0].origin} has a header but no rows.")
    layouts = {content_hash(found.layout): found.layout for found in facts.values()}
    rules = {name: rule.to_json() for name, rule in inference.rules.items()}
    reading = {
        "revision": REVISION,
        "settings": settings,
        "layouts": [*layouts.values()],
        "trimmed": is_text,
        "columns": rules,
        "orders": inference.orders,
    }
    contents = [[copy.origin_sha256, partition] for copy, partition in zip(copies, partitions, strict=True)]
    # A frame's id has only its copy's values to go by, and those do not show what was in doubt.
    findings = {name: getattr(inference, name) for name in ("doubts", "dates", "nanoseconds")}
    return Snapshot(
        id=content_hash([contents, [*rules], reading, [[*columns] for columns in findings.values()]]),
        files=tuple(copies),
        columns={name: rule.type or "string" for name, rule in inference.rules.items()},
        # Their messages name files, which have no part in the id.
        reading={**reading, **findings, "notes": inference.notes},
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


def _tell_of_skipped_rows(name: str, found: FileFacts) -> None:
    if above := found.layout.get("header_row", 1) - 1:
        logger.info("%s: skipped %s above the header.", name, counted(above, "row"))
    if found.empty_rows:
        logger.info("%s: skipped %s.", name, counted(found.empty_rows, "empty row"))
