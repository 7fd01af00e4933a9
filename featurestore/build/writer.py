"""Computing columns and writing them to Parquet.

Columns are stored in groups, and a group in pieces: a file for each range of the source's rows. A group may come with
pieces from an earlier build, and then only the rows between those are computed.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from featurestore.engine.frame import PART_ROWS, Part, gaps_between
from featurestore.engine.local import EMPTY, OUT, LocalEngine, Splits
from featurestore.expr.arrow import Mask, flags, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import DRAW, Column
from featurestore.expr.plan import LABEL_ID, ROW, SPLIT, SPLITS, upstream
from featurestore.expr.vectors import sharing_vectors
from featurestore.storage.backend import Progress
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import Piece

_COLUMNS_PER_GROUP = 8
_ROWS_PER_PAGE = 2**16
# Small files of a source are written out together, until they come to this many rows.
_ROWS_WORTH_A_FILE = 2**17
_SMALLEST_PIECE = 2**12


class StoredPiece(NamedTuple):
    piece: Piece
    file: StoredFile


@dataclass
class Group:
    """Columns that share files, by the names that they are stored under, and their pieces in order."""

    columns: Mapping[str, Column]
    pieces: list[StoredPiece] = field(default_factory=list)
    # By the id of each column of history, the number of its flag. It is set in the rows that found nothing, so that a
    # later build can take the column up without the join.
    flags: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Written:
    """What is stored of a table: each row's split and position, if those are wanted, and the groups of columns."""

    splits: Group | None
    groups: list[Group]
    # By the id of each column of history that was joined for all the rows, those that found nothing.
    found_nothing: Counter[str] = field(default_factory=Counter)

    @classmethod
    def joined(cls, partitions: Sequence[Self]) -> Self:
        first, *rest = partitions
        for partition in rest:
            first.found_nothing.update(partition.found_nothing)
            for group, more in zip([first.splits, *first.groups], [partition.splits, *partition.groups], strict=True):
                if group and more:
                    group.pieces += more.pieces
        return first


def write_rows(
    columns: Mapping[str, Column],
    begun: Written,
    tapered: bool,
    staging: Staging,
    progress: Progress,
    local: LocalEngine,
) -> Written:
    """Write `columns` whole, and whatever pieces the groups of `begun` lack. For `tapered`, see `piece_limit`."""
    writer = _Writer(local, staging, progress, tapered)
    with local.resources.budget.start(lambda: begun.splits and writer.finish_splits(begun.splits)) as writing:
        groups = writer.finish([*begun.groups, *_grouped(columns, local)])
        splits = writing.result()
    counts = {id: int(np.count_nonzero(empty & writer.members)) for id, empty in local.found_nothing.items()}
    return Written(splits, groups, Counter(counts))


def write_parquet(batches: Iterable[pa.Table], staging: Staging) -> StoredFile:
    """Stage one or more batches as a file of columns.

    A column that is declared to have no NULLs is written a third faster, and read in half of the time. So each is, if
    its first batch has none. Should a later batch have one, the file is begun again.
    """
    rest = iter(batches)
    first, path = next(rest), staging.new_path()
    never_null = {name for name in first.column_names if not first[name].null_count}
    if left := _write_batches(path, first.schema, never_null, chain([first], rest)):
        with pq.ParquetFile(path) as begun:
            written = map(begun.read_row_group, range(begun.num_row_groups))
            _write_batches(path := staging.new_path(), first.schema, set(), chain(written, [left], rest))
    return staging.add("columns", path)


