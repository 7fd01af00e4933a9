"""Keeping the store small."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from featurestore.store.area import Area

if TYPE_CHECKING:
    from featurestore.storage.gc import Collected


class Upkeep(Area):
    def gc(
        self, *, delete: str | Iterable[str] = (), force: bool = False, message: str = "", dry_run: bool = False
    ) -> Collected:
        """Free the files that no build and no current definition needs. It is safe beside running work.

        `delete` names builds to remove first, by id. One that a model, a run or the online store uses needs `force`.
        """
        from featurestore.audit.tracking.links import models_of
        from featurestore.storage.gc import collect

        builds = [delete] if isinstance(delete, str) else delete
        return collect(self._backend, builds, partial(models_of, self._backend), message, force=force, dry_run=dry_run)
