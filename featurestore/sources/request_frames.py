"""Moved to `fields`."""

from featurestore.sources.fields import Field
from featurestore.sources.fields import columns_of as columns_of

read_column, read_values = Field.read_column, Field.read_values
