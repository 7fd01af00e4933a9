"""How several tables fit together: which holds the set's rows, and the keys and times that join the others to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from featurestore.analysis.starter.measures import FEW_CATEGORIES, MeasuredFile, Measures, is_code
from featurestore.expr import TEMPORAL
from featurestore.names import fold


@dataclass(frozen=True)
class Join:
    """A table's `key` matches `row_key` in the set's rows."""

    key: Measures
    row_key: Measures

    @property
    def repeats(self) -> bool:
        """Whether one of the set's rows can match several, as a customer matches their orders."""
        return self.key.distinct < self.key.known


@dataclass
class Table:
    """A measured file under its name as a source. `relate` fills in the rest."""

    source: str
    found: MeasuredFile
    key: Measures | None = None
    time: Measures | None = None
    join: Join | None = None
    # Why it gives no features, if it gives none.
    unused: str | None = None

    @property
    def columns(self) -> list[Measures]:
        return self.found.columns

    def reference(self, column: Measures) -> str:
        return f"{self.source}.{column.name}"


def relate(main: Table, others: Sequence[Table]) -> None:
    """Propose each table's key and time. A table is left unused wherever joining it could show a row its future."""
    row_time = _time_of(main)
    for table in others:
        if {fold(column.name) for column in table.columns} <= {fold(column.name) for column in main.columns}:
            table.unused = f"it looks like more rows of {main.source}. Give it to `transform`."
        elif not (join := max(_joins(main, table), key=_likelihood, default=None)):
            table.unused = f"no column of it looks like a key that {main.source} has too."
        elif join.repeats and bool(time := _time_of(table)) != bool(row_time):
            timeless = main if time else table
            table.unused = f"{timeless.source} has no time, so nothing says which rows of {table.source} came first."
        else:
            table.join, table.key, table.time = join, join.key, _time_of(table) if join.repeats else None
    if any(table.time for table in others):
        main.time = row_time
    if len(row_keys := {table.join.row_key.name: table.join.row_key for table in others if table.join}) == 1:
        (main.key,) = row_keys.values()


def _time_of(table: Table) -> Measures | None:
    """Of the times that every row has, the latest: a row cannot have been known before that."""
    times = [each for each in table.columns if each.type in TEMPORAL and not each.gaps and each.distinct > 1]
    times = [each for each in times if each is not table.found.label]
    return max(times, key=lambda each: each.greatest.isoformat(), default=None)


def _joins(main: Table, table: Table) -> Iterator[Join]:
    """The pairs of columns that could match: by one name, or as `id` in `customers` matches `customer_id`."""

    def names(column: Measures, of: Table) -> set[str]:
        if (name := fold(column.name)) != "id":
            return {name}
        return {f"{stem}{gap}id" for stem in (of.source, of.source.removesuffix("s")) for gap in ("_", "")}

    for key in table.columns:
        is_key = is_code(key) or key.distinct == key.known or (key.type == "string" and key.distinct > FEW_CATEGORIES)
        if not is_key or key.type not in ("int", "string") or key.doubt or not key.known:
            continue
        for row_key in main.columns:
            is_alike = row_key.type == key.type and not row_key.doubt and row_key is not main.found.label
            # Two tables that each number their own rows as `id` have only that name in common.
            is_one_to_one = fold(key.name) == fold(row_key.name) and key.distinct == key.known == row_key.distinct
            if is_alike and (names(key, table) & names(row_key, main) or is_one_to_one):
                yield Join(key, row_key)


def _likelihood(join: Join) -> tuple[bool, bool, int]:
    return is_code(join.key), "id" not in {fold(join.key.name)} & {fold(join.row_key.name)}, join.key.distinct
