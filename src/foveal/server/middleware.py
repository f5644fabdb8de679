"""What a request passes before its route: the checks of its key and host, and its id."""

import base64
import hashlib
import hmac
import ipaddress
import uuid
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.protocols.errors import APIError
from foveal.server.transport import Json, error_response, own_path

GUIDANCE = (
    "This server needs its API key. Reload the page, and give the key as the password. "
    "Any user name will do."
)
# No public name server can answer for these. Containers reach their host by an internal name.
LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
REQUEST_ID = "x-request-id"


class RequireKey:
    """Guards everything but /health."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        keys = headers.get(b"authorization", b""), b"bearer " + headers.get(b"x-api-key", b"")
        owner = next(filter(None, map(self._owner, keys)), "")
        if (path := own_path(scope)) == "/health" or owner:
            await self._app({**scope, "user": owner}, receive, send)
            return
        # This makes a browser ask for the key, as a password, before it shows a page.
        is_page = scope["method"] != "POST" and not path.startswith(("/v1/", "/api/"))
        challenge = {"WWW-Authenticate": 'Basic realm="Foveal"' if is_page else "Bearer"}
        error = APIError("the API key is missing or wrong", status=401)
        body = error.body_at(path) or {"error": "Unauthorized"}
        is_read = is_page and b"text/html" in headers.get(b"accept", b"")
        refusal = (
            PlainTextResponse(GUIDANCE, 401, challenge) if is_read else Json(body, 401, challenge)
        )
        await refusal(scope, receive, send)

    def _owner(self, header: bytes) -> str:
        """Returns the digest of the header's key, or nothing if it has none of ours. Caches on
        disk go by it, so it must not depend on the order of the keys."""
        scheme, _, key = header.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                key = base64.b64decode(key).partition(b":")[2]
            except ValueError:
                return ""
        elif scheme.lower() != b"bearer":
            return ""
        # Digests are all of one length, and every one is compared, so the time shows nothing.
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return given.hex() if any(matches) else ""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class RequireHost:
    """A web page can point its own name at this machine (DNS rebinding), and its browser then lets
    it read a server that has no key. The header Host still has the page's name."""

    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        self._app, self._names = app, [*LOCAL_NAMES, *map(_name_in, names)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = _name_in(dict(scope["headers"]).get(b"host", b"localhost").decode("latin-1"))
        if _is_address(name) or any(fnmatchcase(name, known) for known in self._names):
            await self._app(scope, receive, send)
            return
        problem = f"this server does not answer for the host {name[:200]!r}"
        error = APIError(f"{problem}; if that is a proxy's, add it to --allowed-hosts", status=403)
        await error_response(scope, error)(scope, receive, send)


def _name_in(host: str) -> str:
    try:
        return (urlsplit(host if "//" in host else f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return host


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class RequestIds:
    """Gives every reply the header X-Request-Id: the request's own, or a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A new id goes into the request too, so that the reply's body has the same one.
        id_ = MutableHeaders(scope=scope).setdefault(REQUEST_ID, uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID] = id_
            await send(message)

        await self._app(scope, receive, send_with_id)
