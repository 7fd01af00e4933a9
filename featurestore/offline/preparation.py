"""From a source's rows to a set's: which rows are in it, on which side, and every feature fitted on them."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.artifacts.manifest import SPLITS
from featurestore.artifacts.plan import Plan
from featurestore.backend.job import Job
from featurestore.compute.frame import Frame
from featurestore.compute.groups import first_of_each, group_numbers
from featurestore.definitions.version import Key
from featurestore.errors import DataError, LeakError, counted, listed
from featurestore.expr import call
from featurestore.expr.nodes import Column, Expr, column
from featurestore.hashing import content_hash
from featurestore.history.read import SortCache
from featurestore.offline import drops
from featurestore.offline.fitter import EarlierSteps, Fitter
from featurestore.offline.rows import Mask, Rows
from featurestore.offline.splits import Splitter
from featurestore.offline.workspace import OUT, TRAIN, EventsOf, Splits, Workspace
from featurestore.planner.binder import Binder
from featurestore.planner.joins import time_column
from featurestore.planner.layout import SetLayout
from featurestore.planner.review import review_set
from featurestore.planner.steps import Steps
from featurestore.transforms.base import Input


class Preparation:
    """Call `choose_rows`, then `fit`."""

    def __init__(self, job: Job, layout: SetLayout, earlier: EarlierSteps = lambda _: {}) -> None:
        self._job = job
        self._layout = layout
        self._review = review_set(job.graph, layout, job.snapshot_of)
        self.binder = Binder(job.graph, job.snapshot_of, layout.source)
        self.steps = Steps(self.binder, job.backend.settings.engine)
        sources = [key for key in job.graph.closure([layout.key]) if key.kind == "source"]
        frame = own_frame(job, [layout.source, *(key for key in sources if key.name == layout.source.name)])
        self.workspace = Workspace(
            frame, self.binder.definitions, events_of(job, sources), job.resources, must_match=True
        )
        self._fitter = Fitter(self.steps, self.workspace, earlier)
        self.row_changes: dict[str, int] = {}
        self.choices: dict[str, Any] = {}

    def choose_rows(self) -> None:
        settings = self._layout.settings
        if not len(self.workspace.frame):
            raise DataError(f"source '{self._layout.source.name}' has no rows.")
        self._fitter.fit(
            [*self._layout.keys(self._layout.row_references), *(link.key for link in self._review.plain_label)]
        )
        members = np.ones(len(self.workspace.frame), bool)
        if where := self._layout.where(self.binder):
            members = self._narrow("where", members, self._holds(where))
        if settings.drop.duplicates:
            firsts = first_of_each(group_numbers(self._values([key], members)[0] for key in self._duplicate_keys()))
            members = self._narrow("duplicates", members, firsts)
        self._split(members)
        if settings.drop.missing:
            self._drop("missing", self._holds(drops.has_missing(self._named(settings.drop.missing, label=True))))
        for label in self._plain_label():
            self._refuse_nulls("label", label.name, label.expr, self.workspace.splits != OUT)
        if outliers := settings.drop.outliers:
            columns = self._named(outliers.columns or True, label=False)
            is_outlier, self.choices["outliers"] = drops.find_outliers(outliers, columns, self.steps, self.workspace)
            self._drop("outliers", self._holds(is_outlier) & (self.workspace.splits == TRAIN))

    def fit(self) -> Plan:
        self._fit([self._layout.key])
        for key in self.binder.outputs:
            self._fitter.probe(key)
        self._refuse_own_label_lookups()
        return self.steps.plan(self._layout)

    def _fit(self, keys: Sequence[Key]) -> None:
        layout, graph = self._layout, self._job.graph
        features = [key for key in graph.closure(keys) if key.kind == "feature"]
        if (label := layout.settings.label) and any(graph.feature(key).transform.uses_label for key in features):
            self._fitter.fit(layout.keys([label]))
            self.binder.set_label(label, layout.single(self.binder, label))
        self._fitter.fit(keys)

    def _values(self, exprs: Sequence[Expr], mask: Mask | None = None) -> pa.Table:
        self.steps.look_up_other_sources(exprs)
        return self.workspace.collect(exprs, mask)

    def _holds(self, condition: Expr) -> Mask:
        holds: Mask = self._values([condition])[0].fill_null(False).to_numpy()
        return holds

    def _narrow(self, step: str, members: Mask, stays: Mask) -> Mask:
        """`stays` has an entry for each member."""
        self.row_changes[step] = int(np.count_nonzero(stays)) - len(stays)
        narrowed = members.copy()
        narrowed[members] = stays
        return narrowed

    def _duplicate_keys(self) -> list[Column]:
        listed_, source = self._layout.settings.drop.duplicates, self._layout.source
        if isinstance(listed_, tuple):
            return [self._layout.single(self.binder, reference) for reference in listed_]
        return [self.binder.raw_column(source, name) for name in self._job.snapshot_of(source).columns]

    def _split(self, members: Mask) -> None:
        layout, split = self._layout, self._layout.split
        if time := time_column(self.binder, layout.source):
            self._refuse_nulls("time", self._job.graph.source(layout.source).time, time, members)
        by = [layout.single(self.binder, reference) for reference in split.by]
        column = [layout.single(self.binder, split.column)] if split.column else []
        label = [each.expr for each in self._plain_label()]
        self.steps.look_up_other_sources([*by, *column, *label])
        splitter = Splitter(split, by, self.workspace, members)
        splits = np.full(len(members), OUT, np.int8)
        if column:
            splits[members] = splitter.by_column(column[0])
        elif split.method == "time" and time:
            splits[members] = splitter.by_time(time)
        elif split.method == "random":
            splits[members] = splitter.stratified(label[0]) if split.stratify else splitter.at_random()
        else:
            splits[members] = TRAIN
        if split.gap:
            self.row_changes["gap"] = -int(np.count_nonzero(members & (splits == OUT)))
        self.choices["split"] = splitter.choices
        self._draws: Callable[[], Any] = splitter.draws
        self._folds_key = [split.seed, [self.steps.column_key(column) for column in by]]
        self._divide(splits)

    def _divide(self, splits: Splits) -> None:
        if not (splits == TRAIN).any():
            sizes = {name: int(np.count_nonzero(splits == code)) for code, name in enumerate(SPLITS) if code}
            went = [f"{count:,} are in {name}" for name, count in sizes.items() if count]
            went += [f"`{step}` removed {-count:,}" for step, count in self.row_changes.items() if count]
            raise DataError(f"the train split is empty: of {counted(len(splits), 'row')}, {listed(went)}.")
        self.workspace.divide(splits, self._draws)
        self.steps.forget_fits(content_hash([hashlib.sha256(splits.data).hexdigest(), self._folds_key]))

    def _named(self, references: Sequence[str] | bool, *, label: bool) -> list[tuple[str, Column]]:
        """Some columns, or all the set's, fitted if need be on the train rows as they now stand."""
        settings = self._layout.settings
        every = [*settings.features, *([settings.label] if label and settings.label else [])]
        chosen = every if isinstance(references, bool) else references
        self._fit(self._layout.keys(chosen))
        return self._layout.columns(self.binder, chosen)

    def _drop(self, step: str, leaves: Mask) -> None:
        splits = self.workspace.splits
        self.row_changes[step] = -int(np.count_nonzero(leaves & (splits != OUT)))
        self._divide(np.where(leaves, np.int8(OUT), splits))

    def _plain_label(self) -> list[Input]:
        return [each for link in self._review.plain_label for each in self.binder.columns("", link)]

    def _refuse_nulls(self, what: str, name: str | None, column: Expr, members: Mask) -> None:
        if count := int(np.count_nonzero(self._holds(call("is_null", column)) & members)):
            raise null_refusal(what, name or "", count, self._layout.settings.where)

    def _refuse_own_label_lookups(self) -> None:
        for join in self._review.own_label_lookups:
            early = {"early": call("le", join.available, join.time)}
            found = Rows(self.workspace.frame, {}, self.workspace.resources).collect(early)[0].fill_null(False)
            if count := int(np.count_nonzero(found.to_numpy())):
                raise LeakError(
                    f"the label of {counted(count, 'row')} is `available` by the row's own time, so a lookup of it "
                    "would find the row itself. Use `aggregate` with `agg: last`."
                )


