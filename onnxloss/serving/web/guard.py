"""Who may call. A web page from elsewhere has two ways in, and both are closed.

It can send a request across origins, and the browser then names its `Origin`. Or its owner can point its own host name
at this machine, and the browser then sends that name as `Host`. An address cannot be pointed elsewhere, so any passes.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from onnxloss.serving.errors import HttpError
from onnxloss.serving.web.exchange import error_response

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?")


class SiteGuard:
    def __init__(self, app: ASGIApp, host_names: Collection[str], origins: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._host_names = {"localhost", *map(str.lower, host_names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        await (self._app if refusal is None else error_response(refusal))(scope, receive, send)

    def _refusal(self, headers: Headers) -> HttpError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        found = _HOST.fullmatch(host)
        name = (found[1] or found[2]) if found else ""
        if name not in self._host_names and not _is_address(name):
            fix = "Call it by its address, or start it with --trusted-host NAME."
            return HttpError(f"This server does not answer to the host {host!r:.80}. {fix}", status=403)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
            fix = "To let it, start the server with --trusted-origin ORIGIN."
            return HttpError(f"A page from {origin!r:.80} may not call this server. {fix}", status=403)
        return None


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app, self._digest, self._open_paths = app, _digest(key), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = hmac.compare_digest(_digest(given.strip()), self._digest) and scheme.lower() == "bearer"
        if has_key or scope["path"] in self._open_paths:
            await self._app(scope, receive, send)
            return
        message = "This server needs its key, in the header `Authorization: Bearer KEY`."
        await error_response(HttpError(message, status=401, code="invalid_api_key"))(scope, receive, send)


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them does not show the key's."""
    return hashlib.sha256(key.encode()).digest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
