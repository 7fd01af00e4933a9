"""Scoring feature columns, for a set's `select` and for `rank`. It reads no files."""
