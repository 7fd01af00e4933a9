"""What an operation is made of, and helpers for writing its SQL and its Arrow form."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

from featurestore.errors import UnsuitableError, suggest
from featurestore.expr.nodes import Call, Expr, Type

Function = Callable[..., Any]
# A form for one row: a function, or the template of a Python expression, which saves calling one.
Python = Function | str
Options = dict[str, Any]
Overload = tuple[Sequence[Type], Type]

# Narrowest first, so that arguments are promoted no further than they must be.
TYPES: tuple[Type, ...] = ("bool", "int", "float", "string", "date", "timestamp", "list")
# DuckDB limits how deep an expression is, so a long sum is added in runs of so many terms.
RUN = 32
_VARIABLES = {"any": TYPES, "scalar": TYPES[:-1], "number": ("int", "float"), "time": ("date", "timestamp")}
_WORDING = {"any": "value", "scalar": "value", "time": "date or timestamp"}


class Signature:
    """A typing rule, such as `number number -> number`.

    `any`, `scalar`, `number` or `time` stands for the same type throughout. `...` repeats the only parameter.
    """

    def __init__(self, *forms: str) -> None:
        self._forms = [form.replace("->", "").split() for form in forms]
        self._by_count = cache(lambda count: [*self._spell_out(count)])

    def overloads(self, count: int, options: Options) -> Iterable[Overload]:
        """The types that `count` arguments may have, each with the type of the result."""
        return self._by_count(count)

    def _spell_out(self, count: int) -> Iterator[Overload]:
        for *params, result in self._forms:
            if params[-1] == "...":
                params = params[:1] * max(count, 1)
            if len(params) == count:
                variable = next((param for param in params if param in _VARIABLES), "")
                for choice in _VARIABLES.get(variable, [""]):
                    types = cast(list[Type], [choice if name == variable else name for name in (*params, result)])
                    yield types[:-1], types[-1]

    def __str__(self) -> str:
        forms = (f"({', '.join(_WORDING.get(param, param) for param in form[:-1])})" for form in self._forms)
        return " or ".join(forms) + (" of one type" if self._forms[0][0] in ("any", "scalar") else "")


class Conversion(Signature):
    """The typing rule of an operation that takes one value of any of `types`, and gives the one in its option `to`."""

    def __init__(self, types: Sequence[Type]) -> None:
        self._types = types

    def overloads(self, count: int, options: Options) -> Iterator[Overload]:
        to = cast(Type, one_of(options.get("to"), self._types, "type"))
        return (([type], to) for type in self._types if count == 1)

    def __str__(self) -> str:
        return "(value)"


@dataclass(frozen=True)
class PerCall:
    """A Python form that `make` builds once for each call, from its types and options."""

    make: Callable[[Call], Python]


@dataclass(frozen=True)
class Kernel:
    """A batch form for what SQL does badly or not at all. `run` takes the call, then its arguments' Arrow columns."""

    run: Function


@dataclass(frozen=True)
class Op:
    """An operation: its typing rule, its form for a batch and its form for one row.

    `batch` is usually a SQL template, in which `{0}` is the first argument. It raises only if `refuses` is set.
    `python` is a function or such a template. It may raise an ArithmeticError or a ValueError, which means NULL.
    `arrow` is a third form, for the calls that Arrow answers exactly as the SQL does and sooner than DuckDB could.
    Given a call, it returns None or a function of the arguments' columns, among which constants are Arrow scalars.
    """

    name: str
    doc: str
    signature: Signature
    batch: str | Callable[[Call], str] | Kernel
    python: Python | PerCall
    # Takes the arguments and the options, and returns the options checked and complete, as JSON.
    options: Callable[..., Options] = lambda args: {}
    # NULL in, NULL out: the Python form never sees None.
    strict: bool = True
    # The result may be NaN, infinite or too large an integer, which the programs then turn into NULL.
    unbounded: bool = False
    # The arguments in which a NaN or an infinity can only give another, so that one check at the end will do.
    propagates: slice | None = None
    # The SQL may call `error` with this message, and the Python form raise it as a DataError.
    refuses: str | None = None
    arrow: Callable[[Call], Function | None] = lambda node: None
    # What a checked call is built as, where that is something simpler.
    rewrite: Callable[[Call], Expr] = lambda node: node

    def check(self, args: Sequence[Expr], options: Options) -> Options:
        if options or len(self._parameters.parameters) > 1:
            try:
                self._parameters.bind(args, **options)
            except TypeError as error:
                raise UnsuitableError(f"{error}.") from None
        return self.options(args, **options)

    @cached_property
    def _parameters(self) -> inspect.Signature:
        return inspect.signature(self.options)


def slots(node: Call) -> list[str]:
    """A template's placeholder for each argument."""
    return [f"{{{position}}}" for position in range(len(node.args))]


def chained(terms: list[str], operator: str) -> str:
    """The terms with an operator between them, bracketed in runs of `RUN`."""
    while len(terms) > 1:
        terms = [f"({f' {operator} '.join(terms[start : start + RUN])})" for start in range(0, len(terms), RUN)]
    return terms[0]


def variadic(function: str) -> Callable[[Call], str]:
    """The template of a SQL function of all the arguments."""
    return lambda node: f"{function}({', '.join(slots(node))})"


def inlined(count: int, template: str, general: Function) -> PerCall:
    """A Python form with a template for the usual `count` of arguments, and a function for any other."""
    return PerCall(lambda node: template if len(node.args) == count else general)


def arrow_function(name: str) -> Function:
    """A function of `pyarrow.compute`. Arrow is imported only when a batch is run, here and in each Arrow form."""
    import pyarrow.compute as pc

    return cast(Function, getattr(pc, name))


def one_of(value: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UnsuitableError(f"'{value}' is not a known {what}.{suggest(str(value), choices)}")
    return value


def require(holds: object, message: str) -> None:
    if not holds:
        raise UnsuitableError(message)


# Times have no zone inside DuckDB. They are all UTC, and a zone would send every function through ICU.
SQL_TYPES: dict[Type, str] = {
    "string": "VARCHAR",
    "int": "BIGINT",
    "float": "DOUBLE",
    "bool": "BOOLEAN",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "list": "VARCHAR[]",
}


def text(value: str) -> str:
    """A string literal. Text that could mean something to SQL or to a template is written in hexadecimal."""
    if re.fullmatch(r"[\w ,./:+-]*", value, re.ASCII):
        return f"'{value}'"
    return f"decode(from_hex('{value.encode().hex()}'))"


def literal(value: Any, type: Type) -> str:
    """A constant of exactly this type. Numbers are cast from text, since a bare `0.1` is a DECIMAL."""
    if value is None:
        return f"NULL::{SQL_TYPES[type]}"
    if type == "string":
        return text(value)
    if type == "list":
        return f"[{', '.join(literal(item, 'string') for item in value)}]::VARCHAR[]"
    return f"{text(str(value).removesuffix('+00:00'))}::{SQL_TYPES[type]}"


def finite(number: str) -> str:
    """NULL in place of NaN and the infinities."""
    return f"CASE WHEN isfinite({number}) THEN {number} END"
