"""How a name that a user wrote is matched to a column."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from featurestore.errors import DataError, listed, suggest


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return name.strip().casefold()


class ColumnNames:
    """The columns of a table, found whatever their letter case or surrounding spaces."""

    def __init__(self, names: Iterable[str], table: str) -> None:
        self._table = table
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._spellings[fold(name)].append(name)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._spellings

    def __iter__(self) -> Iterator[str]:
        return (spelling for spellings in self._spellings.values() for spelling in spellings)

    def find(self, name: str) -> str:
        """The table's own spelling of `name`. Among columns that differ only by case, it must be exact."""
        spellings = self._spellings.get(fold(name), [])
        if len(spellings) == 1:
            return spellings[0]
        if spellings.count(name) == 1:
            return name
        if spellings:
            found = listed(map(repr, spellings))
            raise DataError(f"'{name}' could be any of the columns {found} of {self._table}. Spell one exactly.")
        raise DataError(f"{self._table} has no column '{name}'.{suggest(name, self)}")

    def has_twin(self, name: str) -> bool:
        """Whether several columns differ from `name` only by case or spaces."""
        return len(self._spellings.get(fold(name), ())) > 1
