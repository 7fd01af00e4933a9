"""The old name of `scores`."""

from featurestore.build.ranking.scores import Score as Score
