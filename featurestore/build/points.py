"""Rows as points that have distances between them, and made-up points as valid rows."""

import numpy as np
import pyarrow as pa
from sklearn.neighbors import NearestNeighbors

from featurestore import limits
from featurestore.build.ranking.arrays import Codes, codes, floats
from featurestore.build.ranking.kinds import follows_categories, is_flag, is_number
from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr.arrays import Floats
from featurestore.expr.plan import Plan

_LARGEST_INTEGER = np.nextafter(2.0**63, 0)
_LARGEST_COORDINATE = 1e150  # its square must be a number


class Points:
    """Numbers are coordinates as they stand. Text has a coordinate for each category, and so do codes with NULLs."""

    def __init__(self, plan: Plan, rows: pa.Table) -> None:
        self._rows = rows
        # Where each quantity is among the coordinates. Only these can take a value between two rows'.
        self._quantities: dict[str, int] = {}
        columns: list[Floats | Codes] = []
        starts = [0]
        for name, column in plan.features.items():
            values = rows[name]
            if column.type in ("date", "timestamp"):
                raise UnsuitableError(f"'{name}' holds times. Take numbers from it with date_parts, or `keep` it.")
            if not follows_categories(plan, column) and not is_flag(values):
                _refuse_gaps(name, values)
                self._quantities[name] = starts[-1]
            as_numbers = is_number(values) and not values.null_count
            columns.append(_numbers(name, values) if as_numbers else _categories(name, values))
            starts.append(starts[-1] + (1 if as_numbers else int(columns[-1].max()) + 1))
        refuse_size(rows.num_rows, starts[-1])
        self.coordinates = np.zeros((rows.num_rows, starts[-1]))
        for start, each in zip(starts, columns, strict=False):
            if each.dtype.kind == "f":
                self.coordinates[:, start] = each
            else:
                self.coordinates[np.arange(len(each)), start + each.astype(np.intp)] = 1

    def rows_at(self, points: Floats, among: Codes) -> pa.Table:
        """A row for each point. All but its quantities come from one real row, the nearest of those at `among`.

        So a one-hot group has one 1, and the encodings of a category agree with each other.
        """
        nearest = np.zeros(len(points), np.int64)
        if len(self._quantities) < self.coordinates.shape[1]:
            nearest = NearestNeighbors(n_neighbors=1).fit(self.coordinates[among]).kneighbors(points)[1][:, 0]
        rows = self._rows.take(among[nearest])
        for name, place in self._quantities.items():
            values, position = points[:, place], rows.schema.get_field_index(name)
            if pa.types.is_integer(rows[name].type):
                values = np.clip(np.rint(values), -_LARGEST_INTEGER, _LARGEST_INTEGER).astype(np.int64)
            rows = rows.set_column(position, rows.field(position), pa.array(values, rows[name].type))
        return rows


def refuse_size(rows: int, columns: int) -> None:
    if rows * columns > limits.RESAMPLE_VALUES:
        raise DataError(
            f"{rows:,} train rows of {counted(columns, 'column')} are past the limit of {limits.RESAMPLE_VALUES:,} "
            "values. Use random_under, or lower `ratio`."
        )


def _refuse_gaps(name: str, values: pa.ChunkedArray) -> None:
    if values.null_count:
        raise DataError(
            f"'{name}' is NULL in {counted(values.null_count, 'train row')}, so their distances are unknown. "
            "Impute it, set `drop: {missing: true}`, or use random_over or random_under."
        )


def _numbers(name: str, values: pa.ChunkedArray) -> Floats:
    if np.abs(found := floats(values)).max() > _LARGEST_COORDINATE:
        raise DataError(f"'{name}' has values too large to measure distances by. Scale it first.")
    return found


def _categories(name: str, values: pa.ChunkedArray) -> Codes:
    if (found := codes(values)).max() >= limits.FEATURE_COLUMNS:
        raise DataError(
            f"'{name}' has {found.max() + 1:,} categories, past the limit of {limits.FEATURE_COLUMNS:,}. "
            "Use target_encode or rare on it, or `keep` it."
        )
    return found
