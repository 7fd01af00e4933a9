"""Numbers as people write them: `1234.5`, `1.234,5`, `$1,234.50`, `1 234`, `(12.00)`."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?\d)"
        rf"(\d*|[1-9]\d{{0,2}}(?P<mark>[{thousands}{_SPACES}])(\d{{3}}(?P=mark))*\d{{3}}|[1-9]\d?(,\d\d)+,\d{{3}}{indian})"
        rf"(?P<fraction>([{decimal}]\d*)?([eE][+-]?\d+)?)",
        re.ASCII,
    )
    for decimal, thousands, indian in ((".", ",", ""), (",", ".", "(?!)"))
}


def shapes(values: pa.StringArray) -> pa.StringArray:
    """The values with their digits as nines, but for leading zeros. A million numbers have only a few shapes."""
    validity, offsets, data = values.buffers()
    if not data:
        return values
    digits = np.frombuffer(data, np.uint8)
    nines = np.frombuffer(bytearray(data).translate(_NINES), np.uint8)
    starts = np.frombuffer(offsets, np.int32, len(values), 4 * values.offset)
    for leading in (starts, starts + 1):  # the second follows a sign
        nines[leading[np.flatnonzero(digits.take(leading, mode="clip") == ord("0"))].clip(max=len(digits) - 1)] = ord(
            "0"
        )
    return pa.Array.from_buffers(
        pa.string(), len(values), [validity, offsets, pa.py_buffer(nines)], offset=values.offset
    )


@lru_cache(maxsize=4096)
def number_facts(shape: str) -> tuple[str, ...]:
    """The facts that a number of this shape shows, or none if it is not a number."""
    bare, currency = _undress(shape)
    matches = {mark: match for mark, pattern in _PATTERNS.items() if (match := pattern.fullmatch(bare))}
    if not matches:
        return ()
    fractions = [mark for mark, match in matches.items() if match["fraction"]]
    facts = [f"currency:{currency}"] if currency else []
    if len(matches) == 1:
        facts.append(f"decimal:{next(iter(matches))}")
    elif len(fractions) == 1:
        facts.append(f"either:{fractions[0]}")
    if re.match(r"0\d", bare):
        return ("padded", *facts)
    if len(fractions) == len(matches):
        return ("float", *facts)
    return ("long" if sum(map(str.isdigit, bare)) > 18 else "int", *facts)


def _undress(text: str) -> tuple[str, str]:
    """The number with a plain minus and no currency sign, and that sign."""
    text = text.replace("\N{MINUS SIGN}", "-")
    # Accountants bracket a loss, but a bare (212) is more likely an area code.
    if text.startswith("(") and text.endswith(")") and not text[1:-1].isdigit():
        text = f"-{text[1:-1]}"
    sign = next((character for character in text if unicodedata.category(character) == "Sc"), "")
    if sign and (found := re.search(rf"(?:^|(?<=^[+-]))[A-Z]{{0,2}}[{sign}]\s?|\s?[{sign}]$", text)):
        return text[: found.start()] + text[found.end() :], found[0].strip()
    return text, ""


def read_numbers(values: pa.StringArray, type: pa.DataType, decimal: str, currency: str | None) -> pa.Array:
    """Raises ValueError unless every value is a number that `type` holds."""
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            return values.cast(type)
    for shape in pc.unique(shapes(values)).drop_null().to_pylist():
        bare, sign = _undress(shape)
        if not _PATTERNS[decimal].fullmatch(bare) or (currency and sign and sign != currency):
            raise ValueError(shape)
    plain = pc.replace_substring_regex(values, r"[(\x{2212}]", "-")
    plain = pc.replace_substring_regex(plain, rf"^(-?)[A-Z]+|[^0-9eE{decimal}-]", r"\1")
    plain = pc.replace_substring(plain, decimal, ".")
    if type == pa.int64():
        plain = pc.replace_substring_regex(plain, r"\.0*$", "")
    return plain.cast(type)
