"""Taking a snapshot of a clean CSV file."""

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store
from benchmarks.harness import Contender, dataset, race
from benchmarks.table.data import LARGE, NUMBERS, SMALL, table_data

ROWS = 4_000_000  # about 1 GB


def ours(data, work):
    store = open_store(work)
    return lambda: store.register({"sources": {"rows": {"path": str(data / "rows.csv")}}})


def duckdb(data, work):
    import duckdb

    types = dict.fromkeys(NUMBERS, "DOUBLE") | dict.fromkeys([*SMALL, *LARGE, "part"], "VARCHAR") | {"y": "BIGINT"}
    rows = f"read_csv('{data / 'rows.csv'}', header = true, auto_detect = false, columns = {types})"
    return lambda: duckdb.sql(f"COPY (FROM {rows}) TO '{work / 'out.parquet'}'")


def agree(folders):
    mine, theirs = folders.values()
    got, want = pq.read_table(next(mine.glob("store/snapshots/*"))), pq.read_table(theirs / "out.parquet")
    assert_same(OURS, got, want, [*NUMBERS, "y"], tolerance=0)
    assert all(got[name].cast("string").equals(want[name]) for name in LARGE)


def ingest(options):
    rows = int(ROWS * options.scale)
    table = table_data(rows) / "rows.parquet"
    data = dataset(f"csv-{rows}", lambda folder: pyarrow.csv.write_csv(pq.read_table(table), folder / "rows.csv"))
    return race([Contender(OURS, ours), Contender("DuckDB, types given", duckdb)], data, options, agree)
