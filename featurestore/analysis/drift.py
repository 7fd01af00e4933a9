"""`drift`: whether rows are distributed as a build's were, in its columns and in the inputs that those would hide."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.analysis.leakage import find_leaks
from featurestore.analysis.recent_rows import Timeline, new_rows, odd_periods
from featurestore.audit.distributions import Population, as_number, compare_distributions, is_categorical
from featurestore.build.apply import RowReader, applying
from featurestore.build.ranking.columns import sample
from featurestore.build.replay import COLUMNS_AT_ONCE, Replay, replaying
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, NotFoundError
from featurestore.expr.arrow import Floats, Mask
from featurestore.expr.history import History
from featurestore.expr.nodes import TEMPORAL, Column, Lookup
from featurestore.expr.plan import Plan, upstream
from featurestore.results import Drift
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.database import chunks

# A few rows give a large PSI by chance, so drift must also be significant at this level, over all the columns.
_SIGNIFICANCE = 0.05
_HELD_OUT = ("validation", "test")
# The rows in which to look for a day that stands out. Every row of such a day is then compared.
_SAMPLE_ROWS = 200_000

# One column's measures and verdict.
Finding = dict[str, Any]


@dataclass(frozen=True)
class _Side:
    """Some of the rows of a build, or of a file: those in the mask `chosen`."""

    about: dict[str, Any]
    columns: dict[str, Watched]
    read: Callable[[Mapping[str, Column], Mask], Iterator[pa.Table]]
    chosen: Mask

    def only(self, mask: Mask, rows: str) -> _Side:
        chosen = self.chosen & mask
        return replace(self, about=self.about | {"rows": rows, "count": int(chosen.sum())}, chosen=chosen)

    def population(self) -> Population:
        def read(names: Sequence[str]) -> Iterator[pa.Table]:
            return self.read({name: self.columns[name].column for name in names}, self.chosen)

        return Population(read, int(self.chosen.sum()))

    def sample(self) -> _Side:
        return self.only(sample(self.chosen, _SAMPLE_ROWS, 1), self.about["rows"])

    def numbers(self, names: Sequence[str]) -> list[Floats]:
        table = pa.concat_tables(self.population().read(names))
        return [as_number(table[name]).to_numpy() for name in names]


def drift(
    backend: Backend, entry: BuildEntry, other: Any, threshold: float, since: datetime | str | None = None
) -> Drift:
    """Compare a build with `other`, which names a build, or is new rows. With None, it is the build's held-out rows.

    With `since`, the rows from that time on, of `other` or of the build itself, are compared with the earlier ones.
    """
    if not 0 <= threshold < float("inf"):
        raise DataError(f"the threshold is a PSI, such as 0.2, so it cannot be {threshold}.")
    with ExitStack() as stack:
        replay = later = stack.enter_context(replaying(backend, backend.open(entry)))
        if second := _as_build(backend, other):
            later = stack.enter_context(replaying(backend, backend.open(second)))
            if replay.plan.features.keys().isdisjoint(later.plan.features):
                raise DataError("the two builds have no feature in common. See what differs with `featurestore diff`.")
        before = _whole(replay) if second else _train(replay)
        if since is not None:
            before = _earlier(replay, before, since)
        comparison = _Comparison(before, threshold, replay.job.resources)
        if other is not None and not second:
            after = stack.enter_context(_new_rows(replay, before, other, since))
            columns = comparison.of(after) if since is None else comparison.of_recent(after)
        elif since is not None:
            rows = _whole(later) if second else replace(_whole(replay), read=replay.read_as_new)
            timeline = Timeline(later)
            after = _since(rows, timeline.moment(since) <= timeline.times(), since)
            columns = comparison.by_period(after, timeline)
        elif second:
            after, columns = _two_builds(comparison, replay, later)
        else:
            columns = comparison.of(after := _held_out(replay, before))
        if not second:
            _excuse_encodings(columns, replay, before, threshold)
        drifted = [each["name"] for each in columns if each["verdict"] == "drifted"]
        return Drift(
            ok=not drifted,
            threshold=threshold,
            before=before.about,
            after=after.about,
            drifted=drifted,
            columns=columns,
            not_compared=sorted(
                name
                for name, each in (before.columns | after.columns).items()
                if each.role == "feature" and not (name in before.columns and name in after.columns)
            ),
            predicts_label=list(find_leaks(replay)),
        )


def _as_build(backend: Backend, other: Any) -> BuildEntry | None:
    if not isinstance(other, str):
        return None
    try:
        return backend.find_build(other)
    except NotFoundError as error:
        if Path(other).expanduser().exists() or any(mark in other for mark in "./*"):
            return None
        raise NotFoundError(f"'{other}' is not a file, and {error}") from None


def _about(replay: Replay, rows: str) -> dict[str, Any]:
    return {"build": replay.build.id, "set": str(replay.manifest.set), "rows": rows}


def _whole(replay: Replay) -> _Side:
    return _Side(_about(replay, "all"), watched_columns(replay.plan), replay.read, replay.rows_in())


def _train(replay: Replay) -> _Side:
    """The train rows, encoded as new rows are. Their stored values vary with their fold, as no later row's does."""
    return _Side(_about(replay, "train"), watched_columns(replay.plan), replay.read_as_new, replay.rows_in(["train"]))


