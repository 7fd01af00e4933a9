"""The old name of `association`."""

from featurestore.build.ranking.association import Contingency as Contingency
