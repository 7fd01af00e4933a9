"""What the store holds and how it came about: log, diff, explain, verify, lineage, the report, and MLflow's copy."""
