"""What every pass over rows stands on: batches, threads and DuckDB."""
