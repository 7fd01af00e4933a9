"""Everything that can be found wrong with a source or a training set before a row is read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from featurestore.definitions.binder import Binder, Schema
from featurestore.definitions.graph import Graph
from featurestore.definitions.joins import look_up_other_sources, time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.leaks import refuse_leaks
from featurestore.definitions.sketch import sketch_all
from featurestore.definitions.version import Key, Link
from featurestore.errors import DataError, DefinitionError, about
from featurestore.expr.history import History
from featurestore.expr.nodes import Call, Column, Expr, identity


def misread_columns(binder: Binder) -> list[str]:
    """A warning for each column in use that stray values have turned into text."""
    return [note for id in binder.raw if (note := _stray_note(binder, id))]


def refuse_misread_label(binder: Binder, label: Iterable[Column]) -> None:
    """Each number would be a class."""
    for column in label:
        if column.id in binder.raw and (note := _stray_note(binder, column.id)):
            raise DataError(f"the label cannot be read. {note}")


def _stray_note(binder: Binder, id: str) -> str | None:
    source, name = binder.origin[id], binder.raw[id].name
    reading = binder.snapshot_of(source).reading
    if name not in reading.get("strays", ()):
        return None
    return f"In source '{source.name}': {reading['notes'][name]} If it is text, set `types: {{{name}: string}}`."


def lookups_of_the_row_itself(binder: Binder) -> Iterator[str]:
    for id, join in binder.definitions.items():
        if not isinstance(join, History) or join.agg != "lookup" or not join.time or _fills_gaps(join):
            continue
        ours = [binder.raw[read.id].name for arg in join.args for read in arg.columns() if read.id in binder.raw]
        matches_itself = ours == [binder.raw[column.id].name for column in (*join.keys, join.time)]
        known_at_once = not join.available or join.available.id == join.time.id
        if matches_itself and known_at_once and binder.holds_own_rows(binder.origin[join.time.id]):
            yield (
                f"'{binder.origin[id].name}' looks up the set's own source, so a row can find itself. "
                "For the previous row, use `aggregate` with `agg: last`."
            )


def _fills_gaps(join: History) -> bool:
    """Whether it asks for the last value that is not NULL, which is meant to be the row's own if it has one."""
    match join.where:
        case Call(op="not", args=[Call(op="is_null", args=[tested])]):
            return identity(tested) == identity(join.value)
    return False


@dataclass(frozen=True)
class Review:
    # The label before any fit, such as the raw column under an encoding. Rows are stratified and checked by it.
    plain_label: list[Link]
    own_label_lookups: list[History]
    # The features that only history reads, each with the source on whose rows it is computed.
    feeding_history: dict[Key, Key]
    # Warnings. Those about the data hold for each new build too.
    about_data: list[str]
    about_definitions: list[str]


def review_source(binder: Binder, key: Key) -> None:
    settings = binder.graph.source(key)
    binder.names(key)
    for name in (*settings.key, *settings.checks):
        binder.source_column(key, name)
    time_column(binder, key)
    time_column(binder, key, "available")


def review_set(graph: Graph, layout: SetLayout, snapshot_of: Callable[[Key], Schema]) -> Review:
    binder, settings = Binder(graph, snapshot_of, layout.source), layout.settings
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
    lookups = refuse_leaks(binder, layout)
    layout.table(binder)
    label = (_before_fits(binder, column) for _, column in layout.columns(binder, [settings.label]))
    plain = list({column.id: column for column in label if column}.values())
    refuse_misread_label(binder, plain)
    if layout.split.stratify and not plain:
        raise DefinitionError("`stratify` needs the label before any fit, but this one combines fitted features.")
    on_rows = {binder.origin[id] for id in binder.upstream([*everything, *filter(None, [where])])}
    feeding = {
        key: read for key in binder.outputs.keys() - on_rows for read in graph.closure([key]) if read.kind == "source"
    }
    return Review(
        [binder.link_to(column.id) for column in plain],
        lookups,
        feeding,
        misread_columns(binder),
        [*lookups_of_the_row_itself(binder)],
    )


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
