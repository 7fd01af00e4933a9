"""`profile`: what the columns of a build's train rows, or of a source, look like."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from featurestore import limits
from featurestore.analysis import statistics
from featurestore.analysis.result import Analysis, one_of, sample_note, table_of
from featurestore.analysis.stream import Stream
from featurestore.build.dataset import TrainingData
from featurestore.build.job import Job, start_job
from featurestore.build.ranking.columns import (
    correlations,
    holds_classes,
    is_discrete,
    is_flag,
    is_number,
    matrix,
    reads,
    standardized,
)
from featurestore.build.replay import replaying
from featurestore.definitions.version import Version
from featurestore.errors import DataError, UnsuitableError, about, counted
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import DRAW, NUMERIC, Column, Fill
from featurestore.expr.plan import ROW, Plan
from featurestore.names import ColumnNames
from featurestore.storage.backend import Backend
from featurestore.transforms.fitting import quietly

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VIEWS = {
    "distributions": "Distributions",
    "transforms": "Features before and after their transforms",
    "boxes": "Box plots",
    "qq": "Normal Q-Q plots",
    "missing": "Missing values",
    "classes": "Class balance",
    "correlation": "Correlations",
    "loadings": "PCA loadings",
}
_SAMPLE_ROWS = 200_000
_MOST_CLASSES = 100
_MOST_COMPONENTS = 10
# A view's table, and how to draw it. The module that draws is passed in, as it is slow to import.
View = tuple[pa.Table, Callable[[Any, "Figure"], None]]
# A principal component's name, its share of the variance, and its loading on each input.
Component = tuple[str, float, dict[str, float]]


def find_source(backend: Backend, reference: str) -> Version | None:
    """The source that a reference stands for. None if it is a build or a set, even one that shares a source's name."""
    if backend.registry.builds.get(reference):
        return None
    found = {version.key.kind: version for version in backend.registry.versions.matching(reference)}
    if found.keys() == {"feature"}:
        raise UnsuitableError(f"'{reference}' is a feature, which has values only in a set. Profile a set that has it.")
    return None if "set" in found else found["source"]


def profile(
    backend: Backend, subject: TrainingData | Version, view: str, columns: Sequence[str], label: str | None
) -> Analysis:
    """`subject` is a build, or a version of a source."""
    one_of("view", view, VIEWS)
    with start_job(backend) as job:
        if isinstance(subject, Version):
            job.load([subject.key])
            data, what, every = None, f"source {subject}", list(job.snapshot_of(subject.key).columns)
            stream, known = Stream.of_source(job, subject.key), ColumnNames(every, "it")
            job.keep_ingests()
        else:
            data, what, every = subject, f"set {subject.stored.manifest.set}", [*subject.features, *subject.labels]
            stream, known = Stream.of_train(data), ColumnNames([*every, *data.stored.manifest.names("keep")], "it")
            label = label or (data.labels[0] if len(data.labels) == 1 else None)
        with about(what):
            if not stream.count:
                raise DataError("it has no rows.")
            names = list(dict.fromkeys(map(known.find, columns))) or every
            found = _Profile(job, data, stream, names, label and known.find(label))
            table, draw = getattr(found, view)()
            summary = found.summary()

    def draw_view(figure: Figure) -> None:
        from featurestore.analysis import drawing

        draw(drawing, figure)

    noun = "row" if not data else "train row" if stream.count == data.rows["train"] else "real train row"
    sampled = "Medians, the bounds of outliers, correlations and pictures of values rest"
    return Analysis(
        name=f"profile_{view}",
        title=f"{VIEWS[view]}: {what}, {counted(stream.count, noun)}",
        arrow=table,
        settings={"view": view, "columns": list(columns), "label": label},
        summary=summary,
        builds=[data.build] if data else [],
        draw=draw_view,
        notes=sample_note(len(found.sample), stream.count, sampled),
    )


