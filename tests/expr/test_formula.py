import itertools
import random
from datetime import UTC, date, datetime

import pytest

from featurestore.errors import DefinitionError
from featurestore.expr import column
from featurestore.expr.formula import Formula
from featurestore.expr.functions import ALIASES, FUNCTIONS
from featurestore.expr.values import type_of
from featurestore.limits import FORMULA_DEPTH, FORMULA_LENGTH

ROW = {"x": 2.5, "n": 7, "s": "Ab-12", "b": True, "d": date(2024, 1, 31), "t": datetime(2024, 3, 3, 23, 30, tzinfo=UTC)}


def bind(text):
    return Formula(text).bind(lambda name: column(name, type_of(ROW.get(name, 0))))


@pytest.fixture
def answer(evaluate):
    return lambda text: evaluate(bind(text), {name: [value] for name, value in ROW.items()})[0]


@pytest.mark.parametrize(
    "text",
    [
        "1 + n * 2 - x / 2 % 1", "n / 2", "-n % 4", "2 * x ^ 2 + n ** -1", "-(x ^ 2)", "1e3 + .5",
        "-9223372036854775808", "n > 3 AND NOT b OR x <> 2.5", "n BETWEEN 1 AND 7", "x NOT BETWEEN 1 AND 2",
        "n IN (1, 7)", "n IN (7.0, 1.5)", "n NOT IN (1, NULL)", "n IN (x, n)", "d IN ('2024-01-31')", "s IS NOT NULL",
        "NULL IS NULL", "b IS NOT TRUE", "n IS DISTINCT FROM NULL", "s LIKE 'A_-%'", "s NOT LIKE 'a%'",
        "s ILIKE 'a%'", "s NOT ILIKE 'a%'", "s || n || 'it''s'",
        "CASE WHEN n < 0 THEN 'low' WHEN n < 9 THEN 'mid' END", "CASE n WHEN 1 THEN 2 ELSE 3 END", "IF(b, NULL, 1)",
        "CAST(x AS int)", "n::varchar", "TRY_CAST(s AS double)", "CAST(NULL AS date)", "coalesce(NULL, n)",
        "nullif(n, 7)", "round(x * n / 3, 2)", "log(2, n)", "power(x, 2)", "greatest(x, n)", "degrees(pi())",
        "radians(n)", "atan2(x, n)", "left(s, 2) || right(s, 2) || right(s, 0) || right(s, 9)",
        "substring(s FROM 2 FOR 3)", "upper(trim(s))", "split_part(s, '-', 2)", "regexp_extract(s, '(b)-', 0)",
        "regexp_extract(s, '(b)-', 1)", "replace(s, '-', '')", "EXTRACT(year FROM t)", "extract(dow FROM t)",
        "date_part('isodow', t)", "dayofweek(d)", "dayofyear(t)", "epoch(t)", "t > '2024-03-03'",
        "d < TIMESTAMP '2024-01-31 00:00:01'", "d - DATE '2023-12-25'", "d + n", "d - 1", "date(t)",
        "t + INTERVAL 1 HOUR + INTERVAL '2' DAY", "t - INTERVAL '1 year 2 minutes'", "t + INTERVAL (n) WEEKS",
        "INTERVAL 1 MONTH + t", "date_trunc('quarter', t)", "date_diff('day', d, t)", "datediff('week', t, d)",
        "date_diff('hours', d, t)", "date_diff('month', d, t) -- a comment", ],
)  # fmt: skip
def test_a_formula_means_what_duckdb_takes_it_to_mean(text, answer, cursor):
    row = ", ".join(f"${name} AS {name}" for name in ROW)
    [(expected,)] = cursor.execute(
        f"SELECT {text}\nFROM (SELECT {row})", ROW | {"t": ROW["t"].replace(tzinfo=None)}
    ).fetchall()
    expected = expected.replace(tzinfo=UTC) if isinstance(expected, datetime) else expected
    assert answer(text) == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hour(t, 'Asia/Tokyo')", 8),
        ("day_of_week(t)", 6),
        ("d + INTERVAL 1 MONTH", date(2024, 2, 29)),
        ("d + INTERVAL '1.5 days'", datetime(2024, 2, 1, 12, tzinfo=UTC)),
        ("date_diff(day, d, t)", 32),
        ("clip(n, 0, x)", 2.5),
        ("ln(n - 7)", None),
        ("concat(s, NULL)", None),
        ("list_contains(split(s, '-'), '12')", True),
    ],
)
def test_our_own_functions_give_hand_calculated_answers(text, expected, answer):
    assert answer(text) == expected


