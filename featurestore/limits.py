"""Sizes past which input is refused. The reference docs print each with the comment above it."""

# Bytes in one definition file.
DEFINITION_BYTES = 5_000_000
# Values in one definition file, once its YAML aliases are expanded.
DEFINITION_VALUES = 500_000
# Characters in one definition file, once its YAML aliases are expanded.
DEFINITION_CHARACTERS = 10_000_000
# Levels of nesting in one definition file.
DEFINITION_DEPTH = 32
# Characters in one formula.
FORMULA_LENGTH = 20_000
# Levels of nesting in one formula.
FORMULA_DEPTH = 100
# Characters that one `replace` may add to a text, or that joining texts may add to the longest of them.
TEXT_GROWTH = 100_000
# Features in one chain, each reading the one before.
GRAPH_DEPTH = 100
# Columns in one source.
SOURCE_COLUMNS = 10_000
# Empty cells between A1 and the furthest filled cell of a workbook's sheet.
SHEET_EMPTY_CELLS = 10_000_000
# Keys times steps in one grid.
GRID_ROWS = 500_000_000
# Columns that one input expands to: one-hot and multi-hot categories, polynomial terms, target classes.
FEATURE_COLUMNS = 1_000
# Terms, with their repeats, in the train texts of one `tfidf`.
TFIDF_TERMS = 100_000_000
# Distinct terms in those texts, before `max_terms` chooses among them.
VOCABULARY_TERMS = 5_000_000
# Terms that one `tfidf` keeps, times its `components`.
VOCABULARY_WEIGHTS = 50_000_000
# Bytes in the weights of a `text_embed` model.
EMBEDDING_MODEL_BYTES = 2_000_000_000
# Floats in one embedding of `text_embed`, or in one list of `unpack`.
EMBEDDING_WIDTH = 4_096
# Values in the train rows that `resample` makes, or measures distances between.
RESAMPLE_VALUES = 200_000_000
# Pairs of rows among which `smote` and `tomek` look for neighbours. `cluster_centroids` gets a hundredth as many.
RESAMPLE_PAIRS = 100_000_000_000
# Columns that `forward` and `backward` selection search through.
STEPWISE_COLUMNS = 300
# Values in a feature of text that a pandas frame gives as a category. With more, it stays text.
CATEGORY_LEVELS = 100_000
# Columns whose correlations with each other are computed.
CORRELATED_COLUMNS = 3_000
# Bytes in the body of one HTTP request.
REQUEST_BYTES = 2_000_000
# Rows in one HTTP request.
REQUEST_ROWS = 1_000
# Seconds that a connection has to begin an HTTP request, and then to finish sending it.
REQUEST_SECONDS = 10
# Rows in one push. Over HTTP, the limits of a request apply too.
PUSH_ROWS = 100_000
# Bytes in one push.
PUSH_BYTES = 50_000_000
# Seconds by which a pushed row's `time` or `available` may be ahead of the clock.
PUSH_AHEAD_SECONDS = 300
# Rows that `embed` lays out. A larger set is sampled.
EMBEDDED_ROWS = 100_000
# Values in the rows that `select` or `resample` brings to the driver of a build on Spark.
SPARK_DRIVER_VALUES = 200_000_000
# Rows that must meet in one Spark task: a group of `fill`, of a median or of a distinct count, or one value's repeats.
SPARK_TASK_ROWS = 100_000_000
