"""The one fit: from a source's rows to a set's rows, their splits and a fitted plan.

A build, `verify`, the scikit-learn transformer and `compare` all call `fit`, so they cannot disagree.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.build import drops, labels
from featurestore.build.checks import failures
from featurestore.build.fitting import Fit, Fold
from featurestore.build.job import Job, refuse_failed_checks
from featurestore.build.reuse import Earlier
from featurestore.build.splits import RowHashes, Splitter
from featurestore.definitions.joins import time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.steps import Steps
from featurestore.definitions.training_set import Split
from featurestore.engine.frame import Frame
from featurestore.engine.local import OUT, TEST, TRAIN, LocalEngine
from featurestore.errors import DataError, counted
from featurestore.expr import call
from featurestore.expr.arrow import type_from_arrow
from featurestore.expr.nodes import Column, Expr, column
from featurestore.hashing import content_hash
from featurestore.storage.manifest import REVISION

_GIVEN_LABEL = "#y"


@dataclass(frozen=True)
class GivenRows:
    """Rows to fit on in place of the source's. They are all train rows, so none is filtered out or held out.

    `frame` holds raw columns by id. With the column `ROW`, the rows get the folds that they have in a build.
    """

    frame: Frame
    label: pa.ChunkedArray | None = None
    drop_outliers: bool = False


def fit(
    job: Job,
    layout: SetLayout,
    given: GivenRows | None = None,
    *,
    fold: Fold | None = None,
    earlier: Earlier | None = None,
    until: Callable[[Fit], Fit] | None = None,
) -> Fit:
    """Fit a set on its source's rows, or on `given` ones. `resample` comes later, on the finished table.

    A `fold` of the train rows takes the place of the split.
    Whatever `earlier` builds hold is taken from them. With `until`, the work stops after that step.
    """
    state = _start(job, layout, given, fold, earlier or Earlier(None))
    for step in (
        check_sources,
        bind_weight,
        labels.keep_first_states,
        filter_rows,
        drop_duplicates,
        labels.drop_immature,
        split_rows,
        labels.purge,
        take_fold,
        drop_missing,
        refuse_null_labels,
        check_weights,
        labels.refuse_constant_label,
        drop_outliers,
        fit_features,
        labels.refuse_label_leaks,
        check_features,
        select_features,
    ):
        state = step(state)
        if step is until:
            break
    return state


def _start(job: Job, layout: SetLayout, given: GivenRows | None, fold: Fold | None, earlier: Earlier) -> Fit:
    review, binder, source = job.review(layout), layout.binder(job.graph, job.snapshot_of), layout.source
    code = f"{job.backend.settings.engine} {REVISION} {layout.settings.settle}"
    planner, members_key = Steps(binder, code), content_hash([code, source.hash, job.snapshot_of(source).id])
    if not given:
        labels.settle_label(planner, layout, review)
        engine = job.open(job.versions_of(layout.key, source), binder.definitions)
        if earlier.predecessor and isinstance(engine, LocalEngine):
            engine.recall = earlier.predecessor.recall
        erased = sum(engine.sizes) - len(engine) if job.snapshot_of(source).erased else 0
        changes = {"erased": erased} if erased else {}
        return Fit(job, layout, review, earlier, planner, engine, members_key, fold=fold, row_changes=changes)
    frame, label = given.frame, {}
    if given.label is not None and (name := layout.settings.label):
        frame = frame.attach(pa.table({_GIVEN_LABEL: given.label}))
        label[name] = column(_GIVEN_LABEL, type_from_arrow(given.label.type))
        binder.origin[_GIVEN_LABEL] = source
        binder.set_label(name, label[name])
    engine = LocalEngine(frame, binder.definitions, job.events_of, job.resources)
    layout = layout.of_given_rows(drop_outliers=given.drop_outliers)
    review = replace(review, plain_label=[], outcomes=[])
    return Fit(job, layout, review, earlier, planner, engine, members_key, given_label=label)


def check_sources(state: Fit) -> Fit:
    job, layout = state.job, state.layout
    if not state.is_given:  # the sources of given rows' history are checked as they are read
        job.check(key for key in job.graph.closure([layout.key]) if key.kind == "source")
    if not len(state.engine):
        raise DataError(f"source '{layout.source.name}' has no rows.")
    return state


def bind_weight(state: Fit) -> Fit:
    state.fit_features(state.layout.keys([state.layout.settings.weight]))
    state.layout.weigh(state.binder)
    return state


def filter_rows(state: Fit) -> Fit:
    """Apply the set's `where`."""
    layout = state.layout
    state.job.progress("Splitting rows", 0, 0)
    state.fit_features([*layout.keys(layout.row_references), *(link.key for link in state.review.plain_label)])
    where = layout.where(state.binder)
    return state.narrowed("where", [where], partial(drops.keep_where, where)) if where else state