def null_refusal(what: str, name: str, count: int, where: str | None) -> DataError:
    quoted = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
    condition = f"({where}) and {quoted} is not null" if where else f"{quoted} is not null"
    return DataError(
        f"the {what} '{name}' is NULL in {counted(count, 'row')}. To leave them out, set `where: {condition}`."
    )


def own_frame(job: Job, sources: Sequence[Key]) -> Frame:
    """The rows of the first of some versions of one source. A pinned feature may read them through another."""
    frame = job.frame_of(sources[0])
    for other in dict.fromkeys(key for key in sources if key != sources[0]):
        if len(older := job.frame_of(other)) != len(frame):
            raise DataError(
                f"a pinned feature reads {job.graph[other]}, which has {len(older):,} rows, not the {len(frame):,} of "
                f"{job.graph[sources[0]]}. Pin a later version."
            )
        columns = {id: column(id, type) for id, (_, type) in older.stored.items()}
        frame = frame.attach(Rows(older, {}, job.resources).collect(columns))
    return frame


def events_of(job: Job, sources: Sequence[Key]) -> EventsOf:
    by_name = {key.short: key for key in sources}

    def events(source: str) -> tuple[Frame, SortCache]:
        key = by_name[source]
        return job.frame_of(key), SortCache(job.backend.files.cache, job.snapshot_of(key).id)

    return events
