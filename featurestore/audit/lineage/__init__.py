"""`lineage`: following data from source columns through features, sets and builds to runs and models."""
