"""Lookups and windows as an expert would write them by hand. They may leave the rows in any order."""

from datetime import timedelta

from benchmarks.history.data import MAX_AGE_DAYS, VALUES, WINDOW_DAYS


def _duckdb(data, work, query, files=".parquet"):
    import duckdb

    def run():
        db = duckdb.connect()
        for name in ("rows", "events"):
            # Plain timestamps spare it the calendar arithmetic of a time zone.
            naive = 'make_timestamp(epoch_us("at")) AS t'
            db.sql(f"CREATE VIEW {name} AS SELECT *, {naive} FROM '{data / name}{files}'")
        db.sql(f"COPY ({query}) TO '{work / 'out.parquet'}'")

    return run


def duckdb_lookup(data, work):
    fresh = ", ".join(f"if(e.t >= r.t - INTERVAL {MAX_AGE_DAYS} DAY, {name}, NULL) AS {name}" for name in VALUES)
    return _duckdb(
        data, work, f"SELECT id, {fresh} FROM rows r ASOF LEFT JOIN events e ON r.key = e.key AND r.t >= e.t"
    )


def _range_join(events, on="true"):
    """Each row meets its key's events of the longest window, and each window filters those."""

    def columns(days):
        inside = f"(a) FILTER (e.t >= r.t - INTERVAL {days} DAY)"
        results = {"count": f"count{inside}", "sum": f"coalesce(sum{inside}, 0)", "mean": f"avg{inside}"}
        return ", ".join(f"{sql} AS w_{name}_{days}d" for name, sql in (results | {"max": f"max{inside}"}).items())

    join = f"r.key = e.key AND e.t < r.t AND e.t >= r.t - INTERVAL {max(WINDOW_DAYS)} DAY AND {on}"
    return f"SELECT id, {', '.join(map(columns, WINDOW_DAYS))} FROM rows r LEFT JOIN {events} e ON {join} GROUP BY id"


def duckdb_windows(data, work, files=".parquet"):
    """`files` follows the name of each table in its path."""
    return _duckdb(data, work, _range_join("events"), files)


def duckdb_revised(data, work):
    """Only the events that have several states are sorted, to find when each state is replaced."""
    known = "make_timestamp(epoch_us(loaded))"
    query = f"""
        WITH revised AS MATERIALIZED (SELECT event FROM events GROUP BY event HAVING count(*) > 1),
        states AS (
            SELECT key, t, a, gone, {known} AS known, 'infinity'::TIMESTAMP AS replaced
            FROM events ANTI JOIN revised USING (event)
            UNION ALL
            SELECT key, t, a, gone, {known}, lead({known}, 1, 'infinity') OVER (PARTITION BY event ORDER BY loaded)
            FROM events SEMI JOIN revised USING (event)
        )
        {_range_join("(FROM states WHERE NOT gone)", "e.known <= r.t AND r.t < e.replaced")}
    """
    return _duckdb(data, work, query)


def duckdb_revised_by_lead(data, work):
    known = "make_timestamp(epoch_us(loaded))"
    replaced = f"lead({known}, 1, 'infinity') OVER (PARTITION BY event ORDER BY loaded)"
    states = f"(SELECT key, t, a, {known} AS known, {replaced} AS replaced FROM events QUALIFY NOT gone)"
    return _duckdb(data, work, _range_join(states, "e.known <= r.t AND r.t < e.replaced"))


def _by_category(data):
    """Rows and events, each with a number for its category."""
    return f"""
        codes AS (SELECT key, dense_rank() OVER (ORDER BY category)::INTEGER AS code FROM '{data}/categories.parquet'),
        r AS (SELECT id, code, t FROM rows LEFT JOIN codes USING (key)),
        e AS (SELECT code, t, a FROM events JOIN codes USING (key))
    """


def duckdb_two_hops(data, work):
    """A category has too many events for a range join, so windows slide over rows and events together."""

    def columns(days):
        results = {"count": "count(a) OVER {0}", "sum": "coalesce(sum(a) OVER {0}, 0)", "max": "max(a) OVER {0}"}
        return ", ".join(f"{sql.format(f'w{days}')} AS w_{name}_{days}d" for name, sql in results.items())

    frame = "PARTITION BY code ORDER BY t RANGE BETWEEN INTERVAL {} DAY PRECEDING AND INTERVAL 1 MICROSECOND PRECEDING"
    means = ", ".join(f"w_sum_{days}d / nullif(w_count_{days}d, 0) AS w_mean_{days}d" for days in WINDOW_DAYS)
    query = f"""
        WITH {_by_category(data)}
        SELECT *, {means} FROM (
            SELECT id, {", ".join(map(columns, WINDOW_DAYS))} FROM (FROM e UNION ALL BY NAME FROM r)
            WINDOW {", ".join(f"w{days} AS ({frame.format(days)})" for days in WINDOW_DAYS)}
            QUALIFY id IS NOT NULL
        )
    """
    return _duckdb(data, work, query)


def duckdb_two_hops_by_day(data, work):
    """A window is the rest of its first day, whole days, added up beforehand, and the start of the row's day."""
    totals = "count(a) AS n, sum(a) AS total, max(a) AS most"

    def part_of_day(name, days, side):
        on = f"e.code = r.code AND e.day = r.day - {days} AND e.t {side} r.t - INTERVAL {days} DAY"
        return f"{name} AS (SELECT id, {totals} FROM dated_r r JOIN dated_e e ON {on} GROUP BY id)"

    def whole_days(days):
        over = f"OVER (PARTITION BY code ORDER BY day RANGE BETWEEN {days - 1} PRECEDING AND 1 PRECEDING)"
        return f"sum(n) {over} AS n{days}, sum(total) {over} AS total{days}, max(most) {over} AS most{days}"

    def columns(days):
        n, total = (
            f"(coalesce(today.{x}, 0) + coalesce({x}{days}, 0) + coalesce(first{days}.{x}, 0))" for x in ("n", "total")
        )
        return (
            f"{n}::BIGINT AS w_count_{days}d, {total} AS w_sum_{days}d, {total} / nullif({n}, 0) AS w_mean_{days}d, "
            f"greatest(today.most, most{days}, first{days}.most) AS w_max_{days}d"
        )

    day = "epoch_us(t) // 86400000000 AS day"
    query = f"""
        WITH {_by_category(data)},
        dated_r AS MATERIALIZED (SELECT *, {day} FROM r), dated_e AS MATERIALIZED (SELECT *, {day} FROM e),
        daily AS (
            SELECT code, day, {totals}
            FROM (SELECT code, day, a FROM dated_e UNION ALL SELECT code, day, NULL FROM dated_r) GROUP BY ALL
        ),
        whole AS (SELECT code, day, {", ".join(map(whole_days, WINDOW_DAYS))} FROM daily),
        {part_of_day("today", 0, "<")}, {", ".join(part_of_day(f"first{days}", days, ">=") for days in WINDOW_DAYS)}
        SELECT id, {", ".join(map(columns, WINDOW_DAYS))}
        FROM dated_r LEFT JOIN whole USING (code, day) LEFT JOIN today USING (id)
        {" ".join(f"LEFT JOIN first{days} USING (id)" for days in WINDOW_DAYS)}
    """
    return _duckdb(data, work, query)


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
