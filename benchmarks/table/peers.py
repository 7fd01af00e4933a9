"""The Table workload as an expert would write it by hand. Each cross-fits its target encoding, as a safe one must."""

from benchmarks.table.data import BINNED, BINS, FOLDS, LARGE, LOGGED, MEASURE, NUMBERS, SCALED, SMALL, SMOOTHING

_CUTS = [cut / BINS for cut in range(1, BINS)]


def scikit_learn_steps():
    import numpy as np
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

    class Deciles(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            self.edges_ = np.quantile(X, _CUTS, axis=0).T
            return self

        def transform(self, X):
            return np.column_stack([np.searchsorted(edges, X[:, at]) for at, edges in enumerate(self.edges_)])

    class GroupStatistics(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            self.groups_ = {name: X.groupby(name)[MEASURE].agg(["size", "mean"]) for name in LARGE}
            self.mean_ = X[MEASURE].mean()
            return self

        def transform(self, X):
            found = [self.groups_[name].reindex(X[name]) for name in LARGE]
            return np.hstack([each.fillna({"size": 0, "mean": self.mean_}).to_numpy() for each in found])

    def after_imputing(step):
        return make_pipeline(SimpleImputer(strategy="median"), step)

    return ColumnTransformer(
        [
            ("z", after_imputing(StandardScaler()), SCALED),
            ("log", after_imputing(FunctionTransformer(np.log1p)), LOGGED),
            ("bin", after_imputing(Deciles()), BINNED),
            ("is", OneHotEncoder(sparse_output=False, handle_unknown="ignore"), list(SMALL)),
            ("target", TargetEncoder(smooth=SMOOTHING, cv=FOLDS), list(LARGE)),
            ("group", GroupStatistics(), [*LARGE, MEASURE]),
        ]
    )


SCIKIT_LEARN_NAMES = [
    *(f"{name}_{kind}" for kind, names in (("z", SCALED), ("log", LOGGED), ("bin", BINNED)) for name in names),
    *(f"{name}_is_v{code}" for name, size in SMALL.items() for code in range(size)),
    *(f"{name}_target" for name in LARGE),
    *(f"{name}_{kind}" for name in LARGE for kind in ("count", "mean")),
]


def scikit_learn(data, work):
    import numpy as np
    import pandas as pd

    steps = scikit_learn_steps()

    def run():
        rows = pd.read_parquet(data / "rows.parquet")
        train = (rows["part"] == "train").to_numpy()
        values = np.empty((len(rows), len(SCIKIT_LEARN_NAMES)), order="F")
        values[train] = steps.fit_transform(rows[train], rows["y"][train])
        values[~train] = steps.transform(rows[~train])
        out = pd.DataFrame(values, columns=SCIKIT_LEARN_NAMES, copy=False)
        out.assign(_split=rows["part"], y=rows["y"]).to_parquet(work / "out.parquet")

    return run


def polars(data, work):
    import polars as pl

    def encodings(train, name):
        """For each category and fold; the fold of a test row is -1."""
        cells = train.group_by(name, "fold").agg(n=pl.len(), hits=pl.col("y").sum())
        totals = train.group_by(name).agg(count=pl.len(), all_hits=pl.col("y").sum(), mean=pl.col(MEASURE).mean())
        folds = train.group_by("fold").agg(n=pl.len(), hits=pl.col("y").sum())
        folds = pl.concat([folds, pl.LazyFrame({"fold": [-1], "n": [0], "hits": [0]})], how="vertical_relaxed")
        priors = folds.select("fold", prior=(pl.col("hits").sum() - pl.col("hits")) / (pl.col("n").sum() - pl.col("n")))
        grid = totals.join(priors, how="cross").join(cells, on=[name, "fold"], how="left")
        hits, count = pl.col("all_hits") - pl.col("hits").fill_null(0), pl.col("count") - pl.col("n").fill_null(0)
        target = (hits + SMOOTHING * pl.col("prior")) / (count + SMOOTHING)
        return grid.select(name, "fold", **{f"{name}_count": "count", f"{name}_target": target, f"{name}_mean": "mean"})

    def run():
        is_train = pl.col("part") == "train"
        rows = pl.read_parquet(data / "rows.parquet").with_row_index()
        rows = rows.with_columns(fold=pl.when(is_train).then(pl.col("index").cast(pl.Int64) % FOLDS).otherwise(-1))
        train = rows.filter(is_train).lazy()
        medians = train.select(pl.col(NUMBERS).median()).collect().row(0, named=True)
        filled = {name: pl.col(name).fill_null(medians[name]) for name in NUMBERS}
        fits = train.select(
            *(filled[name].mean().alias(f"{name}_mean") for name in SCALED),
            *(filled[name].std(ddof=0).alias(f"{name}_std") for name in SCALED),
            *(filled[name].quantile(_CUTS, "linear").alias(name) for name in BINNED),
            *(pl.col(name).unique().sort().implode() for name in SMALL),
            pl.col(MEASURE).mean().alias("mean"),
            pl.col("y").mean().alias("prior"),
        )
        fitted, *tables = pl.collect_all([fits, *(encodings(train, name) for name in LARGE)])
        fit, out = fitted.row(0, named=True), rows.lazy()
        for name, table in zip(LARGE, tables, strict=True):
            out = out.join(table.lazy(), on=[name, "fold"], how="left", maintain_order="left")
        unseen = {"count": 0, "target": fit["prior"], "mean": fit["mean"]}
        out.select(
            pl.col("part").alias("_split"),
            *(((filled[n] - fit[f"{n}_mean"]) / fit[f"{n}_std"]).alias(f"{n}_z") for n in SCALED),
            *(filled[n].log1p().alias(f"{n}_log") for n in LOGGED),
            *(pl.sum_horizontal(filled[n] > edge for edge in fit[n]).alias(f"{n}_bin") for n in BINNED),
            *((pl.col(n) == value).cast(pl.Int8).alias(f"{n}_is_{value}") for n in SMALL for value in fit[n]),
            *(pl.col(f"{n}_{kind}").fill_null(value) for n in LARGE for kind, value in unseen.items()),
            "y",
        ).sink_parquet(work / "out.parquet", compression="snappy")

    return run


def duckdb(data, work):
    """Its joins may reorder rows, so it writes each row's position rather than pay for a sort."""
    import duckdb

    def run():
        db = duckdb.connect()

        def one(columns):
            return db.sql(f"SELECT {', '.join(columns)} FROM train").fetchall()[0]

        db.sql(f"""
            CREATE VIEW rows AS SELECT *, if(part = 'train', file_row_number % {FOLDS}, -1) AS fold
            FROM read_parquet('{data / "rows.parquet"}', file_row_number = true);
            CREATE VIEW train AS FROM rows WHERE part = 'train'""")
        filled = {name: f"coalesce({name}, {one([f'median({name})'])[0]}::DOUBLE)" for name in NUMBERS}
        *moments, mean, prior = one(
            [*(f"[avg({filled[n]}), stddev_pop({filled[n]})]" for n in SCALED), f"avg({MEASURE})", "avg(y)"]
        )
        edges = [one([f"quantile_cont({filled[name]}, {_CUTS})"])[0] for name in BINNED]
        categories = one([f"list_sort(list(DISTINCT {name}))" for name in SMALL])
        db.sql("""
            CREATE TABLE priors AS
            SELECT fold, (sum(hits) OVER () - hits) / (sum(n) OVER () - n) AS prior
            FROM (SELECT fold, count(*) AS n, sum(y) AS hits FROM train GROUP BY ALL UNION ALL SELECT -1, 0, 0)""")
        for name in LARGE:
            db.sql(f"""
                CREATE TABLE by_{name} AS
                WITH cells AS (SELECT {name}, fold, count(*) AS n, sum(y) AS hits, sum({MEASURE}) AS total,
                                      count({MEASURE}) AS known FROM train GROUP BY ALL),
                totals AS (SELECT {name}, sum(n)::BIGINT AS all_n, sum(hits) AS all_hits,
                                  sum(total) / sum(known) AS mean FROM cells GROUP BY ALL)
                SELECT {name}, fold, all_n AS {name}_count, mean AS {name}_mean,
                    (all_hits - coalesce(hits, 0) + {SMOOTHING} * prior) / (all_n - coalesce(n, 0) + {SMOOTHING})
                    AS {name}_target
                FROM totals CROSS JOIN priors LEFT JOIN cells USING ({name}, fold)""")
        unseen = {"count": 0, "target": f"{prior}::DOUBLE", "mean": f"{mean}::DOUBLE"}
        columns = [
            *(f"({filled[n]} - {m}::DOUBLE) / {s}::DOUBLE AS {n}_z" for n, (m, s) in zip(SCALED, moments, strict=True)),
            *(f"ln(1 + {filled[n]}) AS {n}_log" for n in LOGGED),
            *(
                " + ".join(f"({filled[n]} > '{edge}'::DOUBLE)::TINYINT" for edge in own) + f" AS {n}_bin"
                for n, own in zip(BINNED, edges, strict=True)
            ),
            *(f"({n} = '{v}')::TINYINT AS {n}_is_{v}" for n, own in zip(SMALL, categories, strict=True) for v in own),
            *(f"coalesce({n}_{kind}, {value}) AS {n}_{kind}" for n in LARGE for kind, value in unseen.items()),
        ]
        joins = " ".join(f"LEFT JOIN by_{name} USING ({name}, fold)" for name in LARGE)
        db.sql(f"""
            COPY (SELECT file_row_number AS position, part AS _split, {", ".join(columns)}, y FROM rows {joins})
            TO '{work / "out.parquet"}'""")

    return run
