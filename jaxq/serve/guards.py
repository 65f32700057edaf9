"""Who may call the server, and how much they may send."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxq.serve.errors import ApiError

MAX_BODY_BYTES = 4 * 2**20
MAX_UPLOAD_BYTES = 64 * 2**20

_OPEN_PATHS = ("/", "/health")
_PAGE_FILES = "/page/"
_UPLOAD_PATH = "/v1/images/edits"


@dataclass(frozen=True, kw_only=True)
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = None
    origins: tuple[str, ...] = ()


class Guards:
    """Plain ASGI middleware: Starlette's own kind hides a client's disconnect from the route."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0
        limit = MAX_UPLOAD_BYTES if scope["path"] == _UPLOAD_PATH else MAX_BODY_BYTES
        too_large = ApiError(413, f"the request's body is larger than {limit} bytes", "request_too_large")

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise too_large
            return message

        if not self._allows_origin(headers):
            refusal = ApiError(403, f"requests from {headers['origin']} are not allowed: see --allow-origin")
        elif not _is_open(scope["path"]) and not self._has_key(headers):
            refusal = ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        elif int(headers.get("content-length", 0)) > limit:
            refusal = too_large
        else:
            return await self._app(scope, receive_within_limit, send)
        return await refusal.response(scope)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._access.api_key is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        wanted = self._access.api_key.encode()
        return any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in keys)

    def _allows_origin(self, headers: Headers) -> bool:
        """Browsers send some cross-origin requests unasked, so CORS headers alone are not enough."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is None or origin in self._access.origins or "*" in self._access.origins:
            return True
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        # Any site can point its own name at this machine, and so seem to be the same origin.
        return not is_loopback(self._access.host) or _names_loopback(origin)


def _is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(_PAGE_FILES)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _names_loopback(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