def _write_batches(path: Path, schema: pa.Schema, never_null: set[str], batches: Iterable[pa.Table]) -> pa.Table | None:
    """Stops at a batch that has a NULL where none is allowed, and returns it."""
    # Numbers gain little from a dictionary or from compression, and both take several times longer than the writing.
    integers = [field.name for field in schema if pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)]
    text = [field.name for field in schema if not pa.types.is_primitive(field.type)]
    with pq.ParquetWriter(
        path,
        pa.schema(field.with_nullable(field.name not in never_null) for field in schema),
        use_dictionary=text,
        compression=dict.fromkeys(text, "snappy"),
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        write_batch_size=_ROWS_PER_PAGE,
        max_rows_per_page=_ROWS_PER_PAGE,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for batch in batches:
            if any(batch[name].null_count for name in never_null):
                return batch
            writer.write_table(pa.table(batch.columns, schema=writer.schema))
    return None


def piece_limit(rows_left: int) -> int:
    """The most rows for a piece that starts so far from the end of its source, in a table that has history.

    Late events and labels that mature mostly touch the last rows, so pieces taper off towards the end.
    """
    return min(max(rows_left // 2, _SMALLEST_PIECE), PART_ROWS)


def digest_of(values: Splits | Mask) -> str:
    """A piece's `digest`, given the split of each row in its range, or whether each is in the set."""
    return hashlib.sha256((np.packbits(values) if values.dtype == bool else values).data).hexdigest()[:32]


def place_of_flag(number: int) -> tuple[str, np.uint8]:
    """The stored column that holds a flag, and its bit there. Parquet is many times slower to write booleans."""
    return f"{EMPTY}{number // 8}", np.uint8(1 << number % 8)


def _grouped(columns: Mapping[str, Column], local: LocalEngine) -> list[Group]:
    together = sharing_vectors(columns, local.rows(columns.values()).definitions)
    grouped = set(chain(*together))
    names = [name for name in columns if name not in grouped]
    # Opening a file costs time for each of its columns, so a wide table is read in fewer, wider groups.
    width = max(_COLUMNS_PER_GROUP, len(names) // 32)
    # History is in memory once it is joined. In groups of its own, any thread can write any piece of it.
    history = {name for name, each in columns.items() if isinstance(local.definitions.get(each.id), History)}
    kinds = [[name for name in names if (name in history) == is_history] for is_history in (False, True)]
    some = [*together, *(kind[start : start + width] for kind in kinds for start in range(0, len(kind), width))]

    def group_of(names: Sequence[str]) -> Group:
        joined = (columns[name].id for name in names if name in history)
        return Group({name: columns[name] for name in names}, flags={id: at for at, id in enumerate(joined)})

    return list(map(group_of, some))


class _Task(NamedTuple):
    """One thread's work: to write some `parts` of an engine's rows as the pieces that are `planned`."""

    parts: Sequence[Part]
    planned: Sequence[Piece]


class _Writer:
    """Plans the pieces that groups lack, and has them written. A range with none of the set's rows gets no piece."""

    def __init__(self, local: LocalEngine, staging: Staging, progress: Progress, tapered: bool) -> None:
        self._local, self._staging, self._progress, self._tapered = local, staging, progress, tapered
        self.members = local.splits != OUT
        self._plan = cache(self._planned)

    def finish_splits(self, group: Group) -> Group:
        local = self._local

        def write(piece: Piece) -> StoredPiece:
            splits = local.splits[piece.start - local.start : piece.stop - local.start]
            positions, piece = (
                np.arange(piece.start, piece.stop),
                piece.model_copy(update={"digest": digest_of(splits)}),
            )
            if piece.rows < len(splits):
                splits, positions = splits[splits != OUT], positions[splits != OUT]
            names = pa.DictionaryArray.from_arrays(splits, pa.array(SPLITS), safe=False)
            return StoredPiece(piece, write_parquet([pa.table({SPLIT: names, ROW: positions})], self._staging))

        planned = [piece for start, stop in self._gaps(group) for piece in self._plan(start, stop)]
        return _with_pieces(group, local.resources.map(write, planned))

    def finish(self, groups: Sequence[Group]) -> list[Group]:
        # Groups that lack the same rows share one join of their history.
        alike: dict[tuple[tuple[int, int], ...] | None, list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            alike[self._gaps(group) if group.pieces else None].append(number)
        work: list[tuple[int, _GroupWriter, _Task]] = []
        for gaps, numbers in alike.items():
            columns = [each for number in numbers for each in groups[number].columns.values()]
            engine, tasks = self._all_rows() if gaps is None else self._rows_in(gaps, columns)
            engine.rows(columns)  # even with no rows, since a join refuses faulty events
            mask = self.members if gaps is None else None
            writers = {number: _GroupWriter(groups[number], engine, mask, self._staging) for number in numbers}
            for number, writer in writers.items():
                own = self._by_piece(tasks) if gaps is None and writer.reads_no_file else tasks
                work += [(number, writer, task) for task in own]
        total, finished = sum(piece.rows for *_, task in work for piece in task.planned), list[int]()

        def report(rows: int) -> None:
            self._progress("Writing columns", sum(finished), total)
            finished.append(rows)

        new: dict[int, list[StoredPiece]] = defaultdict(list)
        written = self._local.resources.map(lambda each: each[1].write(each[2], report), work)
        for (number, *_), pieces in zip(work, written, strict=True):
            new[number] += pieces
        return [_with_pieces(group, new[number]) for number, group in enumerate(groups)]

    def _all_rows(self) -> tuple[LocalEngine, list[_Task]]:
        runs: list[list[Part]] = []
        for part in self._local.frame.parts:
            if not runs or part.stop - runs[-1][0].start > _ROWS_WORTH_A_FILE:
                runs.append([])
            runs[-1].append(part)
        return self._local, [_Task(run, self._plan(run[0].start, run[-1].stop)) for run in runs]

    def _by_piece(self, tasks: Sequence[_Task]) -> list[_Task]:
        pieces, offset = (piece for task in tasks for piece in task.planned), self._local.start
        return [_Task([Part(piece.start - offset, piece.stop - offset)], [piece]) for piece in pieces]

    def _rows_in(self, gaps: Sequence[tuple[int, int]], columns: Sequence[Column]) -> tuple[LocalEngine, list[_Task]]:
        """An engine on just the set's rows in some ranges, with a task for each piece."""
        planned, chosen = [piece for gap in gaps for piece in self._plan(*gap)], np.zeros(len(self.members), bool)
        for start, stop in gaps:
            chosen[start:stop] = self.members[start:stop]
        bounds = pairwise(accumulate((piece.rows for piece in planned), initial=0))
        tasks = [_Task([Part(start, stop)], [piece]) for (start, stop), piece in zip(bounds, planned, strict=True)]
        return self._local.subset(chosen, columns), tasks

    def _gaps(self, group: Group) -> tuple[tuple[int, int], ...]:
        """The ranges of rows that the group has no piece for."""
        if not group.pieces:
            return tuple((task.parts[0].start, task.parts[-1].stop) for task in self._all_rows()[1])
        return gaps_between(((piece.start, piece.stop) for piece, _ in group.pieces), len(self.members))

    def _planned(self, start: int, stop: int) -> list[Piece]:
        """The pieces for a range of the engine's rows, as yet without counts."""
        pieces, offset = [], self._local.start
        while start < stop:
            limit = piece_limit(len(self.members) - start) if self._tapered else PART_ROWS
            end = start + limit if stop - start > limit * 3 // 2 else stop
            if rows := int(np.count_nonzero(members := self.members[start:end])):
                pieces.append(Piece(start=offset + start, stop=offset + end, rows=rows, digest=digest_of(members)))
            start = end
        return pieces


def _with_pieces(group: Group, more: Iterable[StoredPiece]) -> Group:
    return replace(group, pieces=sorted([*group.pieces, *more], key=lambda each: each.piece.start))


class _GroupWriter:
    """Computes a group's columns and, beside them, where each column behind them is NULL or found nothing."""

    def __init__(self, group: Group, local: LocalEngine, mask: Mask | None, staging: Staging) -> None:
        columns, definitions = group.columns, local.definitions
        self._names, self._flags, self._staging = list(columns), group.flags, staging
        behind = upstream(columns.values(), definitions)
        computed = {id: definitions[id] for id in behind if id in definitions and id != LABEL_ID}
        self._joins = [id for id, expr in computed.items() if isinstance(expr, History)]
        self._inputs = {
            id: [read.id for read in expr.columns() if read.id not in (DRAW.id, LABEL_ID)]
            for id, expr in computed.items()
            if not isinstance(expr, History)
        }
        # By id, the names in a batch of the columns whose values it holds. Of the others, it holds where they are NULL.
        self._at_hand = {column.id: f".{name}" for name, column in columns.items()}
        watched = {id for output, inputs in self._inputs.items() for id in (output, *inputs)} - self._at_hand.keys()
        self._at_hand |= {id: f"#{id}" for id in watched if id in local.frame and behind[id].type != "string"}
        extra = {f"#{id}": behind[id] if id in self._at_hand else local.is_missing(behind[id]) for id in watched}
        extra |= {EMPTY + id: local.finds_nothing(id) for id in self._joins}
        self._rows = local.rows(columns.values(), mask)
        outputs = {**{f".{name}": column for name, column in columns.items()}, **extra}
        self._program = cache(partial(self._rows.program, outputs))  # planned while other groups are being written
        attached = self._rows.frame.attached
        self.reads_no_file = all(read.id in attached for expr in outputs.values() for read in expr.columns())

    def write(self, task: _Task, report: Callable[[int], None]) -> list[StoredPiece]:
        batches = chain.from_iterable(map(partial(self._rows.batches, self._program()), task.parts))
        streams = _cut(batches, [piece.rows for piece in task.planned])
        return [self._write(piece, stream, report) for piece, stream in zip(task.planned, streams, strict=True)]

    def _write(self, piece: Piece, batches: Iterable[pa.Table], report: Callable[[int], None]) -> StoredPiece:
        nulls, introduced, found_nothing = Counter[str](), Counter[str](), Counter[str]()

        def counted(batch: pa.Table) -> pa.Table:
            report(batch.num_rows)
            stored = pa.table({name: batch[f".{name}"] for name in self._names} | self._packed_flags(batch))
            nulls.update({name: stored[name].null_count for name in self._names})
            introduced.update({id: self._introduced(batch, id, inputs) for id, inputs in self._inputs.items()})
            found_nothing.update({id: _count_true(batch[EMPTY + id]) for id in self._joins})
            return stored

        file = write_parquet(map(counted, batches), self._staging)
        counts = {"nulls": dict(+nulls), "introduced": dict(+introduced), "found_nothing": dict(+found_nothing)}
        return StoredPiece(piece.model_copy(update=counts), file)

    def _packed_flags(self, batch: pa.Table) -> dict[str, NDArray[np.uint8]]:
        packed: dict[str, NDArray[np.uint8]] = defaultdict(lambda: np.zeros(batch.num_rows, np.uint8))
        for id, number in self._flags.items():
            name, bit = place_of_flag(number)
            packed[name] |= flags(whole(batch[EMPTY + id])) * bit
        return packed

    def _introduced(self, batch: pa.Table, id: str, inputs: Sequence[str]) -> int:
        """The NULLs of a column that came from inputs that were not NULL."""

        def is_null(id: str) -> pa.ChunkedArray:
            return batch[self._at_hand[id]].is_null() if id in self._at_hand else batch[f"#{id}"]

        if id in self._at_hand and not batch[self._at_hand[id]].null_count:
            return 0
        nulls = is_null(id)
        return _count_true(nulls) and _count_true(reduce(pc.and_not, map(is_null, inputs), nulls))


def _count_true(values: pa.ChunkedArray) -> int:
    return sum(chunk.true_count for chunk in values.chunks)


def _cut(batches: Iterator[pa.Table], sizes: Iterable[int]) -> Iterator[Iterator[pa.Table]]:
    """For each size, a stream of that many of the rows. Each must be read to its end before the next is begun."""
    left_over: list[pa.Table] = []

    def stream(size: int) -> Iterator[pa.Table]:
        while size:
            batch = left_over.pop() if left_over else next(batches)
            if batch.num_rows > size:
                left_over.append(batch.slice(size))
                batch = batch.slice(0, size)
            if batch.num_rows:
                size -= batch.num_rows
                yield batch

    return map(stream, sizes)
