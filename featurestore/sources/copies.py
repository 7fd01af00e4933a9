"""Makes the Parquet copies that the memo does not know."""

from collections.abc import Iterator
from contextlib import contextmanager

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.engine.resources import Resources
from featurestore.sources.digests import copy_and_hash, hashing_as_written
from featurestore.sources.formats import open_file
from featurestore.sources.frames import InMemory
from featurestore.sources.origins import Draft, UserFile, is_parquet
from featurestore.sources.parquet import Parquet
from featurestore.sources.passes import TableReader, survey_and_write, write
from featurestore.sources.rules import Verdict
from featurestore.sources.survey import typed_facts
from featurestore.sources.tables import RawTable
from featurestore.sources.verdicts import FileRules, TableFacts, judge_source
from featurestore.sources.writing import hash_values
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import SnapshotFile


class Copier:
    """Surveys files, and then copies them. What was written during a survey is kept if its rules hold."""

    def __init__(self, options: ReadOptions, staging: Staging, resources: Resources) -> None:
        self._options = options
        self._staging = staging
        self._resources = resources

    def survey(self, file: UserFile) -> TableFacts:
        with self._open(file) as rows:
            table = rows.table
            if isinstance(table, Parquet) and table.is_plain() and not (rows.partition or self._reads_values):
                columns = {field.name: typed_facts(field.type) for field in table.schema}
                return TableFacts(columns, table.layout, rows=table.rows)
            survey, file.draft = self._survey(rows)
            return survey

    def copy(self, file: UserFile, rules: FileRules) -> StoredFile:
        if draft := _if_it_follows(file.draft, rules):
            return self._store(draft)
        with self._open(file) as rows:
            if rules.keys() != set(rows.names) or not is_ready(file, rows, rules):
                return self._store(self._write(rows, rules))
        if not file.copy:
            file.copy = self._staging.new_path()
            return self._staging.add("snapshots", file.copy, copy_and_hash(file.path, file.copy))
        return self._staging.add("snapshots", file.copy, file.sha256)

    def copy_rows(self, origin: object) -> tuple[TableFacts, Verdict, SnapshotFile]:
        """The copy of a frame or a query's result. It has no bytes of its own, so its values identify it."""
        table = open_rows(origin, self._staging)
        rows, name = TableReader(table, {}, self._resources), table.layout["format"]
        survey, draft = self._survey(rows)
        verdict, rules_by_file = judge_source({name: survey}, self._options)
        draft = _if_it_follows(draft, rules_by_file[name]) or self._write(rows, rules_by_file[name])
        stored, values = self._store(draft), hash_values(draft.path, self._resources)
        return survey, verdict, SnapshotFile(file=stored, rows=survey.rows, origin=name, origin_sha256=values)

    @property
    def _reads_values(self) -> bool:
        return bool(self._options.types or self._options.nulls)

    @contextmanager
    def _open(self, file: UserFile) -> Iterator[TableReader]:
        file.was_read = True
        with open_file(file, self._options, self._staging, self._resources.threads) as table:
            yield TableReader(table, file.partition, self._resources)

    def _survey(self, rows: TableReader) -> tuple[TableFacts, Draft]:
        with hashing_as_written(path := self._staging.new_path()) as digest:
            survey, guess = survey_and_write(rows, self._options, path)
        return survey, Draft(guess, path, digest.hexdigest())

    def _write(self, rows: TableReader, rules: FileRules) -> Draft:
        with hashing_as_written(path := self._staging.new_path()) as digest:
            write(rows, rules, path)
        return Draft(rules, path, digest.hexdigest())

    def _store(self, draft: Draft) -> StoredFile:
        return self._staging.add("snapshots", draft.path, draft.sha256)


def _if_it_follows(draft: Draft | None, rules: FileRules) -> Draft | None:
    if draft and draft.rules != rules:
        draft.path.unlink(missing_ok=True)
        return None
    return draft


def is_ready(file: UserFile, rows: TableReader, rules: FileRules) -> bool:
    """Whether the user's own bytes hold the columns of `rules`, under those names and with nothing to convert."""
    table = rows.table
    if not isinstance(table, Parquet) or not is_parquet(file.path) or file.partition:
        return False
    is_as_named = all(name == own for name, (own, _) in rules.items())
    return is_as_named and table.is_plain() and table.follows({name: rule for name, (_, rule) in rules.items()})


def open_rows(origin: object, staging: Staging) -> RawTable:
    if isinstance(origin, DatabaseQuery):
        from featurestore.sources.queries import QueryResult

        return QueryResult(origin, staging)
    return InMemory(origin)
