"""`erase`: taking one entity out of everything that the store has written, on every machine."""

import logging
import time

from featurestore.errors import FeatureStoreError
from featurestore.storage.backend import Backend
from featurestore.storage.erasures import unheeded

# After a failure, so that a command waits and warns once.
_REST_SECONDS = 60

log = logging.getLogger("featurestore")


def heed_erasures(backend: Backend) -> None:
    """Clean this machine's folder, if an erasure has finished since it last was. A failure stops no other work."""
    if time.monotonic() < backend.outages.get(__name__, -_REST_SECONDS) + _REST_SECONDS:
        return
    finished = None
    try:
        if finished := unheeded(backend):
            from featurestore.audit.erasure.erase import catch_up

            catch_up(backend, finished)
    except (FeatureStoreError, OSError) as error:
        backend.outages[__name__] = time.monotonic()
        if finished:  # otherwise the registry is at fault, which the command is about to say
            log.warning("%s may still hold data that has been erased: %s", backend.settings.home, error)