def test_every_function_can_be_called():
    assert set(ALIASES.values()) <= set(FUNCTIONS)
    for name, function in FUNCTIONS.items():
        count = next(filter(function.accepts, range(4)))
        choices = itertools.product(["n", "'day'", "t", "1", "b", "split(s, '-')"], repeat=count)
        assert any(binds(f"{name}({', '.join(args)})") for args in choices), name


def binds(text):
    try:
        return bind(text) is not None
    except DefinitionError:
        return False


def test_references_are_unquoted_and_listed_once_in_order():
    formula = Formula('cars."curb-weight" / "amount_filled@1" + B * "a.b" - cars."curb-weight" + größe')
    assert formula.references == ("cars.curb-weight", "amount_filled@1", "B", "a.b", "größe")


def test_a_column_may_be_named_like_any_keyword():
    from sqlglot.dialects.duckdb import DuckDB

    words = {word.lower() for word in [*DuckDB.Tokenizer.KEYWORDS, *FUNCTIONS] if word.isidentifier()}
    reserved = {"not", "case", "when", "null", "true", "false", "in", "like", "ilike", "between", "distinct", "select"}
    for word in sorted(words):
        assert Formula(f"{word}.{word} + rows.{word}").references[-1] == f"rows.{word}"
        if word not in reserved and not word.startswith(("current_", "localtime")):
            assert Formula(f"{word} * abs({word}) - {word}").references == (word,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("(select content from read_text('notes.txt'))", "query"),
        ("n IN (SELECT 1)", "query"),
        ("x; x", "one expression"),
        ("x - avg(x)", "other rows"),
        ("max(x, 0)", "greatest"),
        ("abs(x) OVER ()", "other rows"),
        ("now()", "change"),
        ("current_date - d", "change"),
        ("random()", "change"),
        ("sqr(x)", "Did you mean 'sqrt'"),
        ("log(x)", "ln"),
        ("exp(-x ^ 2)", "two things"),
        ("x ** 2 ** 3", "two things"),
        ("0 < x < 1", "chained"),
        ("n // 2", "floor"),
        ("round()", r"round\(x, digits\?\) was given 0"),
        ("round(x, n)", "written out"),
        ("x +", "not valid SQL"),
        ("x) + (x", "not valid SQL"),
        ("'open", "not closed"),
        ("curb weight", "double quotes"),
        ("x@1", "double quotes"),
        ("a.b.c", "source.column"),
        ("x, n", "not valid SQL"),
        ("s * 2", r"formula 's \* 2': mul: expected"),
        ("t - d", "date_diff"),
        ("t + 1", "INTERVAL"),
        ("t + INTERVAL 'soon'", "not an interval"),
        ("DATE '2024-02-30'", "not a valid date"),
        ("1e999", "too large"),
        ("NULL", "no type"),
        pytest.param("x" + " " * FORMULA_LENGTH, "limit", id="long"),
        pytest.param("(" * (FORMULA_DEPTH + 1) + "x" + ")" * (FORMULA_DEPTH + 1), "nested", id="deep"),
        pytest.param("NOT " * 4000 + "b", "nested", id="negated"),
    ],
)
def test_a_faulty_formula_is_refused_with_the_way_out(text, message):
    with pytest.raises(DefinitionError, match=message):
        bind(text)


def test_formulas_within_the_limits_are_computed(answer):
    assert answer("abs(" * FORMULA_DEPTH + "n" + ")" * FORMULA_DEPTH) == 7
    assert answer("+".join(["x"] * 1200)) == 3000


PIECES = [
    "x",
    "n",
    "s",
    "b",
    "d",
    "t",
    "a.b",
    '"q"',
    "1",
    "0",
    "2.5",
    "1e9",
    "99999999999999999999",
    "'day'",
    "'2024-01-01'",
    "''",
    "NULL",
    "TRUE",
    "+",
    "-",
    "*",
    "/",
    "%",
    "^",
    "||",
    "=",
    "<",
    "<>",
    "(",
    "(",
    ")",
    ")",
    ",",
    ".",
    "::",
    "AND",
    "OR",
    "NOT",
    "IS",
    "IN",
    "LIKE",
    "BETWEEN",
    "CASE",
    "WHEN",
    "THEN",
    "ELSE",
    "END",
    "CAST(",
    "AS",
    "int",
    "date",
    "INTERVAL",
    "day",
    "FROM",
    "DISTINCT",
    "OVER",
    "ESCAPE",
    "ALL",
]


def test_any_text_gives_an_expression_or_one_of_our_errors():
    chance = random.Random(0)
    pieces = PIECES * 3 + [f"{name}(" for name in FUNCTIONS]
    texts = [" ".join(chance.choices(pieces, k=chance.randint(1, 7))) for _ in range(4000)]
    assert sum(binds(text + ")" * (text.count("(") - text.count(")"))) for text in texts) > 100