def drop_duplicates(state: Fit) -> Fit:
    layout, binder = state.layout, state.binder
    if not (chosen := layout.settings.drop.duplicates):
        return state
    if chosen is True:
        keys = [binder.raw_column(layout.source, name) for name in state.job.snapshot_of(layout.source).columns]
    else:
        keys = [layout.single(binder, reference) for reference in chosen]
    return state.narrowed("duplicates", keys, partial(drops.keep_firsts, keys))


def split_rows(state: Fit) -> Fit:
    """Give each row its split and its fold. If an earlier build had this split, that waits until it is needed."""
    layout, split, engine = state.layout, state.layout.split, state.engine
    by = [layout.single(state.binder, reference) for reference in split.by]
    time = time_column(state.binder, layout.source) if not state.is_given else None
    decider: Expr | None = time if split.method == "time" else None
    if split.column:
        decider = layout.single(state.binder, split.column)
    elif split.stratify:
        decider = state.plain_label()[0][1]
    state.fit_features(link.key for link in state.review.fold_by)
    if fold_by := [state.binder.single("", link) for link in state.review.fold_by]:
        state = state.chose("folds", {each.id: each.type for each in fold_by})
    reads = [*by, *filter(None, [decider]), *fold_by]
    key = state.key_of(state.members_key, split.model_dump(mode="json"), reads=reads)
    state.planner.forget_fits(key)

    @cache
    def divide() -> dict[str, Any]:
        decided = Splitter(split, by, engine).run(decider)
        if fold_by:
            engine.set_draws(partial(draws, split, fold_by), fold_by)
        return decided

    if not split.gap and (built := state.earlier.build_with(state.split_key)):
        return replace(state.chose("split", built.choices["split"]), rows=dict(built.rows), pending_split=divide)
    if time:
        _refuse_nulls(state, "time", state.job.graph.source(layout.source).time or "", time)
    if split.gap:
        state = state.narrowed("gap", [], lambda _: divide(), key)
    return state.chose("split", divide()).counted()


def take_fold(state: Fit) -> Fit:
    """For cross-validation, split the train rows again, and leave out the rest."""
    if not (fold := state.fold):
        return state
    splits = np.full(len(state.engine), OUT, np.int8)
    splits[fold.train], splits[fold.test] = TRAIN, TEST
    step = f"fold {hashlib.sha256(splits.data).hexdigest()}"
    state.split_engine().assign(lambda _: splits, [])
    state.planner.forget_fits(content_hash([state.planner.train_key, step]))
    left_out = {"other folds": len(fold.train) + len(fold.test) - sum(state.rows.values())}
    members_key = content_hash([state.members_key, step])
    return replace(state, members_key=members_key, row_changes={**state.row_changes, **left_out}).counted()