@dataclass
class _Profile:
    """The columns `names` of some rows, with a method for each of the `VIEWS`."""

    job: Job
    data: TrainingData | None
    stream: Stream
    names: list[str]
    label: str | None

    @cached_property
    def sample(self) -> pa.Table:
        extra = [*([self.label] if self.label else []), *([ROW] if self.data else [])]
        return self.stream.sample([*self.names, *extra], _SAMPLE_ROWS, budget=self.job.resources.budget)

    def summary(self) -> dict[str, Any]:
        duplicates = statistics.count_duplicates(self.stream, self.sample.select(self.names), self.job.resources)
        return {"rows": self.stream.count, "duplicates": duplicates, "classes": self._class_sizes}

    def distributions(self) -> View:
        return self._described(), lambda drawing, figure: drawing.distributions(
            figure, self.sample, self.names, self.label
        )

    def transforms(self) -> View:
        if not self.data:
            raise UnsuitableError("a source has no transforms. Profile a set instead.")
        plan = self.data.stored.plan
        if not (columns := _origins(plan, self.names)):
            raise UnsuitableError("none of these columns is a transform of one column of numbers. Use another view.")
        with replaying(self.job.backend, self.data.stored) as replay:
            chosen = np.zeros(replay.manifest.source_rows, bool)
            chosen[self.sample[ROW].to_numpy()] = True
            before = pa.concat_tables(replay.compute(columns, chosen))
        pairs = [((plan.name_of(each.id), before[name]), (name, self.sample[name])) for name, each in columns.items()]
        rows = [
            {"feature": pair[1][0], "stage": stage} | self._describe_sample(name, values)
            for pair in pairs
            for stage, (name, values) in zip(("before", "after"), pair, strict=True)
        ]
        return table_of(rows), lambda drawing, figure: drawing.transforms(figure, self.sample, pairs, self.label)

    def boxes(self) -> View:
        by = self.label if self._class_sizes else None
        names = [name for name in self._numbers(shaped=True) if name != by] or self._numbers()
        return self._described(), lambda drawing, figure: drawing.boxes(
            figure, self.sample, names, self.label, bool(by)
        )

    def qq(self) -> View:
        names = self._numbers(shaped=True)
        return self._described(), lambda drawing, figure: drawing.qq(figure, self.sample, names, self.label)

    def missing(self) -> View:
        table = self._described()
        gaps = dict(zip(self.names, table["missing"].to_pylist(), strict=True))
        return table, lambda drawing, figure: drawing.missing(figure, gaps, self.stream.count)

    def classes(self) -> View:
        if not self._class_sizes:
            found = f"'{self.label}' is a quantity" if self.label else "it has no label of one column"
            raise UnsuitableError(f"class balance needs classes, but {found}. Name a column of them as `label`.")
        rows = [{"class": name, "rows": n, "share": n / self.stream.count} for name, n in self._class_sizes.items()]
        if self.data and "resample" in self.data.result.row_changes:
            every = self._count_classes(Stream.of_train(self.data, synthetic=True))
            real = self._class_sizes
            rows = [
                {"class": name, "rows": n, "share": n / self.data.rows["train"], "synthetic": n - real.get(name, 0)}
                for name, n in every.items()
            ]
        return table_of(rows), lambda drawing, figure: drawing.classes(figure, rows, self.label)

    def correlation(self) -> View:
        names = self._correlated(self._numbers())
        values = correlations(matrix(self.sample.select(names)))
        cells = [pa.array(each, mask=np.isnan(each)) for each in values]
        table = pa.table([names, *cells], names=["_column" if "column" in names else "column", *names])
        return table, lambda drawing, figure: drawing.correlation(figure, self.sample, values, names, self.label)

    def loadings(self) -> View:
        components = _fitted_loadings(self.data.stored.plan) if self.data else []
        if not components:
            names = self._correlated([name for name in self._numbers() if name != self.label])
            if not (values := standardized(matrix(self.sample.select(names)))).any():
                raise DataError("no column of numbers varies, so there are no components.")
            components = _own_loadings(names, values, _MOST_COMPONENTS)
        rows = [
            {"component": name, "variance_share": share, "input": input, "loading": loading}
            for name, share, loadings in components
            for input, loading in loadings.items()
        ]
        return table_of(rows), lambda drawing, figure: drawing.loadings(figure, components)

    def _described(self) -> pa.Table:
        return table_of(statistics.describe(self.stream, self.sample, self.names, self.job.resources))

    def _describe_sample(self, name: str, values: pa.ChunkedArray) -> dict[str, Any]:
        table = pa.table({name: values})
        return statistics.describe(Stream.of_table(table), table, [name], self.job.resources)[0]

    def _numbers(self, *, shaped: bool = False) -> list[str]:
        """The columns of numbers. `shaped` leaves out flags, unless there is nothing else."""
        if not (names := [name for name in self.names if is_number(self.sample[name])]):
            raise UnsuitableError("this view needs numbers, but none of the columns holds any.")
        return [name for name in names if not shaped or not is_flag(self.sample[name])] or names

    def _correlated(self, names: list[str]) -> list[str]:
        if len(names) > limits.CORRELATED_COLUMNS:
            raise DataError(f"{len(names):,} columns are past the limit of {limits.CORRELATED_COLUMNS:,}. Name fewer.")
        return names

    @cached_property
    def _class_sizes(self) -> dict[str | None, int]:
        has_classes = self.label and (holds_classes(self.sample[self.label]) or self._label_is_codes())
        return self._count_classes(self.stream) if has_classes else {}

    def _label_is_codes(self) -> bool:
        """Whether the plan makes the label of codes. Loading the plan takes a while if there are many features."""
        if not self.data or self.label not in self.data.labels:
            return False
        return is_discrete(self.data.stored.plan, self.data.stored.plan.label[self.label])

    def _count_classes(self, stream: Stream) -> dict[str | None, int]:
        return statistics.count_values(stream, self.sample.field(self.label), _MOST_CLASSES, self.job.resources)


