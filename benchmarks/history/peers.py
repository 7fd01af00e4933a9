"""Lookups and windows as an expert would write them by hand. They may leave the rows in any order."""

from datetime import timedelta

from benchmarks.history.data import MAX_AGE_DAYS, VALUES, WINDOW_DAYS


def _duckdb(data, work, query):
    import duckdb

    def run():
        db = duckdb.connect()
        for name in ("rows", "events"):
            # Plain timestamps spare it the calendar arithmetic of a time zone.
            naive = 'make_timestamp(epoch_us("at")) AS t'
            db.sql(f"CREATE VIEW {name} AS SELECT *, {naive} FROM '{data / name}.parquet'")
        db.sql(f"COPY ({query}) TO '{work / 'out.parquet'}'")

    return run


def duckdb_lookup(data, work):
    fresh = ", ".join(f"if(e.t >= r.t - INTERVAL {MAX_AGE_DAYS} DAY, {name}, NULL) AS {name}" for name in VALUES)
    return _duckdb(
        data, work, f"SELECT id, {fresh} FROM rows r ASOF LEFT JOIN events e ON r.key = e.key AND r.t >= e.t"
    )


def duckdb_windows(data, work):
    def columns(days):
        inside = f"(a) FILTER (e.t >= r.t - INTERVAL {days} DAY)"
        results = {"count": f"count{inside}", "sum": f"coalesce(sum{inside}, 0)", "mean": f"avg{inside}"}
        return ", ".join(f"{sql} AS w_{name}_{days}d" for name, sql in (results | {"max": f"max{inside}"}).items())

    join = f"r.key = e.key AND e.t < r.t AND e.t >= r.t - INTERVAL {max(WINDOW_DAYS)} DAY"
    selected = ", ".join(map(columns, WINDOW_DAYS))
    return _duckdb(data, work, f"SELECT id, {selected} FROM rows r LEFT JOIN events e ON {join} GROUP BY id")


def polars_lookup(data, work):
    import polars as pl

    def run():
        rows, events = (pl.scan_parquet(data / f"{name}.parquet").sort("at") for name in ("rows", "events"))
        found = rows.join_asof(events, on="at", by="key", tolerance=f"{MAX_AGE_DAYS}d", check_sortedness=False)
        found.select("id", *VALUES).sink_parquet(work / "out.parquet", compression="snappy")

    return run


def polars_windows(data, work):
    import polars as pl

    def run():
        rows, events = pl.scan_parquet(data / "rows.parquet"), pl.scan_parquet(data / "events.parquet")
        both = pl.concat([events.select("key", "at", "a"), rows], how="diagonal").sort("key", "at").collect().lazy()
        a, asking, found = pl.col("a"), pl.col("id").is_not_null(), []
        for days in WINDOW_DAYS:
            results = {"count": a.count(), "sum": a.sum(), "mean": a.mean(), "max": a.max()}
            window = both.rolling("at", period=f"{days}d", closed="left", group_by="key")
            found.append(window.agg(**{f"w_{name}_{days}d": each for name, each in results.items()}).drop("key", "at"))
        out = pl.concat([both.select("id"), *found], how="horizontal").filter(asking)
        out.sink_parquet(work / "out.parquet", compression="snappy")

    return run


def pandas_lookup(data, work):
    import pandas as pd

    def run():
        rows, events = (pd.read_parquet(data / f"{name}.parquet").sort_values("at") for name in ("rows", "events"))
        found = pd.merge_asof(rows, events, on="at", by="key", tolerance=timedelta(days=MAX_AGE_DAYS))
        found[["id", *VALUES]].to_parquet(work / "out.parquet")

    return run


def feast_store(data, work):
    """A Feast repository in `work`, on its DuckDB offline store and SQLite online store."""
    import pyarrow.parquet as pq
    from feast import Entity, FeatureStore, FeatureView, Field, FileSource, ValueType
    from feast.data_format import ParquetFormat
    from feast.types import Float64

    (work / "feature_store.yaml").write_text(
        f"project: benchmark\nprovider: local\nregistry: {work / 'registry.db'}\nentity_key_serialization_version: 3\n"
        f"offline_store: {{type: duckdb}}\nonline_store: {{type: sqlite, path: {work / 'online.db'}}}\n"
    )
    is_text = pq.read_schema(data / "events.parquet").field("key").type == "string"
    entity = Entity(name="customer", join_keys=["key"], value_type=ValueType.STRING if is_text else ValueType.INT64)
    source = FileSource(path=str(data / "events.parquet"), timestamp_field="at", file_format=ParquetFormat())
    schema = [Field(name=name, dtype=Float64) for name in VALUES]
    view = FeatureView(name="events", entities=[entity], ttl=timedelta(days=MAX_AGE_DAYS), schema=schema, source=source)
    store = FeatureStore(str(work))
    store.apply([entity, view])
    return store


def feast_lookup(data, work):
    import pandas as pd
    import pyarrow.parquet as pq

    store = feast_store(data, work)

    def run():
        rows = pd.read_parquet(data / "rows.parquet").rename(columns={"at": "event_timestamp"})
        found = store.get_historical_features(rows, [f"events:{name}" for name in VALUES]).to_arrow()
        pq.write_table(found.select(["id", *VALUES]), work / "out.parquet")

    return run
