"""Moved to `expr/ops/base`."""

from featurestore.expr.ops.base import finite, text

__all__ = ["finite", "text"]
