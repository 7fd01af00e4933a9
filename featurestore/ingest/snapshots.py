"""Takes the snapshot of a source. Files that the memo knows are not opened, and no reader is imported for them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from featurestore.artifacts.files import Staging, StoredFile
from featurestore.artifacts.snapshot import Snapshot, SnapshotFile
from featurestore.errors import DataError, counted
from featurestore.hashing import content_hash
from featurestore.ingest.options import ReadOptions
from featurestore.ingest.origins import EachFile, UserFile, find_files, hash_file, holding_still, in_turn, is_parquet
from featurestore.ingest.rules import Verdict
from featurestore.ingest.verdicts import TableFacts, judge_source

if TYPE_CHECKING:
    from featurestore.compute.resources import Resources
    from featurestore.ingest.copies import Copier

# Raise it whenever the same bytes and settings would be read as other values.
REVISION = 1
_BYTES_WORTH_OVERLAP = 2**24

logger = logging.getLogger("featurestore")


class Memo(Protocol):
    """JSON values that were worked out before, by key. Losing them costs only time."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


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
        from featurestore.ingest.copies import Copier

        return Copier(options, staging, resources.threads)

    # The options may be a whole source definition, whose other fields have no bearing here.
    settings = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    if not isinstance(origin, Path):
        survey, verdict, copy = copier().copy_rows(origin)
        return _snapshot([copy], [{}], {copy.origin: survey}, verdict, settings)

    files = find_files(origin)
    learned: dict[str, Any] = {}  # kept from the memo until the files are known to have held still

    def recall(keys: Mapping[str, str], work: Callable[[UserFile], Any], holds: Callable[[Any], Any]) -> dict[str, Any]:
        """By the name of each file, what the memo has under its key or else what the work gives."""
        found = {
            name: known for name, key in keys.items() if (known := learned.get(key) or memo.get(key)) and holds(known)
        }
        unknown = [file for file in files if file.name not in found]
        for file, result in zip(unknown, each_file(work, unknown), strict=True):
            found[file.name] = learned[keys[file.name]] = result
        return {name: found[name] for name in keys}

    def key_of(file: UserFile) -> str:
        suffixes = [suffix.lower() for suffix in file.path.suffixes[-2:]]
        return content_hash([REVISION, file.sha256, suffixes, [*file.partition.items()], settings])

    def survey_while_hashing(file: UserFile) -> dict[str, Any]:
        with ThreadPoolExecutor(1) as pool:
            hashing = pool.submit(hash_file, staging, file)
            survey = copier().survey(file)
            hashing.result()
        return survey.to_json()

    with holding_still(files, staging, each_file):
        # A large file of a size that the memo has never met must be read whatever its hash, and need not wait for it.
        novel = [file for file in files if not file.sha256 and (key := _size_key(file)) and not memo.get(key)]
        for file, found in zip(novel, each_file(survey_while_hashing, novel), strict=True):
            learned[key_of(file)] = found
        each_file(partial(hash_file, staging), [file for file in files if not file.sha256])
        keys = {file.name: key_of(file) for file in files}
        surveyed = recall(keys, lambda file: copier().survey(file).to_json(), bool)
        learned |= {key: True for file in files if keys[file.name] in learned and (key := _size_key(file))}
        surveys = {name: TableFacts.from_json(known) for name, known in surveyed.items()}
        verdict, plans = judge_source(surveys, options)
        keys = {
            file: content_hash([key, [[name, own, rule.to_json()] for name, (own, rule) in plans[file].items()]])
            for file, key in keys.items()
        }
        stored = recall(
            keys,
            lambda file: copier().copy(file, plans[file.name]).model_dump(),
            lambda known: staging.has(StoredFile(**known)),
        )
    copies = []
    for file in files:
        survey = surveys[file.name]
        if keys[file.name] in learned:
            _tell_of_skipped_rows(file.name, survey)
        copies.append(
            SnapshotFile(
                file=StoredFile(**stored[file.name]),
                rows=survey.rows,
                origin=file.name,
                origin_sha256=file.sha256,
                empty_rows=survey.empty_rows,
            )
        )
    for key, value in learned.items():
        memo[key] = value
    return _snapshot(copies, [file.partition for file in files], surveys, verdict, settings)


def _size_key(file: UserFile) -> str | None:
    """The key under which the memo notes that it has met a large file of this size, other than Parquet."""
    size = file.path.stat().st_size
    return content_hash(["size", size]) if size >= _BYTES_WORTH_OVERLAP and not is_parquet(file.path) else None


def _snapshot(
    copies: Sequence[SnapshotFile],
    partitions: Sequence[Mapping[str, str | None]],
    surveys: Mapping[str, TableFacts],
    verdict: Verdict,
    settings: Mapping[str, Any],
) -> Snapshot:
    is_text = all(survey.is_text for survey in surveys.values())
    if is_text and not any(copy.rows for copy in copies):
        raise DataError(f"{copies[0].origin} has a header but no rows.")
    layouts = {content_hash(survey.layout): survey.layout for survey in surveys.values()}
    rules = {name: rule.to_json() for name, rule in verdict.rules.items()}
    reading = {"settings": settings, "layouts": [*layouts.values()], "trimmed": is_text, "columns": rules}
    contents = [[copy.origin_sha256, partition] for copy, partition in zip(copies, partitions, strict=True)]
    return Snapshot(
        id=content_hash([REVISION, contents, [*rules], reading]),
        files=tuple(copies),
        columns={name: rule.type or "string" for name, rule in verdict.rules.items()},
        # These name files, which have no part in the id.
        reading={**reading, "doubts": verdict.doubts, "notes": verdict.notes, "strays": verdict.strays},
    )


def _tell_of_skipped_rows(name: str, survey: TableFacts) -> None:
    if above := survey.layout.get("header_row", 1) - 1:
        logger.info("%s: skipped %s above the header.", name, counted(above, "row"))
    if survey.empty_rows:
        logger.info("%s: skipped %s.", name, counted(survey.empty_rows, "empty row"))
