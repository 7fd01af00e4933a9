"""Lengths of time, as people write them: `90s`, `15m`, `12h`, `7d`, `2w`."""

import re

from featurestore.errors import DefinitionError

_MICROSECONDS = {"s": 10**6, "m": 60 * 10**6, "h": 3_600 * 10**6, "d": 86_400 * 10**6, "w": 7 * 86_400 * 10**6}
_LONGEST = 1_000 * 365 * _MICROSECONDS["d"]


def microseconds(text: str) -> int:
    """The length of a duration. A day is 24 hours."""
    match = re.fullmatch(r"([0-9]{1,12})([smhdw])", text)
    if not match or (length := int(match[1]) * _MICROSECONDS[match[2]]) > _LONGEST:
        raise DefinitionError(
            f"'{text}' is not a duration. Write a whole number and s, m (minutes), h, d or w, such as 7d, "
            "up to 1,000 years."
        )
    return length
