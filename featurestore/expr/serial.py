"""Expressions as JSON, and as text for people.

The JSON is a list of steps, the last of which is the result. An argument is a column, a constant or the position of an
earlier step. Equal steps are written once, so equal expressions give equal JSON however their nodes are shared.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from featurestore.errors import FeatureStoreError, StoreError, listed
from featurestore.expr.build import call, const
from featurestore.expr.history import Clock, History, Outcome
from featurestore.expr.nodes import (
    Call,
    Column,
    Constant,
    Element,
    Expr,
    Fill,
    Invoke,
    Lookup,
    ParamTable,
    Vector,
    bottom_up,
    column,
)
from featurestore.expr.ops.base import TYPES, one_of
from featurestore.expr.values import as_json, as_type
from featurestore.expr.vectors import METHODS

Save = Callable[[ParamTable], Any]
Load = Callable[[Any], ParamTable]


def to_json(expr: Expr, save: Save) -> list[dict[str, Any]]:
    """`save` gives the JSON that stands for a fitted table."""
    if isinstance(expr, Column | Constant):
        return [_leaf(expr)]
    steps: list[dict[str, Any]] = []
    positions: dict[str, int] = {}
    written: dict[Expr, Any] = {}
    for node in bottom_up([expr]):
        if isinstance(node, Column | Constant):
            written[node] = _leaf(node)
            continue
        step = _fields(node, save) | {"type": node.type, "args": [written[arg] for arg in node.args]}
        written[node] = positions.setdefault(repr(step), len(steps))
        if written[node] == len(steps):
            steps.append(step)
    return steps


def _leaf(node: Column | Constant) -> dict[str, Any]:
    return ({"column": node.id} if isinstance(node, Column) else {"value": as_json(node.value)}) | {"type": node.type}


def _fields(node: Expr, save: Save) -> dict[str, Any]:
    match node:
        case Call():
            return {"op": node.op} | ({"options": node.options} if node.options else {})
        case Lookup():
            defaults = [as_json(default) for default in node.defaults]
            return {"lookup": save(node.table), "keys": [*node.keys], "values": [*node.values], "defaults": defaults}
        case Invoke():
            return {"invoke": node.function, "digest": node.digest}
        case Vector():
            table = node.table and save(node.table)
            return {"vector": node.method, "width": node.width, "options": node.options, "table": table}
        case Element():
            return {"element": node.position}
        case Fill():
            return {"fill": node.method, "by": node.by}
    assert isinstance(node, History)
    return _history_fields(node, save)


def _history_fields(node: History, save: Save) -> dict[str, Any]:
    optional = {
        "offset": node.offset,
        "half_life": node.half_life,
        "nth": node.nth > 1 and node.nth,
        "id": [_leaf(part) for part in node.id],
        "deleted": node.deleted and _leaf(node.deleted),
        "valid_to": node.valid_to and _leaf(node.valid_to),
        "clock": node.clock != Clock() and asdict(node.clock),
        "outcome": node.outcome and asdict(node.outcome),
        "derived": [[id, to_json(expr, save)] for id, expr in node.derived.items()],
    }
    return {
        "history": node.source,
        "keys": [_leaf(key) for key in node.keys],
        "time": node.time and _leaf(node.time),
        "available": node.available and _leaf(node.available),
        "of": to_json(node.value, save),
        "where": node.where and to_json(node.where, save),
        "agg": node.agg,
        "window": node.window,
        "q": node.q,
    } | {name: value for name, value in optional.items() if value}


def from_json(data: Any, load: Load) -> Expr:
    """The expression that `to_json` wrote. Calls are checked again, so a stored plan holds only what we can build."""
    try:
        return _read(data, load)
    except (FeatureStoreError, LookupError, TypeError, ValueError) as error:
        raise StoreError(f"A stored expression is damaged, or needs a newer featurestore: {error}") from error


def _read(data: Any, load: Load) -> Expr:
    nodes: list[Expr] = []
    for step in data:
        args = tuple(nodes[arg] if isinstance(arg, int) else _node(arg, (), load) for arg in step.get("args", ()))
        nodes.append(_node(step, args, load))
    return nodes[-1]


def _node(step: dict[str, Any], args: tuple[Expr, ...], load: Load) -> Expr:
    type: Any = one_of(step["type"], TYPES, "type")
    match step:
        case {"column": id}:
            return column(id, type)
        case {"value": value}:
            return const(value, type)
        case {"op": op}:
            return call(op, *args, **step.get("options", {}))
        case {"lookup": table, "keys": keys, "values": values, "defaults": defaults}:
            return Lookup(
                type, args, load(table), (*keys,), (*values,), tuple(as_type(each, type) for each in defaults)
            )
        case {"invoke": function, "digest": digest}:
            return Invoke(type, args, function, digest)
        case {"vector": method, "width": width, "options": options, "table": table}:
            fitted = None if table is None else load(table)
            return Vector(type, args, one_of(method, METHODS, "vector"), width, options, fitted)
        case {"element": position}:
            return Element(type, args, position)
        case {"fill": method, "by": by}:
            return Fill(type, args, method, by)
    return History(
        type,
        args,
        source=step["history"],
        keys=tuple(map(_column, step["keys"])),
        time=step["time"] and _column(step["time"]),
        available=step["available"] and _column(step["available"]),
        value=_read(step["of"], load),
        where=step["where"] and _read(step["where"], load),
        agg=step["agg"],
        window=step["window"],
        q=step["q"],
        offset=step.get("offset", 0),
        half_life=step.get("half_life"),
        nth=step.get("nth", 1),
        id=tuple(map(_column, step.get("id", ()))),
        deleted=_column(step["deleted"]) if "deleted" in step else None,
        valid_to=_column(step["valid_to"]) if "valid_to" in step else None,
        clock=Clock(**step.get("clock", {})),
        outcome=Outcome(**step["outcome"]) if "outcome" in step else None,
        derived={id: _read(expr, load) for id, expr in step.get("derived", ())},
    )


def _column(leaf: dict[str, Any]) -> Column:
    return column(leaf["column"], leaf["type"])


# Each operator's symbol, and how tightly it binds.
_INFIX = {
    "or": ("or", 1), "and": ("and", 2),
    "eq": ("=", 3), "ne": ("<>", 3), "lt": ("<", 3), "le": ("<=", 3), "gt": (">", 3), "ge": (">=", 3),
    "add": ("+", 4), "sum": ("+", 4), "sub": ("-", 4),
    "mul": ("*", 5), "div": ("/", 5), "mod": ("%", 5),
}  # fmt: skip
_NEGATION, _ATOM = 6, 7
_LONGEST = 300

_Phrase = tuple[str, int]


def describe(expr: Expr, name: Callable[[Column], str]) -> str:
    """A short infix form, such as `(amount - 12.5) / 3`. Numbers are rounded, and what is long is cut."""
    phrases: dict[Expr, _Phrase] = {}
    for node in bottom_up([expr]):
        text, binding = (
            (name(node), _ATOM) if isinstance(node, Column) else _phrase(node, [phrases[arg] for arg in node.args])
        )
        phrases[node] = (
            text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 3 :]}",
            binding,
        )
    return phrases[expr][0]


def _phrase(node: Expr, args: list[_Phrase]) -> _Phrase:
    texts = [text for text, _ in args]
    match node:
        case Constant():
            return _shown(node.value), _ATOM
        case Call(op="cast", type="float" | "int") if node.args[0].type in ("bool", "int"):
            return args[0]
        case Call(op="neg"):
            return f"-{_operand(args[0], _ATOM)}", _NEGATION
        case Call(op=op) if op in _INFIX:
            symbol, binding = _INFIX[op]
            operands = [_operand(args[0], binding), *(_operand(arg, binding + 1) for arg in args[1:])]
            return f" {symbol} ".join(operands), binding
        case Call(op="case"):
            whens = (f"when {test} then {value}" for test, value in zip(texts[:-1:2], texts[1::2], strict=True))
            return f"case {' '.join(whens)} else {texts[-1]} end", _ATOM
        case Call():
            options = (f"{option}={_shown(value)}" for option, value in node.options.items())
            return f"{node.op}({', '.join([listed(texts, most=8), *options])})", _ATOM
        case Lookup():
            return f"fitted_{node.values[0]}[{', '.join(texts[: len(node.keys)])}]", _ATOM
        case Invoke():
            return f"{node.function}({listed(texts, most=8)})", _ATOM
        case Vector():
            return f"{node.options.get('name', node.method)}({listed(texts, most=8)})", _ATOM
        case Element():
            return f"{texts[0]}[{node.position + 1}]", _ATOM
        case Fill():
            return f"fill({texts[0]}, method={_shown(node.method)})", _ATOM
    assert isinstance(node, History)
    value = describe(node.value, lambda source_column: f"{node.source}.{source_column.id}")
    return f"{node.agg}({value} for {', '.join(texts)})", _ATOM


def _operand(phrase: _Phrase, binding: int) -> str:
    return phrase[0] if phrase[1] >= binding else f"({phrase[0]})"


def _shown(value: Any) -> str:
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.6g}"
        case list():
            return f"[{listed(map(_shown, value), most=4)}]"
    return repr(as_json(value))
