"""Joining rows to the history in a source.

A join is planned in two steps. `_Events.join` says what is read from the source's rows, the events, and holds for any
rows. `_join_to` then matches it to particular rows: those of a training set or, in a join of joins, other events.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from featurestore.definitions.binder import Binder
from featurestore.definitions.version import Key, Link
from featurestore.durations import microseconds
from featurestore.errors import DataError, DefinitionError, FeatureStoreError, LeakError, UnsuitableError, about, listed
from featurestore.expr import call
from featurestore.expr.formula import Formula
from featurestore.expr.history import Clock, History, Outcome
from featurestore.expr.nodes import TEMPORAL, Call, Column, Expr, column, identity
from featurestore.expr.plan import Output, upstream
from featurestore.expr.values import EPOCH, as_type, local_times
from featurestore.names import fold
from featurestore.transforms.base import Input, Outputs
from featurestore.transforms.history import HistoryTransform, Lookup, looking_forward

# The name under which a feature's version links to the source in its `over`. No reference can be spelled like it.
OVER = "#over"


def read_history(binder: Binder, feature: Key, value: Input) -> Outputs:
    """The nodes for one input of a `lookup`, an `aggregate` or an `outcome`."""
    transform, links = _transform(binder, feature), binder.graph[feature].links
    events = _Events(binder, _source_behind(binder, transform, links, value))
    resolve = partial(events.named, feature)
    with local_times(binder.graph.source(events.source).timezone):
        outputs = transform.read(events.join(transform, events.evaluate(value.expr), resolve), resolve)

    def finish(node: Expr) -> History:
        assert isinstance(node, History)
        node = events.complete(node)
        try:
            return _join_to(binder, node, feature, binder.own, lambda read: read) if binder.own else node
        except FeatureStoreError as error:
            # Only other history may read the feature, as one reads a product's category through sales.
            binder.unjoinable[feature] = error
            return node

    return finish(outputs) if isinstance(outputs, Expr) else [(suffix, finish(node)) for suffix, node in outputs]


def look_up_other_sources(binder: Binder, exprs: Iterable[Expr]) -> list[tuple[Key, Output]]:
    """Check that the set's rows can have `exprs`, and define each column of another source that they read.

    Returns the columns that are newly defined, each with its source.
    """
    assert binder.own
    reads, found = binder.upstream(exprs), []
    for id in reads:
        if error := binder.unjoinable.get(binder.origin[id]) if id in binder.origin else None:
            with about(f"feature '{binder.origin[id].name}'"):
                raise error
    for id, read in reads.items():
        if id in binder.raw and id not in binder.definitions and not binder.is_own(id):
            source = binder.origin[id]
            define = _own_counterpart if source.name == binder.acts_as else _plain_lookup
            binder.definitions[id] = define(binder, read, binder.own)
            found.append((source, Output(id, binder.raw[id].name.strip(), binder.definitions[id])))
    return found


def settled_value(binder: Binder, value: Column, settle: int) -> History:
    """A column of the set's own source, in the state that the row's event had `settle` microseconds after its time.

    It is NULL if the event had been deleted by then, or was not yet known.
    """
    assert binder.own
    events, id = _Events(binder, binder.own), binder.graph.source(binder.own).id
    node = events.join(Lookup(input=value.id, by=id), events.evaluate(value), partial(binder.source_column, binder.own))
    node = looking_forward(replace(events.complete(node), clock=_clock_for(binder, node, binder.own)), settle)
    return replace(node, outcome=Outcome(settle, complete_until=_complete_until(binder, binder.own)))


def definitions_on_events(binder: Binder, feature: Key) -> dict[str, Expr]:
    """How to compute a feature, and those that it reads, for the rows of the source whose history it feeds."""
    events = _Events(binder, binder.feeding[feature])
    reads = binder.graph[feature].inputs if not _is_history(binder, feature) else ()
    outputs = [output for key in (*reads, feature) for output in binder.outputs.get(key, {}).values()]
    return {output.id: events.evaluate(output.column) for output in outputs} | events.derived


def event_source(binder: Binder, transform: HistoryTransform, links: Mapping[str, Link]) -> Key:
    """The source whose rows a history transform reads, or the first such if its inputs are of several."""
    return _source_behind(binder, transform, links, binder.inputs(transform, links)["input"][0])


def time_column(binder: Binder, source: Key, setting: str = "time") -> Column | None:
    """The column that a source names in `time`, `available` or `valid_to`."""
    if not (name := getattr(binder.graph.source(source), setting)):
        return None
    if (found := binder.source_column(source, name)).type not in TEMPORAL:
        note = binder.snapshot_of(source).reading.get("notes", {}).get(binder.raw[found.id].name, "")
        raise UnsuitableError(
            f"`{setting}` of source '{source.name}' must hold dates or times, but '{name}' is of type {found.type}. "
            + (note or f"Set `types: {{{name}: timestamp}}` to see which value is not one.")
        )
    if seen := binder.snapshot_of(source).reading.get("nanoseconds", {}).get(binder.raw[found.id].name):
        raise DataError(
            f"`{setting}` of source '{source.name}' holds {seen}, which is finer than a microsecond, so a row could "
            f"see an event just after it. Round '{name}' to microseconds."
        )
    return found


def holds_dates(binder: Binder, time: Column) -> bool:
    """Whether a source's column has no times of day. Under a `timezone`, dates are stored as its midnights."""
    reading = binder.snapshot_of(binder.origin[time.id]).reading
    return time.type == "date" or binder.raw[time.id].name in reading.get("dates", ())


