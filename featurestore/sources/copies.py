"""Opens a file of any format, gathers its facts, and writes its rows as the Parquet copy that the store keeps."""

import gzip
import io
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, compress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, about, listed
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.names import ColumnNames, fold
from featurestore.sources.appends import leading_files, rows_from
from featurestore.sources.columns import CellError, read_column, shown
from featurestore.sources.delimited import Delimited
from featurestore.sources.erased import erased_rows, must_be_rewritten, write_blanked
from featurestore.sources.facts import Place, find_facts, quoted_facts
from featurestore.sources.inference import (
    Facts,
    FileFacts,
    FileRules,
    Inference,
    given_rules,
    infer,
    merge,
    refuse_unknown_columns,
)
from featurestore.sources.origins import Draft, UserFile, copy_and_hash, is_hidden, is_parquet
from featurestore.sources.parquet import Parquet, Writer, hash_values
from featurestore.sources.tables import Batch, InMemory, RawTable
from featurestore.sources.values import Rule
from featurestore.storage.erasures import ErasedKeys
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import Origin
from featurestore.threads import ThreadBudget

T = TypeVar("T")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")
_ROWS_WORTH_THREADS = 10_000


Copies = list[tuple[StoredFile, int]]  # stored files, each with its number of rows
Earlier = Sequence[tuple[StoredFile, int, Path]]  # the same, and where each can be read


class Copier:
    """Gathers the facts of files, and then copies them. A draft written on the first pass is kept if its rules hold.

    A file stands for itself and for any that are `packed` with it.
    """

    def __init__(
        self, options: ReadOptions, staging: Staging, resources: Resources, erased: Sequence[ErasedKeys] = ()
    ) -> None:
        self._options = options
        self._erased = erased
        self._staging = staging
        self._budget = resources.budget

    def facts(self, file: UserFile) -> tuple[FileFacts, list[int]] | None:
        """The facts, and the number of rows in each file. None if the files cannot be a pack."""
        try:
            with self._open(file) as rows:
                table, reads_values = rows.table, rows.partition or self._options.types or self._options.nulls
                if isinstance(table, Parquet) and table.is_plain() and not reads_values and not rows.left_out:
                    return self._fit_to_keep(_facts_of_plain(table)).located(file.name), [table.rows]
                found, file.draft = rows.facts_and_draft(self._options, self._staging.new_path())
                return self._fit_to_keep(found).located(file.name), rows.counts.tolist()
        except DataError:
            if file.packed:
                return None
            raise

    def copy(self, file: UserFile, rules: FileRules, earlier: Earlier) -> Copies:
        if draft := _if_it_follows(file.draft, rules):
            return self._store(draft, earlier)
        with self._open(file) as rows:
            if rows.left_out or rules.keys() != set(rows.names) or not is_ready(file, rows, rules):
                return self._store(rows.write(rules, self._staging.new_path()), earlier)
        if file.copy:
            return self._store(Draft(rules, file.copy, file.sha256), earlier)
        path = self._staging.new_path()
        return self._store(Draft(rules, path, copy_and_hash(file.path, path)), earlier)

    def copy_rows(self, origin: object, earlier: Earlier) -> tuple[FileFacts, Inference, Origin, Copies]:
        """The copy of a frame or a query's result. It has no bytes of its own, so its values identify it."""
        rows = TableReader(open_rows(origin, self._staging), [{}], self._budget, self._options)
        name = rows.table.layout["format"]
        found, first = rows.facts_and_draft(self._options, self._staging.new_path())
        found = self._fit_to_keep(found)
        refuse_unknown_columns([found], self._options)
        inference = infer({name: found.located(name)}, self._options)
        rules = inference.by_file[name]
        draft = _if_it_follows(first, rules) or rows.write(rules, self._staging.new_path())
        copies = self._store(draft, earlier)
        return found, inference, Origin(name, hash_values(draft.path, self._budget), found.rows), copies

    @contextmanager
    def _open(self, file: UserFile) -> Iterator["TableReader"]:
        with (_open_pack if file.packed else open_file)(file, self._options, self._staging, self._budget) as table:
            yield TableReader(table, [each.partition for each in (file, *file.packed)], self._budget, self._options)

    def _fit_to_keep(self, facts: FileFacts) -> FileFacts:
        return facts.without_examples() if self._erased else facts

    def _store(self, draft: Draft, earlier: Earlier) -> Copies:
        """Every snapshot's rows join the store here. Those that `earlier` files already hold are not stored again."""
        if self._erased and must_be_rewritten(draft.path, rows := erased_rows(draft.path, self._erased)):
            path = self._staging.new_path()
            draft = Draft(draft.rules, path, write_blanked(draft.path, rows, path, self._budget))
        total = pq.read_metadata(draft.path).num_rows
        if same := [(file, rows) for file, rows, _ in earlier if file.sha256 == draft.sha256]:
            return same[:1]
        earlier = [each for each in earlier if each[1]]
        count = leading_files(draft.path, [path for *_, path in earlier]) if earlier else 0
        shared = [(file, rows) for file, rows, _ in earlier[:count]]
        if not (known := sum(rows for _, rows in shared)):
            return [(self._staging.add("snapshots", draft.path, draft.sha256), total)]
        if known == total:
            return shared
        with Writer(path := self._staging.new_path(), self._budget) as writer:
            for table in rows_from(draft.path, known):
                writer.write(table)
        return [*shared, (self._staging.add("snapshots", path, writer.sha256), total - known)]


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


