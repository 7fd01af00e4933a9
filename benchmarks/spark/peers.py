"""Table and Windows as an expert would write them in PySpark. They may leave the rows in any order."""

import math

from benchmarks.history.data import WINDOW_DAYS
from benchmarks.spark.cluster import measured, start
from benchmarks.table.data import BINNED, BINS, FOLDS, LARGE, LOGGED, MEASURE, NUMBERS, SCALED, SMALL, SMOOTHING

# Spark's exact quantiles hold a column in one task, so this peer is let off with its default approximate ones.
RANK_ERROR = 0.001


def table(data, work):
    from pyspark.ml.feature import Bucketizer, Imputer
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    spark = start()

    def encodings(train, name, priors):
        """For each category and fold; the fold of a test row is -1."""
        sums = {"n": F.count("*"), "hits": F.sum("y"), "total": F.sum(MEASURE), "known": F.count(MEASURE)}
        cells = train.groupBy(name, "fold").agg(*(each.alias(label) for label, each in sums.items())).cache()
        totals = cells.groupBy(name).agg(*(F.sum(label).alias(f"all_{label}") for label in sums))
        grid = totals.crossJoin(F.broadcast(priors)).join(cells, [name, "fold"], "left").fillna(0, ["n", "hits"])
        target = (grid.all_hits - grid.hits + SMOOTHING * grid.prior) / (grid.all_n - grid.n + SMOOTHING)
        values = {"count": grid.all_n, "target": target, "mean": F.try_divide(grid.all_total, grid.all_known)}
        return grid.select(name, "fold", *(each.alias(f"{name}_{kind}") for kind, each in values.items()))

    def run():
        rows = spark.read.parquet(str(data / "rows.parquet")).withColumn("position", F.col("_metadata.row_index"))
        is_train, filled = F.col("part") == "train", {name: f"{name}_filled" for name in NUMBERS}
        rows = rows.withColumn("fold", F.when(is_train, rows.position % FOLDS).otherwise(-1))
        imputer = Imputer(strategy="median", inputCols=NUMBERS, outputCols=[*filled.values()], relativeError=RANK_ERROR)
        rows = imputer.fit(rows.where(is_train)).transform(rows)
        train, cuts = rows.where(is_train), [cut / BINS for cut in range(1, BINS)]
        fit = train.agg(
            *(F.avg(filled[name]).alias(f"{name}_mean") for name in SCALED),
            *(F.stddev_pop(filled[name]).alias(f"{name}_std") for name in SCALED),
            F.avg(MEASURE).alias("mean"),
            F.avg("y").alias("prior"),
        ).first()
        edges = train.approxQuantile([filled[name] for name in BINNED], cuts, RANK_ERROR)
        seen = train.agg(*(F.sort_array(F.collect_set(name)).alias(name) for name in SMALL)).first()
        folds = train.groupBy("fold").agg(F.count("*").alias("n"), F.sum("y").alias("hits"))
        folds, every = folds.union(spark.sql("SELECT -1, 0, 0")), Window.partitionBy()
        prior = (F.sum("hits").over(every) - folds.hits) / (F.sum("n").over(every) - folds.n)
        priors = folds.select("fold", prior.alias("prior")).cache()
        for name in LARGE:
            rows = rows.join(F.broadcast(encodings(train, name, priors)), [name, "fold"], "left")
        # A value on an edge belongs to the bin below it.
        splits = [[-math.inf, *(math.nextafter(edge, math.inf) for edge in own), math.inf] for own in edges]
        bins = [f"{name}_bin" for name in BINNED]
        rows = Bucketizer(splitsArray=splits, inputCols=[filled[n] for n in BINNED], outputCols=bins).transform(rows)
        unseen = {"count": 0, "target": fit["prior"], "mean": fit["mean"]}
        rows.select(
            "position",
            rows.part.alias("_split"),
            *(((rows[filled[n]] - fit[f"{n}_mean"]) / fit[f"{n}_std"]).alias(f"{n}_z") for n in SCALED),
            *(F.log1p(filled[n]).alias(f"{n}_log") for n in LOGGED),
            *bins,
            *((rows[n] == value).cast("byte").alias(f"{n}_is_{value}") for n in SMALL for value in seen[n]),
            *(F.coalesce(f"{n}_{k}", F.lit(value)).alias(f"{n}_{k}") for n in LARGE for k, value in unseen.items()),
            "y",
        ).write.parquet(str(work / "out.parquet"))

    return measured(spark, run)


def windows(data, work):
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    spark = start()

    def columns(days):
        frame = Window.partitionBy("key").orderBy("t").rangeBetween(-days * 86_400 * 10**6, -1)
        count, total = F.count("a").over(frame), F.sum("a").over(frame)
        results = {"count": count, "sum": F.coalesce(total, F.lit(0.0)), "mean": F.try_divide(total, count)}
        return [each.alias(f"w_{name}_{days}d") for name, each in (results | {"max": F.max("a").over(frame)}).items()]

    def run():
        rows, events = (
            spark.read.parquet(str(data / f"{name}.parquet")).select("key", F.unix_micros("at").alias("t"), own)
            for name, own in (("rows", "id"), ("events", "a"))
        )
        both = rows.unionByName(events, allowMissingColumns=True)
        found = both.select("id", *(column for days in WINDOW_DAYS for column in columns(days)))
        found.where(found.id.isNotNull()).write.parquet(str(work / "out.parquet"))

    return measured(spark, run)
