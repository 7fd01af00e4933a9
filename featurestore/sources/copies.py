"""Opens a file of any format, gathers its facts, and writes its rows as the Parquet copy that the store keeps."""

import gzip
import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, TypeVar, cast

import pyarrow as pa

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, about, listed
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.names import ColumnNames
from featurestore.sources.columns import CellError, read_column, shown
from featurestore.sources.delimited import Delimited
from featurestore.sources.facts import Place, find_facts, quoted_facts
from featurestore.sources.inference import Facts, FileFacts, FileRules, Inference, given_rules, infer, merge
from featurestore.sources.origins import Draft, UserFile, copy_and_hash, is_hidden, is_parquet
from featurestore.sources.parquet import Parquet, Writer, hash_values
from featurestore.sources.tables import Batch, InMemory, RawTable
from featurestore.sources.values import Rule
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import SnapshotFile
from featurestore.threads import ThreadBudget

T = TypeVar("T")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")
_ROWS_WORTH_THREADS = 10_000


class Copier:
    """Gathers the facts of files, and then copies them. A draft written on the first pass is kept if its rules hold."""

    def __init__(self, options: ReadOptions, staging: Staging, resources: Resources) -> None:
        self._options = options
        self._staging = staging
        self._budget = resources.budget

    def facts(self, file: UserFile) -> FileFacts:
        with self._open(file) as rows:
            table, reads_values = rows.table, rows.partition or self._options.types or self._options.nulls
            if isinstance(table, Parquet) and table.is_plain() and not reads_values:
                return _facts_of_plain(table)
            found, file.draft = rows.facts_and_draft(self._options, self._staging.new_path())
            return found

    def copy(self, file: UserFile, rules: FileRules) -> StoredFile:
        if draft := _if_it_follows(file.draft, rules):
            return self._store(draft)
        with self._open(file) as rows:
            if rules.keys() != set(rows.names) or not is_ready(file, rows, rules):
                return self._store(rows.write(rules, self._staging.new_path()))
        if not file.copy:
            file.copy = self._staging.new_path()
            return self._staging.add("snapshots", file.copy, copy_and_hash(file.path, file.copy))
        return self._staging.add("snapshots", file.copy, file.sha256)

    def copy_rows(self, origin: object) -> tuple[FileFacts, Inference, SnapshotFile]:
        """The copy of a frame or a query's result. It has no bytes of its own, so its values identify it."""
        rows = TableReader(open_rows(origin, self._staging), {}, self._budget)
        name = rows.table.layout["format"]
        found, first = rows.facts_and_draft(self._options, self._staging.new_path())
        inference = infer({name: found}, self._options)
        rules = inference.by_file[name]
        draft = _if_it_follows(first, rules) or rows.write(rules, self._staging.new_path())
        stored, values = self._store(draft), hash_values(draft.path, self._budget)
        return found, inference, SnapshotFile(file=stored, rows=found.rows, origin=name, origin_sha256=values)

    @contextmanager
    def _open(self, file: UserFile) -> Iterator["TableReader"]:
        with open_file(file, self._options, self._staging, self._budget) as table:
            yield TableReader(table, file.partition, self._budget)

    def _store(self, draft: Draft) -> StoredFile:
        return self._staging.add("snapshots", draft.path, draft.sha256)


def _facts_of_plain(table: Parquet) -> FileFacts:
    """Only the columns that the footer says too little about are read, unless there are checksums to verify."""
    columns = table.facts_in_footer()
    unknown = [name for name in table.names if name not in columns]
    names = table.names if table.has_checksums() else unknown
    for batch in table.batches(names) if names else ():
        for name, values in zip(names, batch.columns, strict=False):
            if name in unknown:
                seen = find_facts(values, Rule(), False, _place(table, batch))
                columns[name] = merge([columns.get(name, {}), seen])
    return FileFacts({name: columns[name] for name in table.names}, table.layout, rows=table.rows)


