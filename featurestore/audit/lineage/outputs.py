"""Which of its features' inputs one column of a build's table rests on."""

from collections.abc import Iterable

from featurestore.definitions.version import Key, Link
from featurestore.engine.model_frames import model_names
from featurestore.errors import NotFoundError, suggest
from featurestore.expr.history import History
from featurestore.expr.plan import Output, upstream
from featurestore.storage.build import Build


def column_inputs(build: Build, name: str) -> tuple[str, Link, dict[Key, set[Link]]]:
    """The column's name in the table, what gives it, and by feature the inputs that serve only other columns.

    `name` may also be the one that `xy` gives the column.
    """
    plan, sources = build.plan, {key.short: key for key in build.manifest.snapshots}
    columns = {**plan.keep, **plan.features, **plan.label}
    name = {new: own for own, new in model_names(plan.features).items() if new not in columns}.get(name, name)
    if name not in columns:
        raise NotFoundError(f"build {build.id} has no column '{name}'.{suggest(name, columns)}")

    def link(id: str) -> Link:
        if raw := plan.raw.get(id):
            return Link(sources[raw.source], raw.name)
        step, output = plan.outputs[id]
        return Link(Key(step.kind, step.name, step.hash), output.name if step.kind == "source" else None)

    def reads(outputs: Iterable[Output]) -> set[Link]:
        exprs = [output.expr for output in outputs]
        found = [read for expr in exprs for read in expr.columns()]
        found += [read for e in exprs if isinstance(e, History) for hop in e.hops() for read in hop.stored_columns()]
        return {link(read.id) for read in found if read.id in plan.raw or read.id in plan.outputs}

    needed, unread = upstream([columns[name]], plan.definitions(new_rows=True)), {}
    for step in plan.steps:
        if step.kind == "feature" and (own := [output for output in step.outputs if output.id in needed]):
            unread[Key("feature", step.name, step.hash)] = reads(step.outputs) - reads(own)
    return name, link(columns[name].id), unread
