"""Table and Edit on another shape: orders with times, integer ids, skewed text and formulas, split by date."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, dataset, race
from benchmarks.table.workloads import EDIT

ROWS, CUSTOMERS, PRODUCTS = 4_000_000, 300_000, 20_000
CHANNELS = ["app", "phone", "shop", "web"]
TEST_FROM = datetime(2025, 10, 1, tzinfo=UTC)
LEAST_ORDERS = 500  # of a product that is not rare


def orders_data(rows):
    def make(folder):
        random = np.random.default_rng(3)
        start = int(datetime(2025, 1, 1, tzinfo=UTC).timestamp())
        products = pa.array([f"SKU-{number:05}" for number in range(PRODUCTS)])
        table = {
            "at": pa.array(
                (start + np.sort(random.integers(365 * 86_400, size=rows))) * 10**6, pa.timestamp("us", "UTC")
            ),
            "customer": random.integers(CUSTOMERS, size=rows) * 7_919 + 10**9,
            "product": products.take((random.zipf(1.2, rows) - 1) % PRODUCTS),
            "channel": pa.array(CHANNELS).take(random.integers(len(CHANNELS), size=rows)),
            "price": random.lognormal(3, 1, rows).round(2),
            "quantity": random.geometric(0.4, rows),
            "discount": pa.array(random.integers(0, 30, rows) / 100, mask=random.random(rows) < 0.4),
            "returned": (random.random(rows) < 0.1).astype(np.int64),
        }
        pq.write_table(pa.table(table), folder / "rows.parquet")

    return dataset(f"orders-{rows}", make)


def definitions(data, highest_price):
    features = {
        "discount_filled": {"transform": "impute", "input": "orders.discount"},
        "no_discount": {"transform": "missing_flag", "input": "orders.discount"},
        "total": {"transform": "formula", "expr": "orders.price * orders.quantity * (1 - discount_filled)"},
        "total_scaled": {"transform": "robust_scale", "input": "total"},
        "price_capped": {"transform": "formula", "expr": f"least(orders.price, {highest_price})"},
        "quantity_unit": {"transform": "min_max", "input": "orders.quantity"},
        "placed": {"transform": "date_parts", "input": "orders.at", "parts": ["month", "day", "hour"]},
        "channel_is": {"transform": "one_hot", "input": "orders.channel"},
        "common_product": {"transform": "rare", "input": "orders.product", "min_count": LEAST_ORDERS},
        "product_orders": {"transform": "count_encode", "input": "common_product"},
        "customer_orders": {"transform": "count_encode", "input": "orders.customer"},
        "customer_price": {
            "transform": "group",
            "input": "orders.price",
            "by": "orders.customer",
            "agg": ["mean", "max"],
        },
        "usual_price": {"transform": "group", "input": "orders.price", "by": ["orders.product", "orders.channel"]},
        "price_ratio": {"transform": "formula", "expr": "orders.price / usual_price"},
    }
    shown = [name for name in features if name not in ("common_product", "usual_price")]
    split = {"method": "time", "test": TEST_FROM.isoformat()}
    return {
        "sources": {"orders": {"path": str(data / "rows.parquet"), "time": "at"}},
        "features": features,
        "training_sets": {"orders_set": {"source": "orders", "label": "returned", "split": split, "features": shown}},
    }


def build(data, work, highest_price=200, **settings):
    store = open_store(work, **settings)

    def run():
        store.register(definitions(data, highest_price))
        store.build("orders_set")

    return run


def edit(data, work, **settings):
    return build(data, work, highest_price=300, **settings)


def polars(data, work):
    import polars as pl

    def run():
        rows, is_train, price = pl.read_parquet(data / "rows.parquet"), pl.col("at") < TEST_FROM, pl.col("price")
        discount = pl.col("discount").fill_null(pl.col("discount").filter(is_train).mean())
        rows = rows.with_columns(discount_filled=discount, total=price * pl.col("quantity") * (1 - discount))
        train, total, quantity = rows.lazy().filter(is_train), pl.col("total"), pl.col("quantity")
        is_rare = pl.col("n") < LEAST_ORDERS
        fitted, products, customers, usual = pl.collect_all(
            [
                train.select(
                    median=total.median(),
                    spread=total.quantile(0.75, "linear") - total.quantile(0.25, "linear"),
                    least=quantity.min(),
                    most=quantity.max(),
                    mean=price.mean(),
                    max=price.max(),
                ),
                train.group_by("product").agg(n=pl.len()),
                train.group_by("customer").agg(orders=pl.len(), mean=price.mean(), max=price.max()),
                train.group_by("product", "channel").agg(usual=price.mean()),
            ]
        )
        fit, out = fitted.row(0, named=True), rows.lazy()
        for table, keys in (
            (products.filter(~is_rare), "product"),
            (customers, "customer"),
            (usual, ["product", "channel"]),
        ):
            out = out.join(table.lazy(), on=keys, how="left", maintain_order="left")
        at = pl.col("at").dt
        out.select(
            "discount_filled",
            "total",
            "returned",
            *((pl.col("channel") == name).cast(pl.Int8).alias(f"channel_is_{name}") for name in CHANNELS),
            _split=pl.when(is_train).then(pl.lit("train")).otherwise(pl.lit("test")),
            no_discount=pl.col("discount").is_null().cast(pl.Int8),
            total_scaled=(total - fit["median"]) / fit["spread"],
            price_capped=price.clip(upper_bound=200),
            quantity_unit=(quantity - fit["least"]) / (fit["most"] - fit["least"]),
            placed_month=at.month(),
            placed_day=at.day(),
            placed_hour=at.hour(),
            product_orders=pl.col("n").fill_null(products.filter(is_rare)["n"].sum()),
            customer_orders=pl.col("orders").fill_null(0),
            customer_price_mean=pl.col("mean").fill_null(fit["mean"]),
            customer_price_max=pl.col("max").fill_null(fit["max"]),
            price_ratio=price / pl.col("usual").fill_null(fit["mean"]),
        ).sink_parquet(work / "out.parquet", compression="snappy")

    return run


def duckdb(data, work):
    """Its joins may reorder rows, so it writes each row's position rather than pay for a sort."""
    import duckdb

    def run():
        db = duckdb.connect()
        db.sql(f"""
            SET TimeZone = 'UTC';
            CREATE VIEW rows AS SELECT *, "at" < '{TEST_FROM}' AS is_train
            FROM read_parquet('{data / "rows.parquet"}', file_row_number = true);
            CREATE VIEW train AS FROM rows WHERE is_train;
            CREATE TABLE products AS SELECT product, count(*) AS n FROM train GROUP BY ALL""")
        discount, least, most, mean, highest = db.sql(
            "SELECT avg(discount), min(quantity), max(quantity), avg(price), max(price) FROM train"
        ).fetchall()[0]
        filled = f"coalesce(discount, {discount}::DOUBLE)"
        total = f"price * quantity * (1 - {filled})"
        low, median, high = db.sql(f"SELECT quantile_cont({total}, [0.25, 0.5, 0.75]) FROM train").fetchall()[0][0]
        (rare,) = db.sql(f"SELECT coalesce(sum(n), 0) FROM products WHERE n < {LEAST_ORDERS}").fetchall()[0]
        flags = ", ".join(f"(channel = '{name}')::TINYINT AS channel_is_{name}" for name in CHANNELS)
        db.sql(f"""
            COPY (
                WITH customers AS (SELECT customer, count(*) AS orders, avg(price) AS mean, max(price) AS max
                                   FROM train GROUP BY ALL),
                usual AS (SELECT product, channel, avg(price) AS usual FROM train GROUP BY ALL)
                SELECT file_row_number AS position, if(is_train, 'train', 'test') AS _split, returned, {flags},
                    {filled} AS discount_filled, (discount IS NULL)::TINYINT AS no_discount, {total} AS total,
                    ({total} - {median}::DOUBLE) / {high - low}::DOUBLE AS total_scaled,
                    least(price, 200) AS price_capped, (quantity - {least}) / {most - least} AS quantity_unit,
                    month("at"::TIMESTAMP) AS placed_month, day("at"::TIMESTAMP) AS placed_day,
                    hour("at"::TIMESTAMP) AS placed_hour, if(n >= {LEAST_ORDERS}, n, {rare}) AS product_orders,
                    coalesce(orders, 0) AS customer_orders, coalesce(mean, {mean}::DOUBLE) AS customer_price_mean,
                    coalesce(max, {highest}::DOUBLE) AS customer_price_max,
                    price / coalesce(usual, {mean}::DOUBLE) AS price_ratio
                FROM rows LEFT JOIN products USING (product) LEFT JOIN customers USING (customer)
                LEFT JOIN usual USING (product, channel)
            ) TO '{work / "out.parquet"}'""")

    return run


def agree(folders):
    ours = result_in(folders[OURS])
    for name in folders.keys() - {OURS, EDIT}:
        theirs = result_in(folders[name])
        theirs = theirs.sort_by("position") if "position" in theirs.column_names else theirs
        assert_same(name, theirs, ours, ours.column_names[1:])


def orders(options):
    contenders = [
        Contender(OURS, build),
        Contender("DuckDB by hand", duckdb),
        Contender("Polars by hand", polars),
        Contender(EDIT, edit, before=build),
    ]
    return race(contenders, orders_data(int(ROWS * options.scale)), options, agree)
