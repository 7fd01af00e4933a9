"""Leaving rows out: a set's `where` and `drop`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.definitions.steps import Steps
from featurestore.definitions.training_set import Outliers
from featurestore.definitions.validation import dump, validate
from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.engine.local import OUT, TRAIN, LocalEngine, Splits
from featurestore.engine.protocol import Engine
from featurestore.errors import DefinitionError, about
from featurestore.expr import call
from featurestore.expr.arrow import Ints
from featurestore.expr.nodes import Column, Expr
from featurestore.transforms.base import Input, Inputs
from featurestore.transforms.catalogue import find_transform
from featurestore.transforms.needs import Quantiles

Named = Sequence[tuple[str, Column]]


def keep_where(condition: Expr, engine: Engine) -> None:
    engine.assign(lambda local: np.where(local.holds(condition), local.splits, np.int8(OUT)), [condition])


def keep_firsts(keys: Sequence[Column], engine: Engine) -> None:
    """Keep the first of the rows that agree in `keys`."""
    keep_where(engine.by_key(keys, partial(_is_first, keys), "bool"), engine)


def leave_out(condition: Expr, only_train: bool, engine: Engine) -> None:
    def remaining(local: LocalEngine) -> Splits:
        leaves, splits = local.holds(condition), local.splits
        return np.where(leaves & (splits == TRAIN) if only_train else leaves, np.int8(OUT), splits)

    engine.assign(remaining, [condition])


def leave_out_positions(positions: Ints, engine: Engine) -> None:
    def remaining(local: LocalEngine) -> Splits:
        splits, own = local.splits.copy(), positions - local.start
        splits[own[(own >= 0) & (own < len(splits))]] = OUT
        return splits

    engine.assign(remaining, [])


def has_missing(columns: Sequence[tuple[str, Expr]]) -> Expr:
    return _any([call("is_null", column) for _, column in columns])


def find_outliers(settings: Outliers, columns: Named, steps: Steps, engine: Engine) -> tuple[Expr, dict[str, Any]]:
    """Whether a row is beyond the bounds of any column, and those bounds."""
    if not settings.columns:
        codes = {output.id for step in steps.steps if step.discrete for output in step.outputs}
        columns = [(name, each) for name, each in columns if each.type in ("int", "float") and each.id not in codes]
        steps.look_up_other_sources([column for _, column in columns])
        # Where the middle half of the rows agree, as with a rare flag, every other value would be an outlier.
        reads = [column for _, column in columns]
        quartiles = engine.answer([Quantiles(column, (0.25, 0.75)) for column in reads], reads)
        columns = [each for each, found in zip(columns, quartiles, strict=True) if found and found[0] < found[1]]
    if not columns:
        raise DefinitionError("`drop.outliers` finds no continuous feature to look at. Name its `columns`.")
    rule = {name: value for name, value in dump(settings).items() if name != "columns"}
    steps.look_up_other_sources([column for _, column in columns])
    asked, flags, bounds = [], [], {}
    for name, column in columns:
        with about(f"`drop.outliers` on '{name}'"):
            flag = validate(find_transform("outlier_flag"), {"input": name, **rule})
            flag.check(inputs := Inputs({"input": (Input(name, name, column),)}))
            asked.append((name, flag, inputs, flag.needs(inputs)))
    every = [need for *_, needs in asked for need in needs.values()]
    answers = iter(engine.answer(every, [column for _, column in columns]))
    for name, flag, inputs, needs in asked:
        with about(f"`drop.outliers` on '{name}'"):
            bounds[name] = flag.fit({need: next(answers) for need in needs}) if needs else {}
            flags.append(call("eq", flag.apply(inputs, bounds[name]), 1))
    return _any(flags), bounds


def _is_first(keys: Sequence[Column], local: LocalEngine) -> pa.Array:
    members, is_first = local.splits != OUT, np.zeros(len(local), bool)
    is_first[members] = first_of_each(group_numbers(local.collect([key], members)[0] for key in keys))
    return pa.array(is_first)


def _any(conditions: list[Expr]) -> Expr:
    """A balanced tree, so that thousands of columns do not nest deeply."""
    if len(conditions) == 1:
        return conditions[0]
    middle = len(conditions) // 2
    return call("or", _any(conditions[:middle]), _any(conditions[middle:]))
