"""A fitted plan: everything needed to compute a set's columns for any row, with no transform code."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from featurestore.expr import const
from featurestore.expr.history import History
from featurestore.expr.nodes import DRAW, Call, Column, Expr, ParamTable, Type, bottom_up, column
from featurestore.expr.serial import from_json, to_json

# The set's label as transforms see it. Only train rows ever read it.
LABEL_ID = "#label"

SPLITS = ("train", "validation", "test")
SPLIT = "_split"
ROW = "_row"  # a row's position in its source
SYNTHETIC = "_synthetic"
SaveTable = Callable[[ParamTable], Any]
LoadTable = Callable[[Any], ParamTable]


@dataclass(frozen=True)
class RawColumn:
    """A column of a source. `source` is `name@hash`, cut to eight characters of hash. `name` is as in the file."""

    source: str
    name: str
    type: Type

    @property
    def id(self) -> str:
        return f"{self.source}.{self.name}"

    @property
    def source_name(self) -> str:
        return self.source.partition("@")[0]

    @property
    def column(self) -> Column:
        return column(self.id, self.type)


@dataclass(frozen=True)
class Output:
    """A column that a step computes. Other expressions read it by `id`; people know it by `name`."""

    id: str
    name: str
    expr: Expr

    @property
    def column(self) -> Column:
        return column(self.id, self.expr.type)


@dataclass(frozen=True)
class Step:
    """One version of a feature, fitted. A column of another source is a step too, of kind `source`."""

    kind: Literal["feature", "source"]
    name: str
    version: int
    hash: str
    transform: str
    # The hash of all that decides the step's values. Builds share a fit, and its columns, by this key.
    key: str
    outputs: tuple[Output, ...]
    # JSON values and ParamTables. A transform that ran on each of a list of inputs has one such dict for each.
    params: dict[str, Any]
    # By the id of each input, its value computed back from the outputs. Empty if the transform has no inverse.
    inverse: dict[str, Expr]
    # Whether the values depend on which rows are in train.
    fitted: bool
    # Whether the outputs are codes or flags rather than quantities.
    discrete: bool

    def to_json(self, save: SaveTable) -> dict[str, Any]:
        return vars(self) | {
            "outputs": [vars(output) | {"expr": to_json(output.expr, save)} for output in self.outputs],
            "params": map_tables(self.params, lambda table: {"kind": "table", "file": save(table)}),
            "inverse": {id: to_json(expr, save) for id, expr in self.inverse.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], load: LoadTable) -> Self:
        def params(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return load(value["file"]) if value.get("kind") == "table" else {k: params(v) for k, v in value.items()}

        parsed = {
            "outputs": tuple(Output(out["id"], out["name"], from_json(out["expr"], load)) for out in data["outputs"]),
            "params": params(data["params"]),
            "inverse": {id: from_json(expr, load) for id, expr in data["inverse"].items()},
        }
        return cls(**{**data, **parsed})


@dataclass(frozen=True)
class Plan:
    """Steps in an order in which they can run, and the set's columns by the names that a fetched table gives them."""

    source: str  # the name of the source whose rows are the set's
    raw: dict[str, RawColumn]  # by id, from every source
    steps: tuple[Step, ...]
    keep: dict[str, Column]
    features: dict[str, Column]
    label: dict[str, Column]

    @cached_property
    def outputs(self) -> dict[str, tuple[Step, Output]]:
        """Every computed column, by id."""
        return {output.id: (step, output) for step in self.steps for output in step.outputs}

    @cached_property
    def for_new_rows(self) -> Self:
        """This plan, but taking any number in each column of whole numbers that it only ever uses as a quantity.

        That ages were whole in training is no reason to refuse 37.5. A category, a key or a kept column stays whole.
        """
        whole = {id for id, raw in self.raw.items() if raw.type == "int" and raw.source_name == self.source}
        if not whole:
            return self
        exprs = [output.expr for _, output in self.outputs.values()]
        exact = {each.id for role in (self.keep, self.features, self.label) for each in role.values()}
        exact |= self.outputs.keys()
        for node in bottom_up(exprs):
            if isinstance(node, History):
                exact |= {read.id for hop in node.hops() for read in hop.stored_columns()}
            if not _takes_any_number(node):
                exact |= {arg.id for arg in node.args if isinstance(arg, Column)}
        if not (widened := whole - exact - {expr.id for expr in exprs if isinstance(expr, Column)}):
            return self
        new: dict[Expr, Expr] = {}
        for node in bottom_up(exprs):
            args = tuple(new[arg] for arg in node.args)
            if isinstance(node, Column):
                new[node] = column(node.id, "float") if node.id in widened else node
            elif isinstance(node, Call) and node.op == "cast" and args[0].type == node.type:
                new[node] = args[0]
            else:
                new[node] = node if args == node.args else replace(node, args=args)
        raw = {id: replace(each, type="float") if id in widened else each for id, each in self.raw.items()}
        steps = (replace(s, outputs=tuple(replace(o, expr=new[o.expr]) for o in s.outputs)) for s in self.steps)
        return replace(self, raw=raw, steps=tuple(steps))

    def name_of(self, id: str) -> str:
        """What people call a column."""
        if raw := self.raw.get(id):
            return f"{raw.source_name}.{raw.name}"
        return self.outputs[id][1].name if id in self.outputs else id

    def definitions(self, *, new_rows: bool) -> dict[str, Expr]:
        """The expression behind each computed column, History and Fill nodes included.

        New rows are in no fold and have no label, so for them those two are NULL. Otherwise `DRAW` is an input.
        """
        found = {id: output.expr for id, (_, output) in self.outputs.items()}
        if len(self.label) == 1:
            (label,) = self.label.values()
            found[LABEL_ID] = const(None, label.type) if new_rows else label
        return found | ({DRAW.id: const(None, "int")} if new_rows else {})

    def to_json(self, save: SaveTable) -> dict[str, Any]:
        """Plain data. `save` stores a fitted table, and returns the JSON by which `load` will find it."""
        roles = {"keep": self.keep, "features": self.features, "label": self.label}
        return {
            "source": self.source,
            "raw": [vars(raw) for raw in self.raw.values()],
            "steps": [step.to_json(save) for step in self.steps],
            **{role: [[name, col.id, col.type] for name, col in columns.items()] for role, columns in roles.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], load: LoadTable) -> Self:
        return cls(
            data["source"],
            {(raw := RawColumn(**fields)).id: raw for fields in data["raw"]},
            tuple(Step.from_json(step, load) for step in data["steps"]),
            *({name: column(id, type) for name, id, type in data[role]} for role in ("keep", "features", "label")),
        )


def _takes_any_number(node: Expr) -> bool:
    return isinstance(node, Call) and (node.op == "is_null" or (node.op == "cast" and node.type == "float"))


def map_tables(params: Any, change: Callable[[ParamTable], Any]) -> Any:
    """A step's parameters, with each fitted table changed."""
    if isinstance(params, dict):
        return {name: map_tables(value, change) for name, value in params.items()}
    return change(params) if isinstance(params, ParamTable) else params


def upstream(exprs: Iterable[Expr], definitions: Mapping[str, Expr]) -> dict[str, Column]:
    """Every column of the row that `exprs` read, directly or through `definitions`, by id."""
    found: dict[str, Column] = {}
    pending = list(exprs)
    while pending:
        for read in pending.pop().columns():
            if read.id not in found:
                found[read.id] = read
                pending += [definitions[read.id]] if read.id in definitions else []
    return found
