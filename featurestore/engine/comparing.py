"""The old home of three functions of `streams`."""

from featurestore.engine.streams import differing, side_by_side, spool

__all__ = ["differing", "side_by_side", "spool"]