def _if_it_follows(draft: Draft | None, rules: FileRules) -> Draft | None:
    if draft and draft.rules != rules:
        draft.path.unlink(missing_ok=True)
        return None
    return draft


@dataclass
class TableReader:
    """Passes over a table's rows, with the values in its folders' names as more columns."""

    table: RawTable
    partition: Mapping[str, str | None]
    budget: ThreadBudget

    def __post_init__(self) -> None:
        own = ColumnNames(self.table.names, "")
        self.partition = {name: value for name, value in self.partition.items() if name not in own}
        self.names = [*self.table.names, *self.partition]

    def batches(self) -> Iterator[Batch]:
        for batch in self.table.batches():
            constants = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in self.partition.values()]
            yield Batch([*batch.columns, *constants], batch.numbers)

    def facts_and_draft(self, options: ReadOptions, path: Path) -> tuple[FileFacts, Draft]:
        """Gather the facts of every row, while writing a copy by the rules that the first batch suggests.

        The draft has those rules if every value fitted them. They are nearly always final, which saves a second pass.
        """
        table, given = self.table, given_rules(self.names, options)
        found = FileFacts({name: {} for name in self.names}, table.layout, table.unnamed, table.nested, table.is_text)
        guess: FileRules | None = None
        known = 0
        with Writer(path, self.budget) as writer:
            for number, batch in enumerate(self.batches()):
                self._add_facts(found, batch, given)
                earlier, guess = guess, None
                if number and not earlier:
                    continue
                with suppress(DataError):  # if the fault is real, the final rules meet it again
                    # Rules nearly always follow from which facts were seen, and not from how often.
                    seen = sum(map(len, found.columns.values()))
                    latest = earlier if earlier and seen == known else infer({"": found}, options).by_file[""]
                    if latest and (not earlier or _extends(latest, earlier)):
                        writer.write(self.converted(batch, latest))
                        guess, known = latest, seen
        found.empty_rows = table.empty_rows
        found.columns |= {name: found.columns[name] | facts for name, facts in table.facts.items()}
        return found, Draft(guess, path, writer.sha256)

    def write(self, rules: FileRules, path: Path) -> Draft:
        with Writer(path, self.budget) as writer:
            types = {name: ARROW_TYPES[rule.type] if rule.type else pa.null() for name, (_, rule) in rules.items()}
            writer.write(pa.schema(types).empty_table())
            for batch in self.batches():
                writer.write(self.converted(batch, rules))
        return Draft(rules, path, writer.sha256)

    def converted(self, batch: Batch, rules: FileRules) -> pa.Table:
        columns = dict(zip(self.names, batch.columns, strict=True))

        def values_of(name: str) -> pa.Array:
            own, rule = rules[name]
            if rule.type is None:
                return pa.nulls(len(batch))
            if own in batch.floats and rule.type == "float" and rule.decimal != "," and not rule.null_values:
                return batch.floats[own]
            try:
                return read_column(columns[own], rule)
            except CellError as error:
                raise misfit(own, rule, error, _place(self.table, batch)(error.row)) from None

        return pa.table(self._map(values_of, rules, batch), list(rules))

    def _add_facts(self, found: FileFacts, batch: Batch, given: Mapping[str, Rule]) -> None:
        columns, place = dict(zip(self.names, batch.columns, strict=True)), _place(self.table, batch)

        def facts_of(name: str) -> Facts:
            is_text = self.table.is_text or name in self.partition or given[name].type not in (None, "string")
            facts = find_facts(columns[name], given[name], is_text, place, partial(batch.floats.__setitem__, name))
            return facts | quoted_facts(columns[name], place) if self.table.has_numbers else facts

        for name, facts in zip(given, self._map(facts_of, given, batch), strict=True):
            found.columns[name] = merge([found.columns[name], facts])
        found.rows += len(batch)

    def _map(self, work: Callable[[str], T], names: Iterable[str], batch: Batch) -> list[T]:
        return self.budget.map(work, names) if len(batch) >= _ROWS_WORTH_THREADS else list(map(work, names))


