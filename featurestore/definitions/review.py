"""Everything that can be found wrong with a source or a training set before a row is read."""

from collections.abc import Callable
from dataclasses import dataclass

from featurestore.definitions.binder import Binder, Schema
from featurestore.definitions.graph import Graph
from featurestore.definitions.joins import look_up_other_sources, time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.leaks import LabelParts, Suspects, refuse_leaks
from featurestore.definitions.sketch import sketch_all
from featurestore.definitions.version import Key, Link
from featurestore.durations import microseconds
from featurestore.errors import DefinitionError, about
from featurestore.expr.nodes import Column, Expr
from featurestore.transforms.categories import OneHot, Ordinal
from featurestore.transforms.parts import DateParts


@dataclass(frozen=True)
class Review:
    """What a fit needs to know about a set before it starts. Links find their columns in any binder."""

    # The label before any fit, such as the raw column under an encoding. Rows are stratified and checked by it.
    plain_label: list[Link]
    # The row's own columns that the label is made from, and the outcomes that it is made from.
    label_inputs: list[Link]
    outcomes: list[Link]
    # The keys whose rows must share a fold because their labels' windows overlap, unless the split has a `by`.
    fold_by: list[Link]
    suspects: Suspects
    # The features that only history reads, each with the source on whose rows it is computed.
    feeding_history: dict[Key, Key]


def review_source(binder: Binder, key: Key) -> None:
    settings = binder.graph.source(key)
    binder.names(key)
    for name in (*settings.key, *settings.checks):
        binder.source_column(key, name)
    time_column(binder, key)
    time_column(binder, key, "available")


def review_set(graph: Graph, layout: SetLayout, snapshot_of: Callable[[Key], Schema]) -> Review:
    binder, settings = layout.binder(graph, snapshot_of), layout.settings
    bind_weight(binder, layout)
    _bind_label(binder, layout)
    sketch_all(binder, [layout.key])
    everything = [column for _, column in layout.columns(binder, [*settings.features, *settings.named_columns()])]
    where = layout.where(binder)
    look_up_other_sources(binder, [*everything, *filter(None, [where])])
    for reference in layout.row_references:
        if _depends_on_fit(binder, layout.single(binder, reference)):
            raise DefinitionError(
                f"'{reference}' is fitted on the train rows, so it cannot also decide which those are."
            )
    if layout.split.method == "time" and not time_column(binder, layout.source):
        raise DefinitionError(f"a split by time needs a `time` on source '{layout.source.name}'.")
    if settings.settle and not (graph.source(layout.source).id and graph.source(layout.source).available):
        raise DefinitionError(
            f"`settle` reads the label from a later state of the row, so source '{layout.source.name}' needs an `id` "
            "and an `available`. For an `outcome`, set `settle` on that feature instead."
        )
    parts = LabelParts.of(binder, (column for _, column in layout.columns(binder, [settings.label])))
    if settings.settle and not parts.columns:
        raise DefinitionError(f"`settle` needs a `label` made from the columns of '{layout.source.name}'. Remove it.")
    suspects = refuse_leaks(binder, layout, parts)
    layout.table(binder)
    for key in binder.outputs:
        with about(f"feature '{key.name}'"):
            _refuse_doubtful(binder, key)
    label = (_before_fits(binder, column) for _, column in layout.columns(binder, [settings.label]))
    plain = list({column.id: column for column in label if column}.values())
    if layout.split.stratify and not plain:
        raise DefinitionError("`stratify` needs the label before any fit, but this one combines fitted features.")
    on_rows = {binder.origin[id] for id in binder.upstream([*everything, *filter(None, [where])])}
    return Review(
        plain_label=[binder.link_to(column.id) for column in plain],
        label_inputs=[binder.link_to(column.id) for column in parts.columns if binder.is_own(column.id)],
        outcomes=[binder.link_to(column.id) for column, _ in parts.outcomes],
        fold_by=[binder.link_to(key.id) for key in _overlapping_keys(graph, layout, parts)],
        suspects=suspects,
        feeding_history={key: source for key, source in binder.feeding.items() if key not in on_rows},
    )


