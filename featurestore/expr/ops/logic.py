"""Comparisons, three-valued logic, and choosing or replacing values."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from featurestore.expr.nodes import Call, Constant, Expr, Lookup, ParamTable, Type
from featurestore.expr.ops.base import (
    TYPES,
    Conversion,
    Function,
    Kernel,
    Op,
    Options,
    Overload,
    PerCall,
    Signature,
    arrow_function,
    inlined,
    slots,
    variadic,
)
from featurestore.expr.values import as_json, as_type, plain

COMPARISON, CONNECTIVE = Signature("scalar scalar -> bool"), Signature("bool ... -> bool")


class _CaseSignature(Signature):
    def overloads(self, count: int, options: Options) -> Iterator[Overload]:
        for type in TYPES if count >= 3 and count % 2 else ():
            branch: list[Type] = ["bool", type]
            yield [*branch * (count // 2), type], type

    def __str__(self) -> str:
        return "(bool, value, ..., value) with values of one type"


def _case_sql(node: Call) -> str:
    *branches, otherwise = slots(node)
    whens = (f"WHEN {test} THEN {value}" for test, value in zip(branches[::2], branches[1::2], strict=True))
    return f"CASE {' '.join(whens)} ELSE {otherwise} END"


def _case_arrow(node: Call) -> Function | None:
    import pyarrow.compute as pc

    def choose(*args: Any) -> Any:
        result = args[-1]
        for condition, value in zip(args[-3::-2], args[-2::-2], strict=True):
            result = pc.if_else(pc.fill_null(condition, False), value, result)
        return result

    return choose if node.type == "float" else None


def _case(*args: Any) -> Any:
    for position in range(0, len(args) - 1, 2):
        if args[position]:
            return args[position + 1]
    return args[-1]


def _coalesce_arrow(node: Call) -> Function | None:
    from featurestore.expr.arrow import ARROW_TYPES

    if node.type not in ("int", "float"):
        return None
    return lambda *values: arrow_function("coalesce")(*(value.cast(ARROW_TYPES[node.type]) for value in values))


def _coalesce(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def _connective(name: str, doc: str, decisive: bool) -> Op:
    def python(*values: bool | None) -> bool | None:
        return decisive if decisive in values else None if None in values else not decisive

    return Op(
        name,
        doc,
        CONNECTIVE,
        lambda node: f" {name.upper()} ".join(slots(node)),
        python,
        strict=False,
        arrow=lambda node: arrow_function(f"{name}_kleene") if len(node.args) == 2 else None,
    )


def _ordering(name: str, doc: str, symbol: str, arrow: str) -> Op:
    def on_numbers(node: Call) -> Function | None:
        return arrow_function(arrow) if node.args[0].type in ("int", "float") else None

    template = f"{{0}} {symbol} {{1}}"
    return Op(name, doc, COMPARISON, template, template, arrow=on_numbers)


def _eq_arrow(node: Call) -> Function | None:
    return _equals_text if isinstance(word := node.args[1], Constant) and isinstance(word.value, str) else None


def _same_arrow(node: Call) -> Function | None:
    both = arrow_function("and_kleene")
    return (lambda column, word: both(_equals_text(column, word), column.is_valid())) if _eq_arrow(node) else None


def _equals_text(column: Any, word: Any) -> Any:
    """Text that is dictionary-encoded is compared by its codes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def has_code(chunk: Any) -> Any:
        hits = pc.equal(chunk.dictionary, word)
        if hits.true_count == 1 and not hits.null_count:
            return pc.equal(chunk.indices, pc.index(chunk.dictionary, word).cast(chunk.indices.type))
        return hits.take(chunk.indices)

    if not pa.types.is_dictionary(column.type):
        return pc.equal(column, word)
    return pa.chunked_array(map(has_code, column.chunks), pa.bool_())


def _flag_arrow(node: Call) -> Function:
    import pyarrow as pa

    from featurestore.expr.arrow import flags

    return lambda column: pa.chunked_array([flags(chunk).view("int8") for chunk in column.chunks], pa.int8())


def _in_options(args: Sequence[Expr], values: Sequence[Any]) -> Options:
    type, values = args[0].type, [plain(value) for value in values]
    if type == "int":  # No integer equals 1.5.
        values = [value for value in values if not isinstance(value, float) or value.is_integer()]
    return {"values": [as_json(as_type(value, type)) for value in values]}


def _members(node: Call) -> list[Any]:
    return [as_type(value, node.args[0].type) for value in node.options["values"]]


