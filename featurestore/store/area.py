"""What the parts of `FeatureStore` share."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from featurestore.audit.tracking import is_model_uri
from featurestore.build.cluster import Spark
from featurestore.errors import NotFoundError
from featurestore.storage.backend import Backend

if TYPE_CHECKING:
    from featurestore.build.dataset import TrainingData

Reference: TypeAlias = "str | TrainingData"


class Area:
    """The methods for one kind of work."""

    _backend: Backend
    _spark: Spark

    def _check_output(self, output: str | os.PathLike[str] | None, rows: object = None) -> None:
        from featurestore.storage.locations import check_output

        check_output(self._backend, output, rows)

    def _resolve(self, reference: Reference) -> str:
        """The id of the build behind `runs:/ID` or `models:/NAME/VERSION`. Any other reference stays as it is."""
        if not is_model_uri(reference := as_text(reference)):
            return reference
        from featurestore.audit.tracking.models import build_behind

        return build_behind(self._backend, reference)


def as_text(reference: Reference) -> str:
    """What `fetch` returns stands for its build."""
    if isinstance(reference, str):
        return reference
    from featurestore.build.dataset import TrainingData

    if not isinstance(reference, TrainingData):
        raise NotFoundError(
            f"expected a name, a build's id or what `fetch` returns, but got a value of type "
            f"{type(reference).__name__}. Check the order of the arguments."
        )
    return reference.build
