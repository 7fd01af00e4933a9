"""The rules that keep the label out of the features."""

from collections.abc import Iterable

from featurestore.errors import LeakError
from featurestore.expr.nodes import Column, Expr, History
from featurestore.planner.binder import Binder
from featurestore.planner.layout import SetLayout

# A column whatever the version of its source: (source, column).
Place = tuple[str, str]


def refuse_label_leaks(binder: Binder, layout: SetLayout) -> list[History]:
    """Returns the lookups of the label that are safe only if no row's label is available at its own time."""
    label = [column for _, column in layout.columns(binder, [layout.settings.label])]
    rules = _LabelRules(binder, layout, label)
    for name, column in layout.columns(binder, layout.settings.features if label else []):
        rules.inspect(name, column)
    return rules.own_lookups


class _LabelRules:
    def __init__(self, binder: Binder, layout: SetLayout, label: list[Column]) -> None:
        self._binder = binder
        self._layout = layout
        self._seen: set[str] = set()
        self._made_from = self._values_behind(label)
        self.own_lookups: list[History] = []

    def _places(self, exprs: Iterable[Expr | None]) -> set[Place]:
        raws = [self._binder.raw[read.id] for expr in exprs if expr for read in expr.columns()]
        return {(raw.source_name, raw.name) for raw in raws}

    def _values_behind(self, columns: list[Column]) -> set[Place]:
        """The raw columns whose values make up `columns`. The keys and times of a join only say where to look."""
        places: set[Place] = set()
        pending, seen = list(columns), set()
        while pending:
            if (read := pending.pop()).id in seen:
                continue
            seen.add(read.id)
            expr = self._binder.definitions.get(read.id)
            if expr is None or isinstance(expr, History):
                places |= self._places([expr.value, expr.where] if expr else [read])
            else:
                pending += expr.columns()
        return places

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
                pending += expr.columns()
            elif shared := self._places([read]) & self._made_from:
                raise self._leak(feature, shared, "To encode a category by the label, use `target_encode`.")

    def _inspect_history(self, feature: str, join: History) -> None:
        if not (shared := self._places([join.value, join.where, *join.keys]) & self._made_from):
            return
        source, split = self._binder.origin[join.keys[0].id], self._layout.split
        is_own = source.name == self._layout.source.name
        if not join.available or not join.time:
            raise self._leak(
                feature,
                shared,
                f"Earlier labels can be history once source '{source.name}' says, with `time` and `available`, "
                "when each became known.",
            )
        if join.agg == "lookup" and (not is_own or join.available.id == join.time.id):
            raise self._leak(
                feature, shared, "A lookup can find the row's own label. Use `aggregate` with `agg: last`."
            )
        groups = {self._layout.single(self._binder, name).id for name in split.by}
        pairs = zip(join.args, join.keys, strict=False)
        keys = {arg.id for arg, key in pairs if isinstance(arg, Column) and self._is_same_key(arg, key, is_own)}
        if split.method not in ("time", "none") and not (groups and groups <= keys):
            raise self._leak(
                feature, shared, "Under this split, test labels would reach train rows. Split by time, or `by` its key."
            )
        if join.agg == "lookup":
            self.own_lookups.append(join)

    def _is_same_key(self, row_side: Expr, source_side: Column, is_own: bool) -> bool:
        return not is_own or self._places([row_side]) == self._places([source_side])

    def _leak(self, feature: str, shared: set[Place], way_out: str) -> LeakError:
        return LeakError(
            f"'{feature}' reads {'.'.join(min(shared))}, which the label '{self._layout.settings.label}' is made from. "
            f"{way_out} To accept the leak, set `allow_leak: true` on a feature."
        )