def check_event_columns(binder: Binder, source: Key) -> None:
    """Refuse a source whose columns do not suit its `id`, `deleted`, `valid_to`, `known` or `complete_until`."""
    settings = binder.graph.source(source)
    if any(binder.source_column(source, name).type == "list" for name in settings.id):
        raise UnsuitableError("a list cannot be an `id`.")
    if settings.deleted and (type := binder.source_column(source, settings.deleted).type) not in ("bool", "int"):
        raise UnsuitableError(
            f"`deleted` must be true or false, or 1 or 0, but '{settings.deleted}' is of type {type}. "
            f"Set `types: {{{settings.deleted}: bool}}` to see which value is neither."
        )
    time_column(binder, source, "valid_to")
    _complete_until(binder, source)
    if settings.known and not holds_dates(binder, known_by := _known_by(binder, source)):
        raise DefinitionError(
            f"`known` is for a source that has only dates, but '{binder.raw[known_by.id].name}' has times of day. "
            "Remove `known`."
        )


def refuse_expiry(binder: Binder, source: Key, name: str) -> None:
    """Refuse to let a feature read the column that a source names in `valid_to`."""
    if (valid_to := binder.graph.source(source).valid_to) and fold(name) == fold(valid_to):
        raise LeakError(
            f"{source.name}.{name} is the source's `valid_to`, which tells when a value will change, so no feature "
            "may read it. A `lookup` already finds nothing once it has passed."
        )


def condition(expr: Expr) -> Expr:
    if expr.type != "bool":
        raise UnsuitableError(f"`where` must be true or false, such as `amount > 0`, but is of type {expr.type}.")
    return expr


