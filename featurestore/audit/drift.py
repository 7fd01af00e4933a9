"""Whether other rows still look like those of a build."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.artifacts.plan import Plan, upstream
from featurestore.audit.distributions import compare_distributions, is_categorical
from featurestore.audit.giveaways import giveaways
from featurestore.audit.replay import COLUMNS_AT_ONCE, Replay, replaying
from featurestore.audit.streams import spool
from featurestore.backend import Backend
from featurestore.errors import DataError, NotFoundError
from featurestore.expr.nodes import Column, History, Lookup
from featurestore.expr.types import TEMPORAL
from featurestore.offline.new_rows import transform_rows
from featurestore.registry.builds import BuildEntry
from featurestore.registry.database import chunks

# A few rows give a large PSI by chance, so drift must also be significant at this level, over all the columns.
_SIGNIFICANCE = 0.05
_HELD_OUT = ("validation", "test")
Read = Callable[[Mapping[str, Column]], Iterator[pa.Table]]


@dataclass(frozen=True)
class _Side:
    about: dict[str, Any]
    columns: dict[str, "_Watched"]
    read: Read


@dataclass
class _Watched:
    """A column of the table, or an `input` whose drift a fit or an encoder would hide from the features `behind` it."""

    column: Column
    role: str
    categorical: bool
    fit: str | None = None  # the key of the step, if its values come from a fitted table
    behind: list[str] = field(default_factory=list)


def drift(backend: Backend, entry: BuildEntry, other: Any, threshold: float) -> dict[str, Any]:
    """`other` names a build, or is new rows. With None, it is the build's own held-out rows."""
    if not 0 <= threshold < float("inf"):
        raise DataError(f"the threshold is a PSI, such as 0.2, so it cannot be {threshold}.")
    with ExitStack() as stack:
        replay = stack.enter_context(replaying(backend, backend.open(entry)))
        if second := _as_build(backend, other):
            later = stack.enter_context(replaying(backend, backend.open(second)))
            before, after = _whole(replay), _whole(later)
        else:
            before, after = _train(replay), _held_out(replay) if other is None else _new_rows(replay, other)
        columns = _judge(_compare(replay, before, after), before, after, threshold)
        drifted = [each["name"] for each in columns if each["verdict"] == "drifted"]
        return {
            "ok": not drifted,
            "threshold": threshold,
            "before": before.about,
            "after": after.about,
            "drifted": drifted,
            "columns": columns,
            "not_compared": sorted(
                name
                for name, each in (before.columns | after.columns).items()
                if each.role == "feature" and not (name in before.columns and name in after.columns)
            ),
            "predicts_label": list(giveaways(replay)),
        }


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
    return _Side(_about(replay, "all"), _watched(replay.plan), replay.read)


def _train(replay: Replay) -> _Side:
    def read(columns: Mapping[str, Column]) -> Iterator[pa.Table]:
        """A cross-fitted value varies with its fold, as no later row's does, so train is encoded as they are."""
        if any(map(replay.is_cross_fitted, columns.values())):
            return replay.compute(columns, ["train"], as_new=True)
        return replay.read(columns, ["train"])

    return _Side(_about(replay, "train"), _watched(replay.plan), read)


def _held_out(replay: Replay) -> _Side:
    if not replay.manifest.rows.keys() & _HELD_OUT:
        raise DataError(f"build {replay.build.id} has only train rows. Name another build, or a file of new rows.")
    return _Side(_about(replay, "held-out"), _watched(replay.plan), partial(replay.read, splits=_HELD_OUT))


def _new_rows(replay: Replay, given: Any) -> _Side:
    watched = {name: each for name, each in _watched(replay.plan).items() if each.role != "label"}
    widened = copy.copy(replay.build)
    widened.plan = replace(replay.plan, keep={}, features={name: each.column for name, each in watched.items()})
    with transform_rows(replay.job.backend, widened, given) as batches:
        path = spool(batches, replay.job.resources)
    if not (count := pq.read_metadata(path).num_rows):
        raise DataError("there are no new rows to compare.")

    def read(columns: Mapping[str, Column]) -> Iterator[pa.Table]:
        with pq.ParquetFile(path) as file:
            yield from map(pa.table, file.iter_batches(columns=list(columns)))

    file = str(given) if isinstance(given, str | os.PathLike) else None
    return _Side({"file": file, "rows": "new", "count": count}, watched, read)


def _watched(plan: Plan) -> dict[str, _Watched]:
    definitions = plan.definitions(new_rows=True)
    hidden, keys = _hidden_inputs(plan)
    watched, names = {}, {}
    for role, columns in (("feature", plan.features), ("label", plan.label)):
        for name, each in columns.items():
            step, output = plan.outputs.get(each.id, (None, None))
            is_code = bool(step and step.discrete) or each.id in keys
            encoded = step and output and any(isinstance(node, Lookup) for node in output.expr.walk())
            watched[name] = _Watched(
                each, role, is_code or is_categorical(each), step.key if step and encoded else None
            )
            names[each.id] = name
    for feature, each in plan.features.items():
        for id, read in upstream([each], definitions).items():
            if id in hidden and id != each.id:
                fresh = _Watched(read, "input", id in keys or is_categorical(read))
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


def _compare(replay: Replay, before: _Side, after: _Side) -> dict[str, dict[str, Any]]:
    def is_computed(name: str) -> bool:
        column = before.columns[name].column
        return not replay.is_stored(column) or replay.is_cross_fitted(column)

    found: dict[str, dict[str, Any]] = {name: {} for name in before.columns if name in after.columns}
    if not any(before.columns[name].role == "feature" for name in found):
        raise DataError("the two builds have no feature in common. See what differs with `featurestore diff`.")
    # One column that must be computed would have all those beside it computed too.
    for _, alike in groupby(sorted(found, key=is_computed), is_computed):
        for names in chunks(list(alike), COLUMNS_AT_ONCE):
            pairs = {name: (before.columns[name], after.columns[name]) for name in names}
            kinds = {name: a.categorical or is_categorical(a.column, b.column) for name, (a, b) in pairs.items()}
            old, new = (side.read({name: side.columns[name].column for name in names}) for side in (before, after))
            found |= compare_distributions(old, new, kinds, replay.job.resources)
    return found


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
