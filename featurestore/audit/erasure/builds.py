"""Rewrites snapshots and builds without an erased entity. A file that holds nothing of it stays as it is."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.audit.erasure.plans import EntityKey, PlanEraser, replaced, texts_in, word
from featurestore.build.dataset import read_columns
from featurestore.build.job import Job
from featurestore.build.replay import Replay
from featurestore.build.writer import place_of_flag, write_parquet
from featurestore.definitions.version import Key
from featurestore.engine.history.timing import complete_until
from featurestore.engine.local import OUT, Splits
from featurestore.engine.streams import differing
from featurestore.errors import FeatureStoreError
from featurestore.expr.arrow import Mask, conform
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill, Invoke
from featurestore.expr.plan import ROW, SPLIT, SPLITS, upstream
from featurestore.hashing import content_hash
from featurestore.sources.erased import are_erased, erased_rows, must_be_rewritten, write_blanked
from featurestore.storage.build import Build
from featurestore.storage.erasures import ErasedKeys, spelling
from featurestore.storage.files import StoredFile
from featurestore.storage.manifest import BuildColumn, Manifest, Snapshot, SnapshotFile

# A cell that a message about how a column was read gives as an example, as in `'N/A' (line 12)`.
_EXAMPLE = re.compile(r"""(?<!\S)(['"])(?:(?!\1)[^\\]|\\.)*\1(?= \()""")


class SnapshotEraser:
    """Blanks one key's rows in the snapshots of `sources`: a source, and its grids. Each file is read once."""

    def __init__(self, job: Job, sources: Collection[str], key: EntityKey, hashed: ErasedKeys) -> None:
        self.job, self.sources, self.key, self.hashed = job, sources, key, hashed
        self._done: dict[tuple[StoredFile, tuple[str, ...]], tuple[StoredFile, Mask]] = {}
        self.most_rows = 0
        self.not_reached: list[str] = []

    @property
    def redirects(self) -> dict[str, str]:
        return {old.path: new.path for (old, _), (new, _) in self._done.items() if old != new}

    def keys_of(self, source: Key) -> ErasedKeys:
        self.job.load([source])
        return self.hashed.under(self.job.graph.source(source).key)

    def run(self, source: Key, snapshot: Snapshot) -> tuple[Snapshot, Mask]:
        """The snapshot without the key, and the rows that held it."""
        keys = self.keys_of(source)
        if not keys.columns_among(snapshot.columns):
            self.not_reached.append(f"a snapshot of {self.job.graph[source]}, which lacks the key's columns")
        done = [self._file(part, keys) for part in snapshot.files]
        rows = np.concatenate([rows for _, rows in done])
        if not self.job.graph.inputs(source):  # a grid's rows are made up
            self.most_rows = max(self.most_rows, int(rows.sum()))
        files = tuple(
            part.model_copy(update={"file": file, "origin": self._name(part.origin), "listing": self._listing(part)})
            for part, (file, _) in zip(snapshot.files, done, strict=True)
        )
        changes: dict[str, Any] = {"files": files}
        if rows.any():
            id = content_hash([snapshot.id, "erased", [part.file.sha256 for part in files]])
            changes |= {"id": id, "erased": True, "reading": self._without_examples(snapshot.reading)}
        new = snapshot.model_copy(update=changes)
        if self.key.text and self.key.text in texts_in(new.reading["columns"]):
            self.not_reached.append(f"the order of a category of {self.job.graph[source]}, which lists the key")
        return new, rows

    def _file(self, part: SnapshotFile, keys: ErasedKeys) -> tuple[StoredFile, Mask]:
        if (which := (part.file, keys.renamed)) not in self._done:
            staging, file = self.job.staging, part.file
            rows = erased_rows(path := staging.path(file), [keys])
            if must_be_rewritten(path, rows):
                sha256 = write_blanked(path, rows, target := staging.new_path(), self.job.resources.budget)
                file = staging.add("snapshots", target, sha256)
            self._done[which] = file, rows
        return self._done[which]

    def _without_examples(self, reading: dict[str, Any]) -> dict[str, Any]:
        """Nothing says whose row the example in a message came from, so all of them go."""
        messages = {name: reading[name] for name in ("doubts", "notes", "dates", "nanoseconds") if name in reading}
        new = {text: self._name(_EXAMPLE.sub("'...'", text)) for text in texts_in(messages)}
        return {**reading, **replaced(messages, new)}

    def _name(self, origin: str) -> str:
        """A file's name, which can hold the key in a folder such as `customer=17`."""
        folders = [
            f"{column}={spelling(part)}" for column, part in zip(self.hashed.columns, self.key.parts, strict=True)
        ]
        if not all(word(folder).search(origin) for folder in folders):
            return origin
        self.not_reached.append(
            "the source's folders that are named after the key, whose names a later snapshot records"
        )
        for folder in folders:
            origin = word(folder).sub("erased", origin)
        return origin

    def _listing(self, part: SnapshotFile) -> StoredFile | None:
        if not part.listing:
            return None
        origins = json.loads(self.job.staging.path(part.listing).read_bytes())
        new = [[self._name(name), *rest] for name, *rest in origins]
        return part.listing if new == origins else self.job.staging.add_json("snapshots", json.dumps(new))


@dataclass
class Rewritten:
    """A build's new manifest, and what was taken out of it."""

    manifest: Manifest
    held: bool = False  # whether any of its snapshots had the key
    rows: int = 0
    entries: int = 0
    # The columns in which other rows now have other values, such as a total by shop.
    recomputed: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)


class BuildEraser:
    """Rewrites one build. Its other rows keep their splits, and their values unless those came from the erased rows."""

    def __init__(self, snapshots: SnapshotEraser, build: Build, stand_in: str) -> None:
        self._snapshots, self._build, self._stand_in = snapshots, build, stand_in
        self._job, self._old = snapshots.job, build.manifest
        self._not_reached: list[str] = []
        self._held: dict[Key, Mask] = {}
        sources = dict(self._old.sources)
        for key, snapshot in self._old.snapshots.items():
            if key.name in snapshots.sources:
                new, self._held[key] = snapshots.run(key, snapshot)
                sources[key.short] = sources[key.short].model_copy(update={"snapshot": new})
        self._blanked = self._old.model_copy(update={"sources": sources})

    def run(self) -> Rewritten:
        if not any(rows.any() for rows in self._held.values()):
            groups = tuple(
                tuple(self._own_columns_only(n, file) for file in files) for n, files in enumerate(self._old.groups)
            )
            return Rewritten(self._blanked.model_copy(update={"groups": groups}))
        blanked = self._blanked.model_copy(update={"complete_until": self._completeness()})
        before, after = self._before, self._replay(blanked)
        leaving = self._leaving(after)
        stays = (before.splits != OUT) & ~leaving
        everyone = np.ones(len(stays), bool)
        eraser = PlanEraser(
            self._snapshots.key,
            self._stand_in,
            lambda exprs: _values(before, exprs, everyone),
            lambda exprs: _values(after, exprs, ~leaving),
            self._job.staging,
        )
        plan, parameters = eraser.run(self._build.plan)
        fields = replaced(self._blanked.model_dump(include={"choices", "gaps", "columns"}), eraser.renamed)
        manifest = Manifest.model_validate(
            dict(blanked) | fields | {"plan": plan, "parameters": parameters, "erased": True, "pieces": {}}
        )
        final = self._replay(manifest, np.where(stays, before.splits, np.int8(OUT)))
        stale = {eraser.renamed.get(id, id) for id in (*eraser.changed, *self._reading_other_rows())}
        done = self._with_table(final, leaving, stale)
        done.entries, done.not_reached = eraser.entries, [*self._not_reached, *eraser.not_reached]
        return done

    @cached_property
    def _before(self) -> Replay:
        job = self._job
        return Replay(Job(job.backend, job.staging, job.resources), self._build)

    def _replay(self, manifest: Manifest, splits: Splits | None = None) -> Replay:
        """The build as `manifest` describes it, with its rows divided as before unless `splits` are given."""
        job, old = self._job, self._build
        build = Build(old.manifest_file, job.staging.path, old.folders, old.trusted)
        build.manifest = manifest
        replay = Replay(Job(job.backend, job.staging, job.resources), build)
        replay.splits = self._before.splits if splits is None else splits
        return replay

    def _completeness(self) -> dict[str, int]:
        """Without this, erasing whoever has a source's newest rows would make other rows' labels immature."""
        outcomes = {node.source: node for node in self._joins.values() if node.outcome and self._is_erased(node)}
        return {source: complete_until(node, self._before.events_of(source)[0]) for source, node in outcomes.items()}

    # Which rows go, and which values

    def _leaving(self, after: Replay) -> Mask:
        """The source's rows that are the entity's, and those whose label came from its rows alone."""
        before = self._before
        leaving = self._held.get(before.layout.source, np.zeros(len(before.splits), bool)).copy()
        if before.layout.source not in self._held:
            for keys in {tuple(key.id for key in keys): keys for keys in self._by_entity.values()}.values():
                leaving |= are_erased(self._snapshots.hashed, before.local.collect(keys).columns)
        stale, members = self._reading_other_rows(), (before.splits != OUT) & ~leaving
        for label in before.plan.label.values():
            if values := self._recomputed(after, label, members, stale):
                leaving[members] |= values.is_null().to_numpy()
        return leaving

    @cached_property
    def _joins(self) -> dict[str, History]:
        """The columns of history that read the erased source, at any hop."""
        return {
            id: node
            for id, node in self._before.definitions.items()
            if isinstance(node, History) and any(map(self._is_erased, node.hops()))
        }

    def _is_erased(self, hop: History) -> bool:
        return hop.source.partition("@")[0] in self._snapshots.sources

    @cached_property
    def _by_entity(self) -> dict[str, list[Column]]:
        """The joins that give each row the history of its own entity, with the row's columns that hold the key."""
        replay, found = self._before, {}
        raw, own = replay.plan.raw, self._snapshots.keys_of(replay.layout.source)
        is_erased_source = replay.layout.source in self._held
        for id, node in self._joins.items():
            if not self._is_erased(node):
                continue
            pairs = zip(node.keys, node.row_keys, strict=True)
            by_name = {raw[key.id].name: of_row for key, of_row in pairs if key.id in raw}
            erased = self._snapshots.keys_of(replay.job.source(node.source))
            keys = [by_name[name] for name in erased.columns_among(by_name)]
            if not keys or any(key.id not in raw or key.id in replay.definitions for key in keys):
                continue
            names = [raw[key.id].name for key in keys]
            # Rows of another source are the entity's if they join by that source's own key, or if it has none.
            expected = own if is_erased_source else own.model_copy(update={"columns": own.renamed})
            if not expected.columns or expected.columns_among(names) == names:
                found[id] = keys
        return found

    def _reading_other_rows(self) -> set[str]:
        """The columns through which a row that stays can have seen one that is erased."""
        fills = {id for id, node in self._before.definitions.items() if isinstance(node, Fill)}
        return fills | {
            id
            for id, node in self._joins.items()
            if id not in self._by_entity or sum(map(self._is_erased, node.hops())) > 1
        }

    def _recomputed(self, replay: Replay, column: Column, rows: Mask, stale: set[str]) -> pa.ChunkedArray | None:
        """A column's values in some rows, if it reads one of the `stale` ids and can be computed."""
        if stale.isdisjoint(upstream([column], replay.definitions)):
            return None
        try:
            return replay.local.collect([column], rows)[0]
        except FeatureStoreError as error:
            self._not_reached.append(f"column {replay.plan.name_of(column.id)}, which cannot be computed here: {error}")
            return None

    # The table

    def _with_table(self, final: Replay, leaving: Mask, stale: set[str]) -> Rewritten:
        old, manifest = self._old, final.manifest
        places = self._read([each for each in old.columns if each.name in (ROW, SPLIT)])
        positions = places[ROW].fill_null(-1).to_numpy()
        is_real = positions >= 0
        kept = ~(leaving[positions] & is_real)
        if not is_real.all():
            kept &= ~self._synthetic_with_key(is_real)
        members = final.splits != OUT
        ranks = pa.array(np.cumsum(members)[positions[kept]] - 1, mask=~is_real[kept])
        groups, columns, recomputed = [], {}, set[str]()
        for group, files in enumerate(old.groups):
            held = [pair for pair in zip(old.columns, manifest.columns, strict=True) if pair[0].group == group]
            fresh = {}
            for was, now in held:
                if values := self._recomputed(final, Column(now.type, (), now.id), members, stale):
                    fresh[was.stored_as] = values.take(ranks)
            stored_as = {was.stored_as: was.stored_as if was.id == now.id else now.name for was, now in held}
            new, nulls, differ = self._rewrite(files, stored_as, kept, fresh, is_real[kept])
            groups.append(new)
            recomputed |= {now.name for was, now in held if was.stored_as in differ}
            for was, now in held:
                name = stored_as[was.stored_as]
                columns[now.name] = now.model_copy(update={"stored_as": name, "nulls": nulls[name], "flag": None})
        sizes = Counter(places[SPLIT].filter(kept).cast(pa.string()).to_pylist())
        gone = len(kept) - int(kept.sum())
        changes = {
            "groups": tuple(groups),
            "columns": tuple(columns[each.name] for each in manifest.columns),
            "rows": {split: sizes[split] for split in SPLITS if sizes[split]},
            "row_changes": old.row_changes | {"erased": old.row_changes.get("erased", 0) - gone},
        }
        in_order = [each.name for each in manifest.columns if each.name in recomputed]
        return Rewritten(manifest.model_copy(update=changes), True, gone, recomputed=in_order)

    def _synthetic_with_key(self, is_real: Mask) -> Mask:
        """A synthetic row blends real ones, and copies their categories whole."""
        self._not_reached.append("the synthetic rows of `resample`, which may be blends of the erased ones")
        raw, keys = self._before.plan.raw, self._snapshots.keys_of(self._before.layout.source)
        held = {raw[each.id].name: each for each in self._old.columns if each.id in raw}
        if not (names := keys.columns_among(held)):
            return np.zeros(len(is_real), bool)
        return are_erased(keys, self._read([held[name] for name in names]).columns) & ~is_real

    def _read(self, columns: Sequence[BuildColumn]) -> pa.Table:
        return read_columns(self._old.groups, columns, self._build.locate, self._job.backend.settings.threads)

    def _rewrite(
        self,
        files: Sequence[StoredFile],
        stored_as: dict[str, str],
        kept: Mask,
        fresh: dict[str, pa.ChunkedArray],
        is_real: Mask,
    ) -> tuple[tuple[StoredFile, ...], Counter[str], set[str]]:
        """A group's new files, the NULLs in each column, and the columns whose `fresh` values differ from the stored.

        `fresh` and `is_real` cover the rows that are `kept`.
        """
        new, nulls, differ, read, written = [], Counter[str](), set(), 0, 0
        for file in files:
            whole = pq.ParquetFile(self._build.locate(file)).read()
            table = whole.select(list(stored_as)).filter(kept[read : (read := read + len(whole))])
            here = slice(written, written := written + len(table))
            for name, values in fresh.items():
                if (changed := differing(table[name], values[here]) & is_real[here]).any():
                    differ.add(name)
                    merged = pc.if_else(changed, values[here].cast(table[name].type), table[name])
                    table = table.set_column(table.column_names.index(name), name, merged)
            table = table.rename_columns(list(stored_as.values()))
            nulls.update({name: table[name].null_count for name in table.column_names})
            is_same = not _others(whole.schema, table.column_names) and table == whole.select(list(stored_as))
            new.append(file if is_same else write_parquet([table], self._job.staging))
        return tuple(new), nulls, differ

    def _own_columns_only(self, group: int, file: StoredFile) -> StoredFile:
        """A file that was taken over from another build can have more columns, which that one filled with history."""
        names = list(dict.fromkeys(each.stored_as for each in self._old.columns if each.group == group))
        with pq.ParquetFile(self._build.locate(file)) as parquet:
            if not (others := _others(parquet.schema_arrow, names)):
                return file
            return write_parquet([parquet.read().drop_columns(others)], self._job.staging)


def _others(schema: pa.Schema, own: Collection[str]) -> list[str]:
    """A file's other columns of values. The flags that say where history found nothing are no one's data."""
    flags = {place_of_flag(number)[0] for number in range(len(schema))}
    return [name for name in schema.names if name not in own and name not in flags]


def _values(replay: Replay, exprs: Sequence[Expr], rows: Mask) -> pa.Table:
    """Some expressions in some rows of the source. A user's function need only accept the rows of the set."""
    behind = [
        *exprs,
        *(replay.definitions[id] for id in upstream(exprs, replay.definitions) if id in replay.definitions),
    ]
    if any(isinstance(node, Invoke) for expr in behind for node in expr.walk()):
        rows = rows & (replay.splits != OUT)
    values = replay.local.collect(exprs, rows)
    return pa.table(
        [conform(each, expr.type) for each, expr in zip(values.columns, exprs, strict=True)], names=values.column_names
    )