class _Events:
    """Works out columns and features for each row of a source. `derived` gathers those that need a name."""

    def __init__(self, binder: Binder, source: Key) -> None:
        self.source = source
        self.derived: dict[str, Expr] = {}
        self._binder = binder
        self._evaluated: dict[str, Expr] = {}

    def join(self, transform: HistoryTransform, value: Expr, resolve: Callable[[str], Expr]) -> History:
        """A plain lookup of `value`. Until it is joined to rows, its arguments are the events' own keys and time."""
        binder, source = self._binder, self.source
        settings, time = binder.graph.source(source), time_column(binder, source)
        if not (pairs := transform.key_pairs(settings.key)):
            raise DefinitionError(f"source '{source.name}' has no `key` to match rows by. Give it one, or set `by`.")
        if not time and transform.needs_time:
            raise DefinitionError(
                f"`{transform.needs_time}` needs a source with a `time`, and '{source.name}' has none."
            )
        keys = tuple(resolve(name) for name in pairs)
        if any(key.type == "list" for key in keys):
            raise UnsuitableError("a list cannot be a key.")
        named_keys = tuple(map(self.as_column, keys))
        return History(
            type=value.type,
            args=(*named_keys, time) if time else named_keys,
            source=source.short,
            keys=named_keys,
            time=time,
            available=time_column(binder, source, "available"),
            value=value,
            where=condition(Formula(transform.where).bind(resolve)) if transform.where else None,
            agg="lookup",
            window=None,
            q=None,
            id=tuple(binder.source_column(source, name) for name in settings.id),
            deleted=binder.source_column(source, settings.deleted) if settings.deleted else None,
            valid_to=time_column(binder, source, "valid_to"),
            clock=Clock(
                zone=settings.timezone,
                delay=microseconds(settings.delay) if settings.delay else 0,
                refresh=microseconds(settings.refresh) if settings.refresh and settings.refresh != "live" else None,
                known_at_end=settings.known == "end",
            ),
        )

    def complete(self, node: History) -> History:
        """`node` with the definitions of the derived columns that it reads."""
        reads = upstream(node.event_columns(), self.derived)
        return replace(node, derived={id: expr for id, expr in self.derived.items() if id in reads})

    def named(self, feature: Key, name: str) -> Expr:
        """What a name in a feature's `where`, `by` or `per` stands for on the events."""
        return self.evaluate(_named(self._binder, feature, self.source, name))

    def evaluate(self, expr: Expr) -> Expr:
        """`expr` in terms of the source's own columns, and of derived ones for whatever takes another join."""
        return expr.substitute(self._evaluate_column)

    def as_column(self, expr: Expr) -> Column:
        """A key must be a column, so a formula that serves as one is named after the feature that it came from."""
        if isinstance(expr, Column):
            return expr
        return self._derive(next(id for id, evaluated in self._evaluated.items() if evaluated is expr), expr)

    def _evaluate_column(self, read: Column) -> Expr:
        if read.id not in self._evaluated:
            is_raw = read.id in self._binder.raw
            self._evaluated[read.id] = self._source_column(read) if is_raw else self._feature_column(read)
        return self._evaluated[read.id]

    def _source_column(self, read: Column) -> Expr:
        if (origin := self._binder.origin[read.id]) == self.source:
            return read
        if origin.name == self.source.name:
            raise DefinitionError(f"it reads two versions of source '{origin.name}'. Pin features that read the same.")
        return self._derive(read.id, _plain_lookup(self._binder, read, self.source))

    def _feature_column(self, read: Column) -> Expr:
        binder = self._binder
        expr, feature = binder.definitions[read.id], binder.origin[read.id]
        _refuse_fitted(binder, feature)
        binder.feeding[feature] = self.source
        if not isinstance(expr, History):
            return self.evaluate(expr)
        with about(f"working out '{feature.name}' for each row of '{self.source.name}'"):
            joined = _join_to(binder, expr, feature, self.source, lambda key: self.as_column(self.evaluate(key)))
        return self._derive(read.id, joined)

    def _derive(self, id: str, expr: Expr) -> Column:
        self.derived[id := f"{self.source.short}/{id}"] = expr
        self._binder.origin[id] = self.source
        return column(id, expr.type)


