"""The HTTP client of `bench serve`, against servers and proxies on loopback."""

import asyncio
import contextlib
import gzip
import http.server
import re
import select
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from foveal.bench.client import Client, spooled
from foveal.bench.options import Server
from foveal.utils import openai_client

EVENTS = b'data: {"choices": [{"text": "hi"}]}\n\ndata: [DONE]\n\n'
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (
    len(EVENTS),
    EVENTS,
)
WHOLE = CHUNKED + b"0\r\n\r\n"


class Handler(http.server.BaseHTTPRequestHandler):
    """Sends the server's `answer` as it is. As a proxy, it tunnels only to `onward`."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        if self.server.reads:
            self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(self.server.answer)
        self.close_connection = self.server.closes
        if not self.server.reads:
            self.server.finished.wait(30)

    def do_CONNECT(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        self.close_connection = True
        if not self.server.onward:
            self.send_error(407)
            return
        with socket.create_connection(self.server.onward) as far, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select([*other], [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def start(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def start(tls=None):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.seen, server.answer, server.finished = [], WHOLE, threading.Event()
        server.reads, server.closes, server.onward = True, False, None
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        stack.callback(server.shutdown)
        stack.callback(server.finished.set)
        return server

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def tls(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out cert "
        "-addext subjectAltName=DNS:localhost"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context


def outcomes(url, count=1, size=1, pause=0, insecure=False):
    """The error, or else the text, of each of some requests that are sent one after another."""

    async def send(bodies):
        async with Client(Server(base_url=url, insecure=insecure)) as client:
            return [await asyncio.sleep(pause, await client.send(body, 0)) for body in bodies]

    with spooled([{"prompt": "x" * size}] * count) as bodies:
        return [
            reply.error or reply.text for reply in asyncio.run(asyncio.wait_for(send(bodies), 20))
        ]


@pytest.mark.parametrize(
    ("closes", "idle", "opened"), [(False, 15, 1), (True, 15, 3), (False, 0, 3)]
)
def test_a_connection_is_reused_while_it_is_sound(start, monkeypatch, closes, idle, opened):
    monkeypatch.setattr(openai_client, "IDLE_SECONDS", idle)
    server = start()
    server.closes = closes
    assert outcomes(server.url, 3, size=1 << 20, pause=0.3 * closes) == ["hi"] * 3
    assert len({address for address, _, _ in server.seen}) == opened


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + WHOLE, "hi"),
        (
            b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(EVENTS, mtime=0),
            "hi",
        ),
        (b"", "the server closed the connection without a reply"),
        (CHUNKED, "payload is not completed"),
        (b"SSH-2.0\r\n\r\n", "the reply is not HTTP"),
        (b"HTTP/1.1 307 Moved\r\nLocation: /a\r\n\r\n", "completions answered 307: Moved"),
    ],
)
def test_an_unusual_reply(start, answer, outcome):
    server = start()
    server.answer, server.closes = answer, True
    assert re.search(rf"\b{outcome}\b", outcomes(server.url)[0])


def test_a_refusal_is_read_before_the_body_is_sent(start):
    server = start()
    server.reads, server.closes = False, True
    server.answer = b"HTTP/1.1 413 No\r\nContent-Length: 3\r\n\r\nbig"
    assert outcomes(server.url, size=32 << 20) == ["/v1/completions answered 413: big"]


def test_a_certificate_and_its_name_are_checked(start, tls, tmp_path, monkeypatch):
    server = start(tls)
    named = server.url.replace("127.0.0.1", "localhost")
    assert "certificate verify failed" in outcomes(named)[0]
    assert outcomes(named, insecure=True) == ["hi"]
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert outcomes(named) == ["hi"]
    assert "mismatch" in outcomes(server.url)[0]


def test_a_proxy_gets_the_whole_url_and_its_password(start, monkeypatch):
    proxy, server = start(), start()
    monkeypatch.setattr(openai_client, "proxy_for", lambda _: proxy.url.replace("//", "//a:%40@"))
    assert outcomes(server.url.replace("//", "//b:c@") + "/my api") == ["hi"]
    [(_, path, headers)] = proxy.seen
    assert path == f"{server.url}/my%20api/v1/completions"
    assert (headers["Proxy-Authorization"], headers["Authorization"]) == (
        "Basic YTpA",
        "Basic Yjpj",
    )


def test_https_goes_through_a_tunnel(start, tls, monkeypatch):
    proxy, server = start(), start(tls)
    monkeypatch.setattr(openai_client, "proxy_for", lambda _: proxy.url.replace("//", "//a:%40@"))
    assert "the proxy answered 407" in outcomes(server.url)[0]
    proxy.onward = server.server_address
    assert "certificate verify failed" in outcomes(server.url)[0]
    assert outcomes(server.url, 2, insecure=True) == ["hi"] * 2
    asked = [(path, headers["Proxy-Authorization"]) for _, path, headers in proxy.seen]
    assert asked == [(f"127.0.0.1:{server.server_port}", "Basic YTpA")] * 3
    assert not any("Proxy-Authorization" in headers for _, _, headers in server.seen)


def test_a_key_replaces_the_url_s_password_and_passes_a_proxy_unseen(start, tls, monkeypatch):
    proxy, server = start(), start(tls)
    proxy.onward = server.server_address
    monkeypatch.setattr(openai_client, "proxy_for", lambda _: proxy.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    assert outcomes(server.url.replace("//", "//b:c@"), insecure=True) == ["hi"]
    assert server.seen[0][2]["Authorization"] == "Bearer sesame"
    assert "sesame" not in str(proxy.seen[0][2])


def test_no_message_has_a_password(start, monkeypatch):
    server = start()
    server.answer, server.closes = b"SSH-2.0\r\n\r\n", True
    secret = server.url.replace("//", "//a:sesame@")
    causes = outcomes(secret)
    for proxy in (secret, secret + "x"):  # One refuses, and the other has no valid port.
        monkeypatch.setattr(openai_client, "proxy_for", lambda _, proxy=proxy: proxy)
        causes += outcomes(secret.replace("http", "https"))
    assert len(set(causes)) == 3 and "sesame" not in str(causes)


def test_cookies_are_not_kept(start):
    server = start()
    server.answer = WHOLE.replace(b"\r\n", b"\r\nSet-Cookie: a=b\r\n", 1)
    assert outcomes(server.url.replace("127.0.0.1", "localhost"), 2) == ["hi"] * 2
    assert "Cookie" not in server.seen[1][2]
