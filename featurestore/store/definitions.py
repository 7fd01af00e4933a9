"""Registering definitions, and looking at them."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from featurestore.results import Registration
from featurestore.store.area import Area, Reference

if TYPE_CHECKING:
    from featurestore.definitions.loading import Definitions


class Defining(Area):
    def register(
        self, *definitions: Definitions, message: str = "", archive: str | Iterable[str] = (), dry_run: bool = False
    ) -> Registration:
        """Validate and register YAML files, folders of them, or `Source`, `Feature` and `TrainingSet` objects.

        It is all or nothing. Whatever depends on a change, and has not pinned it, gets a new version too.
        `archive` retires names in the same step, if nothing current needs them afterwards.
        A `dry_run` also names the registered models that were trained on a version that would be replaced.
        """
        from featurestore.build.register import register

        retiring = [archive] if isinstance(archive, str) else [*archive]
        done = register(self._backend, definitions, message, retiring, dry_run=dry_run)
        if not dry_run:
            return done
        from featurestore.audit.tracking.links import models_replaced

        return replace(done, models=models_replaced(self._backend, done.changes))

    def list(self, kind: str, *, archived: bool = False) -> builtins.list[dict[str, Any]]:
        """The current `features`, `sources` or `sets`, or all the `builds`. With `archived`, those that are retired."""
        from featurestore.audit.listing import listing

        return listing(self._backend, kind, archived=archived)

    def show(self, reference: Reference) -> dict[str, Any]:
        """One version (`name`, `name@2`, `source:name`), or a build or a model's build, with its fitted parameters."""
        from featurestore.audit.details import details

        return details(self._backend, self._resolve(reference))
