"""Each feature's fitted parameters and histograms, in the latest build of each set that holds it."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.audit.catalogue import parameters
from featurestore.audit.distributions import as_number, is_categorical
from featurestore.audit.events import build_order, latest_builds
from featurestore.build.replay import COLUMNS_AT_ONCE, Replay, replaying
from featurestore.definitions.version import Key
from featurestore.errors import DefinitionError, FeatureStoreError
from featurestore.expr.keys import as_text
from featurestore.expr.nodes import TEMPORAL, Column
from featurestore.expr.plan import Step
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.database import chunks

log = logging.getLogger("featurestore")

# These keep the page of a large store small enough to send.
_SAMPLE_ROWS, _TABLE_ROWS, _CHARTS, _BINS, _CATEGORIES = 50_000, 50, 12, 24, 8
# The share of values at each end that can be outliers.
_TAIL = 0.005


def fits(backend: Backend, using: Mapping[Key, Sequence[BuildEntry]]) -> dict[Key, list[dict[str, Any]]]:
    wanted, entries, order = defaultdict(set), {}, build_order(backend)
    for key, builds in using.items():
        for entry in latest_builds(builds, order) if key.kind == "feature" else ():
            wanted[entry.id].add(key)
            entries[entry.id] = entry
    found = defaultdict(list)
    for done, (id, keys) in enumerate(wanted.items()):
        backend.progress("Drawing histograms", done, len(wanted))
        try:
            with replaying(backend, backend.open(entries[id])) as replay:
                for key, fit in _of_build(replay, keys):
                    found[key].append(fit)
        except FeatureStoreError as error:
            log.warning("The fits of build %s are left out: %s", id, error)
    return found


def _of_build(replay: Replay, keys: Collection[Key]) -> Iterator[tuple[Key, dict[str, Any]]]:
    steps: dict[Key, Step] = {key: s for s in replay.plan.steps if (key := Key(s.kind, s.name, s.hash)) in keys}
    columns = [output.column for step in steps.values() for output in step.outputs[:_CHARTS]]
    charts = _histograms(replay, [each for each in columns if replay.has([each])])
    for key, step in steps.items():
        yield (
            key,
            {
                "build": replay.build.id,
                "set": str(replay.manifest.set),
                "parameters": parameters(step, _TABLE_ROWS),
                "columns": len(step.outputs),
                "sampled": sum(replay.manifest.rows.values()) > _SAMPLE_ROWS,
                "histograms": [{"name": out.name, **charts[out.id]} for out in step.outputs if out.id in charts],
            },
        )


def _histograms(replay: Replay, columns: list[Column]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    chosen = cache(partial(replay.sample, _SAMPLE_ROWS))  # choosing may need a user's function too
    # The stored columns are read apart, so that they are drawn even if the others cannot be computed.
    for _, alike in groupby(sorted(columns, key=replay.is_stored), replay.is_stored):
        for some in chunks(list(alike), COLUMNS_AT_ONCE):
            try:
                sample = pa.concat_tables(replay.read({each.id: each for each in some}, chosen()))
            except DefinitionError as error:  # a user's function has changed
                log.warning("Some histograms of build %s are left out: %s", replay.build.id, error)
            else:
                found |= {each.id: histogram(sample[each.id], each) for each in some}
    return found


def histogram(values: pa.ChunkedArray, column: Column) -> dict[str, Any]:
    """The `counts` of values between `edges` or, for text and for a few whole numbers, of those with `labels`."""
    known = values.drop_null()
    found = {"rows": len(values), "missing": values.null_count}
    if is_categorical(column):
        tally = pa.table(pc.value_counts(as_text(known))).sort_by([("counts", "descending"), ("values", "ascending")])
    elif _has_few_values(known, 1 if column.type == "float" else _CATEGORIES):
        tally = pa.table(pc.value_counts(known)).sort_by("values")
    else:
        return found | _binned(np.sort(as_number(known).to_numpy()), column)
    shown = tally.slice(0, _CATEGORIES)
    return found | {"labels": as_text(shown["values"]).to_pylist(), "counts": shown["counts"].to_pylist()}


def _has_few_values(values: pa.ChunkedArray, most: int) -> bool:
    """The first rows nearly always show that there are many."""
    return all(len(some.unique()) <= most for some in (values[:100], values))


def _binned(numbers: NDArray[np.float64], column: Column) -> dict[str, Any]:
    """`numbers` are sorted. Far outliers are counted apart, or they would squeeze all the rest into one bin."""
    least, low, high, most = (numbers.item(round(share * (len(numbers) - 1))) for share in (0, _TAIL, 1 - _TAIL, 1))
    reach = (high - low) / 2 or math.inf
    low, high = least if least >= low - reach else low, most if most <= high + reach else high
    if column.type == "int" and high - low < _BINS**2:  # or some bins would span one more value than their neighbours
        width = (high - low) // _BINS + 1
        edges = low + width * np.arange((high - low) // width + 2)
    else:
        along = np.linspace(0, 1, _BINS + 1)
        edges = low * (1 - along) + high * along  # `high - low` could overflow
    inside = numbers[numbers.searchsorted(low) : numbers.searchsorted(high, "right")]
    return {
        "edges": edges.tolist(),
        "counts": np.diff([0, *inside.searchsorted(np.sort(edges[1:-1])), len(inside)]).tolist(),
        "outliers": len(numbers) - len(inside),
        "range": [least, most],
        "is_time": column.type in TEMPORAL,
    }
