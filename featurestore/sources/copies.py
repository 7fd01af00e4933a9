"""Gathers the facts of a source's rows, and writes the rows as the Parquet copy that the store keeps."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.definitions.reading import ReadOptions
from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, listed
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.names import ColumnNames, fold
from featurestore.sources.columns import CellError, read_column, shown
from featurestore.sources.erased import erased_rows, must_be_rewritten, write_blanked
from featurestore.sources.facts import Place, find_facts, quoted_facts
from featurestore.sources.formats import open_file, open_pack, open_rows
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
from featurestore.sources.origins import UserFile, copy_and_hash, hash_file, is_parquet
from featurestore.sources.parquet import Parquet
from featurestore.sources.stored import CopyWriter, hash_values, leading_files, rows_from
from featurestore.sources.tables import RawBatch, RawTable
from featurestore.sources.values import Rule
from featurestore.storage.erasures import ErasedKeys
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import Origin
from featurestore.threads import ThreadBudget

T = TypeVar("T")
_ROWS_WORTH_THREADS = 10_000
_MOST_GROWTH = 8


Stored = list[tuple[StoredFile, int]]  # stored files, each with its number of rows
Earlier = Sequence[tuple[StoredFile, int, Path]]  # the same, and where each can be read


class Copy(NamedTuple):
    """A Parquet file that is not in the store yet, and the rules that it follows if every value fitted one set."""

    path: Path
    sha256: str
    rules: FileRules | None = None


class FirstPass(NamedTuple):
    """What some files showed, how many rows each has, and the copy that was written meanwhile by the likely rules."""

    facts: FileFacts
    counts: list[int]
    copy: Copy | None


@dataclass(frozen=True)
class Copier:
    """Does the work on one file, which may be sent to another machine. A file stands for any `packed` with it too."""

    options: ReadOptions
    staging: Staging
    resources: Resources
    erased: Sequence[ErasedKeys]

    def facts(self, file: UserFile) -> FirstPass | None:
        """None if the files cannot be a pack. A file that has no hash yet is given it meanwhile."""
        with self.resources.budget.start(lambda: None if file.sha256 else hash_file(self.staging, file)) as hashing:
            try:
                with self._open(file) as rows:
                    found = self._first_pass(rows, file.name)
            except DataError:
                if file.packed:
                    return None
                raise
            hashing.result()
        return found

    def copy(self, file: UserFile, rules: FileRules, first: Copy | None, earlier: Earlier) -> Stored:
        if copy := _if_it_follows(first, rules):
            return self._store(copy, earlier)
        with self._open(file) as rows:
            if rows.left_out or rules.keys() != set(rows.names) or not is_ready(file, rows, rules):
                return self._store(rows.write(rules, self.staging.new_path()), earlier)
        if file.copy:
            return self._store(Copy(file.copy, file.sha256), earlier)
        return self._store(Copy(path := self.staging.new_path(), copy_and_hash(file.path, path)), earlier)

    def copy_rows(self, origin: object, earlier: Earlier) -> tuple[FileFacts, Inference, Origin, Stored]:
        """The copy of a frame or a query's result. It has no bytes of its own, so its values identify it."""
        rows = TableReader(open_rows(origin, self.staging), [{}], self.resources.budget, self.options)
        facts, _, first = self._first_pass(rows, name := rows.table.layout["format"])
        refuse_unknown_columns([facts], self.options)
        inference = infer({name: facts}, self.options)
        rules = inference.by_file[name]
        copy = _if_it_follows(first, rules) or rows.write(rules, self.staging.new_path())
        stored = self._store(copy, earlier)
        return facts, inference, Origin(name, hash_values(copy.path, self.resources.budget), facts.rows), stored

    @contextmanager
    def _open(self, file: UserFile) -> Iterator["TableReader"]:
        budget = self.resources.budget
        with (open_pack if file.packed else open_file)(file, self.options, self.staging, budget) as table:
            yield TableReader(table, [each.partition for each in (file, *file.packed)], budget, self.options)

    def _first_pass(self, rows: "TableReader", name: str) -> FirstPass:
        table, reads_values = rows.table, rows.partition or self.options.types or self.options.nulls
        if isinstance(table, Parquet) and table.is_plain() and not reads_values and not rows.left_out:
            found = FirstPass(_facts_of_plain(table), [table.rows], None)
        else:
            found = rows.first_pass(self.options, self.staging.new_path())
        return found._replace(facts=found.facts.located(name, with_examples=not self.erased))

    def _store(self, copy: Copy, earlier: Earlier) -> Stored:
        """Every snapshot's rows join the store here. Those that `earlier` files already hold are not stored again."""
        staging, budget = self.staging, self.resources.budget
        if self.erased and must_be_rewritten(copy.path, rows := erased_rows(copy.path, self.erased)):
            copy = Copy(path := staging.new_path(), write_blanked(copy.path, rows, path, budget))
        if same := [(file, rows) for file, rows, _ in earlier if file.sha256 == copy.sha256]:
            return same[:1]
        total, earlier = pq.read_metadata(copy.path).num_rows, [each for each in earlier if each[1]]
        # To share a sliver of a large file is not worth decoding it and writing the rest again.
        is_worth_it = earlier and total <= max(_MOST_GROWTH * sum(rows for _, rows, _ in earlier), BATCH_ROWS)
        count = leading_files(copy.path, [path for *_, path in earlier]) if is_worth_it else 0
        shared = [(file, rows) for file, rows, _ in earlier[:count]]
        if not (known := sum(rows for _, rows in shared)):
            return [(staging.add("snapshots", copy.path, copy.sha256), total)]
        if known == total:
            return shared
        with CopyWriter(path := staging.new_path(), budget) as writer:
            for table in rows_from(copy.path, known):
                writer.write(table)
        return [*shared, (staging.add("snapshots", path, writer.sha256), total - known)]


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


