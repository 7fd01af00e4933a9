"""The HTTP server: its routes, who may use them, its metrics, and its port."""

import asyncio
import base64
import hmac
import ipaddress
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import cache, lru_cache
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from featurestore import limits
from featurestore.deployment.online.layout import StaleError
from featurestore.deployment.online.openapi import describe
from featurestore.deployment.online.push import RowError, TooLargeError
from featurestore.deployment.online.reader import OnlineFeatures
from featurestore.errors import DataError, FeatureStoreError, NotFoundError, StoreError
from featurestore.sources.fields import FieldError
from featurestore.storage.backend import Backend

logger = logging.getLogger("featurestore")

TOKEN_VARIABLE = "FEATURESTORE_TOKEN"
# Probes have no token. They learn the status, and nothing more.
_OPEN = "/health"
_SHAPE = 'Send {"row": {...}} or {"rows": [...]}.'
_LATENCY_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
# How long a server that is told to stop waits for the requests that it has begun.
_DRAIN_SECONDS = 10


def serve(
    backend: Backend,
    reference: str,
    host: str,
    port: int,
    max_staleness: str | None,
    ready: Callable[[str], None] | None,
    *,
    log: bool = False,
) -> None:
    """Answer requests for the features of `reference` until interrupted. `ready` is told the URL."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if not token and not is_loopback(host):
        raise StoreError(
            f"serving on '{host}' would let other machines read features and push rows. Set {TOKEN_VARIABLE} to a "
            "secret that callers must send, or serve on 127.0.0.1."
        )
    with OnlineFeatures(backend, reference, max_staleness, log=log) as online, _listen(host, port) as listener:
        config = _Config(
            create_app(online, token),
            http=_Connection,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        served = online.retriever
        logger.info("Serving %s, build %s, at %s. See %s/docs.", served.name, served.build, url, url)
        try:
            online.check_health()
        except StaleError as error:
            logger.warning("%s", error)
        if ready:
            ready(url)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise StoreError(f"cannot listen on {host}, port {port}: {error}. Choose another port or host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Leave the process's loggers as they are."""


class _Connection(HttpToolsProtocol):
    """Drops a client that stalls. Uvicorn times only the pause after an answer, and any byte ends that pause."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.access_log = False
        self._began = time.monotonic()
        self._watch()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._began = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        # One timer that renews itself costs a busy connection less than a timer for each request.
        if (left := self._began + limits.REQUEST_SECONDS - time.monotonic()) > 0:
            self._timer = self.loop.call_later(left, self._watch)
        else:
            self.transport.abort()


def create_app(online: OnlineFeatures, token: str | None = None) -> ASGIApp:
    """The API for `online`. A request is answered on the event loop, by the same code as a call in process."""
    api = _Api(online)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await online.store.close_async()
        online.close()  # here, since after SIGTERM nothing further out is run

    # The page's scripts come from this server, and it sends the description to no validator.
    app = FastAPIOffline(
        title=f"Features of {online.retriever.name}",
        redoc_url=None,
        lifespan=lifespan,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.openapi = lambda: describe(online.retriever, secured=bool(token))  # type: ignore[method-assign]
    app.add_route("/features", api.features, ["POST"])
    app.add_route("/push/{source}", api.push, ["POST"])
    app.add_route("/health", api.health)
    app.add_route("/metrics", api.metrics)
    app.add_route("/", lambda _: RedirectResponse("docs"))

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        # The framework's middleware and router would take longer than the features do.
        if scope.get("path") == "/features" and scope.get("method") == "POST":
            await (await api.features(Request(scope, receive)))(scope, receive, send)
            return
        if scope.get("path") in (app.openapi_url, "/metrics"):  # these describe the publication of the moment
            with suppress(FeatureStoreError):
                await asyncio.to_thread(online.current)
        await app(scope, receive, send)

    return Guard(route, token)


class _Api:
    def __init__(self, online: OnlineFeatures) -> None:
        self._online, self._metrics = online, Metrics(online)

    async def features(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            rows, options = _parse(await _body(request), ("at", "override"))
            response = _json((await self._online.get_async(rows, **options))._asdict())
            self._metrics.rows.inc(len(rows) if isinstance(rows, list) else 1)
        except (FeatureStoreError, ClientDisconnect) as error:
            response = _refusal(error)
        self._metrics.observe(response.status_code, time.perf_counter() - started)
        return response

    async def push(self, request: Request) -> Response:
        # A page of any site can make a browser post to localhost, but the browser says where the page is from.
        if (origin := request.headers.get("origin")) and origin.partition("://")[2] != request.headers.get("host"):
            return _json({"error": "a page of another site cannot push rows."}, 403)
        try:
            rows, _ = _parse(await _body(request), ())
            pushed = await asyncio.to_thread(self._online.push, request.path_params["source"], rows)
            self._metrics.pushed.labels(pushed.source).inc(pushed.new)
            return _json(pushed)
        except NotFoundError as error:
            return _json({"error": str(error)}, 404)
        except (FeatureStoreError, ClientDisconnect) as error:
            return _refusal(error)

    async def health(self, request: Request) -> Response:
        details: dict[str, Any]
        try:
            served = await asyncio.to_thread(self._online.check_health)
            status, details = 200, {"set": served.name, "build": served.build, "published_at": served.at}
        except FeatureStoreError as error:
            status, details = 503, {"error": str(error)}
        told = details if request.scope["trusted"] else {}
        return _json({"status": "ok" if status == 200 else "unavailable", **told}, status)

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _body(request: Request) -> bytearray:
    """Read the body, up to the limit. One that declares too great a length is not read at all."""
    body, declared = bytearray(), request.headers.get("content-length", "")
    if not declared.isdecimal() or int(declared) <= limits.REQUEST_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.REQUEST_BYTES:
                break
        else:
            return body
    raise TooLargeError(
        f"the body is larger than the limit of {limits.REQUEST_BYTES:,} bytes. Send fewer rows at a time."
    )


def _parse(body: bytearray, optional: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    """A body's row or list of rows, and those of its `optional` entries that it has."""
    try:
        asked = from_json(body)
    except ValueError as error:
        raise DataError(f"the body is not JSON: {error}. {_SHAPE}") from None
    if not isinstance(asked, dict):
        raise DataError(f"the body is not a JSON object. {_SHAPE}")
    options = {name: asked.pop(name) for name in optional if name in asked}
    if unknown := asked.keys() - {"row", "rows"}:
        raise FieldError(f"the body cannot hold '{(name := min(unknown)[:60])}'. {_SHAPE}", name)
    if len(asked) != 1:
        raise FieldError(f"the body needs either 'row' or 'rows'. {_SHAPE}", "row")
    ((name, rows),) = asked.items()
    if not isinstance(rows, dict if name == "row" else list):
        raise FieldError(f"'{name}' is not {'an object' if name == 'row' else 'a list'}. {_SHAPE}", name)
    if name == "rows" and len(rows) > limits.REQUEST_ROWS:
        raise TooLargeError(f"the batch has {len(rows):,} rows, and the limit is {limits.REQUEST_ROWS:,}. Split it.")
    return rows, options


