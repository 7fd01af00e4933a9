"""Takes the snapshot of a source. Files that the memo knows are not opened, and no reader is imported for them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, counted
from featurestore.hashing import content_hash
from featurestore.sources.origins import EachFile, UserFile, find_files, hash_file, holding_still, in_turn, is_parquet
from featurestore.sources.rules import Verdict
from featurestore.sources.verdicts import FileRules, TableFacts, judge_source
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import Snapshot, SnapshotFile

if TYPE_CHECKING:
    from featurestore.engine.resources import Resources
    from featurestore.sources.copies import Copier

# Raise it whenever the same bytes and settings would be read as other values.
REVISION = 1
_BYTES_WORTH_OVERLAP = 2**24

logger = logging.getLogger("featurestore")


class Memo(Protocol):
    """JSON values that were worked out before, by key. Losing them costs only time."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class _Recollection:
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

    def survey_of(file: UserFile) -> dict[str, Any]:
        with _hashing_meanwhile(file, staging):
            return copier().survey(file).to_json()

    # The options may be a whole source definition, whose other fields have no bearing here.
    settings = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    if not isinstance(origin, Path):
        survey, verdict, copy = copier().copy_rows(origin)
        return _snapshot([copy], [{}], {copy.origin: survey}, verdict, settings)

    files, memory = find_files(origin), _Recollection(memo, each_file)
    with holding_still(files, staging, each_file):
        # A large file of a size that the memo has never met must be read whatever its hash, and need not wait for it.
        novel = [file for file in files if not file.sha256 and (key := _size_key(file)) and not memo.get(key)]
        for file, found in zip(novel, each_file(survey_of, novel), strict=True):
            memory.learned[_survey_key(file, settings)] = found
        each_file(partial(hash_file, staging), [file for file in files if not file.sha256])
        keys = {file.name: _survey_key(file, settings) for file in files}
        surveys = {name: TableFacts.from_json(known) for name, known in memory.recall(files, keys, survey_of).items()}
        memory.learned |= {
            key: True for file in files if keys[file.name] in memory.learned and (key := _size_key(file))
        }

        verdict, rules = judge_source(surveys, options)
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
            _tell_of_skipped_rows(name, surveys[name])
    copies = [_copy_of(file, StoredFile(**stored[file.name]), surveys[file.name]) for file in files]
    return _snapshot(copies, [file.partition for file in files], surveys, verdict, settings)


@contextmanager
def _hashing_meanwhile(file: UserFile, staging: Staging) -> Iterator[None]:
    with ThreadPoolExecutor(1) as pool:
        hashing = None if file.sha256 else pool.submit(hash_file, staging, file)
        yield
        if hashing:
            hashing.result()


def _survey_key(file: UserFile, settings: Mapping[str, Any]) -> str:
    suffixes = [suffix.lower() for suffix in file.path.suffixes[-2:]]
    return content_hash([REVISION, file.sha256, suffixes, [*file.partition.items()], settings])


def _copy_key(survey_key: str, rules: FileRules) -> str:
    return content_hash([survey_key, [[name, own, rule.to_json()] for name, (own, rule) in rules.items()]])


def _size_key(file: UserFile) -> str | None:
    """The key under which the memo notes that it has met a large file of this size, other than Parquet."""
    size = file.path.stat().st_size
    return content_hash(["size", size]) if size >= _BYTES_WORTH_OVERLAP and not is_parquet(file.path) else None


def _copy_of(file: UserFile, stored: StoredFile, survey: TableFacts) -> SnapshotFile:
    return SnapshotFile(
        file=stored, rows=survey.rows, origin=file.name, origin_sha256=file.sha256, empty_rows=survey.empty_rows
    )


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
