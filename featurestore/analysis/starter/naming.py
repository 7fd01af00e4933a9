"""Names for proposed definitions, which can be mistaken neither for a column nor for each other's outputs."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, count

from featurestore.names import fold


class Names:
    """A feature is named `{stem}_{suffix}`, where the stem comes from its column and the suffix is one word."""

    def __init__(self, file: str, columns: Sequence[str]) -> None:
        folded = [*map(fold, columns)]
        self.source = _first_free(_stem(file, "data"), lambda name: any(c.startswith(f"{name}.") for c in folded))
        self.training_set = f"{self.source}_set"
        # A feature's outputs extend its name, so no other name may start with it.
        self._taken = {self.source, self.training_set}
        for name in (*folded, *map(_stem, columns)):
            self._taken.update(accumulate(name.split("_"), "{}_{}".format))

    def column(self, name: str) -> str:
        return f"{self.source}.{name}"

    def feature(self, column: str, suffix: str) -> str:
        self._taken.add(name := _first_free(f"{_stem(column)}_{suffix}", self._taken.__contains__))
        return name


def _stem(text: str, otherwise: str = "column") -> str:
    return re.sub(r"[\W_]+", "_", text.casefold())[:60].strip("_") or otherwise


def _first_free(name: str, is_taken: Callable[[str], bool]) -> str:
    if not is_taken(name):
        return name
    return next(numbered for number in count(2) if not is_taken(numbered := f"{name}{number}"))
