"""Where our time goes in the workloads that fall short of a goal, from samples of the stack of a one-thread run."""

import signal
import time
from collections import Counter
from dataclasses import replace
from traceback import walk_stack

from benchmarks import calls, orders, shapes
from benchmarks.common import open_store
from benchmarks.harness import Contender, race
from benchmarks.history import workloads as history
from benchmarks.history.data import history_data
from benchmarks.table import workloads as table
from benchmarks.table.data import ROWS, table_data

# A sample counts for the first of these that has a module on its stack.
ACTIVITIES = {
    "Copying and hashing sources": ("sources",),
    "The registry, and git": ("storage.registry", "storage.backend"),
    "Hashing and syncing output": ("storage.files",),
    "Decoding Parquet": ("engine.frame.Frame._read", "build.dataset._stream_group"),
    "Joining history": ("engine.history",),
    "Computing columns": ("expr.batch.BatchProgram.run",),
    "Splitting and fitting": ("engine.answers", "engine.local.LocalEngine._keep", "build.splits"),
    "Encoding and writing files": ("build.writer._write_batches", "storage.build.save_plan.<locals>", "engine.tables"),
    "Checking and planning definitions": ("",),
}
_INTERVAL = 0.002


def sampled(work):
    """The work, made to report the seconds of each activity."""

    def run():
        seconds, last = Counter(dict.fromkeys(ACTIVITIES, 0.0)), time.perf_counter()

        def note(_, frame):
            # A signal waits for a library's call to return, so a sample stands for all the time since the last.
            nonlocal last
            stack = [f"{each.f_globals.get('__name__')}.{each.f_code.co_qualname}" for each, _ in walk_stack(frame)]
            ours = [name.removeprefix("featurestore.") for name in stack if name.startswith("featurestore.")] or [""]
            found = next(title for title, starts in ACTIVITIES.items() if any(name.startswith(starts) for name in ours))
            seconds[found] += time.perf_counter() - last
            last = time.perf_counter()
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL)

        signal.signal(signal.SIGALRM, note)
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL)
        work()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return dict(seconds)

    return run


def of_table(data, work):
    return sampled(table.build(data, work, threads=1))


def of_orders(data, work):
    return sampled(orders.build(data, work, threads=1))


def of_edit(data, work):
    return sampled(orders.edit(data, work, threads=1))


def of_export(data, work):
    store = open_store(work, threads=1)
    return sampled(lambda: store.fetch("table").write(work / "out.parquet"))


def of_history(data, work, kind):
    return sampled(history.build(data, work, kind, threads=1))


def of_shape(data, work, shape):
    return sampled(shapes.ours(data, work, shape, threads=1))


def profiles(options):
    def after_snapshot(kind):
        return Contender(kind, of_history, {"kind": kind}, history.build_for_other_rows)

    def shape(name):
        return Contender(name, of_shape, {"shape": name.partition("-")[0]}), shapes.shape_data(name, options.scale)

    events = history_data(options.scale, skewed_text=False)
    order_rows = orders.orders_data(int(orders.ROWS * options.scale))
    runs = {
        "Table": (Contender("table", of_table), table_data(int(ROWS * options.scale))),
        "Orders": (Contender("orders", of_orders), order_rows),
        "Orders, Edit": (Contender("edit", of_edit, {}, orders.build), order_rows),
        "Lookup": (after_snapshot("lookup"), events),
        "Windows": (after_snapshot("windows"), events),
        "1,000 rows": (Contender("table", of_table), table_data(1_000)),
        "2,000 features": shape("wide-2000"),
        "30 deep": shape("deep"),
        "1M categories": shape("million"),
        "Export": (Contender("export", of_export, {}, calls.built), table_data(int(calls.ROWS * options.scale))),
    }
    once = replace(options, repeats=1)
    return {title: race([contender], data, once)[contender.name] for title, (contender, data) in runs.items()}
