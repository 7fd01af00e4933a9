"""Making a new build's files and its manifest."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import distribution

from featurestore.build.dataset import read_columns
from featurestore.build.fit import fit, null_refusal
from featurestore.build.fitting import Fold
from featurestore.build.job import Job
from featurestore.build.predecessor import Predecessor
from featurestore.build.reuse import Earlier
from featurestore.build.writer import Group, Written, write_parquet, write_rows
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.engine.local import LocalEngine
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, column
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC, Plan, upstream
from featurestore.hashing import content_hash
from featurestore.storage.build import save_plan
from featurestore.storage.files import StoredFile
from featurestore.storage.manifest import REVISION, BuildColumn, Gaps, Manifest, Piece, Pin, Role, SourceRead
from featurestore.storage.registry.events import now

_LIBRARIES = ("featurestore", "duckdb", "pyarrow", "numpy", "pandas", "scipy", "scikit-learn", "imbalanced-learn")
Files = tuple[StoredFile, ...]

log = logging.getLogger("featurestore")


@dataclass
class _Table:
    """A build's columns, as they are gathered from earlier builds and from new files."""

    groups: list[Files] = field(default_factory=list)
    pieces: dict[int, tuple[Piece, ...]] = field(default_factory=dict)
    columns: dict[str, BuildColumn] = field(default_factory=dict)

    def add_group(self, files: Iterable[StoredFile], pieces: Iterable[Piece] = ()) -> int:
        self.groups.append(tuple(files))
        if pieces := tuple(pieces):
            self.pieces[len(self.groups) - 1] = pieces
        return len(self.groups) - 1

    def add_written(self, group: Group) -> int:
        return self.add_group((file for _, file in group.pieces), (piece for piece, _ in group.pieces))

    def add(self, slot: "_Slot", group: int, stored_as: str, nulls: int, flag: int | None = None) -> None:
        self.columns[slot.name] = BuildColumn(
            name=slot.name,
            type=slot.column.type,
            role=slot.role,
            id=slot.column.id,
            key=slot.key,
            group=group,
            stored_as=stored_as,
            nulls=nulls,
            flag=flag,
        )


@dataclass(frozen=True)
class _Slot:
    """A column that the table must have."""

    name: str
    role: Role
    column: Column
    key: str


