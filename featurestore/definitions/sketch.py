"""Checking features without data: every column and type is worked out, with a stand-in for each fit."""

from dataclasses import replace

from featurestore.definitions.binder import UNKNOWN, Binder, Run
from featurestore.definitions.joins import read_history
from featurestore.definitions.version import Key
from featurestore.errors import LeakError, about
from featurestore.expr.nodes import Call, Expr, Fill
from featurestore.transforms.base import Outputs, Several
from featurestore.transforms.history import HistoryTransform

# The operation that stands for a feature's expression until it has been fitted.
UNFITTED = "unfitted"


def sketch_all(binder: Binder, keys: list[Key]) -> None:
    """Sketch each feature among `keys` and their inputs that the binder does not know."""
    for key in binder.graph.closure(keys):
        if key.kind == "feature" and key not in binder.outputs:
            with about(f"feature '{key.name}'"):
                sketch(binder, key)


def sketch(binder: Binder, key: Key) -> None:
    """Define one feature, whose inputs the binder knows."""
    settings = binder.graph.feature(key)
    transform = settings.transform
    if transform.leak and not settings.guards.allow_leak:
        raise LeakError(f"{transform.leak.rstrip('.')}. Set `allow_leak: true` on the feature to accept that.")
    with binder.explaining_types(binder.graph[key].links):
        results = [(run, _sketch_run(binder, key, run)) for run in binder.runs(key)]
    exprs = [expr for _, outputs in results for expr in _exprs(outputs)]
    if any(isinstance(expr, Fill) or (isinstance(expr, Call) and expr.op == UNFITTED) for expr in exprs):
        binder.fitted.add(key)
    if transform.uses_label or (transform.per_column and not binder.elastic.isdisjoint(binder.graph.inputs(key))):
        binder.elastic.add(key)
    binder.define(key, results)


def _sketch_run(binder: Binder, key: Key, run: Run) -> Outputs:
    transform = binder.graph.feature(key).transform
    result = transform.check(run.inputs)
    if isinstance(transform, HistoryTransform):
        return read_history(binder, key, run.inputs["input"][0])
    if not transform.uses_label and not transform.needs(run.inputs):
        return transform.apply(run.inputs, {})
    if transform.uses_label:  # whether a label's classes give one column or several is for the data to say
        result = transform.check(replace(run.inputs, label=None))
    reads = tuple(each.expr for columns in run.inputs.settings.values() for each in columns)
    if not isinstance(result, Several):
        return Call(result, reads, UNFITTED, {})
    return [(suffix, Call(result.type, reads, UNFITTED, {})) for suffix in result.suffixes or [UNKNOWN]]


def _exprs(outputs: Outputs) -> list[Expr]:
    return [outputs] if isinstance(outputs, Expr) else [expr for _, expr in outputs]
