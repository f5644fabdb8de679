"""Refuses a request for a foreign host's name.

A web page can point its own name at this machine (DNS rebinding), and its browser then lets it
read a server that has no key. The header Host still has the page's name.
"""

import ipaddress
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.protocols.errors import APIError
from foveal.server.transport import error_response

# No public name server can answer for these. Containers reach their host by an internal name.
LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


class RequireHost:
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
