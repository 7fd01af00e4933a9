"""Who may use the server: anyone with its token or, if it has none, anyone on this machine."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN_VARIABLE = "FEATURESTORE_TOKEN"
# Probes have no token. They learn the status, and nothing more.
_OPEN = "/health"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Guard:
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