def _if_it_follows(copy: Copy | None, rules: FileRules) -> Copy | None:
    if copy and copy.rules != rules:
        copy.path.unlink(missing_ok=True)
        return None
    return copy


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
        if not self.names:
            raise DataError(f"`columns` and `exclude` leave none of its columns, which are {listed(every, most=12)}.")

    def batches(self) -> Iterator[RawBatch]:
        for batch in self.table.batches():
            constants = [values.take(self.table.files_of(batch.numbers)) for values in self.partition.values()]
            yield RawBatch(list(compress([*batch.columns, *constants], self._chosen)), batch.numbers)

    def first_pass(self, options: ReadOptions, path: Path) -> FirstPass:
        """Gather the facts of every row, while writing a copy by the rules that the first batch suggests.

        The copy has those rules if every value fitted them. They are nearly always final, which saves a second pass.
        """
        table, given = self.table, given_rules(self.names, options)
        unnamed, nested = ([name for name in names if name in given] for names in (table.unnamed, table.nested))
        columns: dict[str, Facts] = {name: {} for name in self.names}
        found = FileFacts(columns, table.layout, unnamed, nested, table.is_text, self.left_out)
        guess: FileRules | None = None
        known, counts = 0, np.zeros(len(table.starts), np.int64)
        with CopyWriter(path, self.budget) as writer:
            for number, batch in enumerate(self.batches()):
                self._add_facts(found, batch, given)
                counts += table.rows_by_file(batch)
                earlier, guess = guess, None
                if number and not earlier:
                    continue
                with suppress(DataError):  # if the fault is real, the final rules meet it again
                    # Rules nearly always follow from which facts were seen, and not from how often.
                    seen = sum(map(len, found.columns.values()))
                    latest = earlier if earlier and seen == known else infer({"": found}, options).by_file[""]
                    if latest and (not earlier or _extends(latest, earlier)):
                        writer.write(self._converted(batch, latest))
                        guess, known = latest, seen
        found.rows, found.empty_rows = int(counts.sum()), table.empty_rows
        found.columns |= {name: found.columns[name] | facts for name, facts in table.facts.items() if name in given}
        return FirstPass(found, counts.tolist(), Copy(path, writer.sha256, guess))

    def write(self, rules: FileRules, path: Path) -> Copy:
        rules = rules or {"": (self.names[0], Rule())}  # a Parquet file with no columns forgets how many rows it has
        with CopyWriter(path, self.budget) as writer:
            types = {name: ARROW_TYPES[rule.type] if rule.type else pa.null() for name, (_, rule) in rules.items()}
            writer.write(pa.schema(types).empty_table())
            for batch in self.batches():
                writer.write(self._converted(batch, rules))
        return Copy(path, writer.sha256, rules)

    def _converted(self, batch: RawBatch, rules: FileRules) -> pa.Table:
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

    def _add_facts(self, found: FileFacts, batch: RawBatch, given: Mapping[str, Rule]) -> None:
        columns, place = dict(zip(self.names, batch.columns, strict=True)), _place(self.table, batch)

        def facts_of(name: str) -> Facts:
            is_text = self.table.is_text or name in self.partition or given[name].type not in (None, "string")
            facts = find_facts(columns[name], given[name], is_text, place, partial(batch.floats.__setitem__, name))
            return facts | quoted_facts(columns[name], place) if self.table.has_numbers else facts

        for name, facts in zip(given, self._map(facts_of, given, batch), strict=True):
            found.columns[name] = merge([found.columns[name], facts])

    def _map(self, work: Callable[[str], T], names: Iterable[str], batch: RawBatch) -> list[T]:
        return self.budget.map(work, names) if len(batch) >= _ROWS_WORTH_THREADS else list(map(work, names))


def _chosen(names: Sequence[str], nested: Collection[str], options: ReadOptions) -> list[bool]:
    """For each column, whether `columns` and `exclude` keep it. An object's name stands for its fields too."""
    wanted, unwanted = set(map(fold, options.columns or ())), set(map(fold, options.exclude))

    def is_chosen(name: str) -> bool:
        own = set(accumulate(fold(name).split("."), "{}.{}".format)) if name in nested else {fold(name)}
        return not own & unwanted and bool(own & wanted or not wanted)

    return list(map(is_chosen, names))


def _place(table: RawTable, batch: RawBatch) -> Place:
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
