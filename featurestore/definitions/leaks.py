"""The rules that keep the label and the future out of the features."""

from collections.abc import Hashable, Iterable

from featurestore.definitions.binder import Binder
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.errors import LeakError
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill

_ACCEPT = "To accept the leak, set `allow_leak: true` on a feature."
# Raw columns by what they hold, whichever source or version reads them, each with its name for messages.
Places = dict[Hashable, str]


def refuse_leaks(binder: Binder, layout: SetLayout) -> list[History]:
    """Returns the lookups of the label that are safe only if no row's label is available at its own time."""
    rules = _Rules(binder, layout)
    for name, column in layout.columns(binder, layout.settings.features):
        rules.inspect(name, column)
    return rules.own_lookups


class _Rules:
    def __init__(self, binder: Binder, layout: SetLayout) -> None:
        self._binder = binder
        self._layout = layout
        self._seen: set[str] = set()
        # What the label is made from and, of that, what it takes from other rows.
        self._made_from: Places = {}
        self._from_history: Places = {}
        self._trace_label([column for _, column in layout.columns(binder, [layout.settings.label])])
        self.own_lookups: list[History] = []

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
                self._inspect_history(feature, expr)
                pending += [arg for arg in expr.args[: len(expr.keys)] if isinstance(arg, Column)]
            elif expr:
                self._inspect_pooling(key, expr)
                self._inspect_fill(key, expr)
                pending += expr.columns()
            elif shared := self._among(self._made_from, [read]):
                raise self._leak(feature, shared, "To encode a category by the label, use `target_encode`.")

    def _trace_label(self, pending: list[Column]) -> None:
        """The keys and times of a join only say where to look, so the label is not made from them."""
        seen = set()
        while pending:
            if (read := pending.pop()).id in seen:
                continue
            seen.add(read.id)
            expr = self._binder.definitions.get(read.id)
            if isinstance(expr, History):
                self._from_history |= (places := self._places([expr.value, expr.where]))
                self._made_from |= places
            elif expr:
                pending += expr.columns()
            else:
                self._made_from |= self._places([read])

    def _inspect_history(self, feature: str, join: History) -> None:
        if shared := self._among(self._from_history, [join.value, join.where]):
            raise self._leak(feature, shared, "The label is history of it too, so both can find the same rows.")
        if not (shared := self._among(self._made_from, [join.value, join.where, *join.keys])):
            return
        source, split = self._binder.origin[join.keys[0].id], self._layout.split
        if not join.available or not join.time:
            declare = f"source '{source.name}' says, with `time` and `available`, when each became known"
            raise self._leak(feature, shared, f"Earlier labels can be history once {declare}.")
        is_own = self._binder.holds_own_rows(source)
        if is_own and self._places([join.time]).keys() != self._places([join.args[-1]]).keys():
            raise self._leak(feature, shared, f"Source '{source.name}' holds these rows with another `time`.")
        if join.agg == "lookup" and (source.name != self._layout.source.name or join.available.id == join.time.id):
            instead = "Use `aggregate` with `agg: last`."
            raise self._leak(feature, shared, f"A lookup can find the row's own label. {instead}")
        if split.method not in ("time", "none") and not self._is_split_by_key(join, is_own):
            instead = "Split by time, or `by` its key."
            raise self._leak(feature, shared, f"Under this split, test labels would reach train rows. {instead}")
        if join.agg == "lookup":
            self.own_lookups.append(join)

    def _is_split_by_key(self, join: History, is_own: bool) -> bool:
        groups = [self._layout.single(self._binder, name) for name in self._layout.split.by]
        pairs = [(self._places([arg]), self._places([key])) for arg, key in zip(join.args, join.keys, strict=False)]
        keys = {place for ours, theirs in pairs if not is_own or ours.keys() == theirs.keys() for place in ours}
        are_raw = all(group.id in self._binder.raw for group in groups)
        return bool(groups) and are_raw and self._places(groups).keys() <= keys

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

    def _places(self, exprs: Iterable[Expr | None]) -> Places:
        binder = self._binder
        raws = [binder.raw[read.id] for expr in exprs if expr for read in expr.columns()]
        return {(binder.contents(binder.origin[raw.id]), raw.name): f"{raw.source_name}.{raw.name}" for raw in raws}

    def _among(self, places: Places, exprs: Iterable[Expr | None]) -> list[str]:
        return sorted(name for place, name in self._places(exprs).items() if place in places)

    def _leak(self, feature: str, shared: list[str], way_out: str) -> LeakError:
        label = self._layout.settings.label
        return LeakError(f"'{feature}' reads {shared[0]}, which the label '{label}' is made from. {way_out} {_ACCEPT}")
