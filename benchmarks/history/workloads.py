"""Lookup and Windows, each on integer keys and on skewed text keys; Revised; and Two hops."""

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, feast_python, race
from benchmarks.history import peers
from benchmarks.history.data import definitions, history_data, revised_data, two_hops_data

WARM, COLD = f"{OURS}, events snapshotted", f"{OURS}, from an empty store"


def build(data, work, kind, rows="rows", **settings):
    store = open_store(work, **settings)

    def run():
        store.register(definitions(data, kind, rows))
        store.build("history")

    return run


def build_for_other_rows(data, work, kind):
    return build(data, work, kind, rows="earlier_rows")


def agree(folders):
    ours = result_in(folders[COLD])
    for name in folders.keys() - {COLD}:
        assert_same(name, result_in(folders[name]).sort_by("id"), ours, ours.column_names[1:], tolerance=1e-6)


def lookup(options, skewed_text=False):
    others = [
        Contender("DuckDB ASOF JOIN", peers.duckdb_lookup),
        Contender("Polars join_asof", peers.polars_lookup),
        Contender("pandas merge_asof", peers.pandas_lookup),
        Contender("Feast on DuckDB", peers.feast_lookup, python=feast_python()),
    ]
    return race(_ours("lookup") + others, history_data(options.scale, skewed_text=skewed_text), options, agree)


def windows(options, skewed_text=False):
    others = [Contender("DuckDB range join", peers.duckdb_windows), Contender("Polars rolling", peers.polars_windows)]
    return race(_ours("windows") + others, history_data(options.scale, skewed_text=skewed_text), options, agree)


def revised(options):
    others = [
        Contender("DuckDB, sorting only revised events", peers.duckdb_revised),
        Contender("DuckDB, lead() over all events", peers.duckdb_revised_by_lead),
    ]
    return race(_ours("revised") + others, revised_data(options.scale), options, agree)


def two_hops(options):
    others = [
        Contender("DuckDB window frames", peers.duckdb_two_hops, once=True),
        Contender("DuckDB daily totals", peers.duckdb_two_hops_by_day),
    ]
    return race(_ours("two hops") + others, two_hops_data(options.scale), options, agree)


def _ours(kind):
    return [Contender(WARM, build, {"kind": kind}, build_for_other_rows), Contender(COLD, build, {"kind": kind})]
