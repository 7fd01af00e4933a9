"""The HTTP API. A request is answered on the event loop, by the same code as a call in process."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from featurestore import limits
from featurestore.deployment.online.guard import Guard
from featurestore.deployment.online.metrics import Metrics
from featurestore.deployment.online.openapi import describe
from featurestore.deployment.online.reader import OnlineFeatures
from featurestore.errors import DataError, FeatureStoreError
from featurestore.sources.fields import FieldError

_SHAPE = 'Send {"row": {...}} or {"rows": [...]}, and "at" if the time is not now.'


class _TooLarge(DataError):
    pass


def create_app(online: OnlineFeatures, token: str | None = None) -> ASGIApp:
    api = _Api(online)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await online.store.close_async()

    # The page's scripts come from this server, and it sends the description to no validator.
    app = FastAPIOffline(
        title=f"Features of {online.view.name}",
        redoc_url=None,
        lifespan=lifespan,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.openapi = lambda: describe(online.view, secured=bool(token))  # type: ignore[method-assign]
    app.add_route("/features", api.features, ["POST"])
    app.add_route("/health", api.health)
    app.add_route("/metrics", api.metrics)
    app.add_route("/", lambda _: RedirectResponse("docs"))

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        # The framework's middleware and router would take longer than the features do.
        if scope.get("path") == "/features" and scope.get("method") == "POST":
            await (await api.features(Request(scope, receive)))(scope, receive, send)
        else:
            await app(scope, receive, send)

    return Guard(route, token)


class _Api:
    def __init__(self, online: OnlineFeatures) -> None:
        self._online, self._metrics = online, Metrics(online)

    async def features(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            rows, at = _parse(await _body(request))
            response = _json((await self._online.get_async(rows, at))._asdict())
            self._metrics.rows.inc(len(rows) if isinstance(rows, list) else 1)
        except FeatureStoreError as error:
            response = _refusal(error)
        except ClientDisconnect:
            response = Response(status_code=499)
        self._metrics.observe(response.status_code, time.perf_counter() - started)
        return response

    async def health(self, request: Request) -> Response:
        details: dict[str, Any]
        try:
            view = await self._online.current()
            view.check_fresh(view.now())
            status, details = 200, {"set": view.name, "build": view.build, "published_at": view.at}
        except FeatureStoreError as error:
            status, details = 503, {"error": str(error)}
        told = details if request.scope["trusted"] else {}
        return _json({"status": "ok" if status == 200 else "unavailable", **told}, status)

    async def metrics(self, _: Request) -> Response:
        with suppress(FeatureStoreError):
            await self._online.current()
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _body(request: Request) -> bytearray:
    """A body that declares too great a length is not read at all, and any other only up to the limit."""
    body, declared = bytearray(), request.headers.get("content-length", "")
    if not declared.isdecimal() or int(declared) <= limits.REQUEST_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.REQUEST_BYTES:
                break
        else:
            return body
    raise _TooLarge(f"the body is larger than the limit of {limits.REQUEST_BYTES:,} bytes. Send fewer rows at a time.")


def _parse(body: bytearray) -> tuple[Any, Any]:
    """The row or the list of rows, and the time."""
    try:
        asked = from_json(body)
    except ValueError as error:
        raise DataError(f"the body is not JSON: {error}. {_SHAPE}") from None
    if not isinstance(asked, dict):
        raise DataError(f"the body is not a JSON object. {_SHAPE}")
    at = asked.pop("at", None)
    if unknown := asked.keys() - {"row", "rows"}:
        raise FieldError(f"the body cannot hold '{(name := min(unknown)[:60])}'. {_SHAPE}", name)
    if len(asked) != 1:
        raise FieldError(f"the body needs either 'row' or 'rows'. {_SHAPE}", "row")
    ((name, rows),) = asked.items()
    if not isinstance(rows, dict if name == "row" else list):
        raise FieldError(f"'{name}' is not {'an object' if name == 'row' else 'a list'}. {_SHAPE}", name)
    if name == "rows" and len(rows) > limits.REQUEST_ROWS:
        raise _TooLarge(f"the batch has {len(rows):,} rows, and the limit is {limits.REQUEST_ROWS:,}. Split it.")
    return rows, at


def _refusal(error: FeatureStoreError) -> Response:
    status = 413 if isinstance(error, _TooLarge) else 422 if isinstance(error, DataError) else 503
    named = {"field": error.field} if isinstance(error, FieldError) and error.field else {}
    return _json({"error": str(error), **named}, status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
