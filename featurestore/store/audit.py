"""Asking where things came from, what has changed since, and whether they are still whole."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from featurestore.store.area import Area, Reference, as_text


class Auditing(Area):
    def audit(self, reference: Reference | None = None) -> list[dict[str, Any]]:
        """Who changed what, when and why, and which builds used it: for the store, a name, a version or a build."""
        from featurestore.audit.tracking import is_model_uri
        from featurestore.audit.trail import trail, trail_of_run

        reference = None if reference is None else as_text(reference)
        if reference is None or not is_model_uri(reference):
            return trail(self._backend, reference)
        from featurestore.audit.tracking.models import origin

        found = origin(self._backend, reference)
        return trail_of_run(self._backend, found.run_id, found.builds)

    def diff(self, a: Reference, b: Reference) -> dict[str, Any]:
        """What differs between two features, sources, sets or builds: settings, inputs, fitted parameters and values.

        Parameters and values are compared where both have been built. `causes` then holds any of `definition`, `data`,
        `split` and `engine`.
        """
        from featurestore.audit.diff import diff

        return diff(self._backend, self._resolve(a), self._resolve(b))

    def explain(self, build: Reference, feature: str, row: int) -> dict[str, Any]:
        """How one value of a build came about: its raw `cells`, then its `steps`. Rows count from 0, as fetched."""
        from featurestore.audit.explain import explain

        return explain(self._backend, self._backend.find_build(self._resolve(build)), feature, row)

    def verify(self, build: Reference | None = None) -> dict[str, Any]:
        """Check the audit log, and one build or all of them, down to each value. `ok` is false if anything differs."""
        from featurestore.audit.verify import verify

        self._backend.registry.database.require()
        return verify(self._backend, None if build is None else self._backend.find_build(self._resolve(build)))

    def drift(self, build: Reference, other: Any = None, *, threshold: float = 0.2) -> dict[str, Any]:
        """Compare a build with another, or its train rows with new rows (a file or a frame) or its held-out rows.

        `ok` is false if a column's PSI is above `threshold`, and more than chance explains.
        """
        from featurestore.analysis.drift import drift
        from featurestore.build.dataset import TrainingData

        other = self._resolve(other) if isinstance(other, str | TrainingData) else other
        return drift(self._backend, self._backend.find_build(self._resolve(build)), other, threshold)

    def archive(self, name: str, *, message: str = "") -> dict[str, Any]:
        """Retire a definition that nothing current needs. Its history stays, and registering it again restores it."""
        from featurestore.build.register import archive

        return archive(self._backend, name, message)

    def report(self, output: str | os.PathLike[str]) -> Path:
        """Write the whole store as one HTML page that works offline."""
        from featurestore.audit.report import write_report

        self._backend.registry.database.require()
        self._check_output(output)
        return write_report(self._backend, Path(output))
