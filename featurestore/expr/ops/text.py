"""Text, and lists of it. Patterns run on RE2 in both forms, so they mean the same in each and take linear time."""

import operator
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from featurestore.errors import DataError, UnsuitableError
from featurestore.expr.nodes import Call, Constant, Expr
from featurestore.expr.ops.base import Function, Op, Options, PerCall, Signature, chained, literal, require, slots, text
from featurestore.expr.values import as_type
from featurestore.limits import TEXT_GROWTH

EDIT, TEST = Signature("string -> string"), Signature("string string -> bool")

_SPACES = " \t\n\r\f\v\u00a0"
_ESCAPE = re.compile(r"\\(.?)", re.DOTALL)
# DuckDB raises on positions much past this, and no text is as long.
_FAR = 2**31 - 1
# Nested calls multiply a text's length, so a short formula could otherwise fill any memory.
_TOO_LONG = (
    f"replacing or joining text would add over {TEXT_GROWTH:,} characters to one value, which is the limit. "
    "Shorten the text first with substring, or nest fewer calls."
)


@lru_cache(maxsize=1024)
def _regex(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise UnsuitableError(
            f"the pattern '{pattern}' is not valid ({reason}). Use RE2 syntax: no lookaround or backreferences."
        ) from None


def _pattern_options(args: Sequence[Expr], pattern: str) -> Options:
    require(isinstance(pattern, str), "the pattern must be text.")
    _regex(as_type(pattern, "string"))
    require(r"\C" not in pattern.replace("\\\\", ""), r"\C in a pattern could cut a character in two. Use a dot.")
    return {"pattern": pattern}


def _extract_sql(node: Call) -> str:
    pattern = node.options["pattern"]
    found = f"regexp_extract({{0}}, {text(pattern)}, {min(_regex(pattern).groups, 1)})"
    return f"CASE WHEN regexp_matches({{0}}, {text(pattern)}) THEN {found} END"


def _extract(node: Call) -> Function:
    regex = _regex(node.options["pattern"])
    group = min(regex.groups, 1)
    return lambda value: (found[group] or "") if (found := regex.search(value)) else None


def _matches(node: Call) -> Function:
    search = _regex(node.options["pattern"]).search
    return lambda value: search(value) is not None


def _rewrite_options(args: Sequence[Expr], pattern: str, replacement: str) -> Options:
    options = _pattern_options(args, pattern)
    require("B" not in _ESCAPE.findall(pattern), r"\B can match inside a character, which replacing would cut in two.")
    require(isinstance(replacement, str), "the replacement must be text.")
    groups = [str(group) for group in range(min(_regex(pattern).groups, 9) + 1)]
    for escaped in _ESCAPE.findall(replacement):
        advice = f"Write a group as \\0 to \\{groups[-1]}, and a backslash twice."
        require(escaped in ("\\", *groups), f"the replacement has '\\{escaped}', which means nothing. {advice}")
    for group in groups[1:]:
        require(f"${group}" not in replacement, f"the replacement has ${group}. Write a group as \\{group}.")
    return options | {"replacement": as_type(replacement, "string")}


def _growth_rates(replacement: str) -> tuple[int, int]:
    """The most characters that a replacement adds for each match, and for each character that is matched."""
    groups = sum(escaped != "\\" for escaped in _ESCAPE.findall(replacement))
    return len(_ESCAPE.sub("x", replacement)) - groups, groups - 1


def _rewrite_sql(node: Call) -> str:
    def replaced(replacement: str) -> str:
        return f"regexp_replace({{0}}, {text(node.options['pattern'])}, {text(replacement)}, 'g')"

    result, (per_match, per_character) = (
        replaced(node.options["replacement"]),
        _growth_rates(node.options["replacement"]),
    )
    marked, removed = (f"length({replaced(each)})" for each in (r"\0x", ""))
    added = f"({marked} - length({{0}})) * {per_match} + (length({{0}}) - {removed}) * ({per_character})"
    return _limited(result, f"(strlen({{0}}) + 1) * {per_match + per_character + 1}", added)


def _rewrite(node: Call) -> Function:
    """Python's `sub` would also replace an empty match that touches the one before, which RE2's own does not."""
    finditer, replacement = _regex(node.options["pattern"]).finditer, node.options["replacement"]
    per_match, per_character = _growth_rates(replacement)

    def rewrite(value: str) -> str:
        matches: list[Any] = []
        for match in finditer(value):
            if not matches or match.end() > matches[-1].end():
                matches.append(match)
        _check_growth(sum(per_match + per_character * (match.end() - match.start()) for match in matches))
        kept = zip([0, *(match.end() for match in matches)], matches, strict=False)
        parts = [value[start : match.start()] + _expand(replacement, match) for start, match in kept]
        return "".join(parts) + value[matches[-1].end() if matches else 0 :]

    return rewrite


def _expand(replacement: str, match: Any) -> str:
    return _ESCAPE.sub(lambda escape: "\\" if escape[1] == "\\" else match[int(escape[1])] or "", replacement)


def _like_sql(node: Call) -> str:
    pattern = node.args[1]
    if isinstance(pattern, Constant) and "_" in (pattern.value or ""):  # DuckDB's LIKE would backtrack.
        return f"regexp_full_match({{0}}, {text(_like_regex(pattern.value).pattern)})"
    return "{0} LIKE {1}"


def _like(value: str, pattern: str) -> bool:
    return _like_regex(pattern).fullmatch(value) is not None


@lru_cache(maxsize=1024)
def _like_regex(pattern: str) -> Any:
    return _regex("(?s)" + "".join({"%": ".*", "_": "."}.get(char, rf"\x{{{ord(char):x}}}") for char in pattern))


# DuckDB changes case one character for one, where Python may look at neighbours or give several.
def _lower(value: str) -> str:
    return value.lower() if value.isascii() else "".join(char.lower()[0] for char in value)


def _upper(value: str) -> str:
    return value.upper() if value.isascii() else "".join(map(_capital, value))


def _capital(char: str) -> str:
    return "ẞ" if char == "ß" else next(form for form in (char.upper(), char.title(), char) if len(form) == 1)


def _substring_sql(node: Call) -> str:
    length = "{2}" if len(node.args) == 3 else str(_FAR)
    start = "CASE WHEN {1} < 0 THEN greatest(length({0}) + {1} + 1, 1) ELSE {1} END"
    valid = f"{{1}} BETWEEN -{_FAR} AND {_FAR} AND {length} BETWEEN 0 AND {_FAR}"
    return f"CASE WHEN {valid} THEN TRY(substring({{0}}, {start}, {length})) END"


def _substring(value: str, start: int, length: int = _FAR) -> str | None:
    if abs(start) > _FAR or not 0 <= length <= _FAR:
        return None
    first = max(len(value) + start, 0) if start < 0 else start - 1
    return value[max(first, 0) : max(first + length, 0)]


def _concat_sql(node: Call) -> str:
    sizes, lengths = ([f"{function}({slot})" for slot in slots(node)] for function in ("strlen", "length"))
    added = f"{chained(lengths, '+')} - greatest({', '.join(lengths)})"
    size, joined = chained(sizes, "+"), f"concat({', '.join(slots(node))})"  # `size` is NULL if any part is.
    return _limited(joined, size, added)


def _concat(*parts: str) -> str:
    if (length := sum(map(len, parts))) > TEXT_GROWTH:
        _check_growth(length - max(map(len, parts)))
    return "".join(parts)


def _replace_sql(node: Call) -> str:
    times = "(length({0}) - length(replace({0}, {1}, ''))) // greatest(length({1}), 1)"
    return _limited("replace({0}, {1}, {2})", "strlen({0}) * strlen({2})", f"{times} * (length({{2}}) - length({{1}}))")


def _replace(value: str, old: str, new: str) -> str:
    if old and len(value) * len(new) > TEXT_GROWTH:
        _check_growth(value.count(old) * (len(new) - len(old)))
    return value.replace(old, new) if old else value


def _limited(result: str, at_most: str, added: str) -> str:
    """SQL that refuses to add too many characters. It counts them only where the quick bound `at_most` is too high."""
    few = f"WHEN {at_most} <= {TEXT_GROWTH} THEN {result} WHEN {added} <= {TEXT_GROWTH} THEN {result}"
    return f"CASE {few} WHEN {at_most} + {added} IS NOT NULL THEN error({text(_TOO_LONG)}) END"


def _check_growth(added: int) -> None:
    if added > TEXT_GROWTH:
        raise DataError(_TOO_LONG)


def _separator_options(args: Sequence[Expr], separator: str) -> Options:
    require(isinstance(separator, str) and separator, "the separator must be text, and not empty.")
    return {"separator": as_type(separator, "string")}


def _split_part_options(args: Sequence[Expr], separator: str, part: int) -> Options:
    require(isinstance(part, int) and 0 < abs(part) <= _FAR, "the part counts from 1, or from -1 at the end.")
    return _separator_options(args, separator) | {"part": int(part)}


def _split_part(node: Call) -> Function:
    separator, part = node.options["separator"], node.options["part"]
    return lambda value: parts[part - (part > 0)] if abs(part) <= len(parts := value.split(separator)) else None


def _split_sql(node: Call) -> str:
    parts = f"string_split({{0}}, {text(node.options['separator'])})"
    return f"list_filter(list_transform({parts}, lambda item: trim(item, {text(_SPACES)})), lambda item: item <> '')"


def _split(node: Call) -> Function:
    separator = node.options["separator"]
    return lambda value: [item for part in value.split(separator) if (item := part.strip(_SPACES))]


def _join_options(args: Sequence[Expr], separator: str) -> Options:
    require(isinstance(separator, str), "the separator must be text.")
    return {"separator": as_type(separator, "string")}


def _join_sql(node: Call) -> str:
    joined = f"list_aggregate({{0}}, 'string_agg', {text(node.options['separator'])})"
    return f"CASE WHEN {{0}} IS NOT NULL THEN coalesce({joined}, '') END"


def _join(node: Call) -> Function:
    separator = node.options["separator"]
    return lambda items: separator.join(_present(*items))


def _items_options(args: Sequence[Expr], items: Sequence[str]) -> Options:
    return {"items": as_type(items, "list")}


def _has_other_sql(node: Call) -> str:
    is_other = f"NOT list_contains({literal(node.options['items'], 'list')}, item)"
    return f"length(list_filter({{0}}, lambda item: {is_other})) > 0"


def _has_other(node: Call) -> Function:
    known = {None, *node.options["items"]}
    return lambda items: not known.issuperset(items)


def _present(*items: str | None) -> list[str]:
    return [item for item in items if item is not None]


OPS = [
    Op("lower", "The text in lower case.", EDIT, "lower({0})", _lower),
    Op("upper", "The text in upper case.", EDIT, "upper({0})", _upper),
    Op(
        "trim",
        "The text without white space at its ends.",
        EDIT,
        f"trim({{0}}, {text(_SPACES)})",
        lambda value: value.strip(_SPACES),
    ),
    Op(
        "length",
        "The number of characters, or of a list's items.",
        Signature("string -> int", "list -> int"),
        "length({0})",
        len,
    ),
    Op(
        "substring",
        "The text from a position (from 1, or from -1 at the end), up to a length if given.",
        Signature("string int -> string", "string int int -> string"),
        _substring_sql,
        _substring,
    ),
    Op(
        "replace",
        "The text with each occurrence of the second replaced by the third.",
        Signature("string string string -> string"),
        _replace_sql,
        _replace,
        refuses=_TOO_LONG,
    ),
    Op(
        "concat",
        "The texts joined; NULL if any is.",
        Signature("string ... -> string"),
        _concat_sql,
        _concat,
        refuses=_TOO_LONG,
    ),
    Op("contains", "Whether the first text holds the second.", TEST, "contains({0}, {1})", operator.contains),
    Op("starts_with", "Whether the first text starts with the second.", TEST, "starts_with({0}, {1})", str.startswith),
    Op("ends_with", "Whether the first text ends with the second.", TEST, "ends_with({0}, {1})", str.endswith),
    Op(
        "like",
        "Whether the text fits a pattern in which % is any text and _ any character.",
        TEST,
        _like_sql,
        _like,
    ),
    Op(
        "split_part",
        "The `part` between `separator`s (from 1, or from -1 at the end); NULL if there is none.",
        EDIT,
        lambda node: f"string_split({{0}}, {text(node.options['separator'])})[{node.options['part']:d}]",
        PerCall(_split_part),
        _split_part_options,
    ),
    Op(
        "extract",
        "The first group of `pattern`, or its whole match; NULL if it does not match.",
        EDIT,
        _extract_sql,
        PerCall(_extract),
        _pattern_options,
    ),
    Op(
        "matches",
        "Whether `pattern` matches anywhere in the text.",
        Signature("string -> bool"),
        lambda node: f"regexp_matches({{0}}, {text(node.options['pattern'])})",
        PerCall(_matches),
        _pattern_options,
    ),
    Op(
        "rewrite",
        r"The text with each match of `pattern` replaced. In `replacement`, `\1` is the first group.",
        EDIT,
        _rewrite_sql,
        PerCall(_rewrite),
        _rewrite_options,
        refuses=_TOO_LONG,
    ),
    Op(
        "split",
        "The trimmed, non-empty items between `separator`s.",
        Signature("string -> list"),
        _split_sql,
        PerCall(_split),
        _separator_options,
    ),
    Op(
        "list_contains",
        "Whether the list holds the text.",
        Signature("list string -> bool"),
        "CASE WHEN {1} IS NOT NULL THEN list_contains({0}, {1}) END",
        operator.contains,
    ),
    Op(
        "list_has_other",
        "Whether the list holds a text that is not among `items`.",
        Signature("list -> bool"),
        _has_other_sql,
        PerCall(_has_other),
        _items_options,
    ),
    Op(
        "list_of",
        "A list of the texts that are not NULL.",
        Signature("string ... -> list"),
        lambda node: f"list_filter([{', '.join(slots(node))}], lambda item: item IS NOT NULL)",
        _present,
        strict=False,
    ),
    Op(
        "list_join",
        "The items, with `separator` between them.",
        Signature("list -> string"),
        _join_sql,
        PerCall(_join),
        _join_options,
    ),
]
