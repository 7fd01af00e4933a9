"""Moved to `values`."""

from featurestore.sources.values import Rule as Rule
