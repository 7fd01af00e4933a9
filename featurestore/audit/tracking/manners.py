"""The process-wide settings under which MLflow is used. They are put back afterwards, for the user's own calls."""

import gc
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from featurestore.audit.tracking import uris as address

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def quiet_mlflow(uri: str) -> Iterator[None]:
    """MLflow imported, with no telemetry, no messages of its own and no retries."""
    with _ONE_AT_A_TIME, _environment(_settings_for(uri)):
        import mlflow  # noqa: F401  It sets its logger's level, so it comes first.

        with _silenced("mlflow"):
            yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading MLflow or a large graph makes many objects and little garbage. Seeking it adds a third to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # This makes them all old at once. The next collection would visit each.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _settings_for(uri: str) -> dict[str, str]:
    """MLflow takes these from the environment alone."""
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # or a call that was given up on would be sent again later
    }
    if address.sqlite_file(uri):
        # A pool would hold on to the old file if the store were deleted and made again.
        settings["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"
    elif uri not in address.configured():
        # A server that only the registry names must not be sent the credentials for another.
        settings |= dict.fromkeys(address.CREDENTIALS, "")
    return settings


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