def drop_missing(state: Fit) -> Fit:
    """It repeats, since a refit on fewer rows can leave new gaps, such as the spread of a group that is down to one."""
    settings, binder = state.layout.settings, state.binder
    while chosen := settings.drop.missing:
        if chosen is True:
            columns = [*state.columns([*settings.features, *filter(None, [settings.label])]), *state.plain_label()]
        else:
            columns = state.columns(chosen)
        rests_on_fits = any(binder.origin.get(id) in binder.fitted for id in binder.upstream(c for _, c in columns))
        before, state = state.rows, _leave_out(state, "missing", drops.has_missing(columns), only_train=False)
        if state.rows == before or not rests_on_fits:
            break
    return state


def refuse_null_labels(state: Fit) -> Fit:
    for name, label in state.plain_label():
        _refuse_nulls(state, "label", name, label)
    return state


def check_weights(state: Fit) -> Fit:
    """Refuse weights that are NULL or below zero, and record which of the table's columns holds them."""
    if not (reference := state.layout.settings.weight):
        return state
    ((name, weight),) = state.columns([reference])
    _refuse_nulls(state, "weight", name, weight)
    if count := state.count(call("lt", weight, 0)):
        raise DataError(f"the weight '{name}' is below zero in {counted(count, 'row')}. Correct those, or use `where`.")
    if not state.count(call("gt", weight, 0)):
        raise DataError(f"the weight '{name}' is 0 in every row, so there is nothing to learn from.")
    return state.chose("weight", name)


def drop_outliers(state: Fit) -> Fit:
    settings = state.layout.settings
    if not (rule := settings.drop.outliers):
        return state
    columns = state.columns(rule.columns or settings.features)
    is_outlier, bounds = drops.find_outliers(rule, columns, state.planner, state.split_engine())
    after = _leave_out(state.chose("outliers", bounds), "outliers", is_outlier, only_train=True)
    return after if after.rows == state.rows else drop_missing(after)


def fit_features(state: Fit) -> Fit:
    state.job.progress("Fitting features", 0, 0)
    settings = state.layout.settings
    state.columns([*settings.features, *settings.named_columns()])
    state.probe_features()
    return state


def check_features(state: Fit) -> Fit:
    """Run each feature's `checks`. Those are promises about the whole set, which given rows are not."""
    failed: list[str] = []
    for key, outputs in state.binder.outputs.items() if not state.is_given else ():
        if checks := state.job.graph.feature(key).guards.checks:
            engine = state.engine_of(key, [output.column for output in outputs.values()])
            for output in outputs.values():
                failed += failures(output.name, output.column, checks, engine, state.binder.zone(key))
    refuse_failed_checks(failed)
    return state


def select_features(state: Fit) -> Fit:
    if not (select := state.layout.settings.select):
        return state
    from featurestore.build.selection import choose_features

    state.job.progress("Selecting features", 0, 0)
    plan = state.plan
    train = state.split_engine().gather("`select`", [*plan.features.values(), *plan.label.values()])
    return state.chose("select", choose_features(select, plan, train))


def draws(split: Split, by: list[Column], local: LocalEngine) -> NDArray[np.int32]:
    """The numbers that folds are cut from. Rows that agree in `by` get the same."""
    return RowHashes(split, by, local, local.splits != OUT).draws()


def null_refusal(what: str, name: str, count: int, where: str | None) -> DataError:
    quoted = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
    condition = f"({where}) and {quoted} is not null" if where else f"{quoted} is not null"
    return DataError(
        f"the {what} '{name}' is NULL in {counted(count, 'row')}. To leave them out, set `where: {condition}`."
    )


def _leave_out(state: Fit, step: str, leaves: Expr, *, only_train: bool) -> Fit:
    return state.dropped(step, [leaves], partial(drops.leave_out, leaves, only_train), by_split=only_train)


def _refuse_nulls(state: Fit, what: str, name: str, values: Column) -> None:
    """An earlier build that holds the column has counted its NULLs."""
    built = state.earlier.columns([key := state.key_of_column(values)])
    if count := built[key][1].nulls if built else state.count(call("is_null", values)):
        raise null_refusal(what, name, count, state.layout.settings.where)