class Materializer:
    """Fits a set when it is made. `run` then writes the table, and leaves the files staged in the job."""

    def __init__(self, job: Job, key: Key, id: str, fold: Fold | None = None) -> None:
        self._job = job
        self._id = id
        self._layout = SetLayout(job.graph, key)
        self._keys = job.graph.closure([key])
        self._libraries = {name: _version(name) for name in _LIBRARIES}
        # Builds that agree in this may share the values of some rows. A backtest is nobody's predecessor but another's.
        code = [job.backend.settings.engine, REVISION, self._libraries]
        self.series = content_hash(["series", key.name, self._layout.source, code, bool(job.graph.as_of)])
        self._earlier = Earlier(job.backend)
        if not job.cluster and (last := self._earlier.newest(self.series)):
            self._earlier.predecessor = Predecessor(job, self._layout.source, last)
        self._fitted = fit(job, self._layout, fold=fold, earlier=self._earlier)
        self._row_changes = dict(self._fitted.row_changes)
        self._table = _Table()
        self._gaps: dict[str, Gaps] = {}
        self.columns_reused = 0

    def run(self) -> tuple[Manifest, Plan]:
        fitted, settings, progress = self._fitted, self._layout.settings, self._job.progress
        plan = fitted.plan
        slots = self._slots(plan)
        if settings.resample:
            fitted.engine.check_fits_on_driver("`resample`", sum(fitted.rows.values()) * len(slots))
        with self._job.resources.budget.start(save_plan, plan, self._job.staging) as saving:
            self._write(self._reuse(slots), plan)
            saved = saving.result()
        for name in plan.label:
            if count := self._table.columns[name].nulls:
                raise null_refusal("label", name, count, settings.where)
        rows, split = dict(fitted.rows), self._layout.split
        for name, bound in (("test", split.test), ("validation", split.validation)):
            if bound and name not in rows and split.method in ("random", "time"):
                log.warning("%s has no %s rows. Check its `split`.", self._job.graph[self._layout.key], name)
        if settings.resample:
            progress("Resampling", 0, 0)
            slots = self._resample(slots, plan, rows)
        return self._manifest(*saved, slots, rows), plan

    def _slots(self, plan: Plan) -> list[_Slot]:
        steps = self._fitted.planner
        roles: Mapping[Role, dict[str, Column]] = {"keep": plan.keep, "feature": plan.features, "label": plan.label}
        return [
            _Slot(SPLIT, "bookkeeping", column(SPLIT, "string"), self._fitted.split_key),
            _Slot(ROW, "bookkeeping", column(ROW, "int"), content_hash([ROW, steps.train_key])),
            *(
                _Slot(name, role, each, self._fitted.key_of_column(each))
                for role, columns in roles.items()
                for name, each in columns.items()
            ),
        ]

    def _reuse(self, slots: list[_Slot]) -> list[_Slot]:
        """Take what earlier builds hold, and return the slots that are left."""
        found, binder = self._earlier.columns([slot.key for slot in slots]), self._fitted.binder
        numbers: dict[tuple[str, int], int] = {}
        for slot in slots:
            if slot.key in found:
                manifest, held = found[slot.key]
                if (group := (manifest.id, held.group)) not in numbers:
                    numbers[group] = self._table.add_group(
                        manifest.groups[held.group], manifest.pieces.get(held.group, ())
                    )
                self._table.add(slot, numbers[group], held.stored_as, held.nulls, held.flag)
                self._gaps |= {id: manifest.gaps[id] for id in binder.upstream([slot.column]) if id in manifest.gaps}
                self.columns_reused += slot.role != "bookkeeping"
        return [slot for slot in slots if slot.key not in found]

    def _write(self, slots: list[_Slot], plan: Plan) -> None:
        fitted, job = self._fitted, self._job
        bookkeeping = [slot for slot in slots if slot.role == "bookkeeping"]
        slots = [slot for slot in slots if slot.role != "bookkeeping"]
        engine = fitted.engine_for(reads := [slot.column for slot in slots])
        if bookkeeping:
            engine = fitted.split_engine()
        begun, predecessor = Written(Group({}) if bookkeeping else None, []), self._earlier.predecessor
        if predecessor and isinstance(engine, LocalEngine):
            begun = Written(begun.splits and predecessor.splits(engine), predecessor.groups(reads, engine))
        continued = {each.id for group in begun.groups for each in group.columns.values()}
        columns = {slot.name: slot.column for slot in slots if slot.column.id not in continued}
        has_history = any(isinstance(expr, History) and expr.time for expr in engine.definitions.values())
        tapered = has_history and isinstance(engine, LocalEngine)
        write = partial(write_rows, columns, begun, tapered, job.staging, job.backend.progress)
        written = Written.joined(engine.each(write, columns.values()))
        if written.splits:
            number = self._table.add_written(written.splits)
            for slot in bookkeeping:
                self._table.add(slot, number, slot.name, 0)
        joined = {id: count for id, count in written.found_nothing.items() if id in plan.outputs}
        self._gaps |= {id: Gaps(name=plan.name_of(id), found_nothing=count) for id, count in joined.items()}
        self._add_groups(written.groups, slots, plan)

    def _add_groups(self, groups: Sequence[Group], slots: Sequence[_Slot], plan: Plan) -> None:
        """Put the slots in the table, with the counts of their groups' pieces added up."""
        definitions, places = self._fitted.binder.definitions, dict[str, tuple[int, str, int, int | None]]()
        for group in groups:
            number, pieces = self._table.add_written(group), [piece for piece, _ in group.pieces]
            for name, each in group.columns.items():
                nulls = sum(piece.nulls.get(name, 0) for piece in pieces)
                places.setdefault(each.id, (number, name, nulls, group.flags.get(each.id)))
            for id in upstream(group.columns.values(), definitions):
                if isinstance(definitions.get(id), History):
                    count = sum(piece.found_nothing.get(id, 0) for piece in pieces)
                    self._gaps[id] = Gaps(name=plan.name_of(id), found_nothing=count)
                elif count := sum(piece.introduced.get(id, 0) for piece in pieces):
                    self._gaps[id] = Gaps(name=plan.name_of(id), introduced=count)
        for slot in slots:
            self._table.add(slot, *places[slot.column.id])

    def _resample(self, slots: list[_Slot], plan: Plan, rows: dict[str, int]) -> list[_Slot]:
        """Resampled rows belong to this build alone, so its table is written again whole, under keys of its own."""
        from featurestore.build.resampling import resample

        assert self._layout.settings.resample
        staging, before = self._job.staging, self._table
        columns = [before.columns[slot.name] for slot in slots]
        table = read_columns(before.groups, columns, staging.path, self._job.backend.settings.threads)
        resampled = resample(self._layout.settings.resample, plan, table)
        staging.discard(file for files in before.groups for file in files)
        self._table, self.columns_reused = _Table(), 0
        group = self._table.add_group([write_parquet([resampled], staging)])
        slots = [*slots[:2], _Slot(SYNTHETIC, "bookkeeping", column(SYNTHETIC, "bool"), ""), *slots[2:]]
        for slot in slots:
            own = replace(slot, key=content_hash([self._id, slot.name]))
            self._table.add(own, group, slot.name, resampled[slot.name].null_count)
        self._row_changes["resample"] = resampled.num_rows - table.num_rows
        rows["train"] += resampled.num_rows - table.num_rows
        return slots

    def _manifest(self, plan: StoredFile, parameters: Files, slots: list[_Slot], rows: dict[str, int]) -> Manifest:
        job, graph = self._job, self._job.graph

        def pin(key: Key) -> Pin:
            return Pin(name=key.name, version=graph[key].number, hash=key.hash)

        features = [key for key in self._keys if key.kind == "feature"]
        sources = [key for key in self._keys if key.kind == "source"]
        return Manifest(
            revision=REVISION,
            id=self._id,
            set=pin(self._layout.key),
            engine=job.backend.settings.engine,
            as_of=graph.as_of,
            untimed_sources=tuple(dict.fromkeys(k.name for k in sources if graph.as_of and not graph.source(k).time)),
            created_at=now(),
            author=job.signature.result()["author"],
            sources={key.short: SourceRead(source=pin(key), snapshot=job.snapshot_of(key)) for key in sources},
            features=tuple(map(pin, features)),
            allow_leak=tuple(key.name for key in features if graph.feature(key).guards.allow_leak),
            source_rows=len(self._fitted.engine),
            row_changes=self._row_changes,
            rows=rows,
            choices=dict(self._fitted.choices),
            plan=plan,
            parameters=parameters,
            groups=tuple(self._table.groups),
            pieces=self._table.pieces,
            columns=tuple(self._table.columns[slot.name] for slot in slots),
            gaps=self._gaps,
            libraries=self._libraries | ({"pyspark": _version("pyspark")} if job.cluster else {}),
        )


@cache
def _version(library: str) -> str:
    """As `importlib.metadata.version`, which parses a library's whole description and takes many times as long."""
    installed = distribution(library)
    line = re.search(r"^Version: (.+)$", installed.read_text("METADATA") or "", re.MULTILINE)
    return line[1] if line else installed.version
