"""What a set may do, though its author seldom means it."""

from collections.abc import Iterable, Iterator

from featurestore.definitions.binder import Binder
from featurestore.errors import DataError
from featurestore.expr.nodes import Call, Column, History, identity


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
