"""What a set's last build holds that is still right on today's data, so that a build costs what changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce

import numpy as np
import pyarrow as pa

from featurestore.build.dataset import read_columns
from featurestore.build.derived import frame_of
from featurestore.build.job import Job
from featurestore.build.writer import Group, StoredPiece, digest_of, piece_limit, place_of_flag
from featurestore.definitions.version import Key
from featurestore.engine.changes import Changes, Shared, shared_mask, shared_rows
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache, joins_among
from featurestore.engine.local import EMPTY, OUT, LocalEngine, Recalled
from featurestore.errors import DataError, StoreError
from featurestore.expr.arrow import Mask, choose_rows
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill, ParamTable, column
from featurestore.expr.plan import ROW, upstream
from featurestore.expr.serial import to_json
from featurestore.hashing import canonical_json
from featurestore.storage.build import Build
from featurestore.storage.manifest import BuildColumn, Piece

# So many small pieces in a row are computed again as one, or a table would gain a file every day for ever.
_PIECES_TO_MERGE = 16


class Predecessor:
    """An earlier `build` on rows of the same version of `source`, seen from a job that makes a new one.

    One of its values still holds if the column has the same expression, which looks at one row at a time; if the row
    is in a file that both snapshots have; and if no changed event can affect the history behind it.
    Whatever cannot be read, or shown to hold, is left to be computed.
    """

    def __init__(self, job: Job, source: Key, build: Build) -> None:
        self._job, self._source, self._build, self._manifest = job, source, build, build.manifest
        self._columns = {each.id: each for each in self._manifest.columns if each.group in self._manifest.pieces}
        # By the id of a column of history, the rows for which it may have changed.
        self._affected: dict[str, Mask] = {}
        self._is_whole = cache(lambda file: not job.backend.files.fault(file))

    def splits(self, local: LocalEngine) -> Group:
        """The pieces of splits and positions that are as they would be written today."""
        pieces = self._pieces(self._columns[ROW].group) if ROW in self._columns else []
        same = [each for each in pieces if each.piece.digest == digest_of(local.splits[_range(each.piece)])]
        return Group({}, self._worth_sharing(same, local))

    def groups(self, columns: Sequence[Column], local: LocalEngine) -> list[Group]:
        """Those of `columns` that still hold in some pieces, in groups with those pieces."""
        by_group: dict[int, dict[str, Column]] = defaultdict(dict)
        for each in self._unchanged(columns, local):
            by_group[self._columns[each.id].group][self._columns[each.id].stored_as] = each
        found = [self._group(number, held, local) for number, held in by_group.items()]
        return [group for group in found if group.pieces]

    def recall(self, local: LocalEngine, nodes: Mapping[str, History]) -> Recalled | None:
        """The answers of a join that still hold, if the table has all its columns and they fit in memory."""
        columns = [column(id, node.type) for id, node in nodes.items()]
        fits = 8 * len(nodes) * len(local) <= local.resources.memory_limit // 16
        flagged = [each for each in self._unchanged(columns, local) if self._columns[each.id].flag is not None]
        if not fits or len(flagged) < len(nodes):
            return None
        try:
            positions, table = self._read([self._columns[ROW]])[0].to_numpy(), self._read_history(nodes)
        except StoreError:
            return None
        today = np.full(self._manifest.source_rows, -1)
        for before, after, rows in self._shared:
            today[before : before + rows] = np.arange(after, after + rows)
        today, known = today[positions], np.zeros(len(local), bool)
        kept = (today >= 0) & ~self._stale(columns, local)[today]
        known[today[kept]], table = True, choose_rows(table, kept)
        # Unless some row finds an event, only the whole join can tell whether any key matches at all.
        found_any = any(False in table[EMPTY + id].unique().to_pylist() for id in nodes)
        return Recalled(known, table) if found_any else None

    def _group(self, number: int, columns: dict[str, Column], local: LocalEngine) -> Group:
        members, moved = local.splits != OUT, self._moved(self._pieces(number))
        pieces = [each for each in moved if each.piece.digest == digest_of(members[_range(each.piece)])]

        def holding(each: Column) -> list[bool]:
            stale = self._stale([each], local)
            return [not (stale[_range(piece)] & members[_range(piece)]).any() for piece, _ in pieces]

        holds = {name: np.array(holding(each), bool) for name, each in columns.items()}
        rows = {name: int(held @ np.array([piece.rows for piece, _ in pieces])) for name, held in holds.items()}
        # A column that has changed in far more rows than the others would have them all computed again.
        kept = {name: each for name, each in columns.items() if 2 * rows[name] >= max(rows.values())}
        shared = [each for at, each in enumerate(pieces) if all(holds[name][at] for name in kept)]
        shared = self._worth_sharing(shared, local)
        joins = joins_among(upstream(kept.values(), local.definitions), local.definitions)
        flags = {each.id: flag for each in kept.values() if (flag := self._columns[each.id].flag) is not None}
        return Group(kept, shared if all(_finds_events(nodes, shared) for nodes in joins) else [], flags)

    def _pieces(self, group: int) -> list[StoredPiece]:
        return list(map(StoredPiece, self._manifest.pieces[group], self._manifest.groups[group]))

    def _moved(self, pieces: Sequence[StoredPiece]) -> Iterator[StoredPiece]:
        """The pieces whose rows are all still in the source, at today's positions."""
        for before, after, rows in self._shared:
            for piece, file in pieces:
                if before <= piece.start and piece.stop <= before + rows:
                    moved = {"start": piece.start + after - before, "stop": piece.stop + after - before}
                    yield StoredPiece(piece.model_copy(update=moved), file)

    def _worth_sharing(self, pieces: Sequence[StoredPiece], local: LocalEngine) -> list[StoredPiece]:
        """The pieces that are whole, but for runs of small ones that would be written as one today."""
        kept: list[StoredPiece] = []
        for each in pieces:
            kept += [each] if self._is_whole(each.file) else []
            if len(run := [piece for piece, _ in kept[-_PIECES_TO_MERGE:]]) == _PIECES_TO_MERGE:
                span, largest = run[-1].stop - run[0].start, max(piece.rows for piece in run)
                # Pieces of like size merge, so that a row is written again only a few times.
                if span <= piece_limit(len(local) - run[0].start) and 4 * largest <= sum(piece.rows for piece in run):
                    del kept[-_PIECES_TO_MERGE:]
        return kept

    def _unchanged(self, columns: Sequence[Column], local: LocalEngine) -> list[Column]:
        """Those of `columns` that the build stored, and that mean for each row what they meant then."""
        held = [each for each in columns if each.id in self._columns and self._columns[each.id].type == each.type]
        if not held or not self._shared or self._definitions is None:
            return []
        is_same = cache(lambda id: self._is_same(id, local.definitions.get(id)))
        return [each for each in held if all(map(is_same, upstream([each], local.definitions)))]

    def _is_same(self, id: str, today: Expr | None) -> bool:
        assert self._definitions is not None
        then, raw = self._definitions.get(id), self._build.plan.raw.get(id)
        if today is None:
            return then is None and raw is not None and raw.source == self._source.short
        return then is not None and not isinstance(today, Fill) and _are_equal(then, today)

    def _stale(self, columns: Sequence[Column], local: LocalEngine) -> Mask:
        """The rows for which some history behind `columns` may have changed."""
        behind = [id for id in upstream(columns, local.definitions) if isinstance(local.definitions.get(id), History)]
        if not self._affected.keys() >= set(behind):
            self._find_affected(behind, local)
        masks = [self._affected[id] for id in behind]
        return reduce(np.logical_or, masks) if masks else np.zeros(len(local), bool)

    def _find_affected(self, ids: Sequence[str], local: LocalEngine) -> None:
        """Answer for `ids`, and for whatever else their joins give that is unchanged, since that costs little more."""
        is_old = shared_mask(self._shared, len(local))
        stored = [column(id, each.type) for id, each in self._columns.items()]
        known = upstream(self._unchanged(stored, local), local.definitions).keys() - self._affected.keys()
        for nodes in joins_among(sorted(known), local.definitions):
            if not nodes.keys().isdisjoint(ids):
                try:
                    self._affected |= self._changes.affected(nodes, local, is_old)
                except (DataError, StoreError):  # if it is today's data that is at fault, the join will say so
                    self._affected |= dict.fromkeys(nodes, is_old)

    def _read_history(self, ids: Iterable[str]) -> pa.Table:
        """Some columns of history by id, and their `EMPTY` flags."""
        held = [self._columns[id].model_copy(update={"name": id}) for id in ids]
        places = {each.id: place_of_flag(each.flag) for each in held if each.flag is not None}
        packed = [each.model_copy(update={"name": EMPTY + each.id, "stored_as": places[each.id][0]}) for each in held]
        table = self._read([*held, *packed])
        empty = {EMPTY + id: table[EMPTY + id].to_numpy() & bit > 0 for id, (_, bit) in places.items()}
        return pa.table({id: table[id] for id in places} | empty)

    def _read(self, columns: Sequence[BuildColumn]) -> pa.Table:
        return read_columns(self._manifest.groups, columns, self._build.locate, self._job.resources.threads)

    @cached_property
    def _definitions(self) -> dict[str, Expr] | None:
        """None if the plan cannot be read."""
        try:
            return self._build.plan.definitions(new_rows=False)
        except StoreError:
            return None

    @cached_property
    def _shared(self) -> list[Shared]:
        before = self._manifest.sources[self._source.short].snapshot
        return shared_rows(before.file_rows, self._job.snapshot_of(self._source).file_rows)

    @cached_property
    def _changes(self) -> Changes:
        job, snapshots = self._job, {short: read.snapshot for short, read in self._manifest.sources.items()}

        @cache
        def before(short: str) -> tuple[Frame, SortCache]:
            return frame_of(job.source(short), snapshots[short], job.staging), SortCache(None, snapshots[short].id)

        return Changes(
            {short: each.file_rows for short, each in snapshots.items()}, before, job.events_of, job.resources
        )


def _range(piece: Piece) -> slice:
    return slice(piece.start, piece.stop)


def _finds_events(nodes: Mapping[str, History], pieces: Sequence[StoredPiece]) -> bool:
    """Whether some row of the pieces finds an event. If none does, only the whole join can tell if any key matches."""
    return any(piece.found_nothing.get(id, 0) < piece.rows for piece, _ in pieces for id in nodes)


def _are_equal(left: Expr, right: Expr) -> bool:
    """Whether two expressions are the same, their fitted tables included."""
    (form, tables), (other_form, others) = _form(left), _form(right)
    try:
        return form == other_form and all(a.rows.equals(b.rows) for a, b in zip(tables, others, strict=True))
    except StoreError:
        return False


def _form(expr: Expr) -> tuple[str, list[ParamTable]]:
    tables: dict[ParamTable, int] = {}
    return canonical_json(to_json(expr, lambda table: tables.setdefault(table, len(tables)))), list(tables)
