"""The state of a fit, and how its features learn from the train rows, one depth of the graph at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from featurestore.build.job import Job
from featurestore.build.reuse import Earlier
from featurestore.definitions.binder import Binder
from featurestore.definitions.joins import definitions_on_events
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.review import Review
from featurestore.definitions.steps import Request, Steps
from featurestore.definitions.version import Key
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine, nameless, resting_on_splits
from featurestore.engine.protocol import Engine
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, about, counted, listed
from featurestore.expr.arrow import Ints
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import SPLIT, SPLITS, Plan
from featurestore.expr.serial import to_json
from featurestore.hashing import content_hash
from featurestore.transforms.base import Evaluate, Transform

_PROBE_ROWS = 1_000


class Fold(NamedTuple):
    """One round of cross-validation: the positions of the rows to fit on, and of those to score."""

    train: Ints
    test: Ints


@dataclass(frozen=True)
class Fit:
    """What has been decided about a set so far. Each step of `fit` takes one and returns the next.

    The bulk lives in two workers that the states share: `engine` holds each row's split, and `planner` the features
    that have been fitted.
    """

    job: Job
    layout: SetLayout
    review: Review
    earlier: Earlier
    planner: Steps
    engine: Engine
    # The hash of all that decides which rows are in the set.
    members_key: str
    # For rows that the caller gave, the label that came with them, if any. None for the source's own rows.
    given_label: dict[str, Column] | None = None
    fold: Fold | None = None
    # The number of rows in each split, and the rows that each step removed.
    rows: Mapping[str, int] = field(default_factory=dict)
    row_changes: Mapping[str, int] = field(default_factory=dict)
    # What the set's own steps decided: the split's boundaries, outlier bounds, the selected columns.
    choices: Mapping[str, Any] = field(default_factory=dict)
    # Splits the rows, the first time that it is called, if that was put off.
    pending_split: Callable[[], object] | None = None

    @cached_property
    def plan(self) -> Plan:
        """The plan, once every feature has been fitted."""
        plan = self.planner.plan(self.layout)
        selected = self.choices["select"]["columns"] if "select" in self.choices else plan.features
        return replace(
            plan, features={name: plan.features[name] for name in selected}, label=self.given_label or plan.label
        )

    @property
    def binder(self) -> Binder:
        return self.planner.binder

    @property
    def is_given(self) -> bool:
        """Whether the rows are a caller's, and not the source's."""
        return self.given_label is not None

    @property
    def split_key(self) -> str:
        """The key of a build's column of splits."""
        return content_hash([SPLIT, self.planner.train_key])

    def chose(self, step: str, choice: Any) -> Self:
        return replace(self, choices={**self.choices, step: choice})

    def narrowed(self, step: str, reads: Sequence[Expr], narrow: Callable[[Engine], object], after: str = "") -> Self:
        """Let `narrow` leave rows out, and count them under `step`. If none leaves, no reuse key changes."""
        before, key = sum(self.engine.sizes), self.key_of(self.members_key, step, after, reads=reads)
        narrow(self.engine)
        change = sum(self.engine.sizes) - before
        row_changes = {**self.row_changes, step: self.row_changes.get(step, 0) + change}
        return replace(self, members_key=key if change else self.members_key, row_changes=row_changes)

    def dropped(self, step: str, reads: Sequence[Expr], narrow: Callable[[Engine], object], *, by_split: bool) -> Self:
        """As `narrowed`, once the rows are split. `by_split` says that a row's split decides whether it leaves.

        Fits that saw the rows which leave are forgotten.
        """
        self.split_engine()
        after = self.narrowed(step, reads, narrow, self.planner.train_key if by_split else "")
        if after.members_key == self.members_key:
            return after
        self.planner.forget_fits(content_hash([self.planner.train_key, after.members_key]))
        return after.counted()

    def counted(self) -> Self:
        """With the size of each split. An empty train split is refused."""
        rows = {name: size for name, size in zip(SPLITS, self.engine.sizes, strict=True) if size}
        if "train" not in rows:
            went = [f"{count:,} are in {name}" for name, count in rows.items()]
            went += [f"`{step}` removed {-count:,}" for step, count in self.row_changes.items() if count]
            raise DataError(f"the train split is empty: of {counted(len(self.engine), 'row')}, {listed(went)}.")
        return replace(self, rows=rows)

    def count(self, condition: Expr) -> int:
        """The number of the set's rows for which a condition holds."""
        return sum(self.engine_for([condition]).each(partial(_count_members, condition), [condition]))

    @contextmanager
    def defining(self, expr: Expr) -> Iterator[Column]:
        """A column that the engine can compute inside the block, and that is no part of the plan."""
        self.binder.definitions[(new := nameless(expr.type)).id] = expr
        try:
            yield new
        finally:
            del self.binder.definitions[new.id]

    def key_of_column(self, column: Column) -> str:
        """The key of one of a build's columns."""
        return content_hash([self.planner.column_key(column), self.members_key])

    def key_of(self, *settings: object, reads: Sequence[Expr]) -> str:
        """The hash of some settings, and of all that decides the values of some expressions."""
        self.planner.look_up_other_sources(reads)
        forms = [to_json(expr, lambda _: None) for expr in reads]  # fitted tables are behind columns, never in these
        columns = [self.planner.column_key(read) for expr in reads for read in expr.columns()]
        return content_hash([*settings, forms, columns])

    def split_engine(self) -> Engine:
        """The engine, with every row in its split."""
        if self.pending_split:
            self.pending_split()
        return self.engine

    def engine_for(self, exprs: Sequence[Expr]) -> Engine:
        """The engine, ready to compute `exprs` for the rows of the set."""
        self.planner.look_up_other_sources(exprs)
        is_free = resting_on_splits(self.binder.definitions).isdisjoint(self.binder.upstream(exprs))
        return self.engine if is_free else self.split_engine()

    def engine_of(self, feature: Key, exprs: Sequence[Expr]) -> Engine:
        """As `engine_for`, but a feature that only feeds history is computed on the rows of its own source."""
        if not (source := self.review.feeding_history.get(feature)):
            return self.engine_for(exprs)
        return self.job.open([source], definitions_on_events(self.binder, feature))

    @property
    def local(self) -> LocalEngine:
        """The split rows, for a job that runs on this machine."""
        engine = self.split_engine()
        assert isinstance(engine, LocalEngine)
        return engine

    def plain_label(self) -> list[tuple[str, Column]]:
        """The label before any fit, such as the raw column under an encoding."""
        found = (each for link in self.review.plain_label for each in self.binder.columns("", link))
        return [(each.name, each.expr) for each in found if isinstance(each.expr, Column)]

    def outcomes(self) -> list[tuple[Column, History]]:
        """The columns of the label that are known only after the row's time, with their joins."""
        self.fit_features(link.key for link in self.review.outcomes)
        links = [*self.review.outcomes, *(self.review.label_inputs if self.layout.settings.settle else ())]
        found = [(each := self.binder.single("", link), self.binder.definitions.get(each.id)) for link in links]
        return [(each, join) for each, join in found if isinstance(join, History)]

    def columns(self, references: Sequence[str]) -> list[tuple[str, Column]]:
        """The columns behind some of the set's references, fitted if need be on the train rows as they now stand."""
        layout, graph = self.layout, self.job.graph
        features = [key for key in graph.closure(layout.keys(references)) if key.kind == "feature"]
        if (label := layout.settings.label) and any(graph.feature(key).transform.uses_label for key in features):
            self.fit_features(layout.keys([label]))
            self.binder.set_label(label, layout.single(self.binder, label))
        self.fit_features(features)
        return layout.columns(self.binder, references)

    def fit_features(self, keys: Iterable[Key]) -> None:
        """Plan `keys` and all that they read. Features that learn wait for each other, so that they share passes."""
        graph, known = self.job.graph, self.binder.outputs
        pending = [key for key in graph.closure(keys) if key.kind == "feature" and key not in known]
        while pending:
            learning, waiting = [], []
            for key in pending:
                if any(read.kind == "feature" and read not in known for read in graph.inputs(key)):
                    waiting.append(key)
                    continue
                with about(f"feature '{key.name}'"):
                    if (request := self.planner.request(key)).learns:
                        learning.append(request)
                    else:
                        self.planner.finish(request, [{} for _ in request.runs])
            self._learn(learning)
            pending = waiting

    def probe_features(self) -> None:
        """Let each transform try itself on some train rows, and refuse what only running can show."""
        for key in self.binder.outputs:
            transform = self.job.graph.feature(key).transform
            for run in self.binder.runs(key) if type(transform).probe is not Transform.probe else ():
                with about(f"feature '{key.name}'"):
                    evaluate = self._evaluator(key, [each.expr for each in run.inputs["input"]])
                    transform.probe(run.inputs, evaluate)

    def _learn(self, requests: list[Request]) -> None:
        keys = [self.planner.step_key(request, fitted=True) for request in requests]
        earlier = self.earlier.steps(keys)
        self.planner.look_up_other_sources([expr for request in requests for expr in request.reads])
        new = [request for request, key in zip(requests, keys, strict=True) if key not in earlier]
        needs = [need for request in new for by_name in request.needs for need in by_name.values()]
        reads = [expr for request in new for expr in request.reads]
        answers = iter(self.split_engine().answer(needs, reads) if new else ())
        for request, key in zip(requests, keys, strict=True):
            with about(f"feature '{request.feature.name}'"):
                if key in earlier:
                    self.planner.adopt(request.feature, earlier[key])
                else:
                    self.planner.finish(request, [{name: next(answers) for name in each} for each in request.needs])

    def _evaluator(self, feature: Key, inputs: list[Expr]) -> Evaluate:
        @cache  # few transforms probe, so nothing is read until one does
        def sample() -> pa.Table:
            self.split_engine()
            heads = self.engine_of(feature, inputs).each(partial(_first_train_rows, inputs), inputs)
            return next(head for head in heads if head is not None)

        def evaluate(expr: Expr, positions: Sequence[int] | None) -> list[Any]:
            chosen = sample() if positions is None else sample().take(pa.array(positions, pa.int64()))
            return list(Rows(Frame.of_table(chosen), {}, self.job.resources).collect({"": expr})[0].to_pylist())

        return evaluate


def _count_members(condition: Expr, local: LocalEngine) -> int:
    return int(np.count_nonzero(local.holds(condition)))


def _first_train_rows(inputs: list[Expr], local: LocalEngine) -> pa.Table | None:
    rows = local.train(inputs)
    batches = rows.batches(rows.program({read.id: read for each in inputs for read in each.columns()}))
    return next((batch.take(list(range(min(len(batch), _PROBE_ROWS)))) for batch in batches if batch.num_rows), None)
