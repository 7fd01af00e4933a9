"""What the parts of `FeatureStore` share."""

from featurestore.backend import Backend
from featurestore.spark import Spark
from featurestore.tracking import is_model_uri


class Area:
    """The methods for one kind of work."""

    _backend: Backend
    _spark: Spark

    def _resolve(self, reference: str) -> str:
        """The id of the build behind `runs:/ID` or `models:/NAME/VERSION`. Any other reference stays as it is."""
        if not is_model_uri(reference):
            return reference
        from featurestore.tracking.models import build_behind

        return build_behind(self._backend, reference)
