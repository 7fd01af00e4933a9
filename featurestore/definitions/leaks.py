"""The rules that keep the label and the future out of the features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf

from featurestore.definitions.binder import Binder
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.errors import LeakError
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill

_ACCEPT = "To accept the leak, set `allow_leak: true` on a feature."
_USE_OUTCOME = "For a label about what happens after the row's time, use `outcome`."

# Raw columns by what they hold, whichever source or version reads them, each with its name for messages.
Places = dict[tuple[str, str], str]
# A join of the set's rows, and then joins that are each worked out for the events of the one before.
Hops = tuple[History, ...]


@dataclass
class LabelParts:
    """What a set's label is made from."""

    # The row's own raw columns.
    columns: list[Column] = field(default_factory=list)
    # Each join, with its column. Its keys and time only say where to look, so the label is not made from them.
    joins: list[tuple[Column, History]] = field(default_factory=list)

    @classmethod
    def of(cls, binder: Binder, label: Iterable[Column]) -> "LabelParts":
        parts, pending, seen = cls(), list(label), set[str]()
        while pending:
            if (read := pending.pop()).id in seen:
                continue
            seen.add(read.id)
            if isinstance(expr := binder.definitions.get(read.id), History):
                parts.joins.append((read, expr))
            elif expr:
                pending += expr.columns()
            else:
                parts.columns.append(read)
        return parts

    @property
    def outcomes(self) -> list[tuple[Column, History]]:
        return [(each, join) for each, join in self.joins if join.outcome]


@dataclass
class Suspects:
    """Features that leak only if the rows turn out a certain way, which a build checks."""

    # Lookups of the label, which leak if a row's label is available at the row's own time.
    own_label_lookups: list[History] = field(default_factory=list)
    # A feature, its lookups that lead to an outcome's source, and the outcome. It leaks if it finds what that counts.
    lookups_beside_outcomes: list[tuple[str, Hops, History]] = field(default_factory=list)
    # A feature and its lookup of the label's column in the source that the set `acts_as`. It leaks if it finds the row.
    lookups_of_counterparts: list[tuple[str, History]] = field(default_factory=list)
    # A feature, a source with no time that it joins, and the label's own join to that. It leaks if that misses a row.
    joins_beside_label: list[tuple[str, str, Column]] = field(default_factory=list)


def refuse_leaks(binder: Binder, layout: SetLayout, label: LabelParts) -> Suspects:
    """Refuse the features that leak whatever the rows are."""
    rules, settings = _Rules(binder, layout, label), layout.settings
    for name, column in layout.columns(binder, settings.features):
        rules.inspect(name, column)
    drops = (settings.drop.missing, settings.drop.outliers and settings.drop.outliers.columns)
    dropped_by = [name for names in drops if isinstance(names, tuple) for name in names]
    for reference in (*layout.row_references, *dropped_by, *filter(None, [settings.weight])):
        for id in binder.upstream(column for _, column in layout.columns(binder, [reference])):
            if isinstance(join := binder.definitions.get(id), History) and join.outcome:
                raise LeakError(f"{_tells_the_future(binder.origin[id])}, so it cannot choose, split or weigh rows.")
    return rules.suspects


def _tells_the_future(outcome: Key) -> str:
    return f"'{outcome.name}' is an outcome, which tells the future. It can be the set's `label`, or be in `keep`"


