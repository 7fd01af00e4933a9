"""Every command, start-up included, on inputs of each shape. A command is one Python call, so this times those too."""

import json
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import shapes
from benchmarks.harness import CACHE, ENVIRONMENT
from benchmarks.history import data as history
from benchmarks.table import data as table

# In the order that they run. `{set}` is built from `{rows}`, and then again with `{feature}` edited.
COMMANDS = {
    "init --from": "init proposed --from {rows}",
    "register": "register features.yaml",
    "build": "build {set}",
    "build, reused": "build {set}",
    "--draft build": "--draft edited.yaml build {set}",
    "register an edit": "register edited.yaml",
    "build the edit": "build {set}",
    "build --as-of": "build {set} --as-of 2026-10-01",
    "list": "list features",
    "show": "show {set}",
    "fetch a preview": "fetch {set}",
    "fetch to Parquet": "fetch {set} -o out.parquet",
    "fetch to CSV": "fetch {set} -o out.csv",
    "transform": "transform {set} {rows} -o out.parquet",
    "audit": "audit",
    "diff": "diff {set}@1 {set}@2",
    "lineage": "lineage {set}",
    "explain": "explain {set} {feature} --row 7",
    "verify": "verify {set}",
    "drift": "drift {set} {rows} --threshold 100",
    "report": "report -o report.html",
    "profile": "profile {set}",
    "rank": "rank {set}",
    "compare": "compare {set} --model {model}",
    "embed": "embed {set} --sample 1000",
    "discover": "discover {set} -o found.yaml",
    "promote": "promote {set} --as prod",
    "publish": "publish {set} --at 2027-01-01",
    "erase": "erase events --key customer-0000007",
    "sync": "sync",
    "gc": "gc",
}
_NEED_HISTORY = {"build --as-of", "discover", "publish", "erase"}


def _table(rows):
    return table.definitions(table.table_data(rows))


def _history(scale):
    """Windows on text keys, for a grid of every key each month, with the label of a large purchase within a month."""
    defined = history.definitions(history.history_data(scale, skewed_text=True), "windows")
    defined["sources"]["months"] = {"keys_of": "events", "every": "30d", "start": "2026-02-01T06:00:00"}
    label = {"transform": "outcome", "input": "events.a", "agg": "any", "within": "30d", "where": "a > 150"}
    defined["features"]["splurges"] = label
    defined["training_sets"]["history"] = {"source": "months", "label": "splurges", "features": ["w"]}
    return defined


SHAPES = {
    "1,000 rows": lambda scale: _table(1_000),
    "5M rows": lambda scale: _table(int(table.ROWS * scale)),
    "2,000 features": lambda scale: shapes.definitions(shapes.shape_data("wide-2000", scale), "wide", label="y"),
    "30 deep": lambda scale: shapes.definitions(shapes.shape_data("deep", scale), "deep", label="y"),
    "1M categories": lambda scale: shapes.definitions(shapes.shape_data("million", scale), "million", label="y"),
    "A grid": _history,
}


def survey(options, only=()):
    """By shape and then by command, the time and the peak memory of one run."""
    return {name: _run_all(define(options.scale)) for name, define in SHAPES.items() if not only or name in only}


def _run_all(definitions):
    shutil.rmtree(work := CACHE / "survey", ignore_errors=True)
    work.mkdir(parents=True)
    ((name, training_set),) = definitions["training_sets"].items()
    features, feature = definitions["features"], training_set["features"][0]
    edit = {"transform": "robust_scale", "input": features[feature]["input"]}
    edit = features[feature] | {"window": ["1d", "7d", "30d", "60d"]} if "window" in features[feature] else edit
    (work / "features.yaml").write_text(json.dumps(definitions, indent=1))
    (work / "edited.yaml").write_text(json.dumps(definitions | {"features": features | {feature: edit}}, indent=1))
    words = {"set": name, "feature": feature, "rows": shlex.quote(definitions["sources"]["rows"]["path"])}
    words["model"] = "boosting" if len(features) < 100 else "linear"  # group means have NULLs, which linear refuses
    skipped = () if "events" in definitions["sources"] else _NEED_HISTORY
    lines = {title: line.format(**words) for title, line in COMMANDS.items() if title not in skipped}
    # On Linux a command's peak memory counts its parent's, so they are started from a new, small process.
    with multiprocessing.get_context("spawn").Pool(1) as starter:
        found = {title: starter.apply(_run, (line, work)) for title, line in lines.items()}
    shutil.rmtree(work)
    return found


def _run(line, work):
    os.sync()  # so that nobody pays for another's writes
    command = [Path(sys.executable).with_name("featurestore"), "--store", "store", *shlex.split(line)]
    environment = os.environ | ENVIRONMENT | ({"FEATURESTORE_TRACKING": "on"} if line == "sync" else {})
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=work, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        messages, (_, failed, used) = run.stderr.read(), os.wait4(run.pid, 0)
    measured = {"seconds": time.perf_counter() - start, "peak_gb": used.ru_maxrss * 1024 / 1e9}
    if failed:
        raise RuntimeError(f"{line} failed:\n{messages.decode()}")
    print(f"  {line}: {measured['seconds']:.3g} s, {measured['peak_gb']:.2f} GB", file=sys.stderr)
    return measured
