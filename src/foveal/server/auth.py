"""The API key, on everything but /health."""

import base64
import hashlib
import hmac
from collections.abc import Sequence

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.protocols.errors import APIError
from foveal.server.transport import Json, is_anthropic, own_path

GUIDANCE = (
    "This server needs its API key. Reload the page, and give the key as the password. "
    "Any user name will do."
)


class RequireKey:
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
        is_page = scope["method"] != "POST" and not path.startswith("/v1/")
        challenge = {"WWW-Authenticate": 'Basic realm="Foveal"' if is_page else "Bearer"}
        error = APIError("the API key is missing or wrong", status=401)
        body = error.anthropic_body if is_anthropic(scope) else {"error": "Unauthorized"}
        is_read = is_page and b"text/html" in headers.get(b"accept", b"")
        refusal = (
            PlainTextResponse(GUIDANCE, 401, challenge) if is_read else Json(body, 401, challenge)
        )
        await refusal(scope, receive, send)

    def _owner(self, header: bytes) -> str:
        """Returns the number of the header's key, or nothing if it has none of ours."""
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
        return str(matches.index(True)) if any(matches) else ""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