def _refuse_doubtful(binder: Binder, feature: Key) -> None:
    """Refuse settings that could be computed, but to values that their author cannot have meant."""
    transform = binder.graph.feature(feature).transform
    if isinstance(transform, DateParts) and transform.timezone == "UTC":
        zone, types = binder.zone(feature), {run.inputs.x.type for run in binder.runs(feature)}
        if zone not in ("UTC", "Etc/UTC") and "timestamp" in types:
            raise DefinitionError(
                f"its source keeps the time of {zone}, but it would read the clocks of UTC. "
                f"Set `timezone: {zone}` on it or, if UTC is meant, `timezone: Etc/UTC`."
            )
    if isinstance(transform, OneHot | Ordinal):
        floats = (run.inputs.x for run in binder.runs(feature) if run.inputs.x.type == "float")
        for read in (binder.origin[id] for id in binder.upstream(floats)):
            if read.kind == "feature" and binder.graph.feature(read).transform.uses_label:
                raise DefinitionError(
                    f"'{read.name}' gives each fold of the train rows its own values, so every later row would be a "
                    f"category that {transform.name} has never seen. Use it as a number, or `bin` it first."
                )


def _overlapping_keys(graph: Graph, layout: SetLayout, label: LabelParts) -> list[Column]:
    """The columns that all the label's outcomes are keyed by. On a grid, only windows longer than a step overlap."""
    step = microseconds(every) if (every := graph.source(layout.source).every) else 0
    keys = [{key.id: key for key in join.row_keys} for _, join in label.outcomes if (join.window or 0) > step]
    shared = [key for id, key in keys[0].items() if all(id in each for each in keys)] if keys else []
    return [] if layout.split.by or not keys else shared or list(keys[0].values())


def bind_weight(binder: Binder, layout: SetLayout) -> None:
    """Check a set's `weight`, and have the features that are sketched afterwards read it."""
    if not (reference := layout.settings.weight):
        return
    sketch_all(binder, layout.keys([reference]))
    with about("`weight`"):
        if (weight := layout.single(binder, reference)).type not in ("int", "float"):
            raise DefinitionError(f"'{reference}' is of type {weight.type}. Make a number of it with a formula.")
        if _depends_on_fit(binder, weight):
            raise DefinitionError(f"'{reference}' is fitted on the train rows, so it cannot also weigh them.")
    layout.weigh(binder)


def _bind_label(binder: Binder, layout: SetLayout) -> None:
    graph, label = binder.graph, layout.settings.label

    def learners(keys: list[Key]) -> list[str]:
        features = [key for key in graph.closure(keys) if key.kind == "feature"]
        return [f"feature '{key.name}'" for key in features if graph.feature(key).transform.uses_label]

    settings = layout.settings
    steps = {
        "`stratify`": layout.split.stratify,
        "`resample`": settings.resample,
        "`select`": settings.select and settings.select.method != "redundancy",
    }
    users = [*learners([layout.key]), *(name for name, used in steps.items() if used)]
    if not users:
        return
    if not label:
        raise DefinitionError(f"{users[0]} needs the set to have a `label`.")
    if circular := learners(layout.keys([label])):
        raise DefinitionError(f"the label cannot be made from {circular[0]}, which learns from the label.")
    sketch_all(binder, layout.keys([label]))
    with about(f"{users[0]} needs a label of one column"):
        binder.set_label(label, layout.single(binder, label))


def _depends_on_fit(binder: Binder, expr: Expr) -> bool:
    return any(binder.origin[id] in binder.fitted for id in binder.upstream([expr]))


def _before_fits(binder: Binder, column: Column) -> Column | None:
    """The column that fits only re-express, if there is just one."""
    while _depends_on_fit(binder, column):
        if len(reads := binder.definitions[column.id].columns()) != 1:
            return None
        (column,) = reads
    return column
