"""Fetches an http(s) URL, only from allowed hosts, and within limits of size and time."""

import contextlib
import http.client
import ipaddress
import os
import socket
import string
import threading
import urllib.request
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from foveal.errors import InputError
from foveal.media.limits import FILE_BYTES, Stall

MAX_URL_LENGTH = 1 << 16
STALLS_IN_ALL = 12  # A whole fetch may last this many times as long as one stall.

GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Some versions of Python take these for global: protocol assignments, and Azure's host agent.
NOT_PUBLIC = [ipaddress.ip_network(n) for n in ("192.0.0.0/24", "168.63.129.16/32")]


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in NAT64:
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.sixtofour or address.teredo or address not in GLOBAL_UNICAST:
            return False
    is_special = address.is_multicast or any(address in network for network in NOT_PUBLIC)
    return address.is_global and not is_special


def fetch(url: str, stall: Stall, domains: Collection[str], public_only: bool) -> bytes:
    """With `domains`, exactly those hosts can be reached, whatever their addresses."""
    shown = url if len(url) < 200 else url[:200] + "..."
    try:
        seconds = float(os.environ.get(stall.variable, stall.default))
        with contextlib.closing(_Fetcher(domains, public_only, seconds)) as fetcher:
            return fetcher.read(_escaped(url))
    except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise InputError(f"{shown} could not be fetched: {cause}") from error


def _escaped(url: str) -> str:
    """Escapes spaces and letters beyond ASCII, as a browser does."""
    if len(url) > MAX_URL_LENGTH:
        raise ValueError(f"it is longer than {MAX_URL_LENGTH} characters")
    parts = urlsplit(url)
    path, query = (quote(text, string.punctuation) for text in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, reply: Any, *rest: Any) -> Any:
        reply.close()  # urllib would read its body, however long.
        return super().redirect_request(request, reply, *rest)


class _Connection(http.client.HTTPConnection):
    """Connects to the very address that was checked, so a name cannot change its answer."""

    fetcher: "_Fetcher"
    duplicate: socket.socket | None = None  # TLS takes the original socket over.

    def connect(self) -> None:
        name = self.host
        failure: OSError = PermissionError(
            f"{name} has no public address; allowed_media_domains can let it through"
        )
        for address in self.fetcher.allowed_addresses(name, self.port):
            self.host = address
            try:
                super().connect()
            except OSError as error:
                failure = error
                continue
            finally:
                self.host = name  # The certificate is checked against the name.
            self.duplicate = self.sock.dup()
            self.fetcher.require_time()
            return
        raise failure


class _TlsConnection(http.client.HTTPSConnection, _Connection):
    """HTTPSConnection's `connect` calls the one above, and then starts TLS."""


class _Fetcher(urllib.request.AbstractHTTPHandler):
    """Makes every connection of one fetch, those of its redirects too."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, domains: Collection[str], public_only: bool, stall: float) -> None:
        super().__init__()
        self._domains = {_canonical(domain) for domain in domains}
        self._public_only = public_only and not domains
        self._stall = stall
        self._connection: _Connection | None = None
        self._expired = False
        self._timer = threading.Timer(stall * STALLS_IN_ALL, self._expire)
        self._timer.daemon = True

    def read(self, url: str) -> bytes:
        request = urllib.request
        handlers = [_Redirects(), request.HTTPErrorProcessor(), self]
        handlers += [request.HTTPDefaultErrorHandler(), request.UnknownHandler()]
        if not (self._domains or self._public_only):  # A proxy would choose the address itself.
            handlers.append(request.ProxyHandler())
        opener = request.OpenerDirector()
        opener.addheaders = [("User-Agent", "foveal")]
        for handler in handlers:
            opener.add_handler(handler)
        self._timer.start()
        try:
            with opener.open(url, timeout=self._stall) as response:
                announced, most = response.length or 0, FILE_BYTES.value
                body: bytes = b"" if announced > most else response.read(most + 1)
        finally:
            self.require_time()
        FILE_BYTES.require(max(announced, len(body)), f"it is larger than {most} bytes")
        if len(body) < announced:
            raise ValueError(f"it is cut off after {len(body)} of {announced} bytes")
        return body

    def close(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        self._hang_up()

    def http_open(self, request: urllib.request.Request) -> Any:
        kind = _TlsConnection if request.type == "https" else _Connection

        def connection(*arguments: Any, **keywords: Any) -> Any:
            self._hang_up()  # On the server that has redirected us.
            self._connection = kind(*arguments, **keywords)
            self._connection.fetcher = self
            return self._connection

        return self.do_open(connection, request)

    https_open = http_open

    def allowed_addresses(self, host: str, port: int) -> Iterator[str]:
        if self._domains and _canonical(host) not in self._domains:
            raise PermissionError(f"{host} is not in allowed_media_domains")
        for *_, (address, *_) in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            self.require_time()
            if not self._public_only or is_public(str(address)):
                yield str(address)

    def require_time(self) -> None:
        if self._expired:
            raise TimeoutError(f"it took over {self._stall * STALLS_IN_ALL:g} s")

    def _hang_up(self) -> None:
        if self._connection and self._connection.duplicate:
            self._connection.duplicate.close()

    def _expire(self) -> None:
        self._expired = True
        # There is no duplicate yet while a proxy is opening its tunnel.
        if (made := self._connection) and (connected := made.duplicate or made.sock):
            with contextlib.suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)


def _canonical(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")