def _place(table: RawTable, batch: Batch) -> Place:
    return lambda row: f"{table.unit} {batch.numbers[row]}"


def misfit(name: str, rule: Rule, error: CellError, place: str) -> DataError:
    """The refusal of a cell of the column `name`."""
    advice = error.advice or "Correct the value, or change the source's `types` or `nulls`."
    return DataError(f"column '{name}' holds {shown(error.cell)} ({place}), which is not {rule.wanted}. {advice}")


def _extends(rules: FileRules, earlier: FileRules) -> bool:
    """Whether `rules` give the same values as `earlier` did, for the rows that `earlier` was made from."""

    def agrees(new: Rule, old: Rule) -> bool:
        settings = ("decimal", "currency", "date_order")
        same_settings = all(getattr(old, name) in (None, getattr(new, name)) for name in settings)
        return (new.type, new.nulls, new.bits) == (old.type, old.nulls, old.bits) and same_settings

    return rules.keys() == earlier.keys() and all(agrees(rules[name][1], earlier[name][1]) for name in rules)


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


@contextmanager
def open_file(file: UserFile, options: ReadOptions, staging: Staging, budget: ThreadBudget) -> Iterator[RawTable]:
    """The file's rows. Refusals raised while it is open name it."""
    file.was_read = True
    with about(file.name), ExitStack() as cleanup:

        def saved(stream: IO[bytes] | IO[str], suffix: str) -> Path:
            path = staging.new_path(suffix.lstrip(".") or "csv")
            cleanup.callback(path.unlink, missing_ok=True)
            is_text = isinstance(stream, io.TextIOBase)
            with stream, path.open("w", encoding="utf-8", newline="") if is_text else path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)  # type: ignore[misc]
            return path

        try:
            path = file.copy or file.path
            if str(path) != str(path).encode(errors="replace").decode():  # Arrow and calamine open only UTF-8 names
                path = saved(path.open("rb"), "".join(PurePosixPath(file.name).suffixes[-2:]))
            if path.suffix.lower() in (".gz", ".zip") and not is_parquet(path):
                path = saved(*_unpack(path))
            if is_parquet(path):
                yield Parquet(path)
            elif path.suffix.lower() in _WORKBOOKS:
                from featurestore.sources.workbooks import Sheet

                yield Sheet(path, options)
            else:
                if options.encoding != "utf-8":
                    path = saved(path.open(encoding=options.encoding, newline=""), path.suffix)
                if path.suffix.lower() in _JSON:
                    from featurestore.sources.json_lines import JsonLines

                    folder = cleanup.enter_context(TemporaryDirectory(dir=staging.folder, ignore_cleanup_errors=True))
                    yield JsonLines(path, Path(folder), budget)
                else:
                    yield Delimited(path, options, budget)
        except UnicodeError as error:
            found = f" (it holds {error.object[error.start :][:8]!r})" if isinstance(error, UnicodeDecodeError) else ""
            raise DataError(
                f"it is not {options.encoding} text{found}. Save it as UTF-8, or set `encoding`, such as cp1252."
            ) from None
        except (pa.ArrowException, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            if getattr(error, "errno", None):  # the machine's fault, such as a full disk, and not the file's
                raise
            raise DataError(f"it is damaged or incomplete ({str(error).strip()}). Save it again.") from None


def _unpack(path: Path) -> tuple[IO[bytes], str]:
    """The one file in an archive, and its suffix."""
    if path.suffix.lower() == ".gz":
        return cast(IO[bytes], gzip.open(path)), Path(path.stem).suffix
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(PurePosixPath(name))]
        if len(names) != 1:
            raise DataError(f"it should hold one file, but holds {listed(names) or 'none'}. Unpack it.")
        try:
            return archive.open(names[0]), PurePosixPath(names[0]).suffix
        except RuntimeError:
            raise DataError("it is encrypted, or packed in an unusual way. Unpack it.") from None
