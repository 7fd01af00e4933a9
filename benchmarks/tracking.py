"""What MLflow adds to a build: the whole of a command or of a script, from its start until its streams are closed.

By default a build is logged in the background. `until logged` also waits for that, as reading the run's id does.
"""

import os
import subprocess
import sys
import time

from benchmarks import shapes
from benchmarks.common import open_store
from benchmarks.harness import Contender, race
from benchmarks.table import data as table

BUILD = "import sys; from featurestore import FeatureStore; result = FeatureStore(sys.argv[1]).build(sys.argv[2])"
PROGRAMS = {
    "command": ["-m", "featurestore", "--store", "{store}", "build", "{set}"],
    "script": ["-c", BUILD, "{store}", "{set}"],
    "script, until logged": ["-c", f"{BUILD}; result.mlflow_run", "{store}", "{set}"],
}


def registered(data, work, tracking, **set_settings):
    defined = shapes.definitions(data, "wide") if data.name.startswith("wide") else table.definitions(data)
    ((name, training_set),) = defined["training_sets"].items()
    store = open_store(work, tracking=tracking)
    store.register(defined | {"training_sets": {name: training_set | set_settings}})
    return store, name


def earlier_build(data, work, tracking, program):
    store, name = registered(data, work, tracking)
    return lambda: store.build(name).mlflow_run


def build(data, work, tracking, program):
    store, name = registered(data, work, tracking, keep="rows.n0" if data.name.startswith("table") else "rows.y")
    command = [sys.executable, *(part.format(store=store.path, set=name) for part in PROGRAMS[program])]

    def run():
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"FEATURESTORE_TRACKING": tracking})
        seconds = time.perf_counter() - start
        # This waits for the background, which must have done its work and must not slow the next contender.
        assert bool(store.list("builds")[-1]["mlflow_run"]) == (tracking == "on")
        return {"seconds": seconds}

    return run


def tracking(options):
    small, wide = table.table_data(10_000), shapes.shape_data("wide-2000", options.scale)
    cases = {
        "36 features": (small, "command", earlier_build),
        "2,000 features": (wide, "command", earlier_build),
        "a new store": (small, "command", None),
        "a script": (small, "script", earlier_build),
        "a script on a new store": (small, "script", None),
        "until logged": (small, "script, until logged", earlier_build),
        "until logged on a new store": (small, "script, until logged", None),
    }
    times = {}
    for case, (data, program, before) in cases.items():
        contenders = [
            Contender(f"{case}, tracking {state}", build, {"tracking": state, "program": program}, before)
            for state in ("off", "on")
        ]
        times |= race(contenders, data, options)
    return times
