"""Table, and the workloads that start from its build."""

import pyarrow.compute as pc

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, race
from benchmarks.table import peers
from benchmarks.table.data import ROWS, definitions, table_data

EDIT = f"{OURS}, after one edit"


def build(data, work, log_offset=1, **settings):
    store = open_store(work, **settings)

    def run():
        store.register(definitions(data, log_offset=log_offset))
        store.build("table")

    return run


def edit(data, work):
    return build(data, work, log_offset=2)


def table(options):
    contenders = [
        Contender(OURS, build),
        Contender("DuckDB by hand", peers.duckdb),
        Contender("Polars by hand", peers.polars),
        Contender("scikit-learn and pandas", peers.scikit_learn),
        Contender(EDIT, edit, before=build),
    ]
    return race(contenders, table_data(int(ROWS * options.scale)), options, agree)


def agree(folders):
    ours = result_in(folders[OURS])
    for name in folders.keys() - {OURS, EDIT}:
        theirs = result_in(folders[name])
        theirs = theirs.sort_by("position") if "position" in theirs.column_names else theirs
        for column in ours.column_names[1:]:
            # Folds differ between contenders, and so does the mean of a group that has only NULLs.
            rows = pc.equal(ours["_split"], "test") if column.endswith("_target") else ours[column].is_valid()
            assert_same(name, theirs.select([column]).filter(rows), ours.select([column]).filter(rows), [column])


def ten_times(options):
    rows, limited = int(ROWS * options.scale), {"memory_limit": "2GB"}
    return {
        f"{times}x the rows": race([Contender(OURS, build, limited)], table_data(rows * times), options)[OURS]
        for times in (1, 10)
    }


def fetch_build(data, work):
    store = open_store(work)
    build_id = store.list("builds")[0]["build"]
    return lambda: store.fetch(build_id).to_arrow()


def read_files(data, work):
    from concurrent.futures import ThreadPoolExecutor

    import pyarrow.parquet as pq

    files = list((work / "store" / "columns").iterdir())
    return lambda: list(ThreadPoolExecutor(2).map(pq.read_table, files))


def fetch(options):
    contenders = [Contender(OURS, fetch_build, before=build), Contender("pyarrow", read_files, before=build)]
    return race(contenders, table_data(int(ROWS * options.scale)), options)
