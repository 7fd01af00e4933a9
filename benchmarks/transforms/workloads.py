"""Transforms: Parquet in and Parquet out on both sides, taking turns in one process."""

import os
import shutil
import statistics
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.common import open_store
from benchmarks.harness import Contender, race
from benchmarks.transforms.cases import CASES
from benchmarks.transforms.data import transforms_data
from featurestore.transforms.catalogue import all_transforms

SIZES = (10_000, 2_000_000)
_FEWEST_ROWS = 1_000
# Other workloads time these. `text_embed` spends its time in a model that the user supplies.
_TIMED_ELSEWHERE = {"lookup", "aggregate", "outcome", "tfidf", "text_embed"}


def transforms(options, only=()):
    """By size and then by case, each side's median seconds. `only` names some cases, or all of a transform's."""
    names = _chosen(only)
    sizes = {f"{size:,} rows": max(int(size * options.scale), _FEWEST_ROWS) for size in SIZES}
    arguments = {"sizes": sorted({*sizes.values()}), "names": names, "repeats": options.repeats}
    for rows in sizes.values():
        transforms_data(rows)
    contender = Contender("transforms", take_turns, arguments)
    seconds = race([contender], transforms_data(_FEWEST_ROWS), replace(options, repeats=1))[contender.name]
    return {
        size: {
            name: {"rows": rows}
            | {side: seconds[f"{rows}/{name}/{side}"] for side in ("ours", "reference")}
            | {"reference_name": CASES[name].reference_name, "delegated": CASES[name].delegated}
            for name in names
        }
        for size, rows in sizes.items()
    }


def _chosen(only):
    ours = {name for name, found in all_transforms().items() if found.__module__.startswith("featurestore.")}
    if missing := ours - _TIMED_ELSEWHERE - {*map(_transform_of, CASES)}:
        raise RuntimeError(f"There is no case for {', '.join(sorted(missing))}.")
    if unknown := {*only} - {*CASES}:
        raise ValueError(f"There is no case {min(unknown)}. Choose from: {', '.join(CASES)}.")
    return [name for name in CASES if not only or name in only or _transform_of(name) in only]


def _transform_of(name):
    return name.split()[0]


def take_turns(few_rows, work, sizes, names, repeats):
    """An untimed round on a few rows comes first, so that neither side pays for an import."""
    _round(few_rows, work, names, check=False)

    def run():
        times = defaultdict(list)
        for rows in sizes:
            for repeat in range(repeats):
                for key, seconds in _round(transforms_data(rows), work, names, check=not repeat).items():
                    times[f"{rows}/{key}"].append(seconds)
        return {key: statistics.median(each) for key, each in times.items()}

    return run


def _round(data, work, names, check):
    """Each round has a new store, so no fit or feature is reused. The splits are, since the reference makes none."""
    shutil.rmtree(work / "store", ignore_errors=True)
    store, path, output, seconds = open_store(work), data / "rows.parquet", work / "out.parquet", {}
    constant = {"one": {"transform": "formula", "expr": "1"}}
    for name in names:
        case, id = CASES[name], name.replace(" ", "_")
        source, training_set = f"{id}_rows", {"source": f"{id}_rows", "split": "none"}
        store.register(
            {
                "sources": {source: {"path": str(path)}},
                "features": {f"{id}_of": case.feature(_transform_of(name), source), **constant},
                "training_sets": {
                    f"{id}_split": training_set | {"features": "one"},
                    id: training_set | {"features": f"{id}_of", "label": case.label},
                },
            }
        )
        store.build(f"{id}_split")
        built, seconds[f"{name}/ours"] = _timed(store.build, id)
        assert not built.reused and not built.columns_reused, f"{name} reused earlier work"
        output.unlink(missing_ok=True)
        _, seconds[f"{name}/reference"] = _timed(_reference, case, path, output)
        if check:
            _agree(name, store.fetch(built.build).to_pandas().drop(columns="_split"), pd.read_parquet(output))
    return seconds


def _timed(work, *arguments):
    os.sync()  # so that nobody pays for another's writes
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def _reference(case, path, output):
    rows = pd.read_parquet(path, columns=case.columns)
    result = pd.DataFrame(case.reference(rows), copy=False).rename(columns=str)
    if case.label:
        result[case.label] = rows[case.label]
    result.to_parquet(output)


def _agree(name, ours, theirs):
    try:
        assert ours.shape == theirs.shape, f"the shapes are {ours.shape} and {theirs.shape}"
        for (_, mine), (_, other) in zip(ours.items(), theirs.items(), strict=True):
            if pd.api.types.is_numeric_dtype(other):
                CASES[name].agree(*(each.to_numpy(np.float64, na_value=np.nan) for each in (mine, other)))
            else:
                assert mine.astype("str").equals(other.astype("str")), "the texts differ"
    except AssertionError as error:
        raise AssertionError(f"{name} differs from its reference: {error}") from None