def _held_out(replay: Replay, train: _Side) -> _Side:
    if not (chosen := replay.rows_in(_HELD_OUT)).any():
        raise DataError(f"build {replay.build.id} has only train rows. Name another build, or a file of new rows.")
    return _Side(_about(replay, "held-out"), train.columns, replay.read, chosen)


def _earlier(replay: Replay, side: _Side, since: datetime | str) -> _Side:
    timeline, rows = Timeline(replay), side.about["rows"]
    earlier = side.only(timeline.moment(since) > timeline.times(), "earlier" if rows == "all" else f"earlier {rows}")
    if not earlier.chosen.any():
        raise DataError(f"build {replay.build.id} has no rows to compare with before {since}. Give a later time.")
    return earlier


def _since(side: _Side, mask: Mask, since: datetime | str) -> _Side:
    if not (recent := side.only(mask, "recent")).chosen.any():
        raise DataError(f"there are no rows since {since} to compare. Give an earlier time.")
    return replace(recent, about=recent.about | {"since": str(since)})


@contextmanager
def _new_rows(replay: Replay, train: _Side, given: Any, since: datetime | str | None) -> Iterator[_Side]:
    """New rows through the build's plan. They get a job of their own, since their history comes from today's data."""
    watched = {name: each for name, each in train.columns.items() if each.role != "label"}
    raw = replay.plan.for_new_rows.raw  # in which a column of whole numbers may take fractions

    def as_new(columns: Mapping[str, Column]) -> dict[str, Column]:
        return {name: raw[each.id].column if each.id in raw else each for name, each in columns.items()}

    required = as_new({name: each.column for name, each in watched.items()})
    reader = replace(RowReader.of_build(replay.build), required=required, keep={})
    if since is not None and (time := Timeline(replay).column):
        reader = replace(reader, required=required | {time.id: time.column}, raw={time.id: time, **reader.raw})
    with applying(replay.job.backend, replay.build, reader, given) as local:
        if not len(local):
            raise DataError("there are no new rows to compare.")

        def read(columns: Mapping[str, Column], chosen: Mask) -> Iterator[pa.Table]:
            rows = local.rows(columns.values(), None if chosen.all() else chosen)
            return rows.batches(rows.program(as_new(columns)))

        file = str(given) if isinstance(given, str | os.PathLike) else None
        side = _Side({"file": file, "rows": "new", "count": len(local)}, watched, read, np.ones(len(local), bool))
        if since is not None:
            timeline = Timeline(replay)
            side = _since(side, timeline.moment(since) <= timeline.times(local.frame), since)
        yield side


