"""`drift`: whether rows are distributed as a build's were, in its columns and in the inputs that those would hide."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.analysis.leakage import find_leaks
from featurestore.audit.distributions import Population, compare_distributions, is_categorical
from featurestore.build.apply import RowReader, applying
from featurestore.build.replay import Replay, replaying
from featurestore.engine.resources import Resources
from featurestore.errors import DataError, NotFoundError
from featurestore.expr.history import History
from featurestore.expr.nodes import TEMPORAL, Column, Lookup
from featurestore.expr.plan import Plan, upstream
from featurestore.results import Drift
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

# A few rows give a large PSI by chance, so drift must also be significant at this level, over all the columns.
_SIGNIFICANCE = 0.05
_HELD_OUT = ("validation", "test")


@dataclass(frozen=True)
class _Side:
    about: dict[str, Any]
    columns: dict[str, Watched]
    read: Callable[[Mapping[str, Column]], Iterator[pa.Table]]
    rows: int

    def population(self) -> Population:
        def read(names: Sequence[str]) -> Iterator[pa.Table]:
            return self.read({name: self.columns[name].column for name in names})

        return Population(read, self.rows)


def drift(backend: Backend, entry: BuildEntry, other: Any, threshold: float) -> Drift:
    """Compare a build with `other`.

    `other` names a build, or is new rows. With None, it is the build's own held-out rows.
    """
    if not 0 <= threshold < float("inf"):
        raise DataError(f"the threshold is a PSI, such as 0.2, so it cannot be {threshold}.")
    with ExitStack() as stack:
        replay = stack.enter_context(replaying(backend, backend.open(entry)))
        if second := _as_build(backend, other):
            later = stack.enter_context(replaying(backend, backend.open(second)))
            before, after = _whole(replay), _whole(later)
        elif other is None:
            before = _train(replay)
            after = _held_out(replay, before)
        else:
            before = _train(replay)
            after = stack.enter_context(_new_rows(replay, before, other))
        columns = _judge(_compare(before, after, replay.job.resources), before, after, threshold)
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
    return _Side(_about(replay, "all"), watched_columns(replay.plan), replay.read, replay.size)


def _train(replay: Replay) -> _Side:
    """The train rows, encoded as new rows are. Their stored values vary with their fold, as no later row's does."""
    chosen = replay.rows_in(["train"])
    read = partial(replay.read_as_new, chosen=chosen)
    return _Side(_about(replay, "train"), watched_columns(replay.plan), read, int(chosen.sum()))


def _held_out(replay: Replay, train: _Side) -> _Side:
    if not (chosen := replay.rows_in(_HELD_OUT)).any():
        raise DataError(f"build {replay.build.id} has only train rows. Name another build, or a file of new rows.")
    return _Side(_about(replay, "held-out"), train.columns, partial(replay.read, chosen=chosen), int(chosen.sum()))


@contextmanager
def _new_rows(replay: Replay, train: _Side, given: Any) -> Iterator[_Side]:
    """New rows through the build's plan. They get a job of their own, since their history comes from today's data."""
    watched = {name: each for name, each in train.columns.items() if each.role != "label"}
    required = {name: each.column for name, each in watched.items()}
    reader = replace(RowReader.of_build(replay.build), required=required, keep={})
    with applying(replay.job.backend, replay.build, reader, given) as local:
        if not len(local):
            raise DataError("there are no new rows to compare.")

        def read(columns: Mapping[str, Column]) -> Iterator[pa.Table]:
            rows = local.rows(columns.values())
            return rows.batches(rows.program(columns))

        file = str(given) if isinstance(given, str | os.PathLike) else None
        yield _Side({"file": file, "rows": "new", "count": len(local)}, watched, read, len(local))


def _compare(before: _Side, after: _Side, resources: Resources) -> dict[str, dict[str, Any]]:
    pairs = {name: (each, after.columns[name]) for name, each in before.columns.items() if name in after.columns}
    if not any(a.role == "feature" for a, _ in pairs.values()):
        raise DataError("the two builds have no feature in common. See what differs with `featurestore diff`.")
    categorical = {name: a.categorical or is_categorical(a.column, b.column) for name, (a, b) in pairs.items()}
    return compare_distributions(before.population(), after.population(), categorical, resources)


def _judge(found: dict[str, dict[str, Any]], before: _Side, after: _Side, threshold: float) -> list[dict[str, Any]]:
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
        | {"unseen": unseen(name)}
        for name, measures in found.items()
    ]


def _excuse_encodings(columns: list[dict[str, Any]], replay: Replay, train: _Side, threshold: float) -> None:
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
        as_trained = replace(train, read=partial(replay.read, chosen=replay.rows_in(["train"])))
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
