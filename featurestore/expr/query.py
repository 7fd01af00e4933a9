"""Moved to `expr/batch`."""

from featurestore.expr.batch import output_type

__all__ = ["output_type"]
