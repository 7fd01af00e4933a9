"""Numbers as people write them: `1234.5`, `1.234,5`, `$1,234.50`, `1 234`, `(12.00)`."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ZERO, _NINE = b"09"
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
# Each way to write a minus becomes a leading one, and the letters of `US$` go.
_TO_PLAIN = ((r"[(\x{2212}]", "-"), (r"^(.*)-$", r"-\1"), (r"[A-Z]+(\p{Sc})", r"\1"))


def bytes_of(values: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes behind the values, and the offsets that part them."""
    _, offsets, data = values.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)


def shapes(values: pa.StringArray) -> pa.StringArray:
    """The values with their digits as nines, but for leading zeros. A million numbers have only a few shapes."""
    data, offsets = bytes_of(values)
    if not len(data):
        return values
    nines = np.maximum(data, (data - _ZERO < 10).view(np.uint8) * _NINE)
    starts = offsets[:-1].clip(max=len(data) - 1)
    firsts = data[starts]
    after_signs = (starts[firsts < _ZERO] + 1).clip(max=len(data) - 1)
    nines[starts[firsts == _ZERO]] = _ZERO
    nines[after_signs[data[after_signs] == _ZERO]] = _ZERO
    buffers = [*values.buffers()[:2], pa.py_buffer(nines)]
    return pa.Array.from_buffers(pa.string(), len(values), buffers, offset=values.offset)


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
    elif text.endswith("-") and not text.startswith("-"):
        text = f"-{text[:-1]}"
    sign = next((character for character in text if unicodedata.category(character) == "Sc"), "")
    if sign and (found := re.search(rf"(?:^|(?<=^[+-]))[A-Z]{{0,2}}[{sign}]\s?|\s?[{sign}]$", text)):
        return text[: found.start()] + text[found.end() :], found[0].strip()
    return text, ""


def read_numbers(values: pa.StringArray, type: pa.DataType, decimal: str, currency: str | None) -> pa.Array:
    """Raises ValueError unless every value is a number that `type` holds."""
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            return values.cast(type)
    spellings = pc.unique(shapes(values)).drop_null().to_pylist()
    for shape in spellings:
        bare, sign = _undress(shape)
        if not _PATTERNS[decimal].fullmatch(bare) or (currency and sign and sign != currency):
            raise ValueError(shape)
    plain = values
    for pattern, replacement in (*_TO_PLAIN, (rf"[^0-9eE{decimal}-]", "")):
        if pc.match_substring_regex(pa.array(spellings, pa.string()), pattern).true_count:
            plain = pc.replace_substring_regex(plain, pattern, replacement)
    plain = pc.replace_substring(plain, decimal, ".")
    if type == pa.int64():
        plain = pc.replace_substring_regex(plain, r"\.0*$", "")
    return plain.cast(type)
