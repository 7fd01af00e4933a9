"""Each feature's fitted parameters and histograms, in the latest build of each set that holds it."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.audit.events import build_order, latest_builds
from featurestore.audit.report.histograms import histogram
from featurestore.build.replay import COLUMNS_AT_ONCE, Replay, replaying
from featurestore.definitions.changes import leaves
from featurestore.definitions.version import Key, Version
from featurestore.errors import DefinitionError, FeatureStoreError
from featurestore.expr.nodes import Column, ParamTable
from featurestore.expr.plan import SPLITS, Step
from featurestore.expr.values import abridged
from featurestore.storage.backend import Backend
from featurestore.storage.build import StoredTable
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.database import chunks
from featurestore.transforms.base import Transform
from featurestore.transforms.catalogue import find_transform

log = logging.getLogger("featurestore")

Json = dict[str, Any]
# These keep the page of a large store small enough to send.
_SAMPLE_ROWS, _CHARTS = 50_000, 12
_PAGE_CELLS, _MOST_CELLS, _FEWEST_CELLS = 1_000_000, 100_000, 2_000
# A longer list of parameters becomes a table.
_INLINE_ITEMS = 12


def fits(
    backend: Backend, versions: Mapping[Key, Version], using: Mapping[Key, Sequence[BuildEntry]]
) -> dict[Key, list[Json]]:
    """By the version of each feature that has been built, its fits, newest first."""
    wanted, entries, order = defaultdict(set), {}, build_order(backend)
    for key, builds in using.items():
        for entry in latest_builds(builds, order) if key.kind == "feature" else ():
            wanted[entry.id].add(key)
            entries[entry.id] = entry
    found, tables = defaultdict(list), _Tables()
    for done, entry in enumerate(sorted(entries.values(), key=order, reverse=True)):
        backend.progress("Drawing histograms", done, len(entries))
        try:
            with replaying(backend, backend.open(entry)) as replay:
                for key, fit in _of_build(replay, [versions[key] for key in wanted[entry.id]], tables):
                    found[key].append(fit)
        except FeatureStoreError as error:
            log.warning("The fits of build %s are left out: %s", entry.id, error)
    return found


class _Tables:
    """Makes the page's tables. Each may take a quarter of the cells that the page has left."""

    def __init__(self) -> None:
        self._room = _PAGE_CELLS

    def of_rows(self, title: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Json:
        return {"title": title, "columns": columns, "rows": rows[: self._take(len(rows), columns)], "count": len(rows)}

    def of_fitted(self, title: str, table: ParamTable, names: Mapping[str, str]) -> Json:
        """`names` gives some columns another name. A vector of numbers gets a column for each."""
        rows, columns = table.rows, list[str]()
        for field in rows.schema:
            is_vector = pa.types.is_fixed_size_list(field.type)
            columns += _numbered(field.name, field.type.list_size) if is_vector else [names.get(field.name, field.name)]
        cells: list[Sequence[Any]] = []
        for column in rows.slice(0, self._take(rows.num_rows, columns)).columns:
            values = column.to_pylist()
            cells += (
                zip(*values, strict=True) if pa.types.is_fixed_size_list(column.type) else [[*map(abridged, values)]]
            )
        file = table.file.path if isinstance(table, StoredTable) else None
        return {
            "title": title,
            "columns": columns,
            "rows": [*zip(*cells, strict=True)],
            "count": len(rows),
            "file": file,
        }

    def _take(self, rows: int, columns: Collection[str]) -> int:
        """How many of so many rows there is room for."""
        cells = max(min(self._room // 4, _MOST_CELLS), _FEWEST_CELLS)
        taken = min(rows, max(cells // len(columns), 1))
        self._room -= taken * len(columns)
        return taken


def _of_build(replay: Replay, features: Sequence[Version], tables: _Tables) -> Iterator[tuple[Key, Json]]:
    steps = {Key(step.kind, step.name, step.hash): step for step in replay.plan.steps}
    features = sorted((each for each in features if each.key in steps), key=str)
    columns = [output.column for each in features for output in steps[each.key].outputs[:_CHARTS]]
    charts = _histograms(replay, [each for each in columns if replay.has([each])])
    build, nulls = replay.manifest, {each.id: each.nulls for each in replay.manifest.columns}
    for feature in features:
        outputs = steps[feature.key].outputs
        fit = {
            "build": build.id,
            "set": str(build.set),
            "columns": len(outputs),
            "sampled": sum(build.rows.values()) > _SAMPLE_ROWS,
            "histograms": [
                {"name": o.name, "nulls": nulls.get(o.id), **charts[o.id]} for o in outputs if o.id in charts
            ],
        }
        yield feature.key, fit | _parameters(feature, steps, tables)


def _histograms(replay: Replay, columns: list[Column]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    chosen = cache(partial(replay.sample, _SAMPLE_ROWS))  # choosing may need a user's function too
    # The stored columns are read apart, so that they are drawn even if the others cannot be computed.
    for _, alike in groupby(sorted(columns, key=replay.is_stored), replay.is_stored):
        for some in chunks(list(alike), COLUMNS_AT_ONCE):
            try:
                sample = pa.concat_tables(replay.read({each.id: each for each in some}, chosen()))
            except DefinitionError as error:  # a user's function has changed
                log.warning("Some histograms of build %s are left out: %s", replay.build.id, error)
            else:
                sides = replay.splits[chosen()]
                splits = {SPLITS[side]: np.flatnonzero(sides == side) for side in np.unique(sides)}
                found |= {each.id: histogram(sample[each.id], each, splits) for each in some}
    return found


def _parameters(feature: Version, steps: Mapping[Key, Step], make: _Tables) -> Json:
    """A fit as single `values`, `tables` whose rows have names, and a `glossary` of the names in both."""
    params, transform = steps[feature.key].params, _class_of(feature)
    # A transform that ran on each of several inputs has a mapping for each.
    runs = params if params and all(isinstance(each, dict) for each in params.values()) else {"": params}
    keys = {f"by_{n}": name for n, name in enumerate(_columns_in(feature, "by", steps), 1)}
    singles, tables = {run: dict[str, Any]() for run in runs}, []
    for run, own in runs.items():
        by_input: dict[str, Any] = {}
        for name, value in leaves(own):
            title = f"{run}: {name}" if run else name
            if isinstance(value, ParamTable):
                tables.append(make.of_fitted(title, value, keys))
            elif name in transform.by_input:
                is_matrix = isinstance(value[0], list)
                by_input |= zip(_numbered(name, len(value)), value, strict=True) if is_matrix else [(name, value)]
            elif isinstance(value, list) and len(value) > _INLINE_ITEMS:
                tables.append(make.of_rows(title, ["position", name], [*enumerate(value, 1)]))
            else:
                singles[run][name] = value
        if by_input:
            rows = zip(_columns_in(feature, "input", steps), *by_input.values(), strict=True)
            tables.append(make.of_rows("by input", ["input", *by_input], [*rows]))
    values = singles.pop("", {})
    if names := [*{name: None for own in singles.values() for name in own}]:
        each_run = [[run, *map(own.get, names)] for run, own in singles.items()]
        tables.insert(0, make.of_rows("by input", ["input", *names], each_run))
    shown = {*values, *(name for table in tables for name in (table["title"], *table["columns"]))}
    text = re.sub(r"\d+", "N", " ".join(shown))
    glossary = [(name, meaning) for name, meaning in transform.glossary.items() if name in text]
    return {"values": [*values.items()], "tables": tables, "glossary": glossary}


def _class_of(feature: Version) -> type[Transform]:
    try:
        return find_transform(feature.settings["transform"])
    except DefinitionError:  # its plug-in is not installed
        return Transform


def _columns_in(feature: Version, setting: str, steps: Mapping[Key, Step]) -> list[str]:
    """The names of the columns behind a setting's references. A feature can stand for several."""
    given, names = feature.settings.get(setting, ()), list[str]()
    for text in [given] if isinstance(given, str) else given:
        is_whole = (link := feature.links.get(text)) and not link.part and link.key in steps
        names += [output.name for output in steps[link.key].outputs] if link and is_whole else [text]
    return names


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name} {number}" for number in range(1, count + 1)]
