"""From a source's rows to a set's: which rows are in it, on which side, and every feature fitted on them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from featurestore.build import drops
from featurestore.build.fitter import EarlierSteps, Fitter
from featurestore.build.job import Job, OpenEngine, open_locally
from featurestore.build.splits import Splitter
from featurestore.definitions.binder import Binder
from featurestore.definitions.joins import time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.review import review_set
from featurestore.definitions.steps import Steps
from featurestore.definitions.version import Key
from featurestore.engine.local import LocalEngine, resting_on_splits
from featurestore.engine.protocol import Engine
from featurestore.errors import DataError, LeakError, counted, listed
from featurestore.expr import call
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import SPLIT, SPLITS, Plan
from featurestore.expr.serial import to_json
from featurestore.hashing import content_hash
from featurestore.storage.manifest import Manifest
from featurestore.transforms.base import Input


class Preparation:
    """Call `choose_rows`, then `fit`.

    If `holding` finds a build with the column of a key, and that has this split, the rows are not split until needed.
    """

    def __init__(
        self,
        job: Job,
        layout: SetLayout,
        earlier: EarlierSteps = lambda _: {},
        *,
        open_engine: OpenEngine = open_locally,
        holding: Callable[[str], Manifest | None] = lambda _: None,
    ) -> None:
        self._job = job
        self._layout = layout
        self._holding = holding
        self._open_engine = open_engine
        self.review = review_set(job.graph, layout, job.snapshot_of)
        self.binder = Binder(job.graph, job.snapshot_of, layout.source)
        self.steps = Steps(self.binder, job.backend.settings.engine)
        sources = [key for key in job.graph.closure([layout.key]) if key.kind == "source"]
        own = [layout.source, *(key for key in sources if key.name == layout.source.name)]
        self.engine = open_engine(job, own, self.binder.definitions, sources)
        self._fitter = Fitter(self.steps, self.engine, earlier, self.settle)
        self._postponed: Callable[[], None] | None = None
        # The hash of all that decides which rows are in the set.
        self.members_key = content_hash(
            [job.backend.settings.engine, layout.source.hash, job.snapshot_of(layout.source).id]
        )
        self.rows: dict[str, int] = {}
        self.row_changes: dict[str, int] = {}
        self.choices: dict[str, Any] = {}

    @property
    def local(self) -> LocalEngine:
        """The engine, for those who opened it locally."""
        assert isinstance(self.engine, LocalEngine)
        return self.engine

    @property
    def split_key(self) -> str:
        """The key of a build's column of splits."""
        return content_hash([SPLIT, self.steps.train_key])

    def choose_rows(self) -> None:
        settings = self._layout.settings
        if not len(self.engine):
            raise DataError(f"source '{self._layout.source.name}' has no rows.")
        self._fitter.fit(
            [*self._layout.keys(self._layout.row_references), *(link.key for link in self.review.plain_label)]
        )
        if where := self._layout.where(self.binder):
            self._narrow("where", [where], partial(drops.keep_where, where))
        if settings.drop.duplicates:
            self._narrow("duplicates", keys := self._duplicate_keys(), partial(drops.keep_firsts, keys))
        self._split()
        self._drop_missing()
        for label in self._plain_label():
            self._refuse_nulls("label", label.name, label.expr)
        if outliers := settings.drop.outliers:
            columns = self._named(outliers.columns or True, label=False)
            self.settle()
            is_outlier, self.choices["outliers"] = drops.find_outliers(outliers, columns, self.steps, self.engine)
            if self._drop("outliers", is_outlier, only_train=True):
                self._drop_missing()

    def fit(self) -> Plan:
        self._fit([self._layout.key])
        for key in self.binder.outputs:
            self._fitter.probe(key, self.engine_for(key))
        self._refuse_own_label_lookups()
        plan = self.steps.plan(self._layout)
        if self._layout.settings.select:
            plan = self._select(plan)
        return plan

    def engine_for(self, feature: Key) -> Engine:
        """The rows that a feature is computed on: the set's or, if it only feeds history, those of its source."""
        if not (source := self.review.feeding_history.get(feature)):
            return self.engine
        formulas = {id: expr for id, expr in self.binder.definitions.items() if id not in self.binder.raw}
        return self._open_engine(self._job, [source], formulas, [])

    def _select(self, plan: Plan) -> Plan:
        from featurestore.build.selection import choose_features

        assert self._layout.settings.select
        self._job.backend.progress("Selecting features", 0, 0)
        self.settle()
        train = self.engine.gather("`select`", [*plan.features.values(), *plan.label.values()])
        choice = self.choices["select"] = choose_features(self._layout.settings.select, plan, train)
        return replace(plan, features={name: each for name, each in plan.features.items() if name in choice["columns"]})

    def settle(self) -> None:
        """Split the rows, if that was put off."""
        if split := self._postponed:
            self._postponed = None
            split()

    def make_ready(self, exprs: Sequence[Expr]) -> None:
        """Let the engine compute `exprs` for the rows of the set."""
        self.steps.look_up_other_sources(exprs)
        if not resting_on_splits(self.binder.definitions).isdisjoint(self.binder.upstream(exprs)):
            self.settle()

    def _fit(self, keys: Sequence[Key]) -> None:
        layout, graph = self._layout, self._job.graph
        features = [key for key in graph.closure(keys) if key.kind == "feature"]
        if (label := layout.settings.label) and any(graph.feature(key).transform.uses_label for key in features):
            self._fitter.fit(layout.keys([label]))
            self.binder.set_label(label, layout.single(self.binder, label))
        self._fitter.fit(keys)

    def _key(self, *parts: object, reads: Sequence[Expr]) -> str:
        """The hash of some settings, and of all that decides the values of some expressions."""
        self.steps.look_up_other_sources(reads)
        forms = [to_json(expr, lambda _: None) for expr in reads]  # fitted tables are behind columns, never in these
        return content_hash([*parts, forms, [self.steps.column_key(read) for expr in reads for read in expr.columns()]])

    def _narrow(self, step: str, reads: Sequence[Expr], narrow: Callable[[Engine], None], after: str = "") -> bool:
        """Take a step, and tell whether it left any row out. One that did not changes no key."""
        before, key = sum(self.engine.sizes), self._key(self.members_key, step, after, reads=reads)
        narrow(self.engine)
        if change := sum(self.engine.sizes) - before:
            self.members_key = key
        self.row_changes[step] = self.row_changes.get(step, 0) + change
        return bool(change)

    def _duplicate_keys(self) -> list[Column]:
        listed_, source = self._layout.settings.drop.duplicates, self._layout.source
        if isinstance(listed_, tuple):
            return [self._layout.single(self.binder, reference) for reference in listed_]
        return [self.binder.raw_column(source, name) for name in self._job.snapshot_of(source).columns]

    def _split(self) -> None:
        layout, split = self._layout, self._layout.split
        by = [layout.single(self.binder, reference) for reference in split.by]
        time = time_column(self.binder, layout.source)
        decider: Expr | None = time if split.method == "time" else None
        if split.column:
            decider = layout.single(self.binder, split.column)
        elif split.stratify:
            decider = self._plain_label()[0].expr
        key = self._key(self.members_key, split.model_dump(mode="json"), reads=[*by, *([decider] if decider else [])])
        self.steps.forget_fits(key)

        def divide() -> None:
            if time:
                self._refuse_nulls("time", self._job.graph.source(layout.source).time, time)
            self.choices["split"] = Splitter(split, by, self.engine).run(decider)

        if split.gap:
            self._narrow("gap", [], lambda _: divide(), key)
        elif earlier := self._holding(self.split_key):
            self._postponed, self.rows, self.choices["split"] = divide, dict(earlier.rows), earlier.choices["split"]
            return
        else:
            divide()
        self._count()

    def _count(self) -> None:
        self.rows = {name: size for name, size in zip(SPLITS, self.engine.sizes, strict=True) if size}
        if "train" not in self.rows:
            went = [f"{count:,} are in {name}" for name, count in self.rows.items()]
            went += [f"`{step}` removed {-count:,}" for step, count in self.row_changes.items() if count]
            raise DataError(f"the train split is empty: of {counted(len(self.engine), 'row')}, {listed(went)}.")

    def _named(self, references: Sequence[str] | bool, *, label: bool) -> list[tuple[str, Column]]:
        """Some columns, or all the set's, fitted if need be on the train rows as they now stand."""
        settings = self._layout.settings
        every = [*settings.features, *([settings.label] if label and settings.label else [])]
        chosen = every if isinstance(references, bool) else references
        self._fit(self._layout.keys(chosen))
        return self._layout.columns(self.binder, chosen)

    def _drop_missing(self) -> None:
        """A refit on fewer rows can leave new gaps, such as the spread of a group that is down to one."""
        while missing := self._layout.settings.drop.missing:
            label = [(each.name, each.expr) for each in self._plain_label()] if missing is True else []
            columns = [*self._named(missing, label=True), *label]
            behind = {self.binder.origin.get(id) for id in self.binder.upstream(each for _, each in columns)}
            if not self._drop("missing", drops.has_missing(columns), only_train=False) or behind.isdisjoint(
                self.binder.fitted
            ):
                break

    def _drop(self, step: str, leaves: Expr, *, only_train: bool) -> bool:
        self.settle()
        # Which rows leave depends on the split only through fits, whose keys say so, or by sparing held-out rows.
        after, leave = self.steps.train_key if only_train else "", partial(drops.leave_out, leaves, only_train)
        if dropped := self._narrow(step, [leaves], leave, after):
            self._count()
            self.steps.forget_fits(content_hash([self.steps.train_key, self.members_key]))
        return dropped

    def _plain_label(self) -> list[Input]:
        return [each for link in self.review.plain_label for each in self.binder.columns("", link)]

    def _refuse_nulls(self, what: str, name: str | None, column: Expr) -> None:
        self.make_ready([column])
        if count := sum(self.engine.each(partial(_count_members, call("is_null", column)), [column])):
            raise null_refusal(what, name or "", count, self._layout.settings.where)

    def _refuse_own_label_lookups(self) -> None:
        for join in self.review.own_label_lookups:
            is_early = call("le", join.available, join.time)
            if count := sum(self.engine.each(partial(_count_all, is_early), [is_early])):
                raise LeakError(
                    f"the label of {counted(count, 'row')} is `available` by the row's own time, so a lookup of it "
                    "would find the row itself. Use `aggregate` with `agg: last`."
                )


def _count_members(condition: Expr, local: LocalEngine) -> int:
    return int(np.count_nonzero(local.holds(condition)))


def _count_all(condition: Expr, local: LocalEngine) -> int:
    return int(np.count_nonzero(local.collect([condition])[0].fill_null(False).to_numpy()))


def null_refusal(what: str, name: str, count: int, where: str | None) -> DataError:
    quoted = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
    condition = f"({where}) and {quoted} is not null" if where else f"{quoted} is not null"
    return DataError(
        f"the {what} '{name}' is NULL in {counted(count, 'row')}. To leave them out, set `where: {condition}`."
    )
