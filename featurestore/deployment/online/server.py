"""Running the HTTP API on a port."""

import gc
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from featurestore.deployment.online.guard import TOKEN_VARIABLE, is_loopback
from featurestore.deployment.online.http import create_app
from featurestore.deployment.online.opening import open_online
from featurestore.deployment.online.view import StaleError
from featurestore.errors import StoreError
from featurestore.storage.backend import Backend

logger = logging.getLogger("featurestore")

# How long a server that is told to stop waits for the requests that it has begun.
_DRAIN_SECONDS = 10


def serve(
    backend: Backend,
    reference: str,
    host: str,
    port: int,
    max_staleness: str | None,
    ready: Callable[[str], None] | None,
) -> None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if not token and not is_loopback(host):
        raise StoreError(
            f"serving on '{host}' would let other machines read features. Set {TOKEN_VARIABLE} to a secret that "
            "callers must send, or serve on 127.0.0.1."
        )
    with open_online(backend, reference, max_staleness) as online, _listen(host, port) as listener:
        config = uvicorn.Config(
            create_app(online, token),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logger.info("Serving %s, build %s, at %s. See %s/docs.", online.view.name, online.view.build, url, url)
        try:
            online.view.check_fresh(online.view.now())
        except StaleError as error:
            logger.warning("%s", error)
        if ready:
            ready(url)
        gc.freeze()  # Or a full collection would stall a request while it walks every loaded module.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
        gc.unfreeze()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise StoreError(f"cannot listen on {host}, port {port}: {error}. Choose another port or host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
