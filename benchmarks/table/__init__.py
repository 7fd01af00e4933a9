"""A wide table of numbers and categories, from Parquet to Parquet."""