def _in_batch(node: Call, column: Any) -> Any:
    from featurestore.expr.matching import is_in  # Arrow loads only when a batch is run.

    return is_in(column, _members(node), node.args[0].type)


def _in(node: Call) -> Function:
    members = frozenset(_members(node))
    return (lambda value: value in members or None) if None in members else members.__contains__


def _recode_options(args: Sequence[Expr], pairs: Iterable[Sequence[Any]], to: Type, default: Any = None) -> Options:
    checked = [[as_json(as_type(old, args[0].type)), as_json(as_type(new, to))] for old, new in pairs]
    return {"pairs": checked, "to": to, "default": as_json(as_type(default, to))}


def _replacements(node: Call) -> tuple[dict[Any, Any], Any]:
    pairs = {as_type(old, node.args[0].type): as_type(new, node.type) for old, new in node.options["pairs"]}
    return pairs, as_type(node.options["default"], node.type)


def _recode_batch(node: Call, column: Any) -> Any:
    import pyarrow as pa  # Arrow loads only when a batch is run.

    from featurestore.expr.arrow import ARROW_TYPES
    from featurestore.expr.matching import LookupIndex, LookupValues

    pairs, default = _replacements(node)
    schema = pa.schema({"old": ARROW_TYPES[node.args[0].type], "new": ARROW_TYPES[node.type]})
    table = ParamTable.of(pa.table([[*pairs], [*pairs.values()]], schema=schema))
    lookup = Lookup(node.type, node.args, table, ("old",), ("new",), (default,))
    return LookupValues(lookup).read(LookupIndex(lookup).find([column]))


def _recode(node: Call) -> Function:
    pairs, default = _replacements(node)
    return lambda value: pairs.get(value, default)


OPS = [
    Op("eq", "Whether two values are equal.", COMPARISON, "{0} = {1}", "{0} == {1}", arrow=_eq_arrow),
    Op("ne", "Whether two values differ.", COMPARISON, "{0} <> {1}", "{0} != {1}"),
    _ordering("lt", "Whether the first value is below the second.", "<", "less"),
    _ordering("le", "Whether the first value is at most the second.", "<=", "less_equal"),
    _ordering("gt", "Whether the first value is above the second.", ">", "greater"),
    _ordering("ge", "Whether the first value is at least the second.", ">=", "greater_equal"),
    Op(
        "same",
        "Whether two values are equal or both NULL.",
        COMPARISON,
        "{0} IS NOT DISTINCT FROM {1}",
        "{0} == {1}",
        strict=False,
        arrow=_same_arrow,
    ),
    Op(
        "is_null",
        "Whether the value is NULL.",
        Signature("any -> bool"),
        "{0} IS NULL",
        "{0} is None",
        strict=False,
        arrow=lambda node: arrow_function("is_null"),
    ),
    Op("not", "The opposite.", Signature("bool -> bool"), "NOT {0}", "not {0}"),
    _connective("and", "False if any is false, else NULL if any is NULL, else true.", decisive=False),
    _connective("or", "True if any is true, else NULL if any is NULL, else false.", decisive=True),
    # DuckDB turns a long IN into a join, which does not promise to keep the rows in order.
    Op(
        "in",
        "Whether the value is among `values`.",
        Signature("scalar -> bool"),
        Kernel(_in_batch),
        PerCall(_in),
        _in_options,
    ),
    Op(
        "case",
        "The value after the first true condition, or else the last.",
        _CaseSignature(),
        _case_sql,
        inlined(3, "{1} if {0} else {2}", _case),
        strict=False,
        arrow=_case_arrow,
    ),
    Op(
        "coalesce",
        "The first value that is not NULL.",
        Signature("any ... -> any"),
        variadic("coalesce"),
        inlined(2, "{1} if {0} is None else {0}", _coalesce),
        strict=False,
        arrow=_coalesce_arrow,
    ),
    Op(
        "nullif",
        "The first value, or NULL if it equals the second.",
        Signature("scalar scalar -> scalar"),
        "CASE WHEN {0} = {1} THEN NULL ELSE {0} END",
        "None if {0} == {1} else {0}",
        strict=False,
    ),
    Op(
        "flag",
        "1 if true; 0 if false or NULL.",
        Signature("bool -> int"),
        "coalesce({0}, false)::TINYINT",
        "1 if {0} else 0",
        strict=False,
        arrow=_flag_arrow,
    ),
    Op(
        "recode",
        "The second of the one of `pairs` whose first is the value, or else `default`. NULL is a value like any other.",
        Conversion(TYPES[:-1]),
        Kernel(_recode_batch),
        PerCall(_recode),
        _recode_options,
        strict=False,
    ),
]
