"""Making a build again, and saying where the result differs from what is stored."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from featurestore.audit.changes import close, differences, parameter_pairs
from featurestore.build.fit import fit
from featurestore.build.replay import POSITION, SIDE, Replay
from featurestore.engine.comparing import differing
from featurestore.engine.streams import in_step
from featurestore.errors import counted, listed
from featurestore.expr.plan import ROW, SPLIT, Plan, Step


def check_values(replay: Replay) -> Iterator[str]:
    """Run the stored plan on the snapshots."""
    plan, expected = replay.plan, sum(replay.manifest.rows.values())
    wrong, examples, done = Counter[str](), dict[str, str](), 0
    names = [column.name for column in replay.manifest.columns]
    for stored, fresh in in_step(map(pa.table, replay.table.batches(columns=names)), _computed(replay, plan)):
        for name in names:
            if len(rows := np.flatnonzero(differing(stored[name], fresh[name]))):
                wrong[name] += len(rows)
                was, now = (table[name][rows[0]].as_py() for table in (stored, fresh))
                examples.setdefault(name, f"row {done + rows[0]} holds {was!r:.60} and should hold {now!r:.60}")
        done += stored.num_rows
    if done != expected:
        yield f"it should have {counted(expected, 'row')}, but only {done:,} could be compared."
    for name, count in wrong.items():
        yield f"column '{name}' differs in {counted(count, 'row')} from what its plan gives: {examples[name]}."


def check_fits(replay: Replay) -> Iterator[str]:
    """Choose the rows and fit every feature again, with nothing taken from any build.

    A build from before a fix that changed values would differ, so it is checked against its stored plan alone.
    """
    if not replay.manifest.is_current:
        return
    fitted = fit(replay.job, replay.layout)
    if moved := int(np.count_nonzero(fitted.local.splits != replay.splits)):
        yield f"its definition now puts {counted(moved, 'row')} in another split, or in none."
    plan = fitted.plan
    refitted = {(step.name, step.hash): step for step in plan.steps}
    for step in replay.plan.steps:
        if step.kind == "feature" and (difference := _step_difference(step, refitted.get((step.name, step.hash)))):
            yield f"feature {step.name}@{step.version} {difference}."
    for change in differences(replay.manifest.choices, dict(fitted.choices)):
        if not close(change["before"], change["after"]):
            yield f"its {change['name']} is stored as {change['before']!r:.80}, but is now {change['after']!r:.80}."


def _computed(replay: Replay, plan: Plan) -> Iterator[pa.Table]:
    tables = replay.compute({SPLIT: SIDE, ROW: POSITION, **plan.keep, **plan.features, **plan.label})
    if not (settings := replay.layout.settings.resample):
        return tables
    from featurestore.build.resampling import resample

    return iter([resample(settings, plan, pa.concat_tables(tables))])


def _step_difference(stored: Step, fresh: Step | None) -> str | None:
    if fresh is None:
        return "is in its plan, but not in its definition"
    changed = (pair for pair in parameter_pairs(stored, fresh) if pair["changed"])
    if first := [f"{p['name']} from {p['before']!r:.60} to {p['after']!r:.60}" for p in islice(changed, 3)]:
        return f"gets other parameters from a new fit: {listed(first)}"
    names = [[output.name for output in step.outputs] for step in (stored, fresh)]
    return None if names[0] == names[1] else f"gets other columns from a new fit: {listed(names[1])}"
