"""The columns in which drift is sought: a build's own, and the inputs whose drift those would hide."""

from dataclasses import dataclass, field

from featurestore.audit.columns import is_categorical
from featurestore.expr.nodes import Column, History, Lookup
from featurestore.expr.plan import Plan, upstream
from featurestore.expr.types import TEMPORAL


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
