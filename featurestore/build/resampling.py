"""A set's `resample`: balancing the classes of the train rows with imbalanced-learn."""

import math
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import ClusterCentroids, RandomUnderSampler, TomekLinks

from featurestore import limits
from featurestore.build.points import Points, refuse_size
from featurestore.build.ranking.arrays import Codes, codes
from featurestore.build.ranking.kinds import MOST_CLASSES, label_holds_classes
from featurestore.definitions.training_set import Resample
from featurestore.errors import DataError, UnsuitableError, about, counted
from featurestore.expr.arrays import Floats
from featurestore.expr.plan import Plan
from featurestore.storage.manifest import ROW, SPLIT, SYNTHETIC

_NEIGHBOURS = 5
# k-means compares every row with every centre in each of many rounds.
_ROUNDS = 100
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
        with about(f"`resample` by {method}"), warnings.catch_warnings(action="ignore"):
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


class _Samplers:
    """A method for each of the setting's."""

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
        sampler = TomekLinks(sampling_strategy=larger or "all")
        sampler.fit_resample(Points(self._plan, self._train).coordinates, self._classes)
        if len(np.unique(self._classes[sampler.sample_indices_])) < len(self._sizes):
            raise DataError("it would remove every row of a class. Use another method.")
        return sampler.sample_indices_, []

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
        sampler = SMOTE(sampling_strategy=self._raised, k_neighbors=_NEIGHBOURS, random_state=self._seed)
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
