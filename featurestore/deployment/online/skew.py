"""`skew`: working out the logged requests again, as a build would, and counting the answers that differ."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build.apply import apply
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.feed_index import live_version
from featurestore.deployment.online.flush import stage_pushed
from featurestore.deployment.online.publications import open_feed, set_named
from featurestore.deployment.online.request_log import FEATURE, OVERRIDDEN, SERVED_AT, log_files, log_folder
from featurestore.deployment.online.retrieval import RequestFields
from featurestore.deployment.pipeline import PipelineInputs
from featurestore.display import Shown
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine
from featurestore.errors import DataError, NotFoundError, about
from featurestore.expr import call, const
from featurestore.expr.arrow import Mask, flags, python_values, whole
from featurestore.expr.keys import comparable
from featurestore.expr.nodes import Expr, Type, column
from featurestore.expr.plan import Plan
from featurestore.sources.fields import Field
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

# A formula's last digits may depend on whether Python or SQL computed it.
_TOLERANCE = 1e-9
_EXAMPLES = 3
_SINCE = Field("since", "", "timestamp")


@dataclass(frozen=True)
class Difference:
    """A logged `row` of fields, the `build` that answered it, and one feature's value `online` and `offline`."""

    build: str
    row: dict[str, Any]
    online: Any
    offline: Any


@dataclass
class FeatureSkew:
    """Of the `rows` in which a feature was served, how many are `differing`, that `share`, and some `examples`."""

    rows: int = 0
    differing: int = 0
    share: float = 0.0
    examples: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class Skew(Shown):
    """What `FeatureStore.skew` found in so many logged `rows`. It is `ok` if no feature's share is past `threshold`.

    result = store.skew("fraud")
    print([name for name, each in result.features.items() if each.differing])
    """

    set: str
    rows: int
    threshold: float
    ok: bool
    features: dict[str, FeatureSkew]


@surviving_gc
def skew(backend: Backend, reference: str, threshold: float, since: datetime | str | None) -> Skew:
    """Compare the logged answers of a set or, for any other reference, of one build. It changes nothing."""
    if not 0 <= threshold <= 1:
        raise DataError(f"the threshold is a share of the rows, from 0 to 1, and cannot be {threshold}.")
    start, name = _SINCE.read(since), set_named(backend, reference)
    files = log_files(folder := log_folder(backend, name))
    wanted = files if reference == name else [backend.find_build(reference).id]
    entries = [entry for build in wanted if build in files and (entry := backend.registry.builds.get(build))]
    features: dict[str, FeatureSkew] = {}
    with start_job(backend) as job:
        job.load(entry.set for entry in entries)
        for source in sorted({key.name for key in job.graph if key.kind == "source"}):
            if live_version(job, source):  # serving saw the pushed rows that no publication has moved yet
                with closing(open_feed(backend.settings, source)) as feed:
                    stage_pushed(job, source, feed)
        rows = sum(_compare(job, entry, files[entry.id], start, features) for entry in entries)
    if not rows:
        raise NotFoundError(
            f"{folder} has no requests of '{reference}' to compare. Serve it with --log, or `online(..., log=True)`."
        )
    for each in features.values():
        each.share = each.differing / (each.rows or 1)
    return Skew(name, rows, threshold, all(each.share <= threshold for each in features.values()), features)


def _compare(
    job: Job, entry: BuildEntry, files: Sequence[Path], since: datetime | None, found: dict[str, FeatureSkew]
) -> int:
    """Add one build's answers to what was `found`, and count them. Those whose caller overrode history are left out."""
    build, rows = job.backend.open(entry), 0
    plan, fields = build.plan.for_new_rows, RequestFields(PipelineInputs(bundle_of(build))).all
    logged: dict[str, Type] = {FEATURE + name: each.type for name, each in plan.features.items()}
    logged |= {OVERRIDDEN: "bool", SERVED_AT: "timestamp"}
    stored = {name: (name, type) for name, type in logged.items()} | {
        each.id: (each.name, each.type) for each in fields
    }
    counts: Expr = call("not", column(OVERRIDDEN, "bool"))
    if since:
        counts = call("and", counts, call("ge", column(SERVED_AT, "timestamp"), const(since, "timestamp")))
    with about(f"build {entry.id}"):
        for batch in _batches(apply(job, plan, Frame.of_files(files, stored), independent=True), plan, counts):
            rows += len(batch)
            for name, feature in plan.features.items():
                online, offline = batch[FEATURE + name], batch[f"#{name}"]
                differing, each = np.flatnonzero(~_are_equal(online, offline)), found.setdefault(name, FeatureSkew())
                each.rows, each.differing = each.rows + len(batch), each.differing + len(differing)
                for at in differing[: _EXAMPLES - len(each.examples)].tolist():
                    row = {one.name: python_values(batch[one.id][at : at + 1], one.type)[0] for one in fields}
                    values = (python_values(values[at : at + 1], feature.type)[0] for values in (online, offline))
                    each.examples.append(Difference(entry.id, row, *values))
    return rows


def _batches(local: LocalEngine, plan: Plan, counts: Expr) -> Iterator[pa.Table]:
    """The logged columns of the rows that count, and each feature as it is now worked out, under `#name`."""
    outputs: dict[str, Expr] = {id: column(id, type) for id, (_, type) in local.frame.stored.items()}
    outputs |= {f"#{name}": each for name, each in plan.features.items()}
    rows = local.rows(outputs.values(), local.holds(counts))
    return rows.batches(rows.program(outputs))


def _are_equal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> Mask:
    if pa.types.is_floating(left.type):
        return np.asarray(np.isclose(left.to_numpy(), right.to_numpy(), _TOLERANCE, _TOLERANCE, equal_nan=True))
    both_null = pc.and_(left.is_null(), right.is_null())
    return flags(whole(pc.or_kleene(both_null, pc.equal(comparable(whole(left)), comparable(whole(right))))))