def _origins(plan: Plan, names: list[str]) -> dict[str, Column]:
    """For each of some features or labels that is made from one column of numbers, the start of that chain."""

    def start(column: Column) -> Column:
        inputs = reads(plan, column)
        if inputs and isinstance(expr := plan.outputs[column.id][1].expr, Fill):
            inputs = expr.args[0].columns()
        numbers = [each for each in inputs if each.type in NUMERIC]
        return start(numbers[0]) if len(numbers) == 1 and numbers[0].id != DRAW.id else column

    columns = {name: each for name, each in {**plan.features, **plan.label}.items() if name in names}
    return {name: found for name, each in columns.items() if (found := start(each)).id != each.id}


def _fitted_loadings(plan: Plan) -> list[Component]:
    """Each component of each `pca` in a plan."""
    found = []
    for step in (step for step in plan.steps if step.transform == "pca"):
        inputs = [plan.name_of(arg.columns()[0].id) for arg in step.outputs[0].expr.args]
        components = zip(step.outputs, step.params["explained_variance_ratio"], step.params["loadings"], strict=True)
        found += [(output.name, share, dict(zip(inputs, each, strict=True))) for output, share, each in components]
    return found


def _own_loadings(names: list[str], values: Floats, most: int) -> list[Component]:
    """As `_fitted_loadings`, for the leading components of some standardized columns."""
    from sklearn.decomposition import PCA

    with quietly():
        pca = PCA(min(most, *values.shape), random_state=0).fit(values)
    components = enumerate(zip(pca.explained_variance_ratio_.tolist(), pca.components_.tolist(), strict=True), 1)
    return [(f"pc_{number}", share, dict(zip(names, each, strict=True))) for number, (share, each) in components]
