"""Computing a build's features in production."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from featurestore.store.area import Area, Reference

if TYPE_CHECKING:
    from types import ModuleType

    from mlflow.models.model import ModelInfo

    from featurestore.deployment.online.publish import Publication
    from featurestore.deployment.online.reader import OnlineFeatures
    from featurestore.deployment.pipeline import Pipeline


class Serving(Area):
    def pipeline(self, reference: Reference) -> Pipeline:
        """A build's fitted plan, for single rows and frames. A set's name means its last-used build."""
        from featurestore.deployment.online.opening import open_pipeline

        return open_pipeline(self._backend, self._backend.find_build(self._resolve(reference)))

    def log_model(
        self,
        model: Any,
        reference: Reference,
        name: str = "model",
        *,
        flavor: ModuleType | None = None,
        registered_model_name: str | None = None,
        **options: Any,
    ) -> ModelInfo:
        """Log a model in the active MLflow run, together with the pipeline of the build that it was trained on.

        The logged model's `predict` takes raw rows, and gives labels in their original form.
        `flavor` is the MLflow module that saves `model`, by default `mlflow.sklearn`. It receives the `options`.
        """
        from featurestore.audit.tracking.logged import log_model

        entry = self._backend.find_build(self._resolve(reference))
        return log_model(self._backend, entry, model, name, flavor, registered_model_name, options)

    def publish(self, reference: Reference, at: datetime | str | None = None) -> Publication:
        """Write every key's `lookup` and `aggregate` values, as of `at` or now, to the online store.

        They come from today's data, and replace the set's last publication in one step.
        """
        from featurestore.deployment.online.publish import publish

        return publish(self._backend, self._backend.find_build(self._resolve(reference)), at)

    def online(self, reference: Reference, max_staleness: str | None = None) -> OnlineFeatures:
        """Features from keys and raw fields, with history from the online store.

        A set's name follows whichever build is published. A version, a build or a model's URI keeps to its own build.
        A publication older than `max_staleness`, by default the set's shortest window, is refused.
        """
        from featurestore.deployment.online.opening import open_online

        return open_online(self._backend, self._resolve(reference), max_staleness)

    def serve(
        self,
        reference: Reference,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        max_staleness: str | None = None,
        ready: Callable[[str], None] | None = None,
    ) -> None:
        """Answer for `online` over HTTP, until interrupted. `ready` is called with the URL once the port is open.

        Callers must send the token in `FEATURESTORE_TOKEN`. Without one, only a loopback address can be served.
        """
        from featurestore.deployment.online.server import serve

        serve(self._backend, self._resolve(reference), host, port, max_staleness, ready)