def _two_builds(comparison: _Comparison, old: Replay, new: Replay) -> tuple[_Side, list[Finding]]:
    """The second build's new rows by themselves, so that the old ones cannot hide them, and then all its rows."""
    whole = _whole(new)
    if not (recent := whole.only(new_rows(old, new), "new")).chosen.any():
        return whole, comparison.of(whole)
    if np.array_equal(recent.chosen, whole.chosen):
        return whole, comparison.by_period(whole, Timeline(new))
    return recent, _worst(comparison.by_period(recent, Timeline(new)), comparison.of(whole))


def _worst(first: list[Finding], second: Iterable[Finding]) -> list[Finding]:
    """Each column's finding in `first`, unless it drifted only in `second`."""
    drifted = {each["name"]: each for each in second if each["verdict"] == "drifted"}
    return [each if each["verdict"] == "drifted" else drifted.get(each["name"], each) for each in first]


@dataclass(frozen=True)
class _Comparison:
    """Judges sets of rows against those `before`."""

    before: _Side
    threshold: float
    resources: Resources

    def of(self, after: _Side) -> list[Finding]:
        return _judge(_compare(self.before, after, self.resources), self.before, after, self.threshold)

    def of_recent(self, after: _Side) -> list[Finding]:
        """As `of`, for rows from a short stretch of time, whose days and months cannot be spread as all are."""
        findings = self.of(after)
        for each in findings:
            if each["verdict"] == "drifted" and after.columns[each["name"]].is_calendar:
                each["verdict"] = "calendar"
        return findings

    def by_period(self, after: _Side, timeline: Timeline) -> list[Finding]:
        """As `of_recent`, but a column also drifts if one day, or one file, stands out and drifts by itself."""
        findings, (periods, names) = self.of_recent(after), timeline.periods()
        if len(np.unique(periods[after.chosen])) == 1:
            return findings
        passed = (each["name"] for each in findings if each["mean"] and each["verdict"] in ("stable", "within chance"))
        usual, recent, suspects = self.before.sample(), after.sample(), defaultdict(list)
        for some in chunks(list(passed), COLUMNS_AT_ONCE):
            for name, a, b in zip(some, usual.numbers(some), recent.numbers(some), strict=True):
                if odd := {at: rows for at, rows in odd_periods(a, b, periods[recent.chosen]) if at in names}:
                    suspects[max(odd, key=odd.__getitem__)].append(name)
        for period, suspected in suspects.items():
            with_inputs = {name: each for name, each in after.columns.items() if {name, *each.behind} & {*suspected}}
            alone = self.of_recent(replace(after.only(periods == period, names[period]), columns=with_inputs))
            findings = _worst(findings, (each for each in alone if each["name"] in suspected))
        return findings


def _compare(before: _Side, after: _Side, resources: Resources) -> dict[str, dict[str, Any]]:
    pairs = {name: (each, after.columns[name]) for name, each in before.columns.items() if name in after.columns}
    categorical = {name: a.categorical or is_categorical(a.column, b.column) for name, (a, b) in pairs.items()}
    return compare_distributions(before.population(), after.population(), categorical, resources)


def _judge(found: dict[str, dict[str, Any]], before: _Side, after: _Side, threshold: float) -> list[Finding]:
    inputs = defaultdict(list)
    for name in found:
        for feature in before.columns[name].behind:
            inputs[feature].append(name)

    def verdict(name: str) -> str:
        if found[name]["psi"] <= threshold:
            return "stable"
        if min(found[name]["p_value"], found[name]["psi_p_value"]) >= _SIGNIFICANCE / len(found):
            return "within chance"
        # Each fit gives a category another number, so there only the categories themselves can be compared.
        is_refitted = before.columns[name].fit != after.columns[name].fit and inputs[name]
        return "refitted" if is_refitted else "drifted"

    def unseen(name: str) -> dict[str, Any] | None:
        seen_in = [each for each in [*inputs[name], name] if found[each]["unseen"]]
        return {"column": seen_in[0], **found[seen_in[0]]["unseen"]} if seen_in else None

    return [
        {"name": name, "role": before.columns[name].role, "inputs": inputs[name], "verdict": verdict(name), **measures}
        | {"unseen": unseen(name), "rows": after.about["rows"]}
        for name, measures in found.items()
    ]


