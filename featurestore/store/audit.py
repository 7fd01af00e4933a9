"""Asking where things came from."""

from __future__ import annotations

from typing import Any

from featurestore.store.area import Area


class Auditing(Area):
    def audit(self, reference: str | None = None) -> list[dict[str, Any]]:
        """Who changed what, when and why, and which builds used it: for the store, a name, a version or a build."""
        from featurestore.audit.trail import trail

        return trail(self._backend, reference)
