"""What new rows hold that a build's rows did not: unseen categories, and NULLs where there were none."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.model_frames import Levels
from featurestore.errors import counted, listed
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.nodes import Column, Expr, Lookup, bottom_up
from featurestore.expr.plan import Plan, upstream
from featurestore.expr.values import as_type
from featurestore.storage.build import Build

_EXAMPLES = 3

log = logging.getLogger("featurestore")


class Surprises:
    """Counts them in batches of new rows as those go by. A batch holds the features, and the `inputs` by id."""

    def __init__(self, build: Build, levels: Levels) -> None:
        self._plan = plan = build.plan.for_new_rows
        self._complete = [each.name for each in build.manifest.columns if each.role == "feature" and not each.nulls]
        texts = [(plan.features[name], pa.array(values, pa.string())) for name, values in levels.items()]
        categories = [*_encoded_categories(plan), *texts]
        self.inputs = {column.id: column for column, _ in categories}
        self._known = {column.id: known for column, known in categories}
        self._nulls, self._unseen = Counter[str](), Counter[str]()
        self._examples: dict[str, dict[object, None]] = defaultdict(dict)

    def watch(self, batches: Iterable[pa.Table], names: list[str]) -> Iterator[pa.Table]:
        """The columns `names` of each batch. What was found is logged after the last."""
        for batch in batches:
            self._nulls.update({name: batch[name].null_count for name in self._complete})
            for id, known in self._known.items():
                self._count_unseen(self._plan.name_of(id), batch[id], known)
            yield batch.select(names)
        if unseen := [f"{name} ({self._describe(name, rows)})" for name, rows in self._unseen.most_common()]:
            log.warning("Categories that no train row has: %s.", listed(unseen))
        if nulls := [f"{name} ({counted(rows, 'row')})" for name, rows in self._nulls.most_common() if rows]:
            log.warning("NULLs in features that have none in the build: %s.", listed(nulls))

    def _count_unseen(self, name: str, values: pa.ChunkedArray, known: pa.Array) -> None:
        if pc.all(is_known := pc.is_in(values, known), min_count=0).as_py():
            return
        if len(unseen := values.filter(pc.invert(is_known)).drop_null()):
            self._unseen[name] += len(unseen)
            self._examples[name] |= dict.fromkeys(pc.unique(unseen)[:_EXAMPLES].to_pylist())

    def _describe(self, name: str, rows: int) -> str:
        examples = ", ".join(f"{str(value)[:30]!r}" for value in [*self._examples[name]][:_EXAMPLES])
        return f"{counted(rows, 'row')}, such as {examples}"


def _encoded_categories(plan: Plan) -> Iterator[tuple[Column, pa.Array]]:
    """Each column that the features encode, with the categories that the encoding learned."""
    used = upstream(plan.features.values(), plan.definitions(new_rows=True))
    found: list[tuple[Expr, pa.Array]]
    for step in plan.steps:
        exprs = [output.expr for output in step.outputs]
        if step.transform == "one_hot":
            inputs = {read.id: read for expr in exprs for read in expr.columns()}.values()
            runs = [step.params] if isinstance(step.params.get("categories"), list) else step.params.values()
            found = [(read, _one_hot_categories(read, run)) for read, run in zip(inputs, runs, strict=False)]
        elif step.transform in ("ordinal", "count_encode", "target_encode"):
            lookups = (node for node in bottom_up(exprs) if isinstance(node, Lookup))
            found = [(node.args[0], node.table.rows["category"].combine_chunks()) for node in lookups]
        else:
            continue
        yield from ((read, known) for read, known in found if isinstance(read, Column) and read.id in used)


def _one_hot_categories(column: Column, params: Mapping[str, Any]) -> pa.Array:
    """Those that have a column each, and any that share the last."""
    shared = params["other"].rows["category"].to_pylist() if "other" in params else []
    return pa.array([*(as_type(each, column.type) for each in params["categories"]), *shared], ARROW_TYPES[column.type])
