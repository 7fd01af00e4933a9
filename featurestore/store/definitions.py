"""Registering definitions, and looking at them."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from featurestore.results import Registration
from featurestore.store.area import Area

if TYPE_CHECKING:
    from featurestore.definitions.loading import Definitions


class Defining(Area):
    def register(self, *definitions: Definitions, message: str = "", dry_run: bool = False) -> Registration:
        """Validate and register YAML files, folders of them, or `Source`, `Feature` and `TrainingSet` objects.

        It is all or nothing. Whatever depends on a change, and has not pinned it, gets a new version too.
        """
        from featurestore.registration import register

        return register(self._backend, definitions, message, dry_run=dry_run)

    def list(self, kind: str, *, archived: bool = False) -> builtins.list[dict[str, Any]]:
        """The current `features`, `sources` or `sets`, or all the `builds`. With `archived`, those that are retired."""
        from featurestore.audit.listing import listing

        return listing(self._backend, kind, archived=archived)

    def show(self, reference: str) -> dict[str, Any]:
        """One version (`name`, `name@2`, `source:name`) or one build, with its fitted parameters."""
        from featurestore.audit.details import details

        return details(self._backend, reference)
