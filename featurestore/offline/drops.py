"""The conditions behind a set's `drop`."""

from collections.abc import Sequence
from typing import Any

from featurestore.definitions.training_set import Outliers
from featurestore.definitions.validation import dump, validate
from featurestore.errors import DefinitionError, about
from featurestore.expr import call
from featurestore.expr.nodes import Column, Expr
from featurestore.offline.answers import answer
from featurestore.offline.workspace import Workspace
from featurestore.planner.steps import Steps
from featurestore.transforms.base import Input, Inputs
from featurestore.transforms.catalogue import find_transform

Named = Sequence[tuple[str, Column]]


def has_missing(columns: Named) -> Expr:
    return _any([call("is_null", column) for _, column in columns])


def find_outliers(
    settings: Outliers, columns: Named, steps: Steps, workspace: Workspace
) -> tuple[Expr, dict[str, Any]]:
    """Whether a row is beyond the bounds of any column, and those bounds."""
    if not settings.columns:
        codes = {output.id for step in steps.steps if step.discrete for output in step.outputs}
        columns = [(name, each) for name, each in columns if each.type in ("int", "float") and each.id not in codes]
    if not columns:
        raise DefinitionError("`drop.outliers` finds no continuous feature to look at. Name its `columns`.")
    rule = {name: value for name, value in dump(settings).items() if name != "columns"}
    steps.look_up_other_sources([column for _, column in columns])
    train, flags, bounds = workspace.train(column for _, column in columns), [], {}
    for name, column in columns:
        with about(f"`drop.outliers` on '{name}'"):
            flag = validate(find_transform("outlier_flag"), {"input": name, **rule})
            flag.check(inputs := Inputs({"input": (Input(name, name, column),)}))
            needs = flag.needs(inputs)
            bounds[name] = flag.fit(dict(zip(needs, answer(list(needs.values()), train), strict=True))) if needs else {}
            flags.append(call("eq", flag.apply(inputs, bounds[name]), 1))
    return _any(flags), bounds


def _any(conditions: list[Expr]) -> Expr:
    """A balanced tree, so that thousands of columns do not nest deeply."""
    if len(conditions) == 1:
        return conditions[0]
    middle = len(conditions) // 2
    return call("or", _any(conditions[:middle]), _any(conditions[middle:]))