class TableReader:
    """Passes over the columns that `options` choose of a table, with the values in folders' names as more columns.

    `partitions` has those values for each of the table's files.
    """

    def __init__(
        self,
        table: RawTable,
        partitions: Sequence[Mapping[str, str | None]],
        budget: ThreadBudget,
        options: ReadOptions | None = None,
    ) -> None:
        self.table, self.budget = table, budget
        own = ColumnNames(table.names, "")
        keys = [name for name in partitions[0] if name not in own]
        self.partition = {name: pa.array([each[name] for each in partitions], pa.string()) for name in keys}
        every = [*table.names, *keys]
        self._chosen = _chosen(every, table.nested, options) if options else [True] * len(every)
        self.names = list(compress(every, self._chosen))
        self.left_out = [name for name, is_chosen in zip(every, self._chosen, strict=True) if not is_chosen]
        self.counts = np.zeros(len(partitions), np.int64)  # the rows of each file, once its facts are known
        if not self.names:
            raise DataError(f"`columns` and `exclude` leave none of its columns, which are {listed(every, most=12)}.")

    def batches(self) -> Iterator[Batch]:
        for batch in self.table.batches():
            constants = [values.take(self.table.files_of(batch.numbers)) for values in self.partition.values()]
            yield Batch(list(compress([*batch.columns, *constants], self._chosen)), batch.numbers)

    def facts_and_draft(self, options: ReadOptions, path: Path) -> tuple[FileFacts, Draft]:
        """Gather the facts of every row, while writing a copy by the rules that the first batch suggests.

        The draft has those rules if every value fitted them. They are nearly always final, which saves a second pass.
        """
        table, given = self.table, given_rules(self.names, options)
        unnamed, nested = ([name for name in names if name in given] for names in (table.unnamed, table.nested))
        columns: dict[str, Facts] = {name: {} for name in self.names}
        found = FileFacts(columns, table.layout, unnamed, nested, table.is_text, self.left_out)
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
        found.columns |= {name: found.columns[name] | facts for name, facts in table.facts.items() if name in given}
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
        if len(self.counts) == 1:
            self.counts += len(batch)
        else:
            self.counts += np.bincount(self.table.files_of(batch.numbers), minlength=len(self.counts))

    def _map(self, work: Callable[[str], T], names: Iterable[str], batch: Batch) -> list[T]:
        return self.budget.map(work, names) if len(batch) >= _ROWS_WORTH_THREADS else list(map(work, names))


def _chosen(names: Sequence[str], nested: Collection[str], options: ReadOptions) -> list[bool]:
    """For each column, whether `columns` and `exclude` keep it. An object's name stands for its fields too."""
    wanted, unwanted = set(map(fold, options.columns or ())), set(map(fold, options.exclude))

    def is_chosen(name: str) -> bool:
        own = set(accumulate(fold(name).split("."), "{}.{}".format)) if name in nested else {fold(name)}
        return not own & unwanted and bool(own & wanted or not wanted)

    return list(map(is_chosen, names))


def _place(table: RawTable, batch: Batch) -> Place:
    return lambda row: table.place(batch.numbers[row])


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
    with about(file.name), _scratch(options, staging) as folder:

        def saved(stream: IO[bytes] | IO[str], suffix: str) -> Path:
            path = folder() / f"{uuid.uuid4().hex}{suffix}"
            is_text = isinstance(stream, io.TextIOBase)
            with stream, path.open("w", encoding="utf-8", newline="") if is_text else path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)  # type: ignore[misc]
            return path

        path = file.copy or file.path
        if not _has_utf8_name(path):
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
            yield _open_text(path, path.suffix.lower() in _JSON, options, folder, budget)


@contextmanager
def _open_pack(head: UserFile, options: ReadOptions, staging: Staging, budget: ThreadBudget) -> Iterator[RawTable]:
    """The rows of a file and of those that are packed with it."""
    from featurestore.sources.packs import ParquetPack, TextPack, join_lines

    files = [head, *head.packed]
    suffixes = {os.path.splitext(file.name.lower().removesuffix(".gz"))[1] for file in files}  # noqa: PTH122
    is_json = suffixes <= set(_JSON)
    with _scratch(options, staging) as folder:
        if _has_utf8_name(head.path) and is_parquet(head.path):
            yield ParquetPack(files)
        elif is_json or suffixes.isdisjoint((*_JSON, *_WORKBOOKS, ".zip", ".parquet")):
            starts = join_lines(files, path := folder() / "joined", options, has_header=not is_json)
            table = _open_text(path, is_json, options, folder, budget)
            yield TextPack(table, starts, files, lambda file: open_file(file, options, staging, budget))
        else:
            raise DataError("its files are not of one format that can be packed.")


def _open_text(
    path: Path, is_json: bool, options: ReadOptions, folder: Callable[[], Path], budget: ThreadBudget
) -> RawTable:
    if not is_json:
        return Delimited(path, options, budget)
    from featurestore.sources.json_lines import JsonLines

    return JsonLines(path, folder(), budget)


def _has_utf8_name(path: Path) -> bool:
    """Arrow and calamine open no other."""
    return str(path) == str(path).encode(errors="replace").decode()


@contextmanager
def _scratch(options: ReadOptions, staging: Staging) -> Iterator[Callable[[], Path]]:
    """Gives folders that last while a file is read, and turns the libraries' failures to read it into refusals."""
    with ExitStack() as cleanup:
        try:
            new_folder = partial(TemporaryDirectory, dir=staging.folder, ignore_cleanup_errors=True)
            yield lambda: Path(cleanup.enter_context(new_folder()))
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
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(name)]
        if len(names) != 1:
            raise DataError(f"it should hold one file, but holds {listed(names) or 'none'}. Unpack it.")
        try:
            return archive.open(names[0]), PurePosixPath(names[0]).suffix
        except RuntimeError:
            raise DataError("it is encrypted, or packed in an unusual way. Unpack it.") from None
