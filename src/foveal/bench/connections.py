"""HTTP/1.1 over asyncio's streams, with as many connections as there are requests in flight.

aiohttp would be installed for this alone, and httpx takes 2.5 times the processor time for a chunk,
which would cap the rate that can be measured.
"""

import asyncio
import base64
import functools
import ipaddress
import socket
import ssl
import string
import time
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

import h11

from foveal.bench.reply import StreamError, error_message
from foveal.bench.spool import SpooledBody

READ_BYTES = 64 << 10
IDLE_SECONDS = 15  # A router may have forgotten a connection that has been idle for longer.
PORTS = {"http": 80, "https": 443}


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.http = h11.Connection(h11.CLIENT)
        self.idle_since = 0.0

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: SpooledBody | None = None
    ) -> None:
        try:
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            self._write(h11.Request(method=method, target=target, headers=encoded))
            for piece in body.pieces() if body else ():
                await self.writer.drain()
                self._write(h11.Data(piece))
            self._write(h11.EndOfMessage())
        except ConnectionError:
            pass  # `receive` reports it, unless the server's reply says more.
        except (OSError, h11.ProtocolError) as error:
            self.reader.set_exception(error)  # Or `receive` would wait for a reply to nothing.

    async def receive(self, name: str, on_data: Callable[[bytes], object]) -> None:
        """Passes on the reply's body as it comes. A status other than 200 is an error."""
        while not isinstance(head := await self._next_event(), h11.Response):
            pass
        is_compressed = dict(head.headers).get(b"content-encoding") in (b"gzip", b"deflate")
        decode = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress if is_compressed else bytes
        error = b""
        while len(error) < READ_BYTES and isinstance(event := await self._next_event(), h11.Data):
            if head.status_code == 200:
                on_data(decode(event.data))
            else:
                error += decode(event.data)
        if head.status_code != 200:
            message = error_message(error or head.reason)
            raise StreamError(f"{name} answered {head.status_code}: {message}")

    async def _next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            received = await self.reader.read(READ_BYTES)
            if not received and self.http.their_state is h11.SEND_RESPONSE:
                raise StreamError("the server closed the connection without a reply")
            self.http.receive_data(received)
        return event

    def _write(self, event: h11.Event) -> None:
        self.writer.write(self.http.send(event) or b"")


class ConnectionPool:
    """The connections to one server. Each is kept for another request once its reply has ended."""

    def __init__(self, base_url: str, headers: Mapping[str, str], insecure: bool) -> None:
        self._base_url, self._server = base_url, urlsplit(base_url)
        proxy = proxy_for(base_url)
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self._headers = _credentials("authorization", self._server) | dict(headers)
        self._tls = ssl.create_default_context()
        if insecure:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        # A look-up for each of a thousand connections would count towards their latency.
        self._resolve = functools.cache(socket.getaddrinfo)
        self._idle: list[Connection] = []

    async def request(
        self, path: str, body: SpooledBody | None, on_data: Callable[[bytes], object]
    ) -> None:
        """A POST if there is a body, and otherwise a GET."""
        url = urlsplit(self._base_url + path)
        target = quote(f"{url.path}?{url.query}".removesuffix("?"), string.punctuation)
        host = _host_and_port(url).removesuffix(f":{PORTS[url.scheme]}")
        headers = {"host": host, **self._headers}
        if body:
            headers["content-length"] = str(body.size)
        if self._proxy and url.scheme == "http":
            target = f"http://{host}{target}"
            headers |= _credentials("proxy-authorization", self._proxy)
        connection = self._reuse() or await self._open()
        try:
            # A server may refuse a request before it has read the body, so both go on at once.
            upload = asyncio.create_task(
                connection.send("POST" if body else "GET", target, headers, body)
            )
            await connection.receive(url.path, on_data)
        finally:
            upload.cancel()
            if set(connection.http.states.values()) == {h11.DONE}:
                connection.http.start_next_cycle()
                connection.idle_since = time.monotonic()
                self._idle.append(connection)
            else:
                connection.writer.transport.abort()

    def close(self) -> None:
        for connection in self._idle:
            connection.writer.transport.abort()

    def _reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            is_closed = connection.reader.at_eof() or connection.writer.is_closing()
            if not is_closed and time.monotonic() - connection.idle_since < IDLE_SECONDS:
                return connection
            connection.writer.transport.abort()
        return None

    async def _open(self) -> Connection:
        reader, writer = await self._dial(self._proxy or self._server)
        if self._proxy and self._server.scheme == "https":
            tunnel, target = Connection(reader, writer), _host_and_port(self._server)
            headers = {"host": target} | _credentials("proxy-authorization", self._proxy)
            try:
                await tunnel.send("CONNECT", target, headers)
                await tunnel.receive("the proxy", lambda _: None)
                await writer.start_tls(self._tls, server_hostname=self._server.hostname)
            except BaseException:
                writer.transport.abort()
                raise
        return Connection(reader, writer)

    async def _dial(self, url: SplitResult) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if url.scheme not in PORTS:
            raise StreamError(f"a {url.scheme} proxy is not supported")
        port = url.port or PORTS[url.scheme]
        tls, name = (self._tls, url.hostname) if url.scheme == "https" else (None, None)
        failure = OSError()
        try:
            for *_, address in self._resolve(url.hostname, port, type=socket.SOCK_STREAM):
                try:
                    return await asyncio.open_connection(
                        str(address[0]), port, ssl=tls, server_hostname=name
                    )
                except OSError as error:
                    # A name may have addresses that the server does not listen on.
                    failure = failure if isinstance(failure, ssl.SSLError) else error
            raise failure
        except ConnectionRefusedError:
            remedy = "start the server, or give its --port or --base-url"
            raise StreamError(f"nothing listens on {_host_and_port(url)}; {remedy}") from None
        except OSError as error:
            raise StreamError(f"cannot connect to {_host_and_port(url)}: {error}") from error


def proxy_for(url: str) -> str | None:
    """The environment's proxy, but never for this machine."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    if is_local or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def _host_and_port(url: SplitResult) -> str:
    host = (url.hostname or "").encode("idna").decode()
    return f"{f'[{host}]' if ':' in host else host}:{url.port or PORTS[url.scheme]}"


def _credentials(header: str, url: SplitResult) -> dict[str, str]:
    """The header that carries the user and the password of a URL, if it has them."""
    pair = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(pair).decode()}"} if url.username else {}
