"""Looking at training sets, and refitting their features in scikit-learn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from featurestore.store.area import Area, Reference, as_text

if TYPE_CHECKING:
    from featurestore.analysis.result import Analysis, FilePath
    from featurestore.analysis.transformer import SetTransformer
    from featurestore.build.dataset import TrainingData


class Analysing(Area):
    """Each analysis takes a set, which is built first if need be, or a build, and reads its real train rows.

    It saves its figure at `plot`, if that is given, and is logged to the build's MLflow run.
    """

    if TYPE_CHECKING:

        def fetch(self, reference: Reference) -> TrainingData: ...

    def profile(
        self,
        reference: Reference,
        view: str = "distributions",
        *,
        columns: str | Sequence[str] = (),
        label: str | None = None,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Describe the columns of a set, a build or a source. `label` names a column of classes to group by.

        `view` is distributions, transforms, boxes, qq, missing, classes, correlation or loadings.
        """
        from featurestore.analysis.profile import find_source, profile
        from featurestore.analysis.result import published

        def run() -> Analysis:
            subject = find_source(self._backend, as_text(reference)) or self.fetch(reference)
            return profile(self._backend, subject, view, [columns] if isinstance(columns, str) else columns, label)

        return published(self._backend, plot, run)

    def rank(self, reference: Reference, method: str = "mutual_info", *, plot: FilePath | None = None) -> Analysis:
        """Score each feature column, best first, by any method that a set's `select` takes."""
        from featurestore.analysis.rank import rank
        from featurestore.analysis.result import published

        threads = self._backend.settings.threads
        return published(self._backend, plot, lambda: rank(self.fetch(reference), method, threads))

    def compare(
        self,
        *references: Reference | Iterable[Reference],
        model: Any = "linear",
        k: int | Iterable[int] = (),
        folds: int = 5,
        shuffle: bool = True,
        metric: str | None = None,
        sample: int = 100_000,
        seed: int = 0,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Cross-validate one model on several sets, refitting their features inside each fold.

        `model` is linear, knn (with one `k` or several), tree, forest, boosting or a scikit-learn estimator.
        `metric` names a scikit-learn scorer: by default accuracy for classes, and r2 for a quantity.
        """
        from featurestore.analysis.compare import Scoring, compare
        from featurestore.analysis.result import published

        scoring = Scoring(
            model, [*map(int, k if isinstance(k, Iterable) else [k])], folds, shuffle, metric, sample, seed
        )
        names = [
            name
            for given in references
            for name in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
        ]
        return published(self._backend, plot, lambda: compare(self._backend, [*map(self.fetch, names)], scoring))

    def embed(
        self,
        reference: Reference,
        method: str = "tsne",
        *,
        perplexity: float | None = None,
        neighbors: int | None = None,
        standardize: bool = True,
        sample: int = 5_000,
        seed: int = 0,
        output: FilePath | None = None,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Lay train rows out on a plane by tsne or umap. `output` is a Parquet file, which gets their lineage too."""
        from featurestore.analysis.embed import Embedding, embed
        from featurestore.analysis.result import published

        self._check_output(output)
        embedding = Embedding(method, perplexity, neighbors, standardize, sample, seed)
        threads = self._backend.settings.threads
        return published(self._backend, plot, lambda: embed(self.fetch(reference), embedding, output, threads))

    def transformer(self, reference: Reference) -> SetTransformer:
        """A scikit-learn transformer that fits a set's features on whatever it is given. Its `xy` gives raw rows.

        History comes from today's sources or, if `reference` is a build, from that build's snapshots.
        """
        from featurestore.analysis.recipe import Recipe
        from featurestore.analysis.transformer import SetTransformer

        return SetTransformer(Recipe.find(self._backend, as_text(reference)))