class _Rules:
    def __init__(self, binder: Binder, layout: SetLayout, label: LabelParts) -> None:
        self._binder = binder
        self._layout = layout
        self._seen: set[str] = set()
        self._outcomes = [join for _, join in label.outcomes]
        # What an outcome is compared with, such as today's price, is known at the row's time, and so is no secret.
        # But under the set's `settle`, the label's own columns are those of a later state.
        self._joins = [] if self._outcomes else label.joins
        self._made_from = self._places([] if self._outcomes and not layout.settings.settle else label.columns)
        for _, join in self._joins:
            self._made_from |= self._values(join)
        self.suspects = Suspects()

    def inspect(self, feature: str, start: Column) -> None:
        binder, pending = self._binder, [start]
        while pending:
            read = pending.pop()
            key = binder.origin[read.id]
            if read.id in self._seen or (key.kind == "feature" and binder.graph.feature(key).guards.allow_leak):
                continue
            self._seen.add(read.id)
            expr = binder.definitions.get(read.id)
            if isinstance(expr, History):
                if expr.outcome:
                    raise LeakError(f"{_tells_the_future(key)}, but '{feature}' is among the `features`. {_ACCEPT}")
                self._inspect_history(feature, (expr,))
                pending += expr.row_keys
            elif expr:
                if key.kind == "feature":  # and not a column that `acts_as` makes the row's own
                    self._inspect_pooling(key, expr)
                    self._inspect_fill(key, expr)
                pending += expr.columns()
            elif shared := self._among(self._made_from, self._places([read])):
                raise self._leak(feature, shared, "To encode a category by the label, use `target_encode`.")

    def _inspect_history(self, feature: str, hops: Hops) -> None:
        join, is_inner = hops[-1], len(hops) > 1
        for outcome in self._outcomes:
            self._inspect_beside_outcome(feature, hops, outcome)
        windows = [label for _, label in self._joins if label.agg != "lookup" and self._share_rows(join, label)]
        if any(is_inner or _can_overlap(join, label) for label in windows):
            raise LeakError(
                f"'{feature}' reads rows of '{self._binder.source_of(join).name}' that the label "
                f"'{self._layout.settings.label}' aggregates. {_USE_OUTCOME} {_ACCEPT}"
            )
        for column, label in self._joins:
            if label.agg == "lookup" and (shared := self._among(self._values(label), self._places(_value_parts(join)))):
                raise self._leak(feature, shared, f"Both are history of it, and can find the same rows. {_USE_OUTCOME}")
            if not label.time and self._share_rows(join, label):
                self.suspects.joins_beside_label.append((feature, self._binder.source_of(join).name, column))
        shared = self._among(self._made_from, self._places([*_value_parts(join), *join.keys]))
        if shared and not windows:
            self._inspect_earlier_labels(feature, join, shared, is_inner=is_inner)
        if not is_inner and self._can_find_counterpart(join):
            self.suspects.lookups_of_counterparts.append((feature, join))
        for inner in join.derived.values():
            if isinstance(inner, History):
                self._inspect_history(feature, (*hops, inner))

    def _can_find_counterpart(self, join: History) -> bool:
        """Whether a lookup reads the label's column in the source that the set `acts_as`, which may hold the row."""
        binder = self._binder
        if join.agg != "lookup" or not join.time or join.row_id or binder.source_of(join).name != binder.acts_as:
            return False
        own = binder.contents(self._layout.source)
        return any((own, name) in self._made_from for _, name in self._places(_value_parts(join)))

    def _inspect_beside_outcome(self, feature: str, hops: Hops, outcome: History) -> None:
        assert outcome.outcome
        join = hops[-1]
        if join.outcomes_read and not self._keeps_splits_apart(join, is_inner=len(hops) > 1):
            raise LeakError(
                f"'{feature}' reads the outcomes of earlier rows. Under this split, test labels would reach train "
                f"rows. Split by time, or `by` its key. {_ACCEPT}"
            )
        if not self._share_rows(join, outcome):
            return
        if not join.time and join.agg != "lookup":
            untimed, timed = (self._binder.source_of(each).name for each in (join, outcome))
            raise LeakError(
                f"'{feature}' aggregates '{untimed}', which holds the rows of '{timed}' with no `time`, and so those "
                f"that the label '{self._layout.settings.label}' counts. Aggregate '{timed}' instead. {_ACCEPT}"
            )
        # An aggregate on the way would end before the row's time, and so would all that its events see.
        if join.time and not outcome.outcome.strictly_later and all(hop.agg == "lookup" for hop in hops):
            self.suspects.lookups_beside_outcomes.append((feature, hops, outcome))

    def _inspect_earlier_labels(self, feature: str, join: History, shared: list[str], *, is_inner: bool) -> None:
        source = self._binder.source_of(join)
        if not join.available or not join.time:
            declare = f"source '{source.name}' says, with `time` and `available`, when each became known"
            raise self._leak(feature, shared, f"Earlier labels can be history once {declare}.")
        is_own = self._binder.holds_own_rows(source)
        if is_own and not is_inner and self._places([join.time]).keys() != self._places([join.row_time]).keys():
            raise self._leak(feature, shared, f"Source '{source.name}' holds these rows with another `time`.")
        # A row's history never holds its own id.
        can_find_itself = join.agg == "lookup" and not join.row_id
        if can_find_itself and (source.name != self._layout.source.name or join.available.id == join.time.id):
            instead = "Use `aggregate` with `agg: last`."
            raise self._leak(feature, shared, f"A lookup can find the row's own label. {instead}")
        if not self._keeps_splits_apart(join, is_inner=is_inner):
            instead = "Split by time, or `by` its key."
            raise self._leak(feature, shared, f"Under this split, test labels would reach train rows. {instead}")
        if can_find_itself:
            self.suspects.own_label_lookups.append(join)

    def _keeps_splits_apart(self, join: History, *, is_inner: bool) -> bool:
        """Whether the split stops `join` from showing a train row the label of a test row."""
        if self._layout.split.method in ("time", "none"):
            return True
        groups = [self._layout.single(self._binder, name) for name in self._layout.split.by]
        if is_inner or not groups or any(group.id not in self._binder.raw for group in groups):
            return False
        is_own = self._binder.holds_own_rows(self._binder.source_of(join))
        pairs = [(self._places([arg]), self._places([key])) for arg, key in zip(join.row_keys, join.keys, strict=True)]
        keys = {place for ours, theirs in pairs if not is_own or ours.keys() == theirs.keys() for place in ours}
        return self._places(groups).keys() <= keys

    def _inspect_pooling(self, key: Key, expr: Expr) -> None:
        """Cross-fitting hides a row's label from its own value, but not from the values of the other folds' rows."""
        binder, transform = self._binder, self._binder.graph.feature(key).transform
        for read in dict.fromkeys(binder.origin[id] for id in binder.upstream([expr])):
            learner = binder.graph.feature(read) if read.kind == "feature" else None
            if not learner or not learner.transform.uses_label or learner.guards.allow_leak:
                continue
            if any(transform.pools_rows(run.inputs) for run in binder.runs(key)):
                raise LeakError(
                    f"'{key.name}' reads other rows' values of '{read.name}', which were learned from this row's "
                    f"label. Use '{read.name}' as it is or with `one_hot`, or give {transform.name} an input that is "
                    f"not learned from the label, such as quantile bins. {_ACCEPT}"
                )

    def _inspect_fill(self, key: Key, expr: Expr) -> None:
        """A fill may read only rows that were known at the row's time."""
        binder = self._binder
        source = binder.graph.source(self._layout.source)
        if isinstance(expr, Fill) and source.time:
            time = self._places([binder.source_column(self._layout.source, source.time)])
            first = expr.args[1 + expr.by]
            in_time = isinstance(first, Column) and first.id in binder.raw and self._places([first]) == time
            if not in_time or source.available not in (None, source.time):
                why = "before that row is `available`" if in_time else "that is later in `time`"
                raise LeakError(
                    f"'{key.name}' could fill from a row {why}. "
                    f"Use `lookup` with `where: COLUMN is not null`, which finds the last value known. {_ACCEPT}"
                )

    def _share_rows(self, a: History, b: History) -> bool:
        return self._binder.contents(self._binder.source_of(a)) == self._binder.contents(self._binder.source_of(b))

    def _values(self, join: History) -> Places:
        """The raw columns that a join's value and condition read, in any of its hops."""
        return self._places(part for hop in join.hops() for part in _value_parts(hop))

    def _places(self, exprs: Iterable[Expr | None]) -> Places:
        binder = self._binder
        raws = [binder.raw[read.id] for expr in exprs if expr for read in expr.columns() if read.id in binder.raw]
        return {(binder.contents(binder.origin[raw.id]), raw.name): f"{raw.source_name}.{raw.name}" for raw in raws}

    def _among(self, places: Places, others: Places) -> list[str]:
        return sorted(name for place, name in others.items() if place in places)

    def _leak(self, feature: str, shared: list[str], way_out: str) -> LeakError:
        label = self._layout.settings.label
        return LeakError(f"'{feature}' reads {shared[0]}, which the label '{label}' is made from. {way_out} {_ACCEPT}")


def _value_parts(join: History) -> Iterator[Expr | None]:
    yield from (join.value, join.where)
    yield from (expr for expr in join.derived.values() if not isinstance(expr, History))


def _can_overlap(feature: History, label: History) -> bool:
    """Whether two joins to one source can read the same event. Each covers a span of ages, counted from the row."""
    if not (feature.time and label.time) or feature.clock != label.clock:
        return True
    youngest, oldest = feature.offset, feature.offset + (feature.window or inf)
    # A lookup includes its own moment.
    if feature.agg == "lookup":
        return oldest > label.offset and youngest <= label.offset + (label.window or inf)
    return oldest > label.offset and youngest < label.offset + (label.window or inf)