def _refusal(error: FeatureStoreError | ClientDisconnect) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    status = 413 if isinstance(error, TooLargeError) else 422 if isinstance(error, DataError) else 503
    named = {"field": error.field} if isinstance(error, FieldError) and error.field else {}
    return _json({"error": str(error), **named, **({"row": error.row} if isinstance(error, RowError) else {})}, status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Guard:
    """Lets through to `app` anyone with the `token` or, if there is none, anyone on this machine."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["trusted"] = self._trusts(dict(scope["headers"]))
            if not scope["trusted"] and scope["path"] != _OPEN:
                return await self._refusal()(scope, receive, send)
        return await self._app(scope, receive, send)

    def _trusts(self, headers: dict[bytes, bytes]) -> bool:
        if self._token:
            return hmac.compare_digest(_credential(headers.get(b"authorization", b"")), self._token)
        # A web page can point its own name at 127.0.0.1, but cannot hide that name.
        return _names_this_machine(headers.get(b"host", b"localhost"))

    def _refusal(self) -> JSONResponse:
        if not self._token:
            return JSONResponse({"error": f"only localhost is served, unless {TOKEN_VARIABLE} is set."}, 403)
        error = "send the server's token, as `Authorization: Bearer TOKEN` or as the password of any user."
        return JSONResponse({"error": error}, 401, {"WWW-Authenticate": 'Basic realm="featurestore"'})


def _credential(authorization: bytes) -> bytes:
    """A bearer's token, or the password that a browser asked for."""
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""


@lru_cache(maxsize=16)
def _names_this_machine(host: bytes) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    return False


class Metrics(Collector):
    """What the server tells Prometheus."""

    def __init__(self, online: OnlineFeatures) -> None:
        self._online = online
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        requests = Counter("featurestore_requests", "Requests for features.", ["status"], registry=registry)
        self._requests = cache(requests.labels)
        self.rows = Counter("featurestore_rows", "Rows answered.", registry=registry)
        self.pushed = Counter("featurestore_pushed_rows", "New rows that were pushed.", ["source"], registry=registry)
        self._seconds = Histogram(
            "featurestore_request_seconds", "Time taken to answer.", buckets=_LATENCY_BUCKETS, registry=registry
        )

    def observe(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if (served := self._online.retriever).at:
            name, labels = "featurestore_publication_timestamp_seconds", ["set", "build"]
            gauge = GaugeMetricFamily(name, "The time that the publication stands for.", labels=labels)
            gauge.add_metric([served.name, served.build], served.at.timestamp())
            yield gauge
