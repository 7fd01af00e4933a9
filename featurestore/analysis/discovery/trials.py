"""Computing candidates. Each is registered in a draft and goes through `fit` and `apply`, as in any set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.analysis.discovery.definitions import Candidate, with_inputs
from featurestore.analysis.examples import fit_on
from featurestore.analysis.recipe import Recipe
from featurestore.analysis.refits import TrainRows
from featurestore.build.apply import apply
from featurestore.build.fitting import Fold
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, floats, is_number, mean_ranks
from featurestore.build.register import register
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.objects import Feature, TrainingSet
from featurestore.engine.frame import Frame
from featurestore.errors import DataError, DefinitionError
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Column
from featurestore.storage.backend import Backend

# A candidate's values as ranks of one byte, by fold, column and row. A boosted tree sees no more than that of them.
Ranks = NDArray[np.uint8]
MISSING = 255


class Trials:
    """`searched` are the positions among `rows` that the search may see, and `folds` are positions among those."""

    def __init__(self, draft: Backend, rows: TrainRows, searched: Codes, folds: Sequence[Fold]) -> None:
        self._draft, self._rows, self._folds = draft, rows, folds
        self._raw, self._y = rows.raw.take(searched), rows.y.iloc[searched]
        self._settings = rows.recipe.versions[rows.recipe.key].settings
        # Why each candidate that could not be computed was refused.
        self.refused: dict[Candidate, str] = {}

    def register(self, candidates: Sequence[Candidate], settings: Mapping[str, Any]) -> Recipe:
        """A set with `settings`, which may name `candidates`."""
        features = [Feature(each.name, **each.settings) for each in with_inputs(candidates)]
        name = f"{self._rows.recipe.key.name[:100]}_trial"
        register(self._draft, [*features, TrainingSet(name, **settings)], "", (), dry_run=False, force=True)
        return replace(Recipe.find(self._draft, f"set:{name}"), built=self._rows.recipe.built)

    def compute(self, families: Sequence[Sequence[Candidate]]) -> dict[Candidate, Ranks]:
        """The values of all the families that are not refused, as one that leaks is."""
        candidates = [each for family in families for each in family]
        try:
            return dict(self._compute(candidates)) if candidates else {}
        except (DefinitionError, DataError) as error:
            if half := len(families) // 2:
                return self.compute(families[:half]) | self.compute(families[half:])
            self.refused |= dict.fromkeys(candidates, str(error))
            return {}

    def _compute(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Ranks]]:
        kept = {name: value for name, value in self._settings.items() if name not in ("select", "drop", "keep")}
        recipe = self.register(candidates, kept | {"features": [each.name for each in candidates]})
        with recipe.job() as job:
            job.review(SetLayout(job.graph, recipe.key))  # of the whole set, before parts of it are fitted
            if fixed := [each for each in candidates if not each.learns]:
                for candidate, values in zip(fixed, self._values(job, recipe, fixed, None), strict=True):
                    yield candidate, np.broadcast_to(ranks(values), (len(self._folds), *values.shape))
            if learning := [each for each in candidates if each.learns]:
                by_fold = [[*map(ranks, self._values(job, recipe, learning, fold))] for fold in self._folds]
                for candidate, *each in zip(learning, *by_fold, strict=True):
                    if len({one.shape for one in each}) == 1:  # a class can be too rare to be in every fold
                        yield candidate, np.stack(each)

    def _values(self, job: Job, recipe: Recipe, candidates: Sequence[Candidate], fold: Fold | None) -> Iterator[Floats]:
        """Each candidate's columns, fitted on a fold's first part or on all rows. Rows outside the fold get NaN."""
        layout, names = SetLayout(job.graph, recipe.key), tuple(each.name for each in candidates)
        layout.settings = layout.settings.model_copy(update={"choices": names})
        train = fold.train if fold else np.arange(len(self._y))
        fitted = fit_on(job, layout, Frame.of_table(self._raw.take(train)), self._y.iloc[train])
        outputs = [[column for _, column in layout.columns(fitted.binder, [name])] for name in names]
        columns: dict[str, Column] = {column.id: column for each in outputs for column in each}
        parts = [(train, fitted.local.train(columns.values()).collect(columns))]
        if fold:
            held_out = apply(job, fitted.plan, Frame.of_table(self._raw.take(fold.test)), independent=True)
            parts.append((fold.test, held_out.rows(columns.values()).collect(columns)))
        for each in outputs:
            values = np.full((len(each), len(self._y)), np.nan)
            for rows, table in parts:
                values[:, rows] = [_numbers(table[column.id]) for column in each]
            yield values


def _numbers(values: pa.ChunkedArray) -> Floats:
    return floats(values) if is_number(values) else np.full(len(values), np.nan)


def ranks(columns: Floats) -> Ranks:
    """Each value's rank within its column, scaled to lie below `MISSING`. Equal values share their middle rank."""
    result = np.full(columns.shape, MISSING, np.uint8)
    for values, ranked in zip(columns, result, strict=True):
        known = ~np.isnan(values)
        ranked[known] = (mean_ranks(values[known]) - 0.5) * MISSING / max(known.sum(), 1)
    return result
