"""Balancing the classes of the train rows, by removing rows, copying them or making up new ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import ClusterCentroids, RandomUnderSampler
from sklearn.neighbors import NearestNeighbors

from featurestore import limits
from featurestore.build.ranking.columns import (
    MOST_CLASSES,
    Codes,
    codes,
    floats,
    follows_categories,
    is_flag,
    is_number,
    label_holds_classes,
)
from featurestore.definitions.training_set import Resample
from featurestore.errors import DataError, UnsuitableError, about, counted
from featurestore.expr.arrow import Floats
from featurestore.expr.plan import ROW, SPLIT, SYNTHETIC, Plan
from featurestore.transforms.fitting import quietly

_NEIGHBOURS = 5
# k-means compares every row with every centre in each of many rounds.
_ROUNDS = 100
# Coordinates compared in one piece of a search for neighbours: about a second's work at worst.
_WORK_AT_ONCE = 1_000_000_000
# The positions of the rows that stay, and the rows to add.
Change = tuple[Codes, list[pa.Table]]


def resample(settings: Resample, plan: Plan, table: pa.Table) -> pa.Table:
    """`table` with `_synthetic`. Rows that stay keep their order, and new ones follow the last train row."""
    table = table.add_column(table.column_names.index(ROW) + 1, SYNTHETIC, pa.repeat(False, table.num_rows))
    is_train = pc.equal(table[SPLIT].cast(pa.string()), "train").to_numpy()
    train, positions = table.filter(is_train), np.flatnonzero(is_train)
    with about("`resample`"):
        _check_label(plan, train)
    for method in settings.method:
        with about(f"`resample` by {method}"), quietly():
            stay, new = getattr(_Samplers(settings, plan, train), method)()
        # Real rows come first, so these are theirs.
        positions = positions[stay[stay < len(positions)]]
        train = pa.concat_tables([train.take(stay), *new])
    stays = ~is_train
    stays[positions] = True
    end = positions[-1] + 1 if len(positions) else np.flatnonzero(is_train)[-1] + 1
    return pa.concat_tables([table[:end].filter(stays[:end]), train[len(positions) :], table[end:].filter(stays[end:])])


def _check_label(plan: Plan, train: pa.Table) -> None:
    (name,) = plan.label
    if not label_holds_classes(plan, train[name]):
        raise UnsuitableError(
            f"it needs classes, but the label '{name}' is a quantity: it has fractions, times or over {MOST_CLASSES} "
            "values. Make classes of it with bin, or with ordinal if its numbers are codes."
        )
    if not codes(train[name]).any():
        raise DataError(f"every train row has the class {train[name][0].as_py()!r}, so there is nothing to balance.")


class _Neighbours(NearestNeighbors):  # type: ignore[misc]
    """A search in short pieces, because Python hears Ctrl-C only between calls to compiled code."""

    def kneighbors(self, X: Floats, return_distance: bool = False) -> Any:
        """The positions of each point's nearest neighbours. Distances are never returned."""
        search, size = super().kneighbors, max(_WORK_AT_ONCE // (self.n_samples_fit_ * self.n_features_in_), 256)
        return np.concatenate([search(X[at : at + size], return_distance=False) for at in range(0, len(X), size)])


class _Samplers:
    """The ways to resample. Each value of the setting `method` is the name of a method here."""

    def __init__(self, settings: Resample, plan: Plan, train: pa.Table) -> None:
        self._plan = plan
        self._train = train
        self._seed = settings.seed
        self._label = train[next(iter(plan.label))]
        self._classes = codes(self._label)
        self._all = np.arange(train.num_rows)
        self._sizes = sizes = np.bincount(self._classes).tolist()
        # Rounded first, because 0.29 * 100 is just under 29.
        floor = math.floor(round(max(sizes) * settings.ratio, 6))
        ceiling = math.floor(round(min(min(sizes) / settings.ratio, max(sizes)), 6))
        self._raised = {code: floor for code, size in enumerate(sizes) if size < floor}
        self._lowered = {code: ceiling for code, size in enumerate(sizes) if size > ceiling}

    def random_under(self) -> Change:
        sampler = RandomUnderSampler(sampling_strategy=self._lowered, random_state=self._seed)
        return np.sort(sampler.fit_resample(self._all[:, None], self._classes)[0][:, 0]), []

    def random_over(self) -> Change:
        self._refuse_growth(self._train.num_columns)
        sampler = RandomOverSampler(sampling_strategy=self._raised, random_state=self._seed)
        copies = sampler.fit_resample(self._all[:, None], self._classes)[0][len(self._all) :, 0]
        return self._all, [_marked(self._train.take(copies), [])]

    def tomek(self) -> Change:
        """Of two rows that are each other's nearest, the smallest class keeps its own, unless all are one size."""
        _refuse_pairs(len(self._all) ** 2, limits.RESAMPLE_PAIRS)
        larger = [code for code, size in enumerate(self._sizes) if size > min(self._sizes)]
        points = Points(self._plan, self._train).coordinates
        nearest = _Neighbours(n_neighbors=2).fit(points).kneighbors(points)[:, 1]
        is_linked = (nearest[nearest] == self._all) & (self._classes[nearest] != self._classes)
        stay = np.flatnonzero(~(is_linked & np.isin(self._classes, larger or self._classes)))
        if len(np.unique(self._classes[stay])) < len(self._sizes):
            raise DataError("it would remove every row of a class. Use another method.")
        return stay, []

    def smote(self) -> Change:
        if not self._raised:
            return self._all, []
        smallest = min(self._raised, key=self._sizes.__getitem__)
        if (size := self._sizes[smallest]) <= _NEIGHBOURS:
            name = self._label[int(np.argmax(self._classes == smallest))].as_py()
            raise DataError(
                f"class {name!r} has {counted(size, 'train row')}, but {_NEIGHBOURS + 1} are needed. "
                "Use random_over, or merge the class with another."
            )
        _refuse_pairs(sum(self._sizes[code] * goal for code, goal in self._raised.items()), limits.RESAMPLE_PAIRS)
        points = Points(self._plan, self._train)
        self._refuse_growth(points.coordinates.shape[1])
        search = _Neighbours(n_neighbors=_NEIGHBOURS + 1)  # A row is its own nearest.
        sampler = SMOTE(sampling_strategy=self._raised, k_neighbors=search, random_state=self._seed)
        found, classes = sampler.fit_resample(points.coordinates, self._classes)
        return self._all, self._made_up(points, found[len(self._all) :], classes[len(self._all) :], self._raised)

    def cluster_centroids(self) -> Change:
        pairs = sum(self._sizes[code] * goal for code, goal in self._lowered.items())
        _refuse_pairs(pairs, limits.RESAMPLE_PAIRS // _ROUNDS)
        points = Points(self._plan, self._train)
        sampler = ClusterCentroids(sampling_strategy=self._lowered, voting="soft", random_state=self._seed)
        found, classes = sampler.fit_resample(points.coordinates, self._classes)
        stay = np.flatnonzero(~np.isin(self._classes, list(self._lowered)))
        return stay, self._made_up(points, found, classes, self._lowered)

    def _made_up(self, points: Points, found: Floats, classes: Codes, changed: dict[int, int]) -> list[pa.Table]:
        rows = (points.rows_at(found[classes == code], np.flatnonzero(self._classes == code)) for code in changed)
        return [_marked(each, [ROW, *self._plan.keep]) for each in rows]

    def _refuse_growth(self, columns: int) -> None:
        refuse_size(sum(self._raised.get(code, size) for code, size in enumerate(self._sizes)), columns)


def _marked(rows: pa.Table, unknown: list[str]) -> pa.Table:
    changed = {name: pa.nulls(len(rows), rows[name].type) for name in unknown} | {SYNTHETIC: pa.repeat(True, len(rows))}
    return pa.table([changed.get(name, rows[name]) for name in rows.column_names], schema=rows.schema)


def _refuse_pairs(pairs: int, most: int) -> None:
    if pairs > most:
        raise DataError(
            f"it would compare {pairs:,} pairs of rows, past the limit of {most:,}. Use random_under or random_over."
        )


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
            nearest = _Neighbours(n_neighbors=1).fit(self.coordinates[among]).kneighbors(points)[:, 0]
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
