"""What MLflow adds to a build. It is a store's second, so MLflow's import counts but not the making of its tables."""

from benchmarks import shapes
from benchmarks.common import open_store
from benchmarks.harness import Contender, race
from benchmarks.table import data as table


def first(data, work, tracking, **set_settings):
    defined = shapes.definitions(data, "wide") if data.name.startswith("wide") else table.definitions(data)
    ((name, training_set),) = defined["training_sets"].items()
    store = open_store(work, tracking=tracking)
    store.register(defined | {"training_sets": {name: training_set | set_settings}})
    return lambda: store.build(name)


def second(data, work, tracking):
    return first(data, work, tracking, keep="rows.n0" if data.name.startswith("table") else "rows.y")


def tracking(options):
    contenders = [Contender(f"tracking {state}", second, {"tracking": state}, first) for state in ("off", "on")]
    inputs = {"36 features": table.table_data(10_000), "2,000 features": shapes.shape_data("wide-2000", options.scale)}
    return {
        f"{size}, {name}": measured
        for size, data in inputs.items()
        for name, measured in race(contenders, data, options).items()
    }
