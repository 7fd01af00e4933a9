"""What differs between two versions, or between two fits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore.definitions.changes import leaves, setting_changes
from featurestore.definitions.layout import SOURCE
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import Key, Version
from featurestore.expr.nodes import Lookup, ParamTable, Vector
from featurestore.expr.plan import Step
from featurestore.expr.values import abridged, as_json

# Fits use iterative solvers and parallel sums, so two of the same rows agree only this closely.
_RELATIVE, _ABSOLUTE = 1e-6, 1e-9


def with_split(version: Version, versions: Mapping[Key, Version]) -> Version:
    """The version with its default split written out, if it is a set that names none."""
    if version.key.kind != "set" or "split" in version.settings:
        return version
    source = validate(SourceSettings, versions[version.links[SOURCE].key].settings)
    settings = validate(SetSettings, version.settings)
    settings = settings.model_copy(update={"split": settings.default_split(source)})
    return replace(version, body=version.body | {"settings": dump(settings)})


def changed_inputs(before: Version, after: Version) -> list[tuple[Key, Key]]:
    """The inputs that both read, in different versions."""
    old, new = ({link.key: None for link in each.links.values()} for each in (before, after))
    # Where two versions of one input were read, the one that is gone is the one that changed.
    was = {key[:2]: key for key in sorted(old, key=lambda key: key not in new)}
    return [(was[key[:2]], key) for key in new if key not in old and key[:2] in was]


def inherited_changes(versions: Mapping[Key, Version], before: Version, after: Version) -> list[dict[str, Any]]:
    """Each input, however indirect, that has another version. Those with `settings` are where a change began."""
    pairs = changed_inputs(before, after)
    seen = set(pairs)
    for old, new in pairs:  # it grows as it is read
        pairs += (fresh := [pair for pair in changed_inputs(versions[old], versions[new]) if pair not in seen])
        seen.update(fresh)
    return [
        {
            "kind": new.kind,
            "name": new.name,
            "before": versions[old].number,
            "after": versions[new].number,
            "settings": setting_changes(versions[old], versions[new]),
        }
        for old, new in pairs
    ]


def parameter_pairs(before: Step, after: Step) -> Iterator[dict[str, Any]]:
    """Every fitted parameter side by side. Of a table, only the cells that changed are given."""
    old, new = dict(leaves(before.params)), dict(leaves(after.params))
    for name in old | new:
        a, b = old.get(name), new.get(name)
        if not isinstance(a, ParamTable) and not isinstance(b, ParamTable):
            yield {"name": name, "before": a, "after": b, "changed": not close(a, b)}
        elif not (isinstance(a, ParamTable) and isinstance(b, ParamTable) and a.rows.equals(b.rows)):
            yield from _changed_cells(name, _rows_by_key(before, a), _rows_by_key(after, b))


def close(a: Any, b: Any) -> bool:
    """Whether two JSON values are the same, but for the last digits of their floats."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(close, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(close(a[name], b[name]) for name in a)
    if float in (type(a), type(b)) and isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)
    # Equal estimators are stored as different bytes, so they are compared by the means of their outputs.
    return bool(a == b) or type(a) is type(b) is bytes


def _changed_cells(table: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key in old | new:
        a, b = old.get(key, {}), new.get(key, {})
        for column in a | b:
            if not close(a.get(column), b.get(column)):
                cell = {"before": abridged(a.get(column)), "after": abridged(b.get(column))}
                yield {"name": f"{table}[{key}].{column}", **cell, "changed": True}


def _rows_by_key(step: Step, table: Any) -> dict[str, Any]:
    if not isinstance(table, ParamTable):
        return {}
    nodes = (node for output in step.outputs for node in output.expr.walk())
    reader = next((node for node in nodes if isinstance(node, Lookup | Vector) and node.table is table), None)
    keys = table.rows.column_names[:1] if isinstance(reader, Vector) else reader.keys if reader else ()
    return {
        ", ".join(repr(as_json(row.pop(key))) for key in keys) or str(position): row
        for position, row in enumerate(table.rows.to_pylist())
    }
