"""What a build's features were made from."""

import numpy as np
import pyarrow as pa

from featurestore.build.dataset import TrainingData
from featurestore.build.ranking.columns import reads
from featurestore.build.replay import replaying
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import DRAW, NUMERIC, Column, Fill
from featurestore.expr.plan import Plan
from featurestore.storage.backend import Backend
from featurestore.transforms.fitting import quietly


def origins(plan: Plan, names: list[str]) -> dict[str, Column]:
    """For each of some features or labels that is made from one column of numbers, the start of that chain."""

    def start(column: Column) -> Column:
        inputs = reads(plan, column)
        if inputs and isinstance(expr := plan.outputs[column.id][1].expr, Fill):
            inputs = expr.args[0].columns()
        numbers = [each for each in inputs if each.type in NUMERIC]
        return start(numbers[0]) if len(numbers) == 1 and numbers[0].id != DRAW.id else column

    columns = {name: each for name, each in {**plan.features, **plan.label}.items() if name in names}
    return {name: found for name, each in columns.items() if (found := start(each)).id != each.id}


def values_at(backend: Backend, data: TrainingData, columns: dict[str, Column], rows: pa.ChunkedArray) -> pa.Table:
    """Any columns of a build's plan, for the train rows at some positions in its source, which must be in order."""
    with replaying(backend, data.stored) as replay:
        chosen = np.zeros(replay.manifest.source_rows, bool)
        chosen[rows.to_numpy()] = True
        return pa.concat_tables(replay.compute(columns, chosen))


def fitted_loadings(plan: Plan) -> list[tuple[str, float, dict[str, float]]]:
    """Each component of each `pca`: its name, its share of the variance, and its loading on each input."""
    found = []
    for step in (step for step in plan.steps if step.transform == "pca"):
        inputs = [plan.name_of(arg.columns()[0].id) for arg in step.outputs[0].expr.args]
        components = zip(step.outputs, step.params["explained_variance_ratio"], step.params["loadings"], strict=True)
        found += [(output.name, share, dict(zip(inputs, each, strict=True))) for output, share, each in components]
    return found


def own_loadings(names: list[str], values: Floats, most: int) -> list[tuple[str, float, dict[str, float]]]:
    """As `fitted_loadings`, for the leading components of some standardized columns."""
    from sklearn.decomposition import PCA

    with quietly():
        pca = PCA(min(most, *values.shape), random_state=0).fit(values)
    components = enumerate(zip(pca.explained_variance_ratio_.tolist(), pca.components_.tolist(), strict=True), 1)
    return [(f"pc_{number}", share, dict(zip(names, each, strict=True))) for number, (share, each) in components]