def _join_to(
    binder: Binder, node: History, feature: Key | None, rows: Key, on_rows: Callable[[Column], Column]
) -> History:
    """`node` as history of the `rows` of a source. `on_rows` gives a column or a feature for those rows.

    `feature` is the one that the node belongs to, or None for a plain lookup by the source's key.
    """
    source = binder.source_of(node)
    theirs, ours = binder.graph.source(source), binder.graph.source(rows)
    is_own = binder.contents(source) == binder.contents(rows)
    if is_own and not node.time and node.agg != "lookup":
        raise LeakError(
            f"'{source.name}' holds the set's own rows with no `time`, so an aggregate would mix test rows into train. "
            "Use `group`, which learns from train rows only."
        )
    if node.time and source.name == rows.name and (theirs.time, theirs.timezone) != (ours.time, ours.timezone):
        raise LeakError(
            f"it reads {binder.graph[source]}, which gives these rows other times than they have now, "
            "so a row could be its own history. Pin a later version."
        )
    names = _transform(binder, feature).key_pairs(theirs.key).values() if feature else theirs.key
    with about(f"to match source '{source.name}' (a map in `by` pairs columns whose names differ)"):
        keys = [on_rows(_named(binder, feature, rows, name)) for name in names]
    if not node.time:
        return replace(node, args=tuple(keys))
    if not (time := time_column(binder, rows)):
        raise LeakError(
            f"source '{source.name}' changes with time, but the rows of '{rows.name}' have no `time` to read it at. "
            f"Set `time` on '{rows.name}'."
        )
    _refuse_unknown_time_of_day(binder, source, time)
    stands_in = rows == binder.own and source.name == binder.acts_as
    are_events = is_own or (stands_in and [*map(fold, ours.id)] == [*map(fold, theirs.id)])
    own_id = [binder.source_column(rows, name) for name in theirs.id] if are_events else []
    outcome = node.outcome and Outcome(node.outcome.settle, is_own, _complete_until(binder, source))
    node = replace(node, args=(*keys, *own_id, time), clock=_clock_for(binder, node, rows), outcome=outcome)
    if is_own and _finds_itself(binder, node, feature):
        raise LeakError(
            f"it looks up '{source.name}', which holds these very rows, so each row would find itself. "
            "For the previous row, use `aggregate` with `agg: last`."
        )
    return node


def _clock_for(binder: Binder, node: History, rows: Key) -> Clock:
    source, time = binder.source_of(node), time_column(binder, rows)
    assert time and node.time
    zone, row_zone = node.clock.zone, binder.graph.source(rows).timezone
    are_dates = holds_dates(binder, time) and holds_dates(binder, node.time)
    # Between two zones, a day that is matched by its date could see what became known after it began.
    is_safe = zone == row_zone or holds_dates(binder, _known_by(binder, source))
    # In UTC every calendar day has 24 hours.
    return replace(node.clock, row_zone=row_zone, calendar=are_dates and is_safe and {zone, row_zone} != {"UTC"})


def _complete_until(binder: Binder, source: Key) -> int | None:
    settings = binder.graph.source(source)
    if not settings.complete_until:
        return None
    with about("`complete_until`"), local_times(settings.timezone):
        moment: datetime = as_type(settings.complete_until, "timestamp")
    return (moment - EPOCH) // timedelta.resolution


def _refuse_unknown_time_of_day(binder: Binder, source: Key, row_time: Column) -> None:
    known_by = _known_by(binder, source)
    if holds_dates(binder, known_by) and not holds_dates(binder, row_time) and not binder.graph.source(source).known:
        raise LeakError(
            f"the rows have times of day, but {source.name}.{binder.raw[known_by.id].name} holds only dates, so it is "
            f"unclear when a day's row became known. On source '{source.name}', set `known: start` if that is as the "
            "day begins, like a price list, or `known: end` if it is once the day is over, like a daily total."
        )


def _finds_itself(binder: Binder, node: History, feature: Key | None) -> bool:
    """Whether a lookup of the rows' own source would give each row its own value, which is seldom what is meant."""
    assert node.time
    if node.agg != "lookup" or node.row_id or node.outcomes_read or _fills_gaps(node):
        return False
    if node.offset or node.clock.delay or node.clock.known_at_end or (node.available or node.time).id != node.time.id:
        return False
    if feature and binder.graph.feature(feature).guards.allow_leak:
        return False

    def name(read: Column) -> str:
        return binder.raw[read.id].name if read.id in binder.raw else read.id.rpartition("/")[2]

    return [*map(name, node.row_columns)] == [*map(name, (*node.keys, node.time))]


def _fills_gaps(join: History) -> bool:
    """Whether a lookup asks for the last value that is not NULL, which is meant to be the row's own if it has one."""
    match join.where:
        case Call(op="not", args=[Call(op="is_null", args=[tested])]):
            return identity(tested) == identity(join.value)
    return False


