"""Moved to `expr/nodes`."""

from featurestore.expr.nodes import SharedWork

__all__ = ["SharedWork"]
