"""What new rows hold that a build's rows did not: unseen categories, and NULLs where there were none."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.local import LocalEngine
from featurestore.engine.model_frames import Levels
from featurestore.errors import counted, listed
from featurestore.expr import call, lookup
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.nodes import Column, Expr, Lookup, ParamTable, bottom_up
from featurestore.expr.plan import Plan, upstream
from featurestore.expr.values import as_type
from featurestore.storage.build import Build

_MOST_COLUMNS = 5

log = logging.getLogger("featurestore")


def watched(build: Build, levels: Levels, local: LocalEngine, outputs: Mapping[str, Column]) -> Iterator[pa.Table]:
    """Batches of the `outputs` of new rows. After the last, whatever was surprising in them is logged."""
    plan = build.plan.for_new_rows
    complete = [each.name for each in build.manifest.columns if each.role == "feature" and not each.nulls]
    searches = [*_encoded_categories(plan), *(_search(plan.features[name], each) for name, each in levels.items())]
    inputs = {read.id: read for read, _ in searches}
    # A search of a table that a feature searches too costs next to nothing.
    probes = {f"#found {read.id}": call("is_null", found) for read, found in searches}
    probes |= {f"#null {id}": call("is_null", read) for id, read in inputs.items()}
    rows = local.rows([*outputs.values(), *inputs.values()])
    nulls, unseen, start = Counter[str](), Counter[str](), 0
    first_rows: dict[str, int] = {}
    for batch in rows.batches(rows.program({**probes, **outputs})):
        nulls.update({name: batch[name].null_count for name in complete})
        for id in inputs:
            if count := pc.sum(is_unseen := pc.and_not(batch[f"#found {id}"], batch[f"#null {id}"])).as_py():
                unseen[id] += count
                first_rows[id] = first_rows[id] if id in first_rows else start + pc.index(is_unseen, True).as_py()
        start += batch.num_rows
        yield batch.select(list(outputs))

    def example(id: str) -> str:
        chosen = replace(rows, mask=np.arange(len(rows)) == first_rows[id])
        parts = [part for part in rows.frame.parts if part.start <= first_rows[id] < part.stop]
        return repr(str(chosen.collect({id: inputs[id]}, parts)[0][0].as_py())[:30])

    if unseen:
        shown = {id: f", such as {example(id)}" for id, _ in unseen.most_common(_MOST_COLUMNS)}
        found = (f"{plan.name_of(id)} ({counted(n, 'row')}{shown.get(id)})" for id, n in unseen.most_common())
        log.warning("Categories that no train row has: %s.", listed(found, _MOST_COLUMNS))
    if gapped := [f"{name} ({counted(count, 'row')})" for name, count in nulls.most_common() if count]:
        log.warning("NULLs in features that have none in the build: %s.", listed(gapped, _MOST_COLUMNS))


def _encoded_categories(plan: Plan) -> Iterator[tuple[Column, Expr]]:
    """Each column that the features encode, with an expression that is NULL where the encoding lacks its value."""
    used = upstream(plan.features.values(), plan.definitions(new_rows=True))
    for step in plan.steps:
        exprs = [output.expr for output in step.outputs]
        if step.transform == "one_hot":
            inputs = {read.id: read for expr in exprs for read in expr.columns()}.values()
            runs = [step.params] if isinstance(step.params.get("categories"), list) else step.params.values()
            pairs = zip(inputs, runs, strict=False)
            yield from (_search(read, _one_hot_categories(read, run)) for read, run in pairs if read.id in used)
        elif step.transform in ("ordinal", "count_encode", "target_encode"):
            for node in bottom_up(exprs):
                if isinstance(node, Lookup) and isinstance(read := node.args[0], Column) and read.id in used:
                    yield read, lookup(node.table, {"category": read}, node.values[0], None)


def _one_hot_categories(column: Column, params: Mapping[str, Any]) -> list[Any]:
    """Those that have a column each, and any that share the last."""
    shared = params["other"].rows["category"].to_pylist() if "other" in params else []
    return [*(as_type(each, column.type) for each in params["categories"]), *shared]


def _search(column: Column, categories: Any) -> tuple[Column, Expr]:
    table = pa.table({"category": pa.array(categories, ARROW_TYPES[column.type]), "code": np.arange(len(categories))})
    return column, lookup(ParamTable.of(table), {"category": column}, "code", None)