def _plain_lookup(binder: Binder, read: Column, rows: Key) -> History:
    """What a bare `other.column` means for the rows of a source: its newest value for their key."""
    source, name = binder.origin[read.id], binder.raw[read.id].name
    if binder.graph.source(source).time and name in binder.names(rows):
        raise DefinitionError(
            f"{source.name}.{name} would be looked up in the newest row of '{source.name}', though the rows of "
            f"'{rows.name}' have a column '{name}' of their own. If that one is meant, write {rows.name}.{name}, or "
            f"set `acts_as: {source.name}` on the training set. If the lookup is meant, define it with `lookup`."
        )
    with about(f"looking up {source.name}.{name}"):
        node = _Events(binder, source).join(Lookup(input=name), read, partial(binder.source_column, source))
        return _join_to(binder, node, None, rows, lambda key: key)


def _own_counterpart(binder: Binder, read: Column, rows: Key) -> Expr:
    """What `other.column` means under `acts_as: other`: the row's own column of that name."""
    other, name = binder.origin[read.id].name, binder.raw[read.id].name
    with about(f"`acts_as: {other}` makes {other}.{name} the row's own"):
        own = binder.source_column(rows, name)
        refuse_expiry(binder, rows, name)
        if own.type == read.type:
            return own
        if (own.type, read.type) not in (("int", "float"), ("date", "timestamp")):
            raise UnsuitableError(
                f"it is of type {read.type} in '{other}', but {own.type} in '{rows.name}'. "
                "Give them one type with `types`."
            )
    return call("cast", own, to=read.type)


def _source_behind(binder: Binder, transform: HistoryTransform, links: Mapping[str, Link], value: Input) -> Key:
    """The source in `over`, or else the one whose columns `value` reads without a join."""
    if OVER in links:
        return links[OVER].key
    pending, seen = value.expr.columns(), dict[str, Key]()
    while pending:
        if (read := pending.pop()).id not in seen:
            seen[read.id] = binder.origin[read.id]
            if read.id not in binder.raw and not isinstance(expr := binder.definitions[read.id], History):
                pending += expr.columns()
    for key in seen.values():
        _refuse_fitted(binder, key)
    if len(sources := {key for key in seen.values() if key.kind == "source"}) != 1:
        found = f"columns of {listed(sorted(source.name for source in sources))}" if sources else "no column itself"
        raise DefinitionError(
            f"{transform.name} reads the rows of one source, but '{value.reference}' reads {found}. "
            "Name the source in `over`."
        )
    return sources.pop()


def _named(binder: Binder, feature: Key | None, source: Key, name: str) -> Column:
    """The column of `source` that a setting of `feature` names or, if it has none, the feature of that name."""
    links, bare = binder.graph[feature].links if feature else {}, _bare(binder, source, name)
    if bare in binder.names(source) or name not in links:
        if not (feature and binder.graph.feature(feature).guards.allow_leak):
            refuse_expiry(binder, source, bare)
        return binder.source_column(source, bare)
    for key in binder.graph.closure([links[name].key]):
        _refuse_fitted(binder, key)
    return binder.single(name, links[name])


def _refuse_fitted(binder: Binder, feature: Key) -> None:
    if feature in binder.fitted:
        raise DefinitionError(
            f"history can read only features that learn nothing, but '{feature.name}' depends on other rows. "
            "Put it on top of the lookup or aggregate instead."
        )


def _bare(binder: Binder, source: Key, name: str) -> str:
    return name if name in binder.names(source) else name.removeprefix(f"{source.name}.")


def _known_by(binder: Binder, source: Key) -> Column:
    """The column that says when a timed source's rows became known."""
    found = time_column(binder, source, "available") or time_column(binder, source)
    assert found
    return found


def _is_history(binder: Binder, feature: Key) -> bool:
    return isinstance(binder.graph.feature(feature).transform, HistoryTransform)


def _transform(binder: Binder, feature: Key) -> HistoryTransform:
    transform = binder.graph.feature(feature).transform
    assert isinstance(transform, HistoryTransform)
    return transform
