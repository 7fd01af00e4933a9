"""What the parts of `FeatureStore` share."""

from featurestore.backend import Backend


class Area:
    """The methods for one kind of work."""

    _backend: Backend
