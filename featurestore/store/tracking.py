"""MLflow, and lineage from source columns to models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from featurestore.store.area import Area, Reference, as_text

if TYPE_CHECKING:
    from featurestore.audit.tracking.sync import Synced
    from featurestore.storage.registry.builds import LinkedRun


class Tracking(Area):
    @property
    def tracking_uri(self) -> str:
        """Where builds are logged. Give it to `mlflow.set_tracking_uri` to keep your own runs there too."""
        from featurestore.audit.tracking.connection import ready_uri

        return ready_uri(self._backend)

    def sync(self) -> Synced:
        """Log to MLflow the builds and links that it lacks, even with tracking off. Doing it again changes nothing."""
        from featurestore.audit.tracking.sync import sync

        return sync(self._backend)

    def link(self, build: Reference, run_id: str | None = None) -> LinkedRun:
        """Record that an MLflow run, by default the active one, trained on a build. `fetch` does so unasked."""
        from featurestore.audit.tracking.links import link

        return link(self._backend, self._resolve(build), run_id)

    def lineage(self, reference: Reference | None = None, *, downstream: bool = False, format: str = "json") -> Any:
        """What a version, `source.column`, a build, a run or a model came from or, `downstream`, what came of it.

        With no reference, the whole store. `json` gives a dict with `nodes` and `edges`; `tree`, `mermaid` and `dot`
        give text; `openlineage` gives a list of the events of the builds concerned.
        """
        from featurestore.audit.tracking.trace import lineage

        return lineage(self._backend, None if reference is None else as_text(reference), format, downstream=downstream)
