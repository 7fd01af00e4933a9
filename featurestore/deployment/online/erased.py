"""After `erase`, takes the erased keys out of the online store.

A key's values are also in the totals of others, such as its shop's. So no record is edited: each set is published
again, as of the same moment, from snapshots that leave the keys out.
"""

from collections.abc import Collection
from contextlib import closing

from featurestore.deployment.online.publications import Publications
from featurestore.deployment.online.publish import publish
from featurestore.deployment.online.stores import EmbeddedStore
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.events import Event


def erase_online(
    backend: Backend, sets: Collection[str], begun: Event, *, dry_run: bool = False, only_here: bool = False
) -> list[str]:
    """Replace each publication of `sets` that is older than the erasure `begun`, and say which those are.

    With `only_here`, only those inside the store's folder.
    """
    cleaned = []
    for name in sorted({event.details["set"] for event in backend.registry.events.of_action("published")} & {*sets}):
        with closing(Publications(backend, name)) as publications:
            store = publications.store
            if only_here and not isinstance(store, EmbeddedStore):
                continue
            head = store.head()
            live = publications.event(publication=publications.live_id(head))
            if (last := publications.event()) and "place" not in last.details:  # the first release's, which has no head
                live = last
        if not live or (begun.sequence and live.sequence > begun.sequence and not head.pending):
            continue
        cleaned.append(f"the publication of '{name}' in {store}")
        try:
            if not dry_run:
                publish(backend, name, live.details["as_of"], force=True)
        except FeatureStoreError as error:
            raise StoreError(f"{cleaned[-1]} still holds the key, since it cannot be made again: {error}") from None
    return cleaned
