"""Making a new build's files and its manifest."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version

from featurestore.build.dataset import read_columns
from featurestore.build.fit import fit, null_refusal
from featurestore.build.fitting import Fold
from featurestore.build.job import Job
from featurestore.build.reuse import Earlier
from featurestore.build.writer import Written, write_parquet, write_rows
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.expr.nodes import Column, column
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC, Plan
from featurestore.hashing import content_hash
from featurestore.storage.backend import author
from featurestore.storage.build import save_plan
from featurestore.storage.files import StoredFile
from featurestore.storage.manifest import REVISION, BuildColumn, Gaps, Manifest, Pin, Role, SourceRead
from featurestore.storage.registry.events import now

_LIBRARIES = ("featurestore", "duckdb", "pyarrow", "numpy", "pandas", "scipy", "scikit-learn", "imbalanced-learn")
Files = tuple[StoredFile, ...]

log = logging.getLogger("featurestore")
_version = cache(version)


@dataclass
class _Table:
    """A build's columns, as they are gathered from earlier builds and from new files."""

    groups: dict[Files, int] = field(default_factory=dict)
    columns: dict[str, BuildColumn] = field(default_factory=dict)

    def add(self, slot: "_Slot", files: Files, stored_as: str, nulls: int) -> None:
        group = self.groups.setdefault(files, len(self.groups))
        self.columns[slot.name] = BuildColumn(
            name=slot.name,
            type=slot.column.type,
            role=slot.role,
            id=slot.column.id,
            key=slot.key,
            group=group,
            stored_as=stored_as,
            nulls=nulls,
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
        self._earlier = Earlier(job.backend)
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
        self._write(self._reuse(slots), plan)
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
        return self._manifest(plan, slots, rows), plan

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
        for slot in slots:
            if slot.key in found:
                manifest, held = found[slot.key]
                self._table.add(slot, manifest.groups[held.group], held.stored_as, held.nulls)
                self._gaps |= {id: manifest.gaps[id] for id in binder.upstream([slot.column]) if id in manifest.gaps}
                self.columns_reused += slot.role != "bookkeeping"
        return [slot for slot in slots if slot.key not in found]

    def _write(self, slots: list[_Slot], plan: Plan) -> None:
        fitted, job = self._fitted, self._job
        bookkeeping = [slot for slot in slots if slot.role == "bookkeeping"]
        by_name = {slot.name: slot for slot in slots if slot.role != "bookkeeping"}
        columns = {name: slot.column for name, slot in by_name.items()}
        engine = fitted.engine_for(list(columns.values()))
        if bookkeeping:
            engine = fitted.split_engine()
        write = partial(write_rows, columns, bool(bookkeeping), job.staging, job.backend.progress)
        written = Written.joined(engine.each(write, columns.values()))
        for slot in bookkeeping:
            self._table.add(slot, tuple(written.splits), slot.name, 0)
        for group in written.groups:
            for name in group.columns:
                self._table.add(by_name[name], tuple(group.files), name, group.nulls[name])
            self._gaps |= {id: Gaps(name=plan.name_of(id), introduced=n) for id, n in group.introduced.items() if n}
        self._gaps |= {id: Gaps(name=plan.name_of(id), found_nothing=n) for id, n in written.found_nothing.items()}

    def _resample(self, slots: list[_Slot], plan: Plan, rows: dict[str, int]) -> list[_Slot]:
        """Resampled rows belong to this build alone, so its table is written again whole, under keys of its own."""
        from featurestore.build.resampling import resample

        assert self._layout.settings.resample
        staging, before = self._job.staging, self._table
        columns = [before.columns[slot.name] for slot in slots]
        table = read_columns(list(before.groups), columns, staging.path, self._job.backend.settings.threads)
        resampled = resample(self._layout.settings.resample, plan, table)
        staging.discard(file for files in before.groups for file in files)
        files, self._table, self.columns_reused = (write_parquet([resampled], staging),), _Table(), 0
        slots = [*slots[:2], _Slot(SYNTHETIC, "bookkeeping", column(SYNTHETIC, "bool"), ""), *slots[2:]]
        for slot in slots:
            own = replace(slot, key=content_hash([self._id, slot.name]))
            self._table.add(own, files, slot.name, resampled[slot.name].null_count)
        self._row_changes["resample"] = resampled.num_rows - table.num_rows
        rows["train"] += resampled.num_rows - table.num_rows
        return slots

    def _manifest(self, plan: Plan, slots: list[_Slot], rows: dict[str, int]) -> Manifest:
        job, graph = self._job, self._job.graph

        def pin(key: Key) -> Pin:
            return Pin(name=key.name, version=graph[key].number, hash=key.hash)

        features = [key for key in self._keys if key.kind == "feature"]
        sources = [key for key in self._keys if key.kind == "source"]
        plan_file, parameters = save_plan(plan, job.staging)
        return Manifest(
            revision=REVISION,
            id=self._id,
            set=pin(self._layout.key),
            engine=job.backend.settings.engine,
            as_of=graph.as_of,
            untimed_sources=tuple(dict.fromkeys(k.name for k in sources if graph.as_of and not graph.source(k).time)),
            created_at=now(),
            author=author(),
            sources={key.short: SourceRead(source=pin(key), snapshot=job.snapshot_of(key)) for key in sources},
            features=tuple(map(pin, features)),
            allow_leak=tuple(key.name for key in features if graph.feature(key).guards.allow_leak),
            source_rows=len(self._fitted.engine),
            row_changes=self._row_changes,
            rows=rows,
            choices=dict(self._fitted.choices),
            plan=plan_file,
            parameters=parameters,
            groups=tuple(self._table.groups),
            columns=tuple(self._table.columns[slot.name] for slot in slots),
            gaps=self._gaps,
            libraries={name: _version(name) for name in (*_LIBRARIES, *(["pyspark"] if job.cluster else []))},
        )