def _excuse_encodings(columns: list[Finding], replay: Replay, train: _Side, threshold: float) -> None:
    """Encoded as a new row, a train row of a rare category reads its own label, as no later row does.

    So where train's cross-fitted values would count as drift too, only the categories themselves can be compared.
    """
    drifted = {each["name"]: each for each in columns if each["verdict"] == "drifted"}
    suspects = {
        name: train.columns[name].categorical
        for name, each in drifted.items()
        if each["inputs"]
        and drifted.keys().isdisjoint(each["inputs"])
        and replay.is_cross_fitted(train.columns[name].column)
    }
    if suspects:
        as_trained = replace(train, read=replay.read)
        found = compare_distributions(train.population(), as_trained.population(), suspects, replay.job.resources)
        for name in (name for name in suspects if found[name]["psi"] > threshold):
            drifted[name]["verdict"] = "cross-fitted"


@dataclass
class Watched:
    """A column of the table, or an `input` whose drift a fit or an encoder would hide from the features `behind` it."""

    column: Column
    role: str
    categorical: bool
    fit: str | None = None  # the key of the step, if its values come from a fitted table
    behind: list[str] = field(default_factory=list)
    is_calendar: bool = False  # whether it is worked out from one date or time, and nothing else


def watched_columns(plan: Plan) -> dict[str, Watched]:
    definitions = plan.definitions(new_rows=True)
    hidden, keys = _hidden_inputs(plan)
    watched, names = {}, {}
    for role, columns in (("feature", plan.features), ("label", plan.label)):
        for name, each in columns.items():
            step, output = plan.outputs.get(each.id, (None, None))
            is_code = bool(step and step.discrete) or each.id in keys
            encoded = step and output and any(isinstance(node, Lookup) for node in output.expr.walk())
            watched[name] = Watched(each, role, is_code or is_categorical(each), step.key if step and encoded else None)
            names[each.id] = name
    for feature, each in plan.features.items():
        for id, read in upstream([each], definitions).items():
            if id in hidden and id != each.id:
                fresh = Watched(read, "input", id in keys or is_categorical(read))
                watched.setdefault(names.get(id) or plan.name_of(id), fresh).behind.append(feature)
    for one in watched.values():
        ids = upstream([one.column], definitions)
        types = [plan.raw[id].type for id in ids if id in plan.raw]
        has_history = any(isinstance(definitions.get(id), History) for id in ids)
        one.is_calendar = len(types) == 1 and types[0] in TEMPORAL and not has_history
    return watched


def _hidden_inputs(plan: Plan) -> tuple[set[str], set[str]]:
    """The columns that fits and encoders start from, and those among them that are read as categories."""
    hidden, keys, after_fit = set[str](), set[str](), set[str]()
    for step, output in plan.outputs.values():
        reads = [each for each in output.expr.columns() if each.id in plan.raw or each.id in plan.outputs]
        if step.fitted or any(each.id in after_fit for each in reads):
            after_fit.add(output.id)
        if (step.fitted or step.discrete) and not isinstance(output.expr, History):
            hidden.update(each.id for each in reads if each.id not in after_fit and each.type not in TEMPORAL)
        lookups = [node for node in output.expr.walk() if isinstance(node, Lookup)]
        keys.update(each.id for node in lookups for arg in node.args[: len(node.keys)] for each in arg.columns())
        keys.update(each.id for each in reads if step.transform == "one_hot")
    return hidden, keys & hidden
