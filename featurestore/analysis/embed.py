"""`embed`: each train row as a point on a plane, near the rows that it is like."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from featurestore import limits
from featurestore.analysis.result import Analysis, FilePath, one_of, sample_note, within
from featurestore.analysis.stream import Stream
from featurestore.build.dataset import TrainingData
from featurestore.build.ranking.columns import (
    codes,
    floats,
    is_number,
    label_holds_classes,
    matrix,
    plain,
    standardized,
)
from featurestore.engine.tables import output_path, write_file
from featurestore.errors import (
    DataError,
    DefinitionError,
    UnsuitableError,
    about,
    counted,
    listed,
    missing_package,
)
from featurestore.expr.arrow import Floats
from featurestore.expr.plan import ROW
from featurestore.storage.manifest import Manifest
from featurestore.threads import ThreadBudget
from featurestore.transforms.fitting import quietly

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMES = {"tsne": "t-SNE", "umap": "UMAP"}
_LIBRARIES = {"tsne": "scikit-learn", "umap": "umap-learn"}
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class Embedding:
    method: str
    perplexity: float | None
    neighbors: int | None
    standardize: bool
    sample: int
    seed: int

    def __post_init__(self) -> None:
        one_of("method", self.method, _NAMES)
        if (self.neighbors if self.method == "tsne" else self.perplexity) is not None:
            raise DefinitionError("`perplexity` applies to the method tsne, and `neighbors` to umap.")
        within("sample", self.sample, _FEWEST_ROWS, limits.EMBEDDED_ROWS)
        within("seed", self.seed, 0, 2**32 - 1)
        if self.method == "umap" and not find_spec("umap"):
            raise missing_package("UMAP", "umap-learn")

    def reach(self, rows: int) -> dict[str, Any]:
        """The setting that says how many rows count as near. Its default shrinks to suit a small set."""
        name, given, least, usual = (
            ("perplexity", self.perplexity, 1, min(30, (rows - 1) / 3))
            if self.method == "tsne"
            else ("neighbors", self.neighbors, 2, min(15, rows - 1))
        )
        with about(f"with {counted(rows, 'row')}"):
            within(name, value := usual if given is None else given, least, rows - 1)
        return {name: value}


def embed(data: TrainingData, embedding: Embedding, output: FilePath | None, threads: int) -> Analysis:
    if output and Path(output).suffix.lower() != ".parquet":
        raise DataError(f"end the name '{Path(output).name}' with .parquet: no other format can hold the lineage.")
    target, manifest, method = output and output_path(output), data.stored.manifest, embedding.method
    axes, train = [f"{method}_1", f"{method}_2"], Stream.of_train(data)
    before = [ROW, *manifest.names("keep")]
    with ThreadBudget(threads) as budget:
        rows = train.sample([*before, *data.features, *data.labels], embedding.sample, embedding.seed, budget=budget)
    notes = sample_note(len(rows), train.count, seed=embedding.seed)
    with about(f"set {manifest.set}"):
        if clash := set(axes) & {*before, *data.labels}:
            raise DefinitionError(f"its column '{min(clash)}' has the name of a coordinate. Give it another.")
        rows, columns = _usable(rows, data.features, notes)
        settings = {name: value for name, value in vars(embedding).items() if value is not None}
        settings |= embedding.reach(len(rows))
    values = matrix(rows.select(columns))
    points = _place(standardized(values) if embedding.standardize else values, settings)
    table = pa.table(
        {name: rows[name] for name in before}
        | dict(zip(axes, points.T, strict=True))
        | {name: rows[name] for name in data.labels},
        metadata={"featurestore": json.dumps(_lineage(manifest, columns, settings))},
    )
    if target:
        write_file([table], target)
    return Analysis(
        name=f"embed_{method}",
        title=f"{_NAMES[method]} of {manifest.set}: {len(rows):,} train rows, {counted(len(columns), 'column')}",
        arrow=table,
        settings=settings,
        summary={"rows": len(rows), "columns": columns},
        builds=[data.build],
        draw=partial(_draw, data, table, axes),
        notes=notes,
    )


def _usable(rows: pa.Table, features: list[str], notes: list[str]) -> tuple[pa.Table, list[str]]:
    """The rows and columns that have distances. What is left out is added to `notes`."""
    columns = [name for name in features if is_number(rows[name])]
    if not columns:
        raise UnsuitableError("none of its features holds numbers. Encode them, with one_hot for example.")
    if others := [name for name in features if not is_number(rows[name])]:
        notes.append(f"Columns that hold no numbers are left out: {listed(others)}.")
    complete = rows
    if gapped := [name for name in columns if rows[name].null_count]:
        complete = rows.filter(~np.isnan(matrix(rows.select(gapped))).any(axis=1))
        notes.append(f"Left out for a NULL in {listed(gapped)}: {counted(len(rows) - len(complete), 'row')}.")
    if len(complete) < _FEWEST_ROWS:
        raise DataError(f"train has {counted(len(complete), 'row')} with no NULL, but {_FEWEST_ROWS} are needed.")
    if not any(np.ptp(floats(complete[name])) for name in columns):
        raise DataError("every train row has the same features, so there is nothing to lay out.")
    return complete, columns


def _place(values: Floats, settings: dict[str, Any]) -> Floats:
    if settings["method"] == "umap":
        estimator = import_module("umap").UMAP(
            n_neighbors=settings["neighbors"], random_state=settings["seed"], n_jobs=1
        )
    else:
        from sklearn.manifold import TSNE

        start = "pca" if values.shape[1] > 1 else "random"
        estimator = TSNE(perplexity=settings["perplexity"], init=start, random_state=settings["seed"])
    with quietly():
        return np.asarray(estimator.fit_transform(values), np.float64)


def _lineage(manifest: Manifest, columns: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    library = _LIBRARIES[settings["method"]]
    return {
        "build": manifest.id,
        "set": manifest.set.model_dump(),
        "features": [pin.model_dump() for pin in manifest.features],
        "sources": [read.source.model_dump() | {"snapshot": read.snapshot.id} for read in manifest.sources.values()],
        "columns": columns,
        "settings": settings,
        "libraries": {library: version(library)},
    }


def _draw(data: TrainingData, table: pa.Table, names: list[str], figure: Figure) -> None:
    from matplotlib.lines import Line2D

    from featurestore.analysis.drawing import BLUE, COLOURS, first, short

    figure.set_size_inches(7.5, 6)
    axes, (x, y) = figure.add_subplot(xlabel=names[0], ylabel=names[1]), matrix(table.select(names)).T
    dots: dict[str, Any] = {"s": np.clip(12_000 / len(x), 3, 36), "linewidths": 0, "alpha": 0.85}
    label = data.labels[0] if len(data.labels) == 1 else None
    if label and label_holds_classes(data.stored.plan, table[label]):
        classes, values = codes(table[label]), plain(table[label])
        # The commonest are drawn first, so that the rare lie on top.
        by_size = np.argsort(-np.bincount(classes), kind="stable").tolist()
        named = first(figure, by_size, 3 * len(COLOURS), "classes")
        rest = ~np.isin(classes, named)
        axes.scatter(x[rest], y[rest], color="#DDDDDD", **dots)
        keys = {}
        for place, code in enumerate(named):
            look: dict[str, Any] = {"color": COLOURS[place % len(COLOURS)], "marker": "o^s"[place // len(COLOURS)]}
            axes.scatter(x[classes == code], y[classes == code], **look, **dots)
            keys[code] = Line2D([], [], linestyle="", **look)
        texts = [short(values[int(np.argmax(classes == code))].as_py(), 24) for code in sorted(keys)]
        handles = [keys[code] for code in sorted(keys)]
        axes.legend(handles, texts, title=short(label), loc="center left", bbox_to_anchor=(1, 0.5))
    elif label and is_number(table[label]):
        figure.colorbar(axes.scatter(x, y, c=floats(table[label]), **dots), label=short(label), shrink=0.8)
    else:
        axes.scatter(x, y, color=BLUE, **dots)
    axes.set_aspect("equal", "datalim")
