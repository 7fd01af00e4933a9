"""Table and Windows on two Spark executors, beside hand-written PySpark."""
