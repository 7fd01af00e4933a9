"""Whole commands, start-up included."""

import subprocess
import sys
from pathlib import Path

from benchmarks.common import open_store
from benchmarks.harness import Contender, feast_python, race
from benchmarks.table.data import definitions, table_data

FEATURES, EDITS = 2_000, 10


def command(data, work, line):
    program, *arguments = line.split()
    store = ["--store", work / "store"] if program == "featurestore" else []

    def run():
        subprocess.run([Path(sys.executable).with_name(program), *store, *arguments], check=True, capture_output=True)

    run()  # so that its bytecode is compiled and its files are cached
    return run


def register_table(data, work, line):
    return lambda: open_store(work).register(definitions(data))


def start_up(options):
    ours = [
        Contender(line, command, {"line": line}, register_table)
        for line in ("featurestore --help", "featurestore list features")
    ]
    return race(
        [*ours, Contender("feast --help", command, {"line": "feast --help"}, python=feast_python())],
        table_data(10_000),
        options,
    )


def register_many(data, work):
    """Chains of four features, every one edited ten times."""
    store = open_store(work)

    def run():
        for edit in range(EDITS):
            features = {
                f"f{n}": {"transform": "log", "input": f"f{n - 1}" if n % 4 else "rows.n0", "offset": n + edit + 1}
                for n in range(FEATURES)
            }
            wide = {"source": "rows", "features": list(features)}
            store.register(definitions(data) | {"features": features, "training_sets": {"wide": wide}})
        store.build("wide")

    return run


def many_commands(data, work):
    import time

    register_many(data, work)()
    lines = [
        "list sources",
        "list features",
        "audit f7",
        "audit",
        "audit --json",
        "lineage wide",
        "lineage rows.n0 --downstream",
    ]

    def run():
        seconds = {}
        for line in lines:
            once, start = command(data, work, f"featurestore {line}"), time.perf_counter()
            once()
            seconds[f"featurestore {line}"] = time.perf_counter() - start
        return seconds

    return run


def large_registry(options):
    (measured,) = race([Contender("commands", many_commands)], table_data(10_000), options).values()
    return {line: {"seconds": seconds} for line, seconds in measured.items() if line.startswith("featurestore")}
