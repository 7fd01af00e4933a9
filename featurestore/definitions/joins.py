"""Joining rows to the history in a source."""

from collections.abc import Iterable

from featurestore.definitions.binder import Binder
from featurestore.definitions.version import Key
from featurestore.errors import DefinitionError, LeakError, UnsuitableError, about, listed
from featurestore.expr.formula import Formula
from featurestore.expr.history import History
from featurestore.expr.nodes import TEMPORAL, Column, Expr
from featurestore.expr.plan import Output
from featurestore.transforms.base import Input, Outputs
from featurestore.transforms.history import Aggregate, HistoryTransform, Lookup


def read_history(binder: Binder, transform: HistoryTransform, value: Input) -> Outputs:
    """The nodes for one input of a `lookup` or an `aggregate`."""
    expr = _inline(binder, value)
    sources = {binder.origin[read.id] for read in expr.columns()}
    if len(sources) != 1:
        found = listed(sorted(source.name for source in sources)) or "none"
        raise DefinitionError(f"{transform.name} reads one source, but '{value.reference}' reads {found}.")
    return transform.read(_join(binder, transform, sources.pop(), expr))


def look_up_other_sources(binder: Binder, exprs: Iterable[Expr]) -> list[tuple[Key, Output]]:
    """Define each column of another source that `exprs` read as a plain lookup. Returns those that are new."""
    found = []
    for id, read in binder.upstream(exprs).items():
        if id in binder.raw and id not in binder.definitions and not binder.is_own(id):
            source, name = binder.origin[id], binder.raw[id].name
            with about(f"looking up {source.name}.{name}"):
                binder.definitions[id] = _join(binder, Lookup(input=name), source, read)
            found.append((source, Output(id, name.strip(), binder.definitions[id])))
    return found


def time_column(binder: Binder, source: Key, setting: str = "time") -> Column | None:
    if not (name := getattr(binder.graph.source(source), setting)):
        return None
    if (found := binder.source_column(source, name)).type not in TEMPORAL:
        note = binder.snapshot_of(source).reading.get("notes", {}).get(binder.raw[found.id].name, "")
        raise UnsuitableError(
            f"`{setting}` of source '{source.name}' must hold dates or times, but '{name}' is of type {found.type}. "
            + (note or f"Set `types: {{{name}: timestamp}}` to see which value is not one.")
        )
    return found


def source_formula(binder: Binder, source: Key, text: str) -> Expr:
    """A condition whose names are columns of `source`, with or without its name in front."""

    def resolve(name: str) -> Expr:
        bare = name if name in binder.names(source) else name.removeprefix(f"{source.name}.")
        return binder.source_column(source, bare)

    return condition(Formula(text).bind(resolve))


def condition(expr: Expr) -> Expr:
    if expr.type != "bool":
        raise UnsuitableError(f"`where` must be true or false, such as `amount > 0`, but is of type {expr.type}.")
    return expr


def _join(binder: Binder, transform: HistoryTransform, source: Key, value: Expr) -> History:
    time = time_column(binder, source)
    if not (pairs := transform.key_pairs(binder.graph.source(source).key)):
        raise DefinitionError(f"source '{source.name}' has no `key` to match rows by. Give it one, or set `by`.")
    if not time and transform.needs_time:
        raise DefinitionError(f"`{transform.needs_time}` needs a source with a `time`, and '{source.name}' has none.")
    keys = tuple(binder.source_column(source, name) for name in pairs)
    if any(key.type == "list" for key in keys):
        raise UnsuitableError("a list cannot be a key.")
    where = source_formula(binder, source, transform.where) if transform.where else None
    row_side = _row_side(binder, transform, source, pairs.values(), timed=time is not None)
    available = time_column(binder, source, "available")
    return History(value.type, row_side, source.short, keys, time, available, value, where, "lookup", None, None)


def _row_side(
    binder: Binder, transform: HistoryTransform, source: Key, keys: Iterable[str], *, timed: bool
) -> tuple[Column, ...]:
    if not (own := binder.own):
        return ()
    if isinstance(transform, Aggregate) and not timed and binder.holds_own_rows(source):
        raise LeakError(
            f"'{source.name}' holds the set's own rows with no `time`, so an aggregate would mix test rows into train. "
            "Use `group`, which learns from train rows only."
        )
    theirs, ours = binder.graph.source(source), binder.graph.source(own)
    if timed and source.name == own.name and (theirs.time, theirs.timezone) != (ours.time, ours.timezone):
        raise LeakError(
            f"it reads {binder.graph[source]}, which gives these rows other times than they have now, "
            "so a row could be its own history. Pin a later version."
        )
    with about(f"to match source '{source.name}' (a map in `by` pairs columns whose names differ)"):
        columns = tuple(binder.source_column(own, name) for name in keys)
    if not timed:
        return columns
    if not (time := time_column(binder, own)):
        raise LeakError(
            f"source '{source.name}' changes with time, but the rows of '{own.name}' have no `time` to read it at. "
            f"Set `time` on '{own.name}'."
        )
    return (*columns, time)


def _inline(binder: Binder, value: Input) -> Expr:
    """`value` in terms of raw columns alone."""
    done: dict[str, Expr] = {}

    def swap(read: Column) -> Expr:
        if read.id in binder.raw:
            return read
        if read.id not in done:
            expr, key = binder.definitions[read.id], binder.origin[read.id]
            if isinstance(expr, History) or key in binder.fitted:
                raise DefinitionError(
                    f"history is read from raw columns and formulas of them, but '{key.name}' depends on other rows. "
                    "Put it on top of the lookup or aggregate instead."
                )
            done[read.id] = expr.substitute(swap)
        return done[read.id]

    return value.expr.substitute(swap)
