"""What a plan's features are computed from, once history is left to the caller."""

from collections import Counter
from collections.abc import Iterable

from featurestore.deployment.bundle import Bundle
from featurestore.errors import UnsuitableError
from featurestore.expr.history import History
from featurestore.expr.nodes import Expr, Fill
from featurestore.expr.plan import upstream
from featurestore.names import fold
from featurestore.sources.fields import Field
from featurestore.sources.rules import Rule


class Inputs:
    """Raises UnsuitableError if a feature cannot be computed from one row."""

    def __init__(self, bundle: Bundle) -> None:
        self._plan, self._index = bundle.plan, bundle.index
        every = self._plan.definitions(new_rows=True)
        read = upstream(self._plan.features.values(), every)
        for id in read:
            if isinstance(every.get(id), Fill):
                raise UnsuitableError(
                    f"set {bundle.index.set} cannot be served: feature '{self._plan.outputs[id][0].name}' fills gaps "
                    "from other rows of a batch. Use `impute` or `lookup` in its place, or run `transform` on a batch."
                )
        self.history = {id: node for id, node in every.items() if id in read and isinstance(node, History)}
        self.definitions: dict[str, Expr] = {id: node for id, node in every.items() if not isinstance(node, History)}
        self._names = self._name(id for id in read if id not in self.definitions)
        direct = upstream(self._plan.features.values(), self.definitions)
        self.raw = [self.field(id) for id in self._plan.raw if id in direct and id not in every]
        self.fields = [*self.raw, *(self.field(id) for id in self.history if id in direct)]

    def field(self, id: str) -> Field:
        if node := self.history.get(id):
            return Field(self._names[id], id, node.type)
        raw, recorded = self._plan.raw[id], dict(self._index.reading[id])
        trimmed = recorded.pop("trimmed")
        rule = Rule.from_json(recorded | {"type": raw.type})
        return Field(raw.name, id, raw.type, rule, self._index.markers, trimmed)

    def name_of(self, id: str) -> str:
        """What a caller knows any column as."""
        return self._names.get(id) or self._own_name(id)

    def _own_name(self, id: str) -> str:
        return self._plan.outputs[id][1].name if id in self._plan.outputs else self._plan.raw[id].name

    def _name(self, ids: Iterable[str]) -> dict[str, str]:
        """A column keeps its name. History that shares one becomes `source.column` or `feature@2`, or else its id."""
        names = {id: self._own_name(id) for id in ids}
        for longer in (self._qualified, str):
            uses = Counter(map(fold, names.values()))
            names |= {id: longer(id) for id in self.history if uses[fold(names[id])] > 1}
        return names

    def _qualified(self, id: str) -> str:
        step, output = self._plan.outputs[id]
        return f"{step.name}.{output.name}" if step.kind == "source" else f"{output.name}@{step.version}"
